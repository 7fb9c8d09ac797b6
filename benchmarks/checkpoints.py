"""The Checkpointer beside a plain copy and torch.distributed.checkpoint, on one rank."""

import json

from benchmarks.figures import local_site
from tests.site import ROOT

PROGRAM = ROOT / "benchmarks/programs/checkpoint_speed.py"
SMALL, LARGE = 100, 1024  # MiB


def run(figures):
    for tensors in (100, 10_000):
        for mib in (SMALL, LARGE):
            with local_site() as site:
                site.cli("up", "--", "python", PROGRAM, mib, tensors, timeout=1200)
                measured = json.loads((site.folder / "seconds.json").read_text())
            for measure, samples in measured.items():
                for seconds in samples:
                    figures.add(f"{mib} MiB in {tensors}:", **{measure: seconds})
        large, small = (f"{mib} MiB in {tensors}:" for mib in (LARGE, SMALL))
        figures.show("A save blocks, s", (large, "save"), (large, "copy"), "1.3 or less")
        figures.show("The same", (large, "save"), (large, "dcp.async_save"), "0.5 or less")
        figures.show("The first one, s", (large, "first save"))
        figures.show("A load, s", (large, "load"), (large, "dcp.load"), "0.33 or less")
        for measure in ("save", "load"):
            figures.show("Growth", (large, measure), (small, measure), "10.24 or less")
