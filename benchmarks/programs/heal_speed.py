"""heal_speed.py: 1 GiB of state between two processes, through each checkpoint transport."""

import json
import time
from datetime import timedelta
from pathlib import Path

from common import mebibytes

import meshctl

GIB, WAIT = 1 << 30, timedelta(seconds=120)


class Replica(meshctl.Actor):
    def __init__(self):
        import torch
        from torchft.checkpointing import HTTPTransport

        self.state = {f"layer{i}": torch.ones(GIB // 64 // 4) for i in range(64)}
        self.transports = {
            "HTTP": HTTPTransport(WAIT, 0),
            "meshctl": meshctl.RDMATransport(),
            "meshctl in place": meshctl.RDMATransport(lambda: self.state),
        }

    @meshctl.endpoint
    def send(self, name):
        self.transports[name].send_checkpoint([1], 1, {"user": {"default": self.state}}, WAIT)
        return self.transports[name].metadata()

    @meshctl.endpoint
    def receive(self, name, metadata):
        self.received = self.transports[name].recv_checkpoint(0, metadata, 1, WAIT)

    @meshctl.endpoint
    def reset(self):
        self.received = None
        for transport in self.transports.values():
            transport.disallow_checkpoint()
        Path("/proc/self/clear_refs").write_text("5")
        self.before = mebibytes("VmRSS"), time.process_time()

    @meshctl.endpoint
    def cost(self):
        return mebibytes("VmHWM") - self.before[0], time.process_time() - self.before[1]


with meshctl.LocalJob({"a": 2}) as job:
    replicas = (
        job.state().a.spawn_procs(env={"MALLOC_MMAP_THRESHOLD_": "1000000"}).spawn("r", Replica)
    )
    for name in ["HTTP", "meshctl", "meshctl in place"] * 5:
        replicas.reset.call().get()
        start = time.perf_counter()
        metadata = replicas.slice(hosts=0).send.call_one(name).get()
        replicas.slice(hosts=1).receive.call_one(name, metadata).get()
        seconds = time.perf_counter() - start
        memory, cpu = map(sum, zip(*replicas.cost.call().get().values(), strict=True))
        print(
            json.dumps({"who": name, "s": seconds, "extra MiB": memory, "CPU s": cpu}), flush=True
        )
