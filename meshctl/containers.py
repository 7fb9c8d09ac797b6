"""The bash by which a host finds its way into the run's image, and leaves that in MESHCTL_ENTER.

Only the user's processes run inside. The agent stays on the host, so the image needs no meshctl:
our package is mounted, and the part of it that runs there needs only the standard library.
"""

import shlex
from pathlib import Path

from meshctl import files
from meshctl.config.spec import ContainerConfig, Plan


def entering(plan: Plan) -> str:
    container = plan.config.container
    assert container
    package = Path(files.__file__).resolve().parent
    ours = [package, *(part.resolve() for part in package.iterdir() if part.is_symlink())]
    paths = dict.fromkeys(map(str, [plan.code_root or plan.workdir, plan.workdir, *ours]))
    mounts = shlex.quote(",".join([*(f"{path}:{path}" for path in paths), *container.mounts]))
    mounts = f'"$MESHCTL_RUN_DIR:$MESHCTL_RUN_DIR,"{mounts}'
    start = _pyxis if container.runtime == "pyxis" else _apptainer
    what = shlex.quote(f"cannot run {container.python} in the image {container.image}:")
    return f"""\
meshctl_log "INFO the image is opened"
{start(container, mounts)}
said=$("${{enter[@]}}" -c '' 2>&1) || {{ echo "$said"; echo {what} "${{said##*$'\\n'}}"; exit 1; }}
export MESHCTL_ENTER=$(printf "'%s' " "${{enter[@]//\\'/\\'\\\\\\'\\'}}")"""


def _apptainer(container: ContainerConfig, mounts: str) -> str:
    return f"""\
runtime=$(command -v apptainer || command -v singularity) ||
    {{ echo "apptainer is not on PATH; load it in setup, or set container.runtime"; exit 1; }}
enter=("$runtime" --quiet --nocolor exec --pwd / --bind {mounts})
[[ ! -e /dev/nvidiactl ]] || enter+=(--nv)
[[ ! -e /dev/kfd ]] || enter+=(--rocm)
enter+=({shlex.join([container.image, container.python])})"""


def _pyxis(container: ContainerConfig, mounts: str) -> str:
    """pyxis puts a whole step into the image, where the agent could neither signal nor fork it.

    So a step only holds the container open while the keeper lives, and workers join its namespaces.
    That step names the agent's GPUs, as it would else copy the job's request.
    """
    hold = (
        'trap "" USR1 USR2 HUP INT XCPU TERM; echo "$$ $(command -v "$1")"; '
        'while kill -0 "$0" 2>/dev/null; do sleep 1; done'
    )
    return f"""\
exec {{holder}}< <(env -u SLURM_GPUS -u SLURM_GPUS_PER_TASK -u SLURM_GPUS_PER_SOCKET \\
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$MESHCTL_HOST" \\
    ${{SLURM_GPUS_ON_NODE:+--gpus=$SLURM_GPUS_ON_NODE}} \\
    --mpi=none --cpu-bind=none --input=none \\
    {shlex.quote(f"--container-image={container.image}")} \\
    --container-mounts={mounts} \\
    sh -c {shlex.quote(hold)} $$ {shlex.quote(container.python)})
read -r -u "$holder" MESHCTL_HOLDER python ||
    {{ echo "srun could not start the image; see above. Does this cluster have pyxis?"; exit 1; }}
export MESHCTL_HOLDER
enter=(nsenter --target "$MESHCTL_HOLDER" --user --mount --preserve-credentials)
enter+=("${{python:-{shlex.quote(container.python)}}}")"""
