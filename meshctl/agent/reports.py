"""What a process has reported to its agent, and how long ago.

A report comes from a user's code, so nothing in it is passed on unchecked.
"""

import asyncio
import contextlib
import json
import logging
import secrets
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from meshctl.agent.stepping import Stepping, encodable, is_count, is_time
from meshctl.remote.protocol import ProcState
from meshctl.worker.reports import MAX_ERROR_CHARACTERS, MAX_STEP, SIGNS, address_of

log = logging.getLogger(__name__)

_MAX_WARNINGS = 16
_MAX_WARNING_CHARACTERS = 2000
_MAX_PORT = 65535
_MAX_PID = 1 << 22
_MAX_PYTHONS = 256
_RAISED_SECONDS = 30  # for which an exception behind a wrapper can explain the wrapper's failure
_MAX_DATAGRAM = 1 << 17  # an earlier release spends up to 12 bytes on a character of an error
_REPEAT_SECONDS = 0.1  # by which two reports of one step can differ in its time
_WINDOW_SECONDS = 0.1
_REPORTS_PER_WINDOW = 200  # from one process; any more wait for the next window
_MAX_QUEUED = 1024  # twice the usual net.unix.max_dgram_qlen
_BLANK_ERROR = "an error with no text"
_ODD_STEP = f"a step's number is not a whole number from 0 to {MAX_STEP}, so it is not shown"


class ReportSocket:
    """Each process has its own, so that one's flood cannot crowd out another's heartbeats."""

    def __init__(self, hear: Callable[[object, list[Any]], None]) -> None:
        self._hear = hear
        self._loop = asyncio.get_running_loop()
        name, self.token = f"meshctl-{secrets.token_hex(8)}", secrets.token_hex(8)
        self.address = f"{name}:{self.token}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(f"\0{name}")
        self._window_ends = 0.0
        self._allowance = 0
        self._listen()

    def close(self) -> None:
        """What is still queued is heard first."""
        if self._is_open():
            self._loop.remove_reader(self._socket)
            with self._socket:
                self._read(_MAX_QUEUED)

    def ask(self, pid: int) -> None:
        """Have the watcher in that process report a sight."""
        self._send(pid, [])

    def tell_of_lost(self, pid: int, replica_ids: list[str]) -> None:
        if replica_ids:
            self._send(pid, replica_ids)

    def _send(self, pid: int, lines: list[str]) -> None:
        name = self.address.partition(":")[0]
        with contextlib.suppress(OSError):  # it has gone, or has not read the last questions
            self._socket.sendto("\n".join([self.token, *lines]).encode(), address_of(name, pid))

    def _is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def _listen(self) -> None:
        if self._is_open():
            self._loop.add_reader(self._socket, self._read_allowance)

    def _read_allowance(self) -> None:
        now = self._loop.time()
        if now >= self._window_ends:
            self._window_ends, self._allowance = now + _WINDOW_SECONDS, _REPORTS_PER_WINDOW
        self._allowance -= self._read(self._allowance)
        if not self._allowance:
            self._loop.remove_reader(self._socket)
            self._loop.call_at(self._window_ends, self._listen)

    def _read(self, limit: int) -> int:
        """Returns how many datagrams there were."""
        for count in range(limit):
            try:
                token, kind, *values = json.loads(self._socket.recv(_MAX_DATAGRAM))
            except BlockingIOError:
                return count
            except (ValueError, TypeError, RecursionError) as error:
                log.debug("ignoring a report: %s", type(error).__name__)
                continue
            if token == self.token:  # any local user can write to the socket, but not guess that
                self._hear(kind, values)
        return limit


@dataclass
class Reported:
    error: str = ""
    raised: tuple[str, float] | None = None  # behind a wrapper, which may carry on; and when
    refusal: str = ""
    pythons: dict[int, int] = field(default_factory=dict)  # by pid, its sign's index in SIGNS
    handlers: deque[int] = field(default_factory=lambda: deque(maxlen=_MAX_PYTHONS))  # of SIGTERM
    over_at: float | None = None  # its script came to its end; peers can notice before we do
    warnings: list[str] = field(default_factory=list)
    failed_at: float | None = None
    port: int | None = None
    uses_torch: bool = False
    stepping: Stepping = field(default_factory=Stepping)
    watchers: dict[int, None] = field(default_factory=dict)  # processes that have one, in order
    quorum: int | None = None
    committed_in: int | None = None
    stepped_at: float = 0
    yielded_at: float = 0  # it last stepped or waited for a peer
    heard_at: float = 0
    stopped_at: float | None = None

    def hear(self, kind: object, values: list[Any], now: float) -> bool:
        """Take in a report. Returns whether the supervisor should learn of it at once."""
        before = self._urgent()
        self.heard_at = now
        match kind, values:
            case "beat", [True]:
                self.yielded_at = now
            case "step", [step, quorum]:
                self._hear_step(step, quorum, now)
            case "step", [step, None, ago] if is_time(ago):  # which the watcher may have repeated
                if step != self.stepping.step or now - ago > self.stepped_at + _REPEAT_SECONDS:
                    self._hear_step(step, None, now - ago)
            case "error", [str(text)]:
                self.error, self.failed_at = _error(text), now
            case "raised", [str(text)] if not self._has_just_raised(now):  # the first is the cause
                self.raised = _error(text), now
            case "refusal", [str(text)]:
                self.refusal = encodable(text[:_MAX_WARNING_CHARACTERS])
            case "script", [pid, sign] if is_count(pid, _MAX_PID) and sign in SIGNS:
                self._hear_script(pid, SIGNS.index(sign))
            case "handler", [pid] if is_count(pid, _MAX_PID) and pid not in self.handlers:
                self.handlers.append(pid)
            case "leaving", []:
                self.stepped_at = self.yielded_at = now
                self.over_at = self.over_at or now
            case "warning", [str(text)]:
                self._warn(encodable(text[:_MAX_WARNING_CHARACTERS]))
            case "port", [port] if is_count(port, _MAX_PORT):
                self.port = self.port or port
            case "torch", []:
                self.uses_torch = True
            case "watcher", [pid, bool(has_moved)] if is_count(pid, _MAX_PID):
                if has_moved or not self.watchers:
                    self.stepping.moved_at = now
                if len(self.watchers) < _MAX_PYTHONS:
                    self.watchers[pid] = None
            case _:
                self.stepping.hear(kind, values, now)
        if self.stepping.is_inferred:  # its script has made no promise, so any motion will do
            self.stepped_at = max(self.stepped_at, self.stepping.moved_at)
            self.yielded_at = max(self.yielded_at, self.stepping.moved_at)
        return self._urgent() != before

    def exited(self, code: int, now: float) -> None:
        if self.over_at is None or now - self.over_at > _RAISED_SECONDS:
            self.over_at = now
        if code and self.failed_at is None:
            raised = self.raised if self._has_just_raised(now) else None
            self.error, self.failed_at = raised or ("", self.over_at)

    def scripts(self, is_alive: Callable[[int], bool], at_least: str) -> list[int]:
        """The live processes with the surest sign of being the script, and `at_least` that one.

        If that sign is only an import of torch, the first counts: the others are its helpers.
        """
        self.pythons = {pid: sign for pid, sign in self.pythons.items() if is_alive(pid)}
        surest = max([SIGNS.index(at_least), *self.pythons.values()])
        found = [pid for pid, sign in self.pythons.items() if sign == surest]
        if SIGNS[surest] == "python":  # such as a script and the filter that it prints to
            return [pid for pid in found if pid in self.handlers] or found
        return found[:1] if SIGNS[surest] == "torch" else found

    def forget_ended_watchers(self, is_alive: Callable[[int], bool], now: float) -> None:
        self.watchers = dict.fromkeys(filter(is_alive, self.watchers))
        if not self.watchers:
            self.stepping.leave_phase(now)

    def watched(self) -> int | None:
        """The process to look into: the script's if that has a watcher, or else the first."""
        return max(self.watchers, key=lambda pid: self.pythons.get(pid, 0), default=None)

    def _hear_script(self, pid: int, sign: int) -> None:
        self.pythons[pid], self.over_at = sign, None
        if len(self.pythons) > _MAX_PYTHONS:
            del self.pythons[min(self.pythons, key=self.pythons.__getitem__)]

    def _has_just_raised(self, now: float) -> bool:
        return self.raised is not None and now - self.raised[1] < _RAISED_SECONDS

    def excuse(self, seconds: float, now: float) -> None:
        """Take the last `seconds` off the timers by which a hang is judged."""
        self.stepped_at = min(now, self.stepped_at + seconds)
        self.yielded_at = min(now, self.yielded_at + seconds)
        self.heard_at = min(now, self.heard_at + seconds)
        self.stopped_at = None
        self.stepping.excuse(seconds, now)

    def state(
        self, pid: int, exit_code: int | None, tail: str, now: float, fenced_at: float | None = None
    ) -> ProcState:
        """The timers by which a hang is judged stand still from `fenced_at` on."""

        def unfenced_since(moment: float) -> float:
            return max(0, (now if fenced_at is None else fenced_at) - moment)

        return ProcState(
            pid=pid,
            exit_code=exit_code,
            error=self.error,
            failed_for=None if self.failed_at is None else now - self.failed_at,
            over_for=None if self.over_at is None else now - self.over_at,
            refusal=self.refusal,
            has_script=bool(self.pythons),
            warnings=self.warnings,
            tail=tail,
            port=self.port,
            uses_torch=self.uses_torch,
            is_watched=bool(self.watchers),
            still_for=unfenced_since(self.stepping.moved_at),
            quorum=self.quorum,
            committed_in=self.committed_in,
            idle_for=unfenced_since(self.stepped_at),
            busy_for=unfenced_since(self.yielded_at),
            silent_for=unfenced_since(self.heard_at),
            stopped_for=0 if self.stopped_at is None else unfenced_since(self.stopped_at),
            **self.stepping.fields(now, is_final=self.over_at is not None or bool(self.error)),
        )

    def _urgent(self) -> tuple[object, ...]:
        """The values whose change the supervisor should learn of at once."""
        trouble = bool(self.error), self.refusal, len(self.warnings)
        stepping = self.stepping
        first_step = None if stepping.is_inferred else stepping.first_step
        steps = first_step, self.committed_in, stepping.paced_at, stepping.loss_alarm
        return *trouble, self.port, self.uses_torch, *steps

    def _hear_step(self, step: object, quorum: object, now: float) -> None:
        """A step of None was discarded. One with an invalid number still shows progress."""
        self.stepped_at, self.yielded_at = max(now, self.stepped_at), max(now, self.yielded_at)
        self.stepping.moved_at = max(now, self.stepping.moved_at)
        self.quorum = quorum if is_count(quorum) else None
        if step is None:
            return
        if self.quorum is not None:
            self.committed_in = self.quorum
        if not is_count(step):
            self._warn(_ODD_STEP)
            return
        self.stepping.reach(step, "script" if self.quorum is None else "torchft", now)

    def _warn(self, text: str) -> None:
        if text.strip() and text not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(text)


def _error(text: str) -> str:
    return encodable(text[-MAX_ERROR_CHARACTERS:]) if text.strip() else _BLANK_ERROR
