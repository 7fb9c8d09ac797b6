"""Writing and submitting a batch script, through submitit."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import submitit

from meshctl import hostlist
from meshctl.allocators import JobRequest
from meshctl.allocators.slurm import gpus, launcher, queries
from meshctl.config.sbatch_options import (
    FIRST_JOBS_ONLY,
    Options,
    excluded_hosts,
    overriding_variables,
)
from meshctl.errors import AllocationError

_TIMED_OUT = 124  # as timeout(1) reports it


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no SLURM


class _Sender(_Executor):
    """Submits a finished script, where submitit would write one that runs a pickled function."""

    def __init__(self, folder: Path, sbatch: list[str]) -> None:
        super().__init__(folder / "jobs")
        self._sbatch = sbatch

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return command

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return [*self._sbatch, str(submission_file_path)]


def write(folder: Path, request: JobRequest, options: Options, srun: Sequence[str]) -> str:
    """The script for `request`. It names no run folder: sbatch starts it there."""
    # The supervisor sends the signal, as SLURM's would reach wrappers and data loaders too.
    left_out = {"signal", *(FIRST_JOBS_ONLY if request.is_later else ())}
    chosen = {"job-name": request.name, **{k: v for k, v in options.items() if k not in left_out}}
    if request.exclude:
        chosen["exclude"] = hostlist.fold([*excluded_hosts(options), *request.exclude])
    chosen |= {"output": "jobs/%j.out", "no-kill": True, "no-requeue": True}
    executor = _Executor(folder / "jobs")
    executor.update_parameters(
        nodes=request.hosts,
        ntasks_per_node=1,
        job_name=None,
        time=None,
        wckey=None,
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters={name: value for name, value in chosen.items() if value},
    )
    # From 22.05 to 23.11, srun does not inherit this from sbatch.
    cpus = [f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else []
    hosts = '$(scontrol show hostnames "$SLURM_JOB_NODELIST")'
    counting = gpus.counting_in_new_job(options, srun)
    steps = launcher.with_srun(request.host_script, hosts, [*cpus, *srun], counting)
    own = 'export MESHCTL_JOB=$SLURM_JOB_ID\necho "$SLURM_JOB_NODELIST" >"jobs/$MESHCTL_JOB.nodes"'
    script = executor._make_submission_file_text(f"{own}\n{steps}", "")
    # submitit always asks for its requeue signal.
    return re.sub(r"(?m)^#SBATCH --signal=.*\n", "", script, count=1)


def send(folder: Path, script: str, options: Options) -> str:
    """Submit `script`, and return the job's id."""
    hidden = launcher.inherited_variables() | (overriding_variables(options) & set(os.environ))
    # submitit would print sbatch's complaint to our user's stderr, so it goes to a file.
    with tempfile.NamedTemporaryFile("r", errors="replace") as complaint:
        sbatch = [
            *("sh", "-c", 'exec "$@" 2>"$0"', complaint.name),
            *("timeout", str(queries.TIMEOUT)),
            *("env", *(f"--unset={name}" for name in sorted(hidden))),
            *("sbatch", f"--chdir={folder}"),
        ]
        try:
            (folder / "jobs").mkdir(exist_ok=True)
            return _Sender(folder, sbatch)._submit_command(script).job_id
        except submitit.core.utils.FailedJobError as error:
            ended = error.__cause__
            if isinstance(ended, subprocess.CalledProcessError) and ended.returncode == _TIMED_OUT:
                raise queries.timed_out("sbatch") from None
            raise queries.failure(complaint.read().strip() or "sbatch failed") from None
        except OSError as error:
            raise AllocationError(str(error)) from None
