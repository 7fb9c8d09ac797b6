"""Hosts in new batch jobs."""

import logging
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from meshctl import hostlist
from meshctl.allocators import JobRequest, JobStatus, Submission
from meshctl.allocators.slurm import job_output, queries, states, tasks
from meshctl.allocators.slurm.cluster import HomeCluster
from meshctl.allocators.slurm.prolog import Prologs
from meshctl.allocators.slurm.queries import ControllerAwayError
from meshctl.config.sbatch_options import Options, excluded_hosts, overriding_variables
from meshctl.errors import AllocationError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 120  # with a controller that does not answer sbatch
_RETRY_SECONDS = 2


class BatchAllocator:
    def __init__(self, folder: Path, options: Options, srun: Sequence[str] = ()) -> None:
        self._folder, self._options, self._srun = folder, options, srun
        self._cluster = HomeCluster(folder)
        self._prologs = Prologs(folder)

    def prepare(self, request: JobRequest) -> Submission:
        from meshctl.allocators.slurm import script  # submitit is slow to import

        text = script.write(self._folder, request, self._options, self._srun)
        return Submission(text, request.hosts)

    def submit(self, submission: Submission) -> str:
        if not shutil.which("sbatch"):
            raise queries.not_installed("sbatch")
        self._cluster.record()
        job = self._send(submission)
        self._cluster.record()  # the controller may have been away the first time
        return job

    def _send(self, submission: Submission) -> str:
        from meshctl.allocators.slurm import script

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
                try:
                    receipt.touch(exist_ok=False)
                except FileExistsError:
                    continue
                except OSError as error:
                    raise AllocationError(f"cannot write {receipt}: {error.strerror}") from None
                return job
            return None
        raise AllocationError(f"SLURM's controller does not answer; try `scontrol ping`: {cause}")

    def jobs(self) -> dict[str, int]:
        found = queries.jobs_in(self._folder) if shutil.which("squeue") else {}
        if found:
            self._cluster.confirm()
        self._cluster.require()
        return found

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        if not jobs:
            return {}
        if not shutil.which("squeue"):
            self._cluster.require()
        found = queries.job_status(jobs, self._folder)
        if not all(seen.forgotten for seen in found.values()):
            self._cluster.confirm()
        self._cluster.require()
        return {job: self._explained(job, seen) for job, seen in found.items()}

    def may_be_in_prolog(self, job: str) -> bool:
        return self._prologs.may_hold(job, self.status([job])[job])

    def _explained(self, job: str, seen: JobStatus) -> JobStatus:
        if seen.phase != "ended":
            return self._prologs.pending_if_held(job, seen)
        return self._prologs.failed_if_so(job, self._with_its_end(job, seen), self._hosts_in)

    def _hosts_in(self, job: str) -> Sequence[str]:
        """The job's hosts, from the file that its script writes when it starts."""
        return hostlist.expand((self._folder / "jobs" / f"{job}.nodes").read_text().strip())

    def _with_its_end(self, job: str, seen: JobStatus) -> JobStatus:
        """Take the end from the job's output, where squeue gives none or it is only a guess."""
        is_inferred = seen.closing and seen.end == "node-failure"
        if seen.end != "unknown" and not is_inferred:
            return seen
        state = job_output.state_in(self._folder / "jobs" / f"{job}.out", job)
        return replace(seen, state=state, end=states.end_of(state)) if state else seen

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        ours = self.jobs() if jobs else {}
        jobs = [job for job in jobs if job in ours]
        if not jobs:
            return
        try:
            queries.run("scancel", "--quiet", *(["--signal=KILL"] if force else []), *jobs)
        except AllocationError as error:
            if not re.search("already complet|Invalid job id", str(error)):
                raise

    def exclude_only(self, job: str, hosts: Sequence[str]) -> None:
        if job in self.jobs():
            excluded = {*excluded_hosts(self._options), *hosts}
            change = f"ExcNodeList={hostlist.fold(excluded)}"
            queries.run("scontrol", "update", f"JobId={job}", change)

    def ping_command(self) -> list[str]:
        return list(queries.PING)

    def task_variables(self, hosts: Sequence[str], counts: Sequence[int]) -> list[dict[str, str]]:
        return tasks.variables(hosts, counts)

    def switches(self) -> dict[str, str]:
        return queries.switches()

    def candidates(self) -> set[str]:
        partitions = queries.partitions()
        if "partition" in self._options:
            named = str(self._options["partition"]).split(",")
            chosen = [partition for partition in partitions if partition.name in named]
        else:
            chosen = [partition for partition in partitions if partition.default]
        excluded = excluded_hosts(self._options)
        return {host for partition in chosen for host in partition.hosts} - set(excluded)

    def warnings(self) -> list[str]:
        ignored = overriding_variables(self._options) & set(os.environ)
        advice = {"SBATCH_GPUS": "; ask for GPUs with slurm.gpus_per_node"}
        return [
            f"ignoring {name}, as the config decides that{advice.get(name, '')}"
            for name in sorted(ignored)
        ]
