"""with_meshctl.py calls|all_reduce NODES: the counterparts of with_monarch and with_torchrun."""

import json
import socket
import sys
import tempfile
import time
from pathlib import Path

from common import host_memory, median_ms, per_second, report, run, wait_for_files

from meshctl import Actor, SlurmJob, attach, endpoint, up


class Echo(Actor):
    @endpoint
    def hostname(self):
        return socket.gethostname()


def phases(run_dir, start, answered):
    """Where the time went, by the times that the run's folder records."""
    events = map(json.loads, (run_dir / "events.jsonl").read_text().splitlines())
    at = {event["event"]: event["time"] for event in events}
    ends = {
        "submit_s": at["queued"],
        "agents_s": max(path.stat().st_mtime for path in run_dir.glob("hosts/*.json")),
        "supervisor_s": at["check_started"],
        "check_s": at["ready"],
        "actors_s": answered,
    }
    return {
        name: end - began
        for (name, end), began in zip(ends.items(), [start, *ends.values()], strict=False)
    }


def calls(nodes):
    start = time.time()
    with SlurmJob({"hosts": nodes}) as job:
        actors = job.state().hosts.spawn_procs().spawn("echo", Echo)
        assert len(set(actors.hostname.call().get(timeout=200).values())) == nodes
        answered = time.time()
        figures = {"ready_s": answered - start, **phases(attach().run_dir, start, answered)}
        figures.update(host_memory(run("squeue", "-ho", "%i")))
        one = actors.slice(hosts=nodes - 1)
        figures["call_one_ms"] = median_ms(lambda: one.hostname.call_one().get())
        figures["call_all_ms"] = median_ms(lambda: actors.hostname.call().get())
        figures["calls_per_s"] = per_second(one.hostname.call_one)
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
