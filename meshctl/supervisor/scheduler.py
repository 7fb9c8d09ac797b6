"""The supervisor's dealings with the scheduler.

Each call has a thread of its own, and its failure changes nothing: the controller or the disk may
be away, which ends no job.
"""

import asyncio
import logging
import os
import time
from collections.abc import Sequence

from meshctl import future, provision, variables
from meshctl.allocators import JobStatus, Submission
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate
from meshctl.store import events as ev
from meshctl.store.records import Job
from meshctl.supervisor import policy
from meshctl.supervisor.context import Context
from meshctl.supervisor.policy.roster import Gone

log = logging.getLogger(__name__)
_POLL_SECONDS = 30
_MIN_POLL_SECONDS = 0.5
_DEADLINE_SLACK = 30  # an end time that moves by less is rounding
_ENDING_POLL_SECONDS = 0.1
_RETRY_SECONDS = 2  # while a submission waits for the scheduler's word
_UNREAD_SECONDS = 120  # that it waits to learn whether a closing job was cancelled
_FAILURES = (AllocationError, OSError)


class Scheduler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._taken_out: set[str] = set()
        self._cancelled: set[str] = set()
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()
        self._switches: dict[str, str] | None = None
        self._hopeless: set[str] = set()
        self._closing: dict[str, float] = {}  # jobs whose end is yet to be read, and since when
        self._closed: set[str] = set()  # jobs of whose end no more can be read
        self._uncancelled: set[str] = set()
        self._may_lack_jobs = context.epoch > 1  # ones that were submitted, but not recorded

    @property
    def gone(self) -> Gone:
        return Gone(self._taken_out, self._cancelled)

    def ask_soon(self) -> None:
        """Something suggests that a job has changed."""
        self._news.set()

    async def watch(self) -> None:
        self._context.spawn(self.cancel_released())  # the last supervisor may not have got to it
        pause = _MIN_POLL_SECONDS
        while True:
            self._news.clear()
            if await self.refresh() and self._uncancelled:
                await self.cancel(sorted(self._uncancelled))
            await asyncio.sleep(_MIN_POLL_SECONDS)
            try:
                await asyncio.wait_for(self._news.wait(), pause)
                pause = _MIN_POLL_SECONDS
            except TimeoutError:
                pause = min(2 * pause, _RETRY_SECONDS if self._awaits_an_end() else _POLL_SECONDS)

    async def refresh(self) -> bool:
        """Record what has become of the jobs. False if the scheduler gave no answer."""
        async with self._turn:
            try:
                # A replaced supervisor can still submit one.
                has_rivals = self._context.epoch > 1 and not self._context.state.submitting
                if self._may_lack_jobs or has_rivals:
                    await self._adopt()
                await self._read_jobs()
            except _FAILURES as error:
                log.warning("the scheduler gave no answer: %s", error)
                return False
            return True

    async def _adopt(self) -> None:
        context = self._context
        found = await future.in_thread(context.allocator.jobs)
        for job, size in found.items():
            if job in context.state.jobs:
                continue
            log.info("found job %s, which was submitted but not recorded", job)
            if size:
                context.record(ev.JobSubmitted(job, size))
            else:
                self._uncancelled.add(job)
        self._may_lack_jobs = False

    async def _read_jobs(self) -> None:
        context, state = self._context, self._context.state
        jobs = [job for job in state.jobs.values() if self._is_open(job)]
        found = await future.in_thread(context.allocator.status, [job.id for job in jobs])
        starting = any(job.phase == "pending" and found[job.id].phase == "running" for job in jobs)
        if starting and self._switches is None:
            self._switches = await future.in_thread(context.allocator.switches)
        for job in jobs:
            if self._is_open(job):
                self._note(job, found[job.id])
        kept = {job: set(seen.hosts) for job, seen in found.items() if seen.phase == "running"}
        self._taken_out = {
            host.name
            for host in state.hosts.values()
            if kept.get(host.job) and host.name not in kept[host.job]
        }

    def _is_open(self, job: Job) -> bool:
        """Whether there is more to learn about it."""
        unread = job.end == "unknown" and not job.released and job.id not in self._closed
        return job.live or unread

    def _note(self, job: Job, seen: JobStatus) -> None:
        record = self._context.record
        if seen.phase == "ended":
            self._note_end(job, seen)
            return
        if job.phase == "ended":
            return
        if seen.phase == "running" and job.phase == "pending":
            known = self._switches or {}
            switches = {host: known[host] for host in seen.hosts if host in known}
            began = 0 if seen.seconds_used is None else round(time.time() - seen.seconds_used, 3)
            record(ev.JobStarted(job.id, list(seen.hosts), switches, max(began, job.submitted_at)))
        if seen.phase == "running":
            ends_at = None if seen.seconds_left is None else round(time.time() + seen.seconds_left)
            if abs((ends_at or 0) - (job.ends_at or 0)) > _DEADLINE_SLACK:
                record(ev.JobDeadline(job.id, ends_at))
        elif seen.hopeless and job.id in self._hopeless:  # once may be a stale reason
            record(ev.HostsRefused(f"job {job.id} can never start: SLURM says {seen.reason}"))
            record(ev.JobReleased(job.id))
            self._context.spawn(self.cancel([job.id]))
        elif seen.hopeless:
            self._hopeless.add(job.id)
        else:
            self._hopeless.discard(job.id)

    def _note_end(self, job: Job, seen: JobStatus) -> None:
        """An end that cannot be read yet is recorded as unknown, and again once it can."""
        record = self._context.record
        if job.phase == "pending":
            record(ev.HostsRefused(f"job {job.id} ended ({seen.state}) before it was used"))
        if job.end != seen.end:
            record(ev.JobEnded(job.id, seen.state, seen.end))
        if seen.end == "unknown" and seen.closing:
            self._closing.setdefault(job.id, time.monotonic())
        else:
            self._closing.pop(job.id, None)
            self._closed.add(job.id)

    def _awaits_an_end(self) -> bool:
        return any(time.monotonic() - since < _UNREAD_SECONDS for since in self._closing.values())

    def _may_be_cancelled(self) -> bool:
        """Whether an end that is yet to be read could be the user's word to stop the run."""
        state = self._context.state
        others_run = any(job.live and job.started_at for job in state.jobs.values())
        return self._awaits_an_end() and not (state.plan.job_per_group and others_run)

    async def _know_the_jobs(self) -> bool:
        """Wait until the state has every job and its end. False if the run is to end instead."""
        state = self._context.state

        def has_disk() -> bool:
            """Without it a submission fails, which would pass for the scheduler's refusal."""
            witnesses = self._context.witnesses
            return witnesses.has_disk(time.monotonic())

        async def ask() -> None:
            # A user's scancel looks like lost hosts until the scheduler is asked.
            while not await self.refresh() or self._may_be_cancelled() or not has_disk():
                await asyncio.sleep(_RETRY_SECONDS)

        asking = self._context.spawn(ask())
        while not (asking.done() or state.ending):
            await asyncio.wait([asking], timeout=_ENDING_POLL_SECONDS)
        asking.cancel()
        return not (state.ending or policy.cancelled_job(state))

    async def grow(self) -> None:
        state = self._context.state
        wanted = await self._know_the_jobs()
        await self._submit(policy.shortfall(state) if wanted else [], policy.off_limits(state))

    async def renew(self) -> None:
        context = self._context
        await self.grow()
        own_job = context.state.jobs.get(context.job)
        if own_job and own_job.live:  # else this is the last thing that we do
            await self.cancel_released()

    async def cancel_released(self) -> None:
        jobs = self._context.state.jobs.values()
        await self.cancel([job.id for job in jobs if job.released and job.phase != "ended"])

    async def _submit(self, sizes: Sequence[int], exclude: Sequence[str]) -> None:
        context = self._context
        earlier = sum(job.size for job in context.state.jobs.values())

        def prepare() -> list[Submission]:
            agent, home = os.environ[variables.AGENT], context.folder.home
            offenders = provision.hosts_to_avoid(
                context.plan, context.allocator, home, sum(sizes), exclude
            )
            return provision.submissions(
                context.plan,
                context.allocator,
                agent,
                sizes,
                earlier_hosts=earlier,
                exclude=[*exclude, *offenders],
            )

        try:
            submissions = await future.in_thread(prepare) if sizes else []
            for submission in submissions:
                job = await future.in_thread(context.allocator.submit, submission)
                context.record(ev.JobSubmitted(job, submission.size))
                context.flush()
            context.record(ev.Queued())
        except _FAILURES as error:
            self._may_lack_jobs = True  # it can have failed after the job was queued
            context.record(ev.HostsRefused(str(error)))
        context.flush()
        self.ask_soon()

    async def cancel(self, jobs: Sequence[str]) -> None:
        """If this fails, `watch` tries again."""
        state = self._context.state
        if not state.ending and any(job.expiring for job in state.jobs.values() if job.id in jobs):
            await self._offer_freed_hosts()  # first, as the cancel may end this supervisor
        try:
            await future.in_thread(self._context.allocator.cancel, jobs)
        except _FAILURES as error:
            log.warning("could not cancel job %s: %s", ", ".join(jobs), error)
            self._uncancelled.update(jobs)
        else:
            self._uncancelled.difference_update(jobs)
            self._cancelled.update(jobs)

    async def _offer_freed_hosts(self) -> None:
        """Queued jobs were kept off the hosts that are now given up, and may find no others."""
        state, allocator = self._context.state, self._context.allocator
        queued = [job.id for job in state.jobs.values() if job.is_queued]
        for job in queued:
            with tolerate(log, f"let job {job} have the freed hosts", *_FAILURES):
                await future.in_thread(allocator.exclude_only, job, policy.off_limits(state))
