"""Prints what a script can see of how it was started."""

import atexit
import json
import logging
import os
import random
import signal
import sys
import threading

PRELOADED = "torch" in sys.modules

import numpy.random  # noqa: E402
import torch  # noqa: E402


def report():
    print("SAME", json.dumps(facts))
    print("FRESH", json.dumps([random.random(), numpy.random.rand(), torch.rand(1).item()]))
    print("PRELOADED", PRELOADED)


def logging_setup(name):
    """Any import of meshctl may leave a NullHandler, which does nothing."""
    logger = logging.getLogger(name)
    handlers = [type(handler).__name__ for handler in logger.handlers]
    return [logger.level, logger.propagate, [kind for kind in handlers if kind != "NullHandler"]]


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
        "python threads": [thread.name for thread in threading.enumerate()],
        "logging": [logging_setup(name) for name in ("", "meshctl", "meshctl.worker.forkserver")],
        "seekable output": [sys.stdout.seekable(), sys.stderr.seekable()],
        "cuda": torch.cuda.is_initialized(),
        "batches": [batch.tolist() for batch in loader],
        "product": (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item(),
    }
    atexit.register(report)
    sys.exit(7 if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" else 0)
