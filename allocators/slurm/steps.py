"""Hosts of an allocation that exists already, used through job steps."""

import os
import secrets
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from meshctl import text
from meshctl.allocators import JobRequest, JobStatus, Submission
from meshctl.allocators.local import LocalAllocator
from meshctl.allocators.slurm import gpus, launcher, queries, tasks
from meshctl.allocators.slurm.cluster import HomeCluster
from meshctl.allocators.slurm.prolog import Prologs
from meshctl.errors import AllocationError, ConfigError


def surrounding_job() -> str | None:
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        raise ConfigError(
            "srun has started meshctl once for each task, and each would train on its own; "
            "leave srun out of that line"
        )
    return os.environ.get("SLURM_JOB_ID")


def hosts_of(job: str) -> tuple[str, ...]:
    status = queries.job_status([job])[job]
    if status.phase != "running":
        raise AllocationError(f"SLURM job {job} is not running ({status.state})")
    return status.hosts


class StepAllocator(LocalAllocator):
    """Our job is a local bash that runs srun. Cancelling it leaves the user's allocation alone."""

    def __init__(self, folder: Path, job: str, srun: Sequence[str] = ()) -> None:
        super().__init__(folder)
        self._job, self._srun = job, srun
        self._cluster = HomeCluster(folder)
        self._prologs = Prologs(folder)

    def prepare(self, request: JobRequest) -> Submission:
        available = hosts_of(self._job)
        if len(available) < request.hosts:
            raise AllocationError(
                f"SLURM job {self._job} has {text.count(len(available), 'host')} but the mesh "
                f"needs {request.hosts}; shrink the mesh, or use `slurm.allocation: new`"
            )
        excluded_last = sorted(available, key=lambda host: host in request.exclude)
        hosts = tuple(excluded_last[: request.hosts])
        options = [f"--jobid={self._job}", *self._srun]
        counting = gpus.counting_in(self._job, self._srun)
        script = launcher.restoring_the_jobs_variables(self._job) + request.host_script
        steps = launcher.with_srun(script, shlex.join(hosts), options, counting)
        return Submission(f"#!/bin/bash\n\n{steps}\n", request.hosts, hosts)

    def submit(self, submission: Submission) -> str:
        self._cluster.record()
        return super().submit(submission)

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        outer = self._outer()
        found = {}
        if outer.phase != "running":
            ended = JobStatus("ended", outer.state, end=outer.end, forgotten=outer.forgotten)
            # While the allocation closes and our steps with it, its end may yet be read.
            live = self._processes() if outer.closing and outer.end == "unknown" else {}
            for job in jobs:
                seen = replace(ended, closing=job in live)
                found[job] = self._prologs.failed_if_so(job, seen, self._hosts_in)
            return found
        for job, own in super().status(jobs).items():
            seen = replace(own, seconds_left=outer.seconds_left, in_prolog=outer.in_prolog)
            found[job] = self._prologs.pending_if_held(job, seen)
        return found

    def may_be_in_prolog(self, job: str) -> bool:
        return self._prologs.may_hold(job, self.status([job])[job])

    def _hosts_in(self, job: str) -> Sequence[str]:
        return self._record(job).hosts

    def _outer(self) -> JobStatus:
        """The status of the user's allocation, inside which our steps run."""
        self._cluster.require()
        seen = queries.job_status([self._job])[self._job]
        # It was running when the run began, so one that waits is another job with its number.
        return queries.FORGOTTEN if seen.phase == "pending" else seen

    def _jobs_elsewhere(self) -> dict[str, int]:
        self._cluster.require()
        found = super()._jobs_elsewhere()
        return found if found and self._outer().phase == "running" else {}

    def ping_command(self) -> list[str]:
        return list(queries.PING)

    def task_variables(self, hosts: Sequence[str], counts: Sequence[int]) -> list[dict[str, str]]:
        return tasks.variables(hosts, counts)

    def switches(self) -> dict[str, str]:
        return queries.switches()

    def _new_id(self) -> str:
        return f"{self._job}-steps-{secrets.token_hex(2)}"

    def _environment(self) -> dict[str, str]:
        hidden = launcher.inherited_variables()
        return {name: value for name, value in os.environ.items() if name not in hidden}
