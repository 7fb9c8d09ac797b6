"""goodput_job.py ddp|torchft LAUNCHER RECORDS CHECKPOINT: train for ever, and record each step.

The training is the same under every launcher. Only the hooks for its hang detection differ.
Files in RECORDS make a host slow, or hang it.
"""

import contextlib
import io
import itertools
import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STEP_SECONDS = 0.1
SAVE_EVERY = 20
TIMEOUT = timedelta(seconds=5)
HOST = socket.gethostname()

kind, launcher, records, checkpoint = *sys.argv[1:3], *map(Path, sys.argv[3:])


def hang_detection():
    """Gives a block for the rank's own work, so that nobody is killed for waiting."""
    if launcher == "torchrun":
        from torch.distributed.elastic import timer

        client = timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"])
        return lambda: timer.expires(after=TIMEOUT.seconds, client=client)
    if launcher == "ft_launcher":
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        monitor = RankMonitorClient()
        monitor.init_workload_monitoring()

        @contextlib.contextmanager
        def section():
            monitor.start_section("work")
            yield
            monitor.end_section("work")

        return section
    return contextlib.nullcontext


def work(part, seconds):
    with watched():
        if (order := records / f"hang-in-{part}.{HOST}").exists():
            order.unlink()
            time.sleep(3600)
        time.sleep(seconds * (2 if (records / f"slow.{HOST}").exists() else 1))


def loss_of(model):
    work("compute", STEP_SECONDS)
    x = torch.randn(64, 32)
    return torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))


class Files:
    """Checkpoints are written in the background, and skipped while one is under way."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        self._writing = self._thread.submit(int)

    def save(self, step):
        if step % SAVE_EVERY == 0 and self._writing.done():
            self._writing = self._thread.submit(self._write, deepcopy(state()) | {"step": step})

    def _write(self, saved):
        torch.save(saved, data := io.BytesIO())  # with a path, it would hold the GIL over the disk
        (draft := checkpoint.with_suffix(f".{HOST}")).write_bytes(data.getvalue())
        draft.replace(checkpoint)

    def load(self):
        if not checkpoint.exists():
            return 0
        restore(saved := torch.load(checkpoint))
        return saved["step"]


def state():
    return {"net": net.state_dict(), "optimizer": optimizer.state_dict()}


def restore(saved):
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])


def with_ddp():
    """Yields each step, how many workers took it, and whether this one is to save it."""
    dist.init_process_group("gloo", timeout=timedelta(minutes=1))
    group = dist.new_group(timeout=TIMEOUT)
    model = torch.nn.parallel.DistributedDataParallel(net, process_group=group)
    for step in itertools.count(files.load() + 1):
        work("data", 0)
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        yield step, dist.get_world_size(), dist.get_rank() == 0


def with_torchft():
    import torchft

    if launcher != "meshctl":  # which serves the replica's store itself
        _store = dist.TCPStore(HOST, int(os.environ["MASTER_PORT"]), is_master=True)
    step = files.load()
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=restore,
        state_dict=state,
        min_replica_size=1,
        replica_id=f"replica_{os.environ['REPLICA_GROUP_ID']}",
        timeout=TIMEOUT,
    )
    manager.load_state_dict({"step": step, "batches_committed": 0})
    while True:
        work("data", 0)
        manager.start_quorum()
        optimizer.zero_grad()
        loss_of(net).backward()
        for reduction in [manager.allreduce(p.grad) for p in net.parameters()]:
            reduction.wait()
        if manager.should_commit():
            optimizer.step()
            is_first = manager.participating_rank() == 0
            yield manager.current_step(), manager.num_participants(), is_first


torch.manual_seed(0)
net = torch.nn.Linear(32, 1)
optimizer = torch.optim.AdamW(net.parameters())
files, watched = Files(), hang_detection()
with (records / f"{HOST}.jsonl").open("a", buffering=1) as out:
    for step, workers, saves in with_ddp() if kind == "ddp" else with_torchft():
        print(json.dumps([time.time(), step, workers, HOST, os.getpid()]), file=out)
        print(f"step {step}", flush=True)
        if saves:
            files.save(step)
