"""Hosts from SLURM: in new batch jobs, or as steps in an allocation that exists already."""

import os
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from meshctl import text
from meshctl.allocators import JobRequest, JobStatus
from meshctl.allocators.local import LocalAllocator
from meshctl.allocators.slurm import launcher, queries
from meshctl.config.sbatch_options import Options
from meshctl.errors import AllocationError

_BUSY = re.compile(r"timed out|Unable to contact|Zero Bytes|no answer|temporarily|standby", re.I)
_PATIENCE_SECONDS = 120


class SlurmAllocator:
    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self._options = folder, options

    def script(self, request: JobRequest) -> str:
        from meshctl.allocators.slurm.sbatch import Batch

        return Batch(self.folder, request, self._options).text()

    def submit(self, request: JobRequest) -> str:
        from meshctl.allocators.slurm.sbatch import Batch

        if not shutil.which("sbatch"):
            raise AllocationError(
                "sbatch is not on PATH; use a SLURM login host, or `allocator: local`"
            )
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return Batch(self.folder, request, self._options).send()
            except AllocationError as error:
                if not _BUSY.search(str(error)):
                    raise AllocationError(f"SLURM refused the job: {error}") from None
                # An sbatch that timed out may have queued the job all the same.
                if job := self._find_stray(deadline, error):
                    return job

    def _find_stray(self, deadline: float, cause: AllocationError) -> str | None:
        while time.monotonic() < deadline:
            time.sleep(2)
            try:
                queued = self.jobs()
            except AllocationError:
                continue
            for job in queued:
                receipt = self.folder / "jobs" / f"{job}_submission.sh"
                if not receipt.exists():
                    receipt.touch()
                    return job
            return None
        raise AllocationError(f"SLURM's controller does not answer; try `scontrol ping`: {cause}")

    def jobs(self) -> list[str]:
        return queries.jobs_in(str(self.folder)) if shutil.which("squeue") else []

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        return queries.job_status(jobs) if jobs else {}

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        if not jobs:
            return
        try:
            queries.run("scancel", "--quiet", *(["--signal=KILL"] if force else []), *jobs)
        except AllocationError as error:
            if not re.search("already complet|Invalid job id", str(error)):
                raise

    def switches(self) -> dict[str, str]:
        return queries.switches()


class StepAllocator(LocalAllocator):
    """Hosts of someone's own allocation. Cancelling ends our steps and leaves the job alone."""

    def __init__(self, folder: Path, job: str) -> None:
        super().__init__(folder)
        self._job = job

    def available(self) -> tuple[str, ...]:
        status = queries.job_status([self._job])[self._job]
        if status.phase != "running":
            raise AllocationError(f"SLURM job {self._job} is not running ({status.state})")
        return status.hosts

    def script(self, request: JobRequest) -> str:
        hosts = shlex.join(self._hosts(request))
        steps = launcher.with_srun(request.host_script, hosts, [f"--jobid={self._job}"])
        return f"#!/bin/bash\n\n{steps}\n"

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        outer = queries.job_status([self._job])[self._job]
        if outer.phase != "running":
            return dict.fromkeys(jobs, JobStatus("ended", outer.state))
        left = outer.seconds_left
        return {
            job: JobStatus(own.phase, own.state, "", own.hosts, left, closing=own.closing)
            for job, own in super().status(jobs).items()
        }

    def switches(self) -> dict[str, str]:
        return queries.switches()

    def _new_id(self) -> str:
        return f"{self._job}-steps-{secrets.token_hex(2)}"

    def _hosts(self, request: JobRequest) -> tuple[str, ...]:
        hosts = self.available()
        if len(hosts) < request.hosts:
            raise AllocationError(
                f"SLURM job {self._job} has {text.count(len(hosts), 'host')} but the mesh needs "
                f"{request.hosts}; shrink the mesh, or use `slurm.allocation: new`"
            )
        return tuple(sorted(hosts, key=request.exclude.__contains__)[: request.hosts])

    def _environment(self) -> dict[str, str]:
        from meshctl.allocators.slurm.sbatch import inherited_variables

        hidden = inherited_variables()
        return {name: value for name, value in os.environ.items() if name not in hidden}
