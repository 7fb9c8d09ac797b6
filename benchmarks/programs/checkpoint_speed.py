"""Times of one rank's saves and loads, as JSON. Usage, as root: checkpoint_speed.py MIB TENSORS"""

import json
import os
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import meshctl

ROUNDS = 7
REST_SECONDS = 0.5  # stands for a step, in which the work behind a save goes on

mib, count = map(int, sys.argv[1:])
dist.init_process_group("gloo")
state = {f"layer{n}": torch.rand((mib << 18) // count) for n in range(count)}
mapped = [tensor.clone() for tensor in state.values()]
checkpoints, seconds = meshctl.Checkpointer("ours"), defaultdict(list)


def timed(name, work, *arguments, **options):
    time.sleep(REST_SECONDS)
    began = time.perf_counter()
    result = work(*arguments, **options)
    seconds[name].append(time.perf_counter() - began)
    return result


def plain_copy():
    for target, source in zip(mapped, state.values(), strict=True):
        target.copy_(source)


def forget_cached(folder):
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


timed("first save", checkpoints.save, state, 0)
while not Path("ours/step-000000000").exists():
    checkpoints.save(state, 1)
    time.sleep(REST_SECONDS)
for step in range(2, 2 + ROUNDS):
    timed("copy", plain_copy)
    timed("save", checkpoints.save, state, step)
    timed("dcp.async_save", dcp.async_save, state, checkpoint_id="theirs").result()
    forget_cached("theirs")
    timed("dcp.load", dcp.load, state, checkpoint_id="theirs")
    assert timed("load", meshctl.Checkpointer("ours").load, state) == step
    shutil.rmtree("theirs")
    meshctl.progress(step)
Path("seconds.json").write_text(json.dumps(seconds))
