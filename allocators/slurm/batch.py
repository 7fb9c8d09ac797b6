"""Hosts in new batch jobs."""

import logging
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from meshctl import hostlist
from meshctl.allocators import JobRequest, JobStatus, Submission
from meshctl.allocators.slurm import queries
from meshctl.allocators.slurm.queries import ControllerAwayError
from meshctl.config.sbatch_options import Options, overriding_variables
from meshctl.errors import AllocationError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 120  # with a controller that does not answer sbatch
_RETRY_SECONDS = 2


class BatchAllocator:
    def __init__(self, folder: Path, options: Options) -> None:
        self._folder, self._options = folder, options

    def prepare(self, request: JobRequest) -> Submission:
        from meshctl.allocators.slurm import script  # submitit is slow to import

        return Submission(script.write(self._folder, request, self._options), request.hosts)

    def submit(self, submission: Submission) -> str:
        from meshctl.allocators.slurm import script

        if not shutil.which("sbatch"):
            raise queries.not_installed("sbatch")
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return script.send(self._folder, submission.script, self._options)
            except ControllerAwayError as error:
                log.warning("sbatch failed, but may have queued the job all the same: %s", error)
                if job := self._find_unanswered(deadline, error):
                    return job
            except AllocationError as error:
                raise AllocationError(f"SLURM refused the job: {error}") from None

    def _find_unanswered(self, deadline: float, cause: AllocationError) -> str | None:
        """The job that an sbatch queued without hearing so, if there is one."""
        while time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
            try:
                queued = self.jobs()
            except AllocationError as error:
                log.warning("could not look for the job: %s", error)
                continue
            for job in queued:
                # submitit leaves this file for each job whose number it was told.
                receipt = self._folder / "jobs" / f"{job}_submission.sh"
                if not receipt.exists():
                    receipt.touch()
                    return job
            return None
        raise AllocationError(f"SLURM's controller does not answer; try `scontrol ping`: {cause}")

    def jobs(self) -> list[str]:
        return queries.jobs_in(str(self._folder)) if shutil.which("squeue") else []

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

    def candidates(self) -> set[str]:
        partitions = queries.partitions()
        if "partition" in self._options:
            named = str(self._options["partition"]).split(",")
            chosen = [partition for partition in partitions if partition.name in named]
        else:
            chosen = [partition for partition in partitions if partition.default]
        excluded = hostlist.expand(str(self._options.get("exclude", "")))
        return {host for partition in chosen for host in partition.hosts} - set(excluded)

    def warnings(self) -> list[str]:
        ignored = overriding_variables(self._options) & set(os.environ)
        return [f"ignoring {name}, as the config decides that" for name in sorted(ignored)]
