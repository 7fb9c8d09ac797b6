"""The supervisor's dealings with the scheduler, on real local jobs."""

import asyncio
import math

from meshctl import variables
from meshctl.allocators import JobRequest
from meshctl.config.load import load
from meshctl.remote.arguments import HostArgs
from meshctl.store.runfolder import RunFolder
from meshctl.supervisor.context import Context
from meshctl.supervisor.scheduler import Scheduler


def test_a_successor_adopts_an_unrecorded_job_and_outlives_its_damaged_record(local, monkeypatch):
    folder = RunFolder.create(load({"trainer": {"command": "true"}}))
    for name, value in {
        variables.RUN_DIR: folder.path,
        variables.JOB: 1,
        variables.HOST: "a",
    }.items():
        monkeypatch.setenv(name, str(value))

    async def scenario():
        async with asyncio.TaskGroup() as tasks:
            context = Context(HostArgs.from_environment(), folder.plan(), 2, tasks)
            context.witnesses.disk_at = math.inf
            allocator = context.allocator
            job = allocator.submit(allocator.prepare(JobRequest("mesh", 1, "sleep 1000")))
            await Scheduler(context).grow()
            assert {job.id: job.phase for job in context.state.jobs.values()} == {job: "running"}

            (folder.path / "jobs" / f"{job}.json").write_bytes(b"")
            successor = Context(HostArgs.from_environment(), folder.plan(), 3, tasks)
            successor.state = context.state
            assert not await Scheduler(successor).refresh()
            assert context.state.jobs[job].live

    asyncio.run(scenario())
