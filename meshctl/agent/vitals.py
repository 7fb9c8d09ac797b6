"""What a process has told its agent, and how long ago."""

from dataclasses import dataclass
from typing import Any

from meshctl.remote.protocol import ProcState


@dataclass
class Vitals:
    error: str = ""
    failed_at: float | None = None
    port: int | None = None
    uses_torch: bool = False
    step: int | None = None
    first_step: int | None = None
    quorum: int | None = None
    first_step_at: float = 0
    stepped_at: float = 0
    yielded_at: float = 0  # it last stepped or waited for a peer
    heard_at: float = 0
    stopped_at: float | None = None

    def hear(self, kind: str, values: list[Any], now: float) -> bool:
        """Take in a report. Returns whether the supervisor should learn of it at once."""
        self.heard_at = now
        match kind, values:
            case "beat", [True]:
                self.yielded_at = now
            case "step", [step, quorum]:
                self.stepped_at = self.yielded_at = now
                self.quorum = quorum
                self.step = self.step if step is None else step
                if self.first_step is None and step is not None:
                    self.first_step, self.first_step_at = step, now
                    return True
            case "error", [text]:
                self.error, self.failed_at = text, now
            case "port", [port]:
                self.port = port
            case "torch", []:
                self.uses_torch = True
        return kind not in ("beat", "step")

    def state(self, pid: int, exit_code: int | None, tail: str, now: float) -> ProcState:
        return ProcState(
            pid=pid,
            exit_code=exit_code,
            error=self.error,
            failed_for=None if self.failed_at is None else now - self.failed_at,
            tail=tail,
            port=self.port,
            uses_torch=self.uses_torch,
            step=self.step,
            first_step=self.first_step,
            first_step_ago=now - self.first_step_at,
            quorum=self.quorum,
            idle_for=now - self.stepped_at,
            busy_for=now - self.yielded_at,
            silent_for=now - self.heard_at,
            stopped_for=0 if self.stopped_at is None else now - self.stopped_at,
        )
