"""From a plan to a run whose jobs are queued."""

import importlib.util
import sys
from collections.abc import Mapping

from meshctl import hostlist, provision
from meshctl.client.lease import Lease
from meshctl.client.tracker import Tracker, stopped
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError, ConfigError
from meshctl.store import events as ev
from meshctl.store import runfolder
from meshctl.store.journal import Journal
from meshctl.store.runfolder import RunFolder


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
        if avoided := provision.hosts_to_avoid(plan, runfolder.home()):
            message = f"avoiding {hostlist.fold(avoided)}, which failed in earlier runs"
            journal.append(ev.Notice(f"{message}; see `meshctl hosts`"))
        for request in provision.requests(plan, plan.job_sizes, exclude=avoided):
            journal.append(ev.JobSubmitted(tracker.allocator.submit(request), request.hosts))
        journal.append(ev.Queued())
    except BaseException as error:
        refusal = ev.Ending("failed", AllocationError.exit_code, str(error))
        tracker.stop(refusal if isinstance(error, Exception) else stopped("interrupted"))
        raise
    if detach:
        tracker.detach()
    return tracker
