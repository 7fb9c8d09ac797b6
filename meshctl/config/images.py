"""A container section, with its paths made absolute and its runtime chosen."""

import os
import re
import shutil
from pathlib import Path

from msgspec.structs import replace

from meshctl.config import spec, values

_LOOKS_LIKE_A_PATH = re.compile(r"[./~].*|.*/|.*\.(sif|simg|sqsh|squashfs)")


def resolved(config: spec.Config, base: Path) -> spec.ContainerConfig | None:
    """Raises ValueError, with the fix."""
    container = config.container
    if container is None:
        return None
    image, path = container.image, values.absolute(container.image, base)
    is_file = bool(_LOOKS_LIKE_A_PATH.fullmatch(image)) or os.path.exists(path)  # noqa: PTH110
    if is_file and not (config.setup or os.path.exists(path)):  # noqa: PTH110 (setup may fetch it)
        raise ValueError(f"there is no image {path}; give a file, a folder or a registry's name")
    runtime = container.runtime
    if runtime == "auto":
        runtime = "pyxis" if _needs_pyxis(image, is_file, config) else "apptainer"
    if runtime == "pyxis" and config.allocator != "slurm":
        raise ValueError(
            "pyxis is a plugin of SLURM's; set `allocator: slurm`, or use a .sif image"
        )
    if config.trainer and config.trainer.backend == "mpi":
        raise ValueError("mpirun cannot start workers in an image; choose another trainer.backend")
    if not is_file and runtime == "apptainer" and "://" not in image:
        image = f"docker://{image.replace('#', '/')}"
    mounts = tuple(_mount(base, mount) for mount in container.mounts)
    return replace(container, image=path if is_file else image, runtime=runtime, mounts=mounts)


def _needs_pyxis(image: str, is_file: bool, config: spec.Config) -> bool:
    if is_file or "://" in image:
        return image.endswith((".sqsh", ".squashfs")) and config.allocator == "slurm"
    has_apptainer = shutil.which("apptainer") or shutil.which("singularity")
    return config.allocator == "slurm" and ("#" in image or not has_apptainer)


def _mount(base: Path, mount: str) -> str:
    """As SOURCE:TARGET[:ro], which both runtimes take."""
    parts = re.fullmatch(r"([^:,]+)(?::(/[^:,]*))?(:r[ow])?", mount)
    if not parts:
        raise ValueError(f"write the mount {mount!r} as /path, /path:/inside or /path:/inside:ro")
    source = values.absolute(parts[1], base)
    return f"{source}:{parts[2] or source}{parts[3] or ''}"
