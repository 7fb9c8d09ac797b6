"""Starting child processes and learning of their ends."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from meshctl import system
from meshctl.errors import MeshError

_MAX_UNCLAIMED = 1024


class Children:
    """Reaps every child, adopted ones too. Nothing else in the agent may wait for a process."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, asyncio.Future[int]] = {}
        self._unclaimed: dict[int, int] = {}  # a forked worker can end before we learn its pid
        system.adopt_orphans()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> tuple[int, asyncio.Future[int]]:
        """Start a process in a session of its own. Returns its pid and its future exit code."""
        try:
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise MeshError(f"could not start: {error.filename}: {error.strerror}") from None
        process.returncode = 0  # keeps subprocess from reaping it behind our back
        self._unclaimed.pop(process.pid, None)
        return process.pid, self.exit_of(process.pid)

    def exit_of(self, pid: int) -> asyncio.Future[int]:
        ended = self._loop.create_future()
        if pid in self._unclaimed and system.process_state(pid) is None:
            ended.set_result(self._unclaimed.pop(pid))
        else:
            self._waiting[pid] = ended
        return ended

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            code = os.waitstatus_to_exitcode(status)
            if (ended := self._waiting.pop(pid, None)) is not None:
                system.signal_group(pid, signal.SIGKILL)  # its children go with it
                if not ended.done():
                    ended.set_result(code)
            else:
                self._unclaimed[pid] = code
                if len(self._unclaimed) > _MAX_UNCLAIMED:
                    del self._unclaimed[next(iter(self._unclaimed))]
