"""The keeper: a small parent that outlives the agent, to kill whatever the agent leaves behind.

Usage: MESHCTL_RUN_DIR=... MESHCTL_JOB=... MESHCTL_HOST=... python -m meshctl.agent
"""

import contextlib
import os
import signal
import sys
import time

from meshctl import system, variables

_SWEEP_SECONDS = 30


def _sweep() -> None:
    """Kill every descendant. The orphans of those killed become our children in turn."""
    import psutil

    def is_ours(child: psutil.Process) -> bool:
        # A local job that our supervisor submitted descends from us, but has its own keepers.
        job = os.environ[variables.JOB]
        try:
            is_job = child.cmdline()[-1].endswith(f"{child.environ()['MESHCTL_JOB']}.sh")
            return not is_job or child.environ()[variables.JOB] == job
        except (psutil.Error, LookupError):
            return True

    deadline = time.monotonic() + _SWEEP_SECONDS
    while (
        left := list(filter(is_ours, psutil.Process().children()))
    ) and time.monotonic() < deadline:
        for child in left:
            with contextlib.suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(left, timeout=1)


def main() -> int:
    system.raise_limits()
    system.adopt_orphans()
    if (agent := os.fork()) == 0:
        system.die_with_parent(signal.SIGTERM)
        from meshctl.agent import server

        return server.main()
    signal.signal(signal.SIGTERM, lambda *_: os.kill(agent, signal.SIGTERM))
    while (ended := os.wait())[0] != agent:
        pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _sweep()
    return system.shell_status(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    sys.exit(main())
