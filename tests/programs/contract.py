"""The Python API's opening example. Usage: python contract.py [slurm]"""

import functools
import sys

import numpy

import meshctl


class Trainer(meshctl.Actor):
    @meshctl.endpoint
    def step(self, n):
        return meshctl.current_rank().rank + n


Job = functools.partial(meshctl.SlurmJob, partition="batch") if sys.argv[1:] else meshctl.LocalJob
with Job(meshes={"trainer": 2, "generator": 1}, spares=1) as job:
    print(job.report.verdict)
    hosts = job.state().trainer
    procs = hosts.spawn_procs(per_host={"gpus": 8})
    procs.setup_torch_env()
    actors = procs.spawn("trainer", Trainer)
    print(actors.step.call(3).get().values())
    print(actors.slice(hosts=0, gpus=1).step.call_one(3).get(timeout=5))

buffer, local = meshctl.RDMABuffer(numpy.arange(3)), numpy.zeros(3, int)
buffer.read_into(local).get()
buffer.write_from(local).get()
buffer.drop().get()
print(local)
