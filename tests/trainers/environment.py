"""An environment with the real trainers, and without meshctl."""

import subprocess
import sys

from tests.site import ROOT

FRAMEWORKS = ROOT / ".venv-trainers"


def with_frameworks():
    """It is kept until a pin changes."""
    requirements, constraints = (
        ROOT / "examples/trainers/requirements.txt",
        ROOT / "constraints.txt",
    )
    pins, ready = requirements.read_text() + constraints.read_text(), FRAMEWORKS / ".ready"
    if not (ready.exists() and ready.read_text() == pins):
        subprocess.run([sys.executable, "-m", "venv", "--clear", FRAMEWORKS], check=True)
        pip = [FRAMEWORKS / "bin/pip", "install", "-qq", "-c", constraints]
        subprocess.run([*pip, "torch"], check=True)  # first, so that no framework chooses it
        subprocess.run([*pip, "-r", requirements], check=True)
        ready.write_text(pins)
    return FRAMEWORKS
