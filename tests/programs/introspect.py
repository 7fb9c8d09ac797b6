"""Prints what a script can see of how it was started."""

import atexit
import json
import os
import random
import signal
import sys

PRELOADED = "torch" in sys.modules

import numpy.random  # noqa: E402
import torch  # noqa: E402


def report():
    print("SAME", json.dumps(facts))
    print("FRESH", json.dumps([random.random(), numpy.random.rand(), torch.rand(1).item()]))
    print("PRELOADED", PRELOADED)


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=1)
    facts = {
        "argv": sys.argv,
        "path": sys.path,
        "file": __file__,
        "spec": __spec__ and __spec__.name,
        "is main": vars(sys.modules["__main__"]) is globals(),
        "cwd": os.getcwd(),  # noqa: PTH109
        "signals": [
            str(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)
        ],
        "threads": torch.get_num_threads(),
        "cuda": torch.cuda.is_initialized(),
        "batches": [batch.tolist() for batch in loader],
        "product": (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item(),
    }
    atexit.register(report)
    sys.exit(7 if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" else 0)
