"""Programs from conda-forge, and an image that has torch and torchft but no meshctl."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path


def from_conda_forge(package):
    """Its `bin` folder, where the lab's user can read it. None without micromamba."""
    prefix = Path(tempfile.gettempdir(), f"meshctl-tests-{os.getuid()}", package.replace("=", ""))
    if not (prefix / "complete").exists():
        if not shutil.which("micromamba"):
            return None
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "-qy", "--always-copy", "-c", "conda-forge"]
        subprocess.run([*create, "-p", prefix, package], check=True, timeout=600)
        (prefix / "complete").touch()
    return prefix / "bin"


def make_image(site):
    """Returns the config's section. The image is a folder, with this machine's /usr mounted."""
    image, python = site.folder / "image", Path(sys.executable).resolve()
    for folder in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp", "opt/packages"):
        (image / folder).mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (image / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "this-is-the-image"):
        (image / "etc" / name).touch()
    (image / "etc" / "alternatives").mkdir()
    (image / "etc" / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=nosuch0\n")
    (variables := image / ".singularity.d" / "env").mkdir(parents=True)
    # On the path, and not in a site folder, so the .pth file that installs meshctl is not read.
    (variables / "90-environment.sh").write_text("export PYTHONPATH=/opt/packages FROM=image\n")
    packages = Path(site.python).parents[1] / Path(sysconfig.get_path("purelib")).relative_to(
        sys.prefix
    )
    return {
        "image": "./image",
        "mounts": ["/usr", f"{packages}:/opt/packages:ro"],
        "python": str(python),
    }
