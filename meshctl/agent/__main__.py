"""The keeper: a small parent that outlives the agent, to kill whatever the agent leaves behind.

It also freezes the workers when their lease runs out.
A job's script starts it as `python -m meshctl.agent`, with `HostArgs` in the environment.
"""

import contextlib
import os
import signal
import sys
import time

from meshctl import system, variables
from meshctl.agent import fence

TYPE_CHECKING = False  # the keeper stays on every host, so it imports little until its end
if TYPE_CHECKING:
    import psutil

_SWEEP_SECONDS = 30


def _is_another_job(child: "psutil.Process") -> bool:
    """A local job that our supervisor submitted descends from us, but has its own keepers."""
    import psutil

    try:
        job = child.environ()[variables.JOB]
        return job != os.environ[variables.JOB] and child.cmdline()[-1].endswith(f"{job}.sh")
    except (psutil.Error, LookupError):
        return False


def _kill_descendants() -> None:
    """Kill our children in rounds, since each round's orphans become our children in turn."""
    import psutil

    deadline = time.monotonic() + _SWEEP_SECONDS
    while time.monotonic() < deadline:
        left = [child for child in psutil.Process().children() if not _is_another_job(child)]
        if not left:
            return
        for child in left:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                child.kill()
        psutil.wait_procs(left, timeout=1)


def _wait_for(agent: int) -> int:
    """Its exit code. Orphans that end meanwhile are reaped."""
    while True:
        pid, status = os.wait()
        if pid == agent:
            return os.waitstatus_to_exitcode(status)


def _log_death(code: int) -> None:
    import logging

    from meshctl import process_log

    process_log.start()
    logging.getLogger("meshctl.keeper").error("the agent %s", system.describe_exit(code))
    if code == -signal.SIGKILL:
        from meshctl.agent import memory_kills
        from meshctl.remote.arguments import HostArgs

        memory_kills.explain_the_agents_death(HostArgs.from_environment())


def main() -> int:
    system.ignore_user_signals()
    system.raise_limits()
    system.adopt_orphans()
    leases, to_keeper = os.pipe()
    agent = os.fork()
    if agent == 0:
        os.close(leases)
        os.set_blocking(to_keeper, False)
        system.die_with_parent(signal.SIGTERM)
        with system.lasting_imports():
            from meshctl.agent import server
        server.main(to_keeper)
    os.close(to_keeper)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(agent, signal.SIGTERM))
    fence.enforce(leases)
    code = _wait_for(agent)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _kill_descendants()
    if code < 0:  # killed by a signal; the agent logs any other end itself
        _log_death(code)
    return system.shell_status(code)


if __name__ == "__main__":
    sys.exit(main())
