"""The supervisor's dealings with the scheduler."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence

from meshctl import provision, variables
from meshctl.allocators import JobStatus
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate
from meshctl.store import events as ev
from meshctl.store.records import Job
from meshctl.supervisor import policy
from meshctl.supervisor.context import Context

log = logging.getLogger(__name__)
_POLL_SECONDS = 30
_MIN_POLL_SECONDS = 0.5
_DEADLINE_SLACK = 30  # an end time that moves by less is rounding


class Scheduler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()
        self._switches: dict[str, str] | None = None
        self._hopeless: set[str] = set()

    def ask_soon(self) -> None:
        """Something suggests that a job has changed."""
        self._news.set()

    async def watch(self) -> None:
        await self.cancel_released()  # the last supervisor may have gone before it could
        pause = _MIN_POLL_SECONDS
        while True:
            self._news.clear()
            await self.refresh()
            await asyncio.sleep(_MIN_POLL_SECONDS)
            try:
                await asyncio.wait_for(self._news.wait(), pause)
                pause = _MIN_POLL_SECONDS
            except TimeoutError:
                pause = min(2 * pause, _POLL_SECONDS)

    async def refresh(self) -> None:
        context = self._context
        async with self._turn:
            jobs = [job for job in context.state.jobs.values() if job.live]
            try:
                found = await asyncio.to_thread(context.allocator.status, [job.id for job in jobs])
            except AllocationError as error:  # the controller is away, which ends no job
                log.warning("the scheduler gave no answer: %s", error)
                return
            if self._switches is None:
                self._switches = await asyncio.to_thread(context.allocator.switches)
            for job in jobs:
                if job.live:
                    await self._note(job, found[job.id])

    async def _note(self, job: Job, seen: JobStatus) -> None:
        record = self._context.record
        if seen.phase == "running" and job.phase == "pending":
            known = self._switches or {}
            record(
                ev.JobStarted(
                    job.id, list(seen.hosts), {h: known[h] for h in seen.hosts if h in known}
                )
            )
        if seen.phase == "running":
            ends_at = None if seen.seconds_left is None else round(time.time() + seen.seconds_left)
            if abs((ends_at or 0) - (job.ends_at or 0)) > _DEADLINE_SLACK:
                record(ev.JobDeadline(job.id, ends_at))
        elif seen.phase == "ended":
            if job.phase == "pending":
                record(ev.HostsRefused(f"job {job.id} ended ({seen.state}) before it was used"))
            record(ev.JobEnded(job.id, seen.state, seen.end))
        elif seen.hopeless and job.id in self._hopeless:  # once may be a stale reason
            record(ev.HostsRefused(f"job {job.id} can never start: SLURM says {seen.reason}"))
            record(ev.JobReleased(job.id))
            await self.cancel([job.id])
        elif seen.hopeless:
            self._hopeless.add(job.id)

    async def grow(self) -> None:
        state = self._context.state
        await self.refresh()  # a user's scancel looks like lost hosts until the scheduler is asked
        in_use = [
            host.name
            for host in state.hosts.values()
            if state.jobs[host.job].live or host.health == "excluded"
        ]
        wanted = not (policy.cancelled_job(state) or state.ending)
        await self._submit(policy.shortfall(state) if wanted else [], in_use)

    async def renew(self) -> None:
        await self._submit(self._context.plan.job_sizes, [])

    async def cancel_released(self) -> None:
        jobs = self._context.state.jobs.values()
        await self.cancel([job.id for job in jobs if job.released and job.phase != "ended"])

    async def _submit(self, sizes: Sequence[int], exclude: Sequence[str]) -> None:
        context = self._context
        earlier = sum(job.size for job in context.state.jobs.values())
        try:
            submissions = await asyncio.to_thread(
                provision.submissions,
                context.plan,
                context.allocator,
                os.environ[variables.AGENT],
                sizes,
                earlier_hosts=earlier,
                exclude=exclude,
            )
            for submission in submissions:
                job = await asyncio.to_thread(context.allocator.submit, submission)
                context.record(ev.JobSubmitted(job, submission.size))
                context.flush()
            context.record(ev.Queued())
        except AllocationError as error:
            context.record(ev.HostsRefused(str(error)))
        context.flush()
        self.ask_soon()

    async def cancel(self, jobs: Sequence[str]) -> None:
        # `down` and the run's end try again.
        with tolerate(log, f"cancel job {', '.join(jobs)}", AllocationError):
            await asyncio.to_thread(self._context.allocator.cancel, jobs)
