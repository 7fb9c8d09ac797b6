"""Starting child processes and learning of their ends."""

import asyncio
import atexit
import contextlib
import gc
import os
import signal
import subprocess
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from meshctl import files, system
from meshctl.errors import MeshError

_MAX_UNCLAIMED = 1024
_HANDLED = (signal.SIGCHLD, signal.SIGTERM)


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
        return self._own(process.pid)

    def fork(
        self, name: str, work: Callable[[], object], keep: Collection[int]
    ) -> tuple[int, asyncio.Future[int]]:
        """Like `start`, but call `work` in a copy of this process, which has its imports made.

        The copy shows as `name` in top. Of our descriptors it keeps the standard ones and `keep`.
        """
        # Until the copy has dropped our handlers, a signal to it would wake our own loop.
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        try:
            pid = os.fork()
            if pid == 0:
                _run_as_child(name, work, keep)
        except OSError as error:
            raise MeshError(f"could not start {name}: {error.strerror}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
        with contextlib.suppress(OSError):  # it does this too, and may be first
            os.setpgid(pid, pid)
        return self._own(pid)

    def _own(self, pid: int) -> tuple[int, asyncio.Future[int]]:
        self._unclaimed.pop(pid, None)  # that was an earlier process with this id
        return pid, self.exit_of(pid)

    def exit_of(self, pid: int) -> asyncio.Future[int]:
        ended = self._loop.create_future()
        if pid in self._unclaimed and not psutil.pid_exists(pid):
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
            ended = self._waiting.pop(pid, None)
            if ended is not None:
                system.signal_group(pid, signal.SIGKILL)  # its children go with it
                if not ended.done():
                    ended.set_result(code)
            else:
                self._unclaimed[pid] = code
                if len(self._unclaimed) > _MAX_UNCLAIMED:
                    del self._unclaimed[next(iter(self._unclaimed))]


def _run_as_child(name: str, work: Callable[[], object], keep: Collection[int]) -> NoReturn:
    """It must never return into the agent's code, so it ends as the interpreter would, by hand."""
    code = 1
    try:
        gc.freeze()  # a collected socket would close a number that has been reused
        os.setpgid(0, 0)
        with contextlib.suppress(OSError):  # the name is only a courtesy
            system.name_process(name)
        signal.set_wakeup_fd(-1)
        for number in _HANDLED:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
        for fd in {*map(int, files.names(Path("/proc/self/fd")))} - {0, 1, 2, *keep}:
            with contextlib.suppress(OSError):  # one was the listing's own
                os.close(fd)
        work()
        code = 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
        finally:
            os._exit(code)
