"""From a plan to a run whose jobs are queued."""

import importlib.util
import sys
from collections.abc import Mapping

from meshctl import runfolder
from meshctl.allocators import hostlist
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError, ConfigError
from meshctl.journal import events as ev
from meshctl.journal.file import Journal
from meshctl.mesh import allocation
from meshctl.mesh.lease import Lease
from meshctl.mesh.tracker import Tracker, stopped
from meshctl.runfolder import RunFolder


def submit(plan: Plan, *, detach: bool, attachments: Mapping[str, bytes] | None = None) -> Tracker:
    """Make the run's folder and submit its jobs. Whatever goes wrong, no job is left behind."""
    trains = plan.config.trainer and not plan.check_only
    if trains and plan.config.lighthouse and not importlib.util.find_spec("torchft"):
        raise ConfigError(
            f"replicas need torchft's lighthouse, which {sys.executable} lacks; "
            "install meshctl with its `train` extra"
        )
    folder = RunFolder.create(plan)
    for name, data in (attachments or {}).items():
        (folder.path / name).write_bytes(data)
    journal = Journal(folder.journal)
    journal.append(ev.Created(plan.config.name))
    tracker = Tracker(folder, Lease(folder.lease))
    try:
        if avoided := allocation.hosts_to_avoid(plan, runfolder.home()):
            message = f"avoiding {hostlist.fold(avoided)}, which failed in earlier runs"
            journal.append(ev.Notice(f"{message}; see `meshctl hosts`"))
        for request in allocation.requests(plan, plan.job_sizes, exclude=avoided):
            journal.append(ev.JobSubmitted(tracker.allocator.submit(request), request.hosts))
        journal.append(ev.Queued())
    except BaseException as error:
        refusal = ev.Ending("failed", AllocationError.exit_code, str(error))
        tracker.stop(refusal if isinstance(error, Exception) else stopped("interrupted"))
        raise
    if detach:
        tracker.detach()
    return tracker
