"""From a plan to the jobs that bring its hosts up."""

import importlib.util
import logging
import shlex
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from meshctl import containers
from meshctl.allocators import Allocator, JobRequest, Submission
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate
from meshctl.store import history

log = logging.getLogger(__name__)


def host_script(plan: Plan, agent_module: str) -> str:
    """The bash that each host runs, in the run folder: the user's `setup`, then the agent."""
    lines = [
        "export MESHCTL_RUN_DIR=$PWD",
        ': >"hosts/$MESHCTL_JOB.$MESHCTL_HOST.begun"',
        'exec >>"logs/agent.$MESHCTL_HOST.log" 2>&1',
        """meshctl_log() { TZ=UTC printf '%(%FT%T)T.000Z %s\\n' -1 "$*"; }""",
        f"cd {shlex.quote(plan.workdir)} || exit",
    ]
    if plan.config.setup:
        lines.append("before=$(command -v python python3)")
    for number, command in enumerate(plan.config.setup, 1):
        lines.append(f'meshctl_log "INFO setup: command {number} starts"')
        lines.append(f'{{ {command}\n}} || {{ echo "setup command {number} failed"; exit 1; }}')
    if plan.config.setup:
        lines.append("set +eu")  # setup may have turned these on
    if plan.config.container:
        lines.append(containers.entering(plan))
    else:
        lines += ["unset MESHCTL_ENTER MESHCTL_HOLDER", *_choosing_python(plan)]
    # Unbuffered, for the sake of the actor processes that it forks.
    return "\n".join([*lines, f"exec {shlex.quote(sys.executable)} -u -P -m {agent_module}"])


def _choosing_python(plan: Plan) -> list[str]:
    """Workers get meshctl's own interpreter, unless the user's environment has chosen another."""
    # A job that the supervisor submits inherits what `setup` did for it, and so sees no change.
    reasons = ["$MESHCTL_USER_PYTHON"]
    if plan.config.setup:
        reasons.append('$(command -v python python3) != "$before"')
    if plan.config.setup or plan.has_no_file:
        reasons.append('$found == "${VIRTUAL_ENV:-none}"/*')
        reasons.append('($found == "${CONDA_PREFIX:-none}"/* && $CONDA_DEFAULT_ENV != base)')
    if plan.has_no_file:
        has_torch = (
            """$("$found" -c 'import importlib.util as u; print(u.find_spec("torch") or "")')"""
        )
        reasons.append(has_torch if importlib.util.find_spec("torch") else "$found")
    if len(reasons) == 1:
        return ["unset MESHCTL_USER_PYTHON"]
    ours = shlex.quote(str(Path(sys.executable).parent))
    return [
        "found=$(command -v python || command -v python3)",
        f"if [[ $found && ! ${{found%/*}} -ef {ours} ]] && [[ {' || '.join(reasons)} ]]; then",
        "    export MESHCTL_USER_PYTHON=$found",
        "else unset MESHCTL_USER_PYTHON; fi",
    ]


def submissions(
    plan: Plan,
    allocator: Allocator,
    agent_module: str,
    sizes: Sequence[int],
    *,
    earlier_hosts: int = 0,
    exclude: Sequence[str] = (),
) -> list[Submission]:
    """A job of each size. `earlier_hosts` is how many hosts the run has asked for before."""
    script, prepared = host_script(plan, agent_module), []
    for size in sizes:
        is_later = earlier_hosts >= plan.hosts
        request = JobRequest(
            plan.config.name, size, script, earlier_hosts, tuple(exclude), is_later
        )
        prepared.append(allocator.prepare(request))
        earlier_hosts += size
    return prepared


def hosts_to_avoid(
    plan: Plan, allocator: Allocator, home: Path, needed: int, besides: Collection[str] = ()
) -> list[str]:
    """Repeat offenders that the cluster can do without, when `besides` are excluded already.

    A check alone avoids nobody.
    """
    if plan.check_only or not plan.can_grow:
        return []
    offenders = history.repeat_offenders(history.offences(home))
    if offenders:
        with tolerate(log, "tell which hosts can be avoided", AllocationError):
            available = set(allocator.candidates()).difference(besides)
            return history.to_avoid(offenders, available, needed)
    return []
