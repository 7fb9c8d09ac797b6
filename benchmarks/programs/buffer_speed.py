"""buffer_speed.py LocalJob|SlurmJob|monarch MIB ROUNDS: one buffer, read and written in turn.

It prints, for each, Gb/s and the CPU seconds of both ends for one GiB.
"""

import json
import os
import statistics
import sys
import time

job_kind, size, rounds = sys.argv[1], int(sys.argv[2]) << 20, int(sys.argv[3])
if job_kind == "monarch":
    from monarch.actor import Actor, endpoint, this_host
    from monarch.rdma import RDMABuffer
else:
    import meshctl
    from meshctl import Actor, RDMABuffer, endpoint


class End(Actor):
    def __init__(self):
        self.data = memoryview(bytearray(b"x") * size)
        self.buffer = RDMABuffer(self.data)

    @endpoint
    def offer(self):
        return self.buffer

    @endpoint
    def cpu(self):
        return time.process_time()

    @endpoint
    def move(self, verb, buffer):
        start = time.perf_counter()
        getattr(buffer, verb)(self.data if job_kind == "monarch" else self.buffer).get()
        return time.perf_counter() - start


def measure(procs):
    ends, figures = procs.spawn("end", End).flatten("rank"), {}
    buffer, peer = ends.slice(rank=0).offer.call_one().get(), ends.slice(rank=1)
    for verb in ("read_into", "write_from"):
        peer.move.call_one(verb, buffer).get()
        cpu = sum(ends.cpu.call().get().values())
        seconds = [peer.move.call_one(verb, buffer).get() for _ in range(rounds)]
        figures[f"{verb} Gb/s"] = size * 8 / 1e9 / statistics.median(seconds)
        figures[f"{verb} CPU s/GiB"] = (
            (sum(ends.cpu.call().get().values()) - cpu) * 2**30 / size / rounds
        )
    print(json.dumps(figures), flush=True)


if job_kind == "monarch":
    measure(this_host().spawn_procs(per_host={"procs": 2}))
else:
    with getattr(meshctl, job_kind)({"a": 2}, recovery={"host_timeout": 30}) as job:
        rails = {"MESHCTL_PORTS": os.environ["RAILS"]} if "RAILS" in os.environ else {}
        measure(job.state().a.spawn_procs(env=rails))
