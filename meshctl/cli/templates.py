"""The files that `meshctl init` writes."""

import json
import shutil
from importlib import resources
from pathlib import Path

from meshctl.allocators.slurm import queries
from meshctl.config import sbatch_options
from meshctl.errors import AllocationError, ConfigError

_TIME_LIMIT_SECONDS = 1800

_TRAINER = """\
trainer:
  # To resume across runs, give --checkpoints a folder of your own.
  command: python train.py --steps 200 --checkpoints {run_dir}/checkpoints
  snapshot: true      # edits made after `up` do not reach the run
lighthouse:
  min_replicas: 1     # train on while this many replicas are alive
"""

_LOCAL = f"""\
# Trains on this machine: meshctl up mesh.yaml
mesh:
  replicas: 2
{_TRAINER}"""


def _for_slurm() -> str | None:
    try:
        partitions = queries.partitions() if shutil.which("sinfo") else []
    except AllocationError:
        return None
    usable = [partition for partition in partitions if partition.hosts]
    if not usable:
        return None
    best = max(usable, key=lambda partition: (bool(partition.gpus_per_node), partition.default))
    gpus = f"  gpus_per_node: 1    # up to {best.gpus_per_node}\n" if best.gpus_per_node else ""
    return f"""\
# Trains on the cluster: meshctl up slurm.yaml
allocator: slurm
mesh:
  replicas: {min(2, len(best.hosts))}
  hosts_per_replica: 1
  spares: 0
slurm:                # any of sbatch's long options, such as account or qos
  partition: {json.dumps(best.name)}
  time: {sbatch_options.format_time(min(_TIME_LIMIT_SECONDS, best.max_seconds))}
  cpus_per_task: 1    # for each host
{gpus}{_TRAINER}"""


def write(folder: Path) -> list[Path]:
    trainer = resources.files("meshctl.train").joinpath("starter.py").read_text()
    contents = {"mesh.yaml": _LOCAL, "train.py": trainer, "slurm.yaml": _for_slurm()}
    wanted = {folder / name: content for name, content in contents.items() if content}
    if taken := [str(path) for path in wanted if path.exists()]:
        raise ConfigError(f"not overwriting {', '.join(taken)}; give `meshctl init` another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in wanted.items():
            path.write_text(content)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
    return list(wanted)
