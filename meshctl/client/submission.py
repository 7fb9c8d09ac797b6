"""From a plan to a run whose jobs are queued."""

import importlib.util
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from meshctl import hostlist, process_log, provision
from meshctl.allocators import Submission
from meshctl.allocators.registry import allocator_for
from meshctl.client.control import AGENT, RunControl
from meshctl.client.lease import Lease
from meshctl.code import snapshot, tree
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError, ConfigError
from meshctl.store import events as ev
from meshctl.store import runfolder
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)


class FirstJobs(NamedTuple):
    submissions: list[Submission]
    notices: list[str]


def prepare(plan: Plan, folder: Path) -> FirstJobs:
    """The jobs that start a run. `up --dry-run` prints them, and `submit` sends them."""
    allocator = allocator_for(plan, folder)
    notices = [*plan.notices, *allocator.warnings()]
    if avoided := provision.hosts_to_avoid(plan, allocator, runfolder.home(), plan.hosts):
        hosts = hostlist.fold(avoided)
        notices.append(f"avoiding {hosts}, which failed in earlier runs; see `meshctl hosts`")
    jobs = provision.submissions(plan, allocator, AGENT, plan.job_sizes, exclude=avoided)
    return FirstJobs(jobs, notices)


def submit(
    plan: Plan,
    *,
    detach: bool,
    attachments: Mapping[str, bytes] | None = None,
    keep_log: bool = False,
) -> RunControl:
    """Make the run's folder and submit its jobs. Whatever goes wrong, no job is left behind.

    With `keep_log`, this process logs to the run's folder from now on.
    """
    trains = plan.config.trainer and not plan.check_only
    may_bring_torchft = plan.config.setup or plan.config.container or plan.has_no_file
    if (
        trains
        and plan.config.lighthouse
        and not may_bring_torchft
        and not importlib.util.find_spec("torchft")
    ):
        raise ConfigError(
            f"replicas need torchft's lighthouse, which {sys.executable} lacks; "
            "install meshctl with its `train` extra"
        )
    folder = _make_folder(with_its_code(plan))
    if keep_log:
        process_log.start(folder.log("client"))
    try:
        for name, data in (attachments or {}).items():
            (folder.path / name).write_bytes(data)
        control = RunControl(folder, Lease(folder, on_one_machine=plan.on_one_machine).give_up)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder.path}: {error.strerror}") from None
    control.journal.append(ev.Created(plan.config.name))
    try:
        _send(control)
    except BaseException as error:
        refusal = ev.Ending("failed", AllocationError.exit_code, str(error))
        control.stop(refusal if isinstance(error, Exception) else ev.stopped("interrupted"))
        raise
    if detach:
        control.detach()
    return control


def with_its_code(plan: Plan) -> Plan:
    if not plan.config.trainer or plan.check_only:
        return plan
    root = tree.root_of(plan.workdir)
    return replace(plan, code_root=str(root), commit=tree.commit_of(root))


def _make_folder(plan: Plan) -> RunFolder:
    trainer = plan.config.trainer
    if not (plan.code_root and trainer and trainer.snapshot):
        return RunFolder.create(plan)
    root = Path(plan.code_root)
    entries = snapshot.survey(root, skipped=[runfolder.home()])

    def freeze(folder: RunFolder) -> Plan:
        snapshot.take(root, entries, folder.code)
        command = snapshot.redirect(trainer.command, plan.workdir, root, folder.code)
        return replace(plan, frozen_command=tuple(command))

    return RunFolder.create(plan, freeze)


def _send(control: RunControl) -> None:
    view, journal = control.view, control.journal
    submissions, notices = prepare(view.plan, view.folder.path)
    for notice in notices:
        journal.append(ev.Notice(notice))
    for submission in submissions:
        job = view.allocator.submit(submission)
        log.info("submitted job %s for %d hosts, with %s", job, submission.size, sys.executable)
        journal.append(ev.JobSubmitted(job, submission.size))
    journal.append(ev.Queued())
