"""pull_speed.py: 1 GiB into a reader's own memory, by WeightSync and by one bare RDMABuffer."""

import json
import time
from pathlib import Path

import torch
from common import mebibytes

import meshctl

GIB, TENSORS = 1 << 30, 128


class End(meshctl.Actor):
    def __init__(self):
        self.flat = torch.ones(GIB // 4)
        self.state = {f"layer{i}": part for i, part in enumerate(self.flat.chunk(TENSORS))}

    @meshctl.endpoint
    def offer(self):
        self.sync = meshctl.WeightSync()
        self.sync.publish(self.state)
        return {"pull": self.sync, "bare": meshctl.RDMABuffer(self.flat)}

    @meshctl.endpoint
    def take(self, who, source):
        Path("/proc/self/clear_refs").write_text("5")
        before, start = mebibytes("VmRSS"), time.perf_counter()
        source.pull(into=self.state) if who == "pull" else source.read_into(self.flat).get()
        speed = GIB * 8 / 1e9 / (time.perf_counter() - start)
        return {"who": who, "Gb/s": speed, "extra MiB": mebibytes("VmHWM") - before}


with meshctl.LocalJob({"a": 2}) as job:
    ends = job.state().a.spawn_procs().spawn("end", End)
    sources = ends.slice(hosts=0).offer.call_one().get()
    for who in list(sources) * 7:
        print(json.dumps(ends.slice(hosts=1).take.call_one(who, sources[who]).get()), flush=True)
