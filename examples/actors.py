"""Actors on checked hosts. Usage: python actors.py [slurm]"""

import socket
import sys

import meshctl


class Counter(meshctl.Actor):
    def __init__(self, start: int) -> None:
        self.total = start

    @meshctl.endpoint
    def add(self, amount: int) -> int:
        self.total += amount * meshctl.current_rank().rank
        return self.total

    @meshctl.endpoint
    def host(self) -> str:
        return socket.gethostname()


Job = meshctl.SlurmJob if "slurm" in sys.argv else meshctl.LocalJob
with Job(meshes={"workers": 2}) as job:
    print(job.report)
    procs = job.state().workers.spawn_procs(per_host={"gpus": 2})
    counters = procs.spawn("counters", Counter, 100)
    print(counters.add.call(10).get().values())
    print(counters.slice(hosts=1, gpus=0).host.call_one().get(timeout=30))
