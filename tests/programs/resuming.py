"""A trainer without torch, which resumes from every 20th step. It ends once `stop` exists."""

import itertools
import os
import time
from pathlib import Path

import meshctl

checkpoint = Path(f"checkpoint{os.environ['RANK']}")
for step in itertools.count(checkpoint.stat().st_size + 1 if checkpoint.exists() else 1):
    time.sleep(0.03)
    meshctl.progress(step, loss=10 / step**0.5, **{'a "b"\\\n\u00e9': 7, "norm": float("inf")})
    if step % 20 == 0 and not Path("no-checkpoints").exists():
        with checkpoint.open("ab") as file:
            file.truncate(step)
    if Path("stop").exists():
        break
