"""The supervisor's dealings with the scheduler."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from meshctl import provision
from meshctl.allocators import JobStatus
from meshctl.errors import AllocationError
from meshctl.store import events as ev
from meshctl.store.state import Job
from meshctl.supervisor import policy
from meshctl.supervisor.context import Ledger

_POLL_SECONDS = 30
_MIN_POLL_SECONDS = 0.5
_DEADLINE_SLACK = 30  # an end time that moves by less is rounding


class Jobs:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._hurry = asyncio.Event()
        self._turn = asyncio.Lock()
        self._switches: dict[str, str] | None = None
        self._hopeless: set[str] = set()

    def hurry(self) -> None:
        """Something suggests that a job has changed."""
        self._hurry.set()

    async def watch(self) -> None:
        await self.cancel_released()  # the last supervisor may have gone before it could
        pause = _MIN_POLL_SECONDS
        while True:
            self._hurry.clear()
            await self.refresh()
            await asyncio.sleep(_MIN_POLL_SECONDS)
            try:
                await asyncio.wait_for(self._hurry.wait(), pause)
                pause = _MIN_POLL_SECONDS
            except TimeoutError:
                pause = min(2 * pause, _POLL_SECONDS)

    async def refresh(self) -> bool:
        """Returns whether the scheduler answered."""
        ledger = self._ledger
        async with self._turn:
            jobs = [job for job in ledger.state.jobs.values() if job.live]
            try:
                found = await asyncio.to_thread(ledger.allocator.status, [job.id for job in jobs])
            except AllocationError:  # the controller is away, which ends no job
                return False
            if self._switches is None:
                self._switches = await asyncio.to_thread(ledger.allocator.switches)
            for job in jobs:
                if job.live:
                    await self._note(job, found[job.id])
        return True

    async def _note(self, job: Job, seen: JobStatus) -> None:
        record = self._ledger.record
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
            record(ev.JobEnded(job.id, seen.state))
        elif seen.hopeless and job.id in self._hopeless:  # once may be a stale reason
            record(ev.HostsRefused(f"job {job.id} can never start: SLURM says {seen.reason}"))
            record(ev.JobReleased(job.id))
            await self.cancel([job.id])
        elif seen.hopeless:
            self._hopeless.add(job.id)

    async def grow(self) -> None:
        state = self._ledger.state
        # A user's scancel looks like lost hosts until SLURM is asked. Its SIGTERM reaches every
        # process of the job, so it can also kill the squeue that asks.
        if not await self.refresh():
            await self.refresh()
        in_use = [
            host.name
            for host in state.hosts.values()
            if state.jobs[host.job].live or host.health == "excluded"
        ]
        wanted = not (policy.cancelled_job(state) or state.ending)
        await self._submit(policy.shortfall(state) if wanted else [], in_use)

    async def renew(self) -> None:
        await self._submit(self._ledger.plan.job_sizes, [])

    async def cancel_released(self) -> None:
        jobs = self._ledger.state.jobs.values()
        await self.cancel([job.id for job in jobs if job.released and job.phase != "ended"])

    async def _submit(self, sizes: Sequence[int], exclude: Sequence[str]) -> None:
        ledger = self._ledger
        earlier = sum(job.size for job in ledger.state.jobs.values())
        try:
            for request in provision.requests(ledger.plan, sizes, earlier, exclude):
                job = await asyncio.to_thread(ledger.allocator.submit, request)
                ledger.record(ev.JobSubmitted(job, request.hosts))
                ledger.flush()
            ledger.record(ev.Queued())
        except AllocationError as error:
            ledger.record(ev.HostsRefused(str(error)))
        ledger.flush()
        self.hurry()

    async def cancel(self, jobs: Sequence[str]) -> None:
        with contextlib.suppress(AllocationError):  # `down` and the run's end try again
            await asyncio.to_thread(self._ledger.allocator.cancel, jobs)
