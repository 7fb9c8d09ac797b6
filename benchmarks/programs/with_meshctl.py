"""with_meshctl.py calls|all_reduce NODES: the counterparts of with_monarch and with_torchrun."""

import socket
import sys
import tempfile
import time
from pathlib import Path

from common import host_memory, median_ms, report, run, wait_for_files

from meshctl import Actor, SlurmJob, endpoint, up


class Echo(Actor):
    @endpoint
    def hostname(self):
        return socket.gethostname()


def calls(nodes):
    start = time.time()
    with SlurmJob({"hosts": nodes}) as job:
        figures = {"state_s": time.time() - start}
        actors = job.state().hosts.spawn_procs().spawn("echo", Echo)
        assert len(set(actors.hostname.call().get(timeout=200).values())) == nodes
        figures["ready_s"] = time.time() - start
        figures.update(host_memory(run("squeue", "-ho", "%i")))
        one = actors.slice(hosts=nodes - 1)
        figures["call_one_ms"] = median_ms(lambda: one.hostname.call_one().get())
        figures["call_all_ms"] = median_ms(lambda: actors.hostname.call().get())
        report("meshctl", nodes, **figures)


def all_reduce(nodes):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        command = ["python", Path(__file__).with_name("with_torchrun.py"), "worker", folder]
        config = {"allocator": "slurm", "mesh": {"hosts_per_replica": nodes}}
        start = time.time()
        with up({**config, "trainer": {"command": command}}):
            wait_for_files(folder, nodes)
            report("meshctl", nodes, ready_s=time.time() - start)


{"calls": calls, "all_reduce": all_reduce}[sys.argv[1]](int(sys.argv[2]))
