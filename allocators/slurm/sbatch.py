"""Writing and submitting a batch script, through submitit."""

import contextlib
import io
import os
import re
from pathlib import Path

import submitit

from meshctl import hostlist
from meshctl.allocators import JobRequest
from meshctl.allocators.slurm import launcher, queries
from meshctl.config.sbatch_options import Options, overriding_variables
from meshctl.errors import AllocationError

_INHERITED = re.compile(
    r"(SLURM_(?!CONF$|CONF_SERVER$|JWT$)|SLURMD_|SRUN_|SUBMITIT_|PMIX?_)"
    r"|(CUDA_VISIBLE_DEVICES|ROCR_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK)$"
)


def inherited_variables() -> set[str]:
    """What a surrounding job put into the environment, which would bend a new job or step."""
    if "SLURM_JOB_ID" not in os.environ:
        return set()
    return {name for name in os.environ if _INHERITED.match(name)}


class Batch(submitit.SlurmExecutor):
    """One batch job. It runs our launcher where submitit would run a pickled function."""

    def __init__(self, folder: Path, request: JobRequest, options: Options) -> None:
        super().__init__(folder / "jobs")
        self._workdir, self._options = folder, options
        chosen = {"job-name": request.name, **options}
        if request.exclude:
            excluded = hostlist.expand(str(options.get("exclude", "")))
            chosen["exclude"] = hostlist.fold([*excluded, *request.exclude])
        # The script names no run folder: sbatch starts it there.
        chosen |= {"output": "jobs/%j.out", "no-kill": True, "no-requeue": True}
        self.update_parameters(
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
        steps = launcher.with_srun(request.host_script, hosts, cpus)
        self._body = f"export MESHCTL_JOB=$SLURM_JOB_ID\n{steps}"

    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no SLURM

    def text(self) -> str:
        return self._make_submission_file_text(self._body, "")

    def send(self) -> str:
        self.folder.mkdir(exist_ok=True)
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # submitit prints what it raises
                return self._submit_command(self._body).job_id
        except (submitit.core.utils.FailedJobError, OSError) as error:
            raise AllocationError(str(error) or "sbatch gave no answer in time") from None

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        text = super()._make_submission_file_text(command, uid)
        if "signal" in self._options:
            return text
        # submitit always asks for its requeue signal, which would kill the agents.
        return re.sub(r"(?m)^#SBATCH --signal=.*\n", "", text, count=1)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        hidden = inherited_variables() | (overriding_variables(self._options) & set(os.environ))
        return [
            *("timeout", str(queries.TIMEOUT)),
            *("env", *(f"--unset={name}" for name in sorted(hidden))),
            *("sbatch", f"--chdir={self._workdir}", str(submission_file_path)),
        ]
