"""The benchmarks. Usage, as root: python -m benchmarks [NAME...]

Each runs meshctl and its peer by turns, and prints medians, ranges and ratios.
"""

import importlib
import os
import sys

from benchmarks.figures import Figures

NAMES = (
    "goodput",
    "overhead",
    "diagnosis",
    "recovery",
    "power_off",
    "trainer_restart",
    "checkpoints",
    "soak",
    "busy",
    "startup",
    "release",
    "scale",
    "old_runs",
    "transfers",
    "fabric",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is called {unknown.pop()}; choose from {', '.join(NAMES)}")
os.environ["SLURM_CONF"] = os.devnull  # outside a lab there is no controller to look for
for name in sys.argv[1:] or NAMES:
    print(f"== {name}", flush=True)
    importlib.import_module(f"benchmarks.{name}").run(Figures(name))
