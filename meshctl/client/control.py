"""Acting on a run from outside. No other client code writes to a live run."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator

from meshctl import provision, wire
from meshctl.allocators import OtherClusterError
from meshctl.client import job_ends, release, requests, resubmission
from meshctl.client.view import RunView
from meshctl.errors import AllocationError, MeshError
from meshctl.notify import Notifier
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.store import events as ev
from meshctl.store import outcome
from meshctl.store.journal import JournalWriter
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

AGENT = "meshctl.agent"
_ASK_SECONDS = 5
_POLL_SECONDS = 0.05
_ORDERLY_STOP_SECONDS = 30
_SELF_RELEASE_SECONDS = 3  # jobs that complete by themselves read better in sacct
_DISK_SECONDS = 900  # for a disk to come back, when a run is to be left without an owner


class RunControl:
    """A view of a run, with the means to stop it and to resubmit its jobs.

    Only the run's owner, with whose process the run ends, passes `give_up_lease`. That takes the
    number of seconds for which to keep trying.
    """

    def __init__(
        self, folder: RunFolder, give_up_lease: Callable[[float], None] | None = None
    ) -> None:
        self.view = RunView(folder)
        self.journal = JournalWriter(folder.journal)
        self._give_up_lease = give_up_lease
        if give_up_lease:  # the owner must be able to call the supervisor while the disk is out
            wire.tls.preload(folder.key, folder.key.read_bytes())

    def follow(self) -> Iterator[list[ev.Event]]:
        """As the view does, but act for a run that has no supervisor to act for it."""
        for events in self.view.follow():
            self.journal.flush()  # whatever the disk refused earlier
            if failure := self.view.stuck():
                self.stop(failure)
            elif self.view.lost_jobs and self._give_up_lease:
                self._resubmit()
            self._record_end()
            yield events

    def stop(self, ending: ev.Ending) -> None:
        """End the run, and return once the scheduler agrees that its jobs are gone."""
        view = self.view
        if not self._give_up_lease:
            view.ask_scheduler()
            if isinstance(view.scheduler_error, OtherClusterError):
                raise release.go_there(view.folder, view.scheduler_error)
        log.info("stopping %s: %s", view.folder.id, ending.cause)
        with tolerate(log, "have the supervisor stop the run", MeshError, level=logging.INFO):
            has_vaults = view.refresh().has_vaults  # then an orderly end is worth a wait
            ask = requests.ask_with_failover if has_vaults else requests.ask
            ask(view, protocol.StopRun(ending.cause), _ASK_SECONDS)
            to_write = view.plan.config.recovery.checkpoint_time if has_vaults else 0
            deadline = time.monotonic() + _ORDERLY_STOP_SECONDS + to_write
            while not view.refresh().ended and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        release.mark_ended(view.folder)
        self.release()
        if not view.refresh(thorough=True).ended:
            view.presume_ended(view.state.ending or ending, time.time())
        self._record_end()
        self.detach()

    def pass_on_signals(self) -> None:
        """An sbatch script gets `--signal=B:USR1`, and hands it to us for the workers."""

        def pass_on(number: int) -> None:
            with tolerate(log, "pass a signal on to the workers", MeshError):
                requests.ask(
                    RunView(self.view.folder), protocol.SignalWorkers(number), _ASK_SECONDS
                )

        def handle(number: int, _frame: object) -> None:
            threading.Thread(target=pass_on, args=[number], daemon=True).start()

        for each in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(each, handle)

    def detach(self) -> None:
        if not self._give_up_lease:
            return
        self._give_up_lease(0 if self.view.state.ended else _DISK_SECONDS)
        self._give_up_lease = None

    def release(self) -> None:
        """Wait for the jobs of a run that is over to go, and cancel those that stay."""
        grace = _SELF_RELEASE_SECONDS if self.view.refresh().ended else 0
        release.release(self.view.folder, self.view.allocator, grace=grace)

    def _resubmit(self) -> None:
        view = self.view
        lost, view.lost_jobs = view.lost_jobs, {}
        if not (self.journal.is_behind or resubmission.is_under_way(view.state)):
            for event in list(resubmission.events(view.state, lost)):
                self.journal.append(event)
        if self.journal.is_behind:  # the scheduler's next answer brings us back here
            return
        earlier = sum(job.size for job in view.state.jobs.values())
        try:
            for submission in provision.submissions(
                view.plan, view.allocator, AGENT, view.plan.job_sizes, earlier_hosts=earlier
            ):
                job = view.allocator.submit(submission)
                log.info("submitted job %s in place of %s", job, ", ".join(lost))
                self.journal.append(ev.JobSubmitted(job, submission.size))
        except (AllocationError, OSError) as error:
            cause = f"{job_ends.in_words(lost)}, and no new job could be submitted: {error}"
            self.stop(ev.Ending("failed", AllocationError.exit_code, cause))
        else:
            self.journal.append(ev.Queued())

    def _record_end(self) -> None:
        ended, self.view.unrecorded_end = self.view.unrecorded_end, None
        if ended is None:
            return
        self.journal.append(ended)
        notifier = Notifier(self.view.plan, self.view.folder, complain=lambda _: None)
        notifier.tell(ended)  # no supervisor was left to do this
        notifier.finish()
        if self.journal.is_behind:
            with tolerate(log, "record the run's end", OSError):
                if outcome.read(self.view.folder) is None:
                    outcome.write(self.view.folder, ended)
