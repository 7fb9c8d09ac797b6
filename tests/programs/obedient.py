"""A trainer without torch. It reads the folder `data` at each step, and does what an order says.

An order is the name of a function here, in the file `order.RANK`.
"""

import itertools
import os
import signal
import time
from pathlib import Path

import meshctl


def hog():
    held = []
    while True:
        held.append(b"x" * (16 << 20))


def hog_in_a_loader():
    if not os.fork():
        hog()
    os.wait()
    raise RuntimeError("DataLoader worker exited unexpectedly")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise RuntimeError("an illegal memory access was encountered")


def save():
    with Path("data/checkpoint").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


order = Path(f"order.{os.environ['RANK']}")
for step in itertools.count(1):
    list(Path("data").iterdir())
    meshctl.progress(step)
    if order.exists():
        name = order.read_text()
        order.unlink()
        globals()[name]()
    time.sleep(0.1)
