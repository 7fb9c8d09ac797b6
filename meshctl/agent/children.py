"""Starting child processes and learning of their ends."""

import asyncio
import atexit
import contextlib
import gc
import os
import signal
import socket
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from meshctl import files, system, worker
from meshctl.errors import MeshError

_MAX_UNCLAIMED = 1024
_HANDLED = (signal.SIGCHLD, signal.SIGTERM)
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ, *system.USER_SIGNALS)  # by Python, and by us
_STDIN = 0
_STANDARD_STREAMS = (_STDIN, worker.STDOUT, worker.STDERR)
_MAX_COMPLAINT = 8192
_COULD_NOT_START = 127


class Children:
    """Reaps every child, adopted ones too. Nothing else in the agent may wait for a process."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, asyncio.Future[int]] = {}
        self._unclaimed: dict[int, int] = {}  # a forked worker can end before we learn its pid
        self._spared_groups: set[int] = set()
        system.adopt_orphans()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    async def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: int | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        pass_fds: Sequence[int] = (),
        mark: int | None = None,
    ) -> tuple[int, asyncio.Future[int]]:
        """Start a process in a session of its own. Returns its pid and its future exit code.

        Only the child touches `cwd` and the program, so a stalled disk holds up this call alone.
        If it is cancelled, the child is killed. `mark` is for `system.mark`.
        """
        # Not `subprocess`. On the loop it would block. In a thread, a stuck child could not be
        # killed and would hold all our sockets open, and PR_SET_PDEATHSIG would follow the thread.
        streams = {_STDIN: stdin, worker.STDOUT: stdout, worker.STDERR: stderr}
        given = {number: fd for number, fd in streams.items() if fd is not None}
        ours, theirs = socket.socketpair()

        def execute() -> None:
            if mark is not None:
                system.mark(mark)
            _arrange_descriptors(given, pass_fds)
            for number in _IGNORED:
                signal.signal(number, signal.SIG_DFL)
            _enter(cwd, theirs)
            with _complaining(theirs, argv[0] if argv else "an empty command"):
                os.execvpe(argv[0], list(argv), {**os.environ, **(env or {})})

        with ours:
            with theirs:
                keep = [theirs.fileno(), *given.values(), *pass_fds]
                pid, ended = self.fork("meshctl-start", execute, keep, new_session=True)
            return await _started(pid, ended, ours)

    async def fork_in(
        self, cwd: str, name: str, work: Callable[[], object], keep: Collection[int]
    ) -> tuple[int, asyncio.Future[int]]:
        """`fork`, in a folder. It waits, fails and is cancelled as `start` does."""
        ours, theirs = socket.socketpair()

        def enter_and_work() -> None:
            with theirs:
                _enter(cwd, theirs)
            work()

        with ours:
            with theirs:
                pid, ended = self.fork(name, enter_and_work, [theirs.fileno(), *keep])
            return await _started(pid, ended, ours)

    def fork(
        self,
        name: str,
        work: Callable[[], object],
        keep: Collection[int],
        *,
        new_session: bool = False,
    ) -> tuple[int, asyncio.Future[int]]:
        """Like `start`, but call `work` in a copy of this process, which has its imports made.

        The copy shows as `name` in top. Of our descriptors it keeps the standard ones and `keep`.
        """
        # Until the copy has dropped our handlers, a signal to it would wake our own loop.
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        try:
            pid = os.fork()
            if pid == 0:
                _run_as_child(name, work, keep, new_session)
        except OSError as error:
            raise MeshError(f"could not start {name}: {error.strerror}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
        if not new_session:  # setsid fails in a process that already leads a group
            with contextlib.suppress(OSError):  # the child does this too, and may be first
                os.setpgid(pid, pid)
        return self._own(pid)

    def spare_group(self, pid: int) -> None:
        """When this child ends, leave the killing of its process group to the caller."""
        if pid in self._waiting:
            self._spared_groups.add(pid)

    def _own(self, pid: int) -> tuple[int, asyncio.Future[int]]:
        self._unclaimed.pop(pid, None)  # that was an earlier process with this id
        return pid, self.exit_of(pid)

    def exit_of(self, pid: int) -> asyncio.Future[int]:
        ended = self._loop.create_future()
        if pid in self._unclaimed and not Path(f"/proc/{pid}").exists():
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
                if pid not in self._spared_groups:
                    system.signal_group(pid, signal.SIGKILL)  # its children go with it
                self._spared_groups.discard(pid)
                if not ended.done():
                    ended.set_result(code)
            else:
                self._unclaimed[pid] = code
                if len(self._unclaimed) > _MAX_UNCLAIMED:
                    del self._unclaimed[next(iter(self._unclaimed))]


async def _started(
    pid: int, ended: asyncio.Future[int], channel: socket.socket
) -> tuple[int, asyncio.Future[int]]:
    """The child closes its end of `channel` once it has started, or says why it cannot."""
    channel.setblocking(False)
    try:
        complaint = await asyncio.get_running_loop().sock_recv(channel, _MAX_COMPLAINT)
    except asyncio.CancelledError:
        if not ended.done():
            os.kill(pid, signal.SIGKILL)
        raise
    if complaint:
        raise MeshError(f"could not start: {complaint.decode(errors='replace')}")
    return pid, ended


@contextlib.contextmanager
def _complaining(channel: socket.socket, subject: str) -> Iterator[None]:
    """In a child: tell the agent of an error, and end."""
    try:
        yield
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else error
        try:
            channel.send(f"{subject}: {reason}".encode(errors="backslashreplace"))
        finally:
            os._exit(_COULD_NOT_START)


def _enter(cwd: str | None, channel: socket.socket) -> None:
    if cwd is not None:
        with _complaining(channel, cwd):
            os.chdir(cwd)


def _arrange_descriptors(streams: Mapping[int, int], pass_fds: Sequence[int]) -> None:
    if _STDIN not in streams:
        os.dup2(os.open(os.devnull, os.O_RDWR), _STDIN)
    for number, fd in streams.items():
        os.dup2(fd, number)
    for fd in pass_fds:
        os.set_inheritable(fd, True)


def _run_as_child(
    name: str, work: Callable[[], object], keep: Collection[int], new_session: bool
) -> NoReturn:
    """It must never return into the agent's code, so it ends as the interpreter would, by hand."""
    code = 1
    try:
        gc.freeze()  # a collected socket would close a number that has been reused
        if new_session:
            os.setsid()
        else:
            os.setpgid(0, 0)
        with contextlib.suppress(OSError):  # the name is only a courtesy
            system.name_process(name)
        signal.set_wakeup_fd(-1)
        for number in _HANDLED:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
        for fd in {*map(int, files.names(Path("/proc/self/fd")))} - {*_STANDARD_STREAMS, *keep}:
            with contextlib.suppress(OSError):  # one was the listing's own
                os.close(fd)
        work()
        code = 0
    except SystemExit as leaving:
        code = worker.exit_status(leaving)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
        finally:
            os._exit(code)
