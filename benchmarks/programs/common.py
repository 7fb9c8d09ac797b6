"""Shared by the peer scripts, which run on the lab's login host."""

import json
import os
import re
import statistics
import subprocess
import time
from pathlib import Path


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


def wait_for_files(folder, count):
    wait_until(lambda: len(os.listdir(folder)) >= count)


def host_memory(job_id):
    """Sum RSS and PSS, in MiB, of the user's processes on the job's last node."""
    if not os.environ.get("PEER_MEMORY"):
        return {}
    time.sleep(3)
    node = run("scontrol", "show", "hostnames", run("squeue", "-hj", job_id, "-o%N")).split()[-1]
    probe = ["/usr/bin/python3", __file__]
    return json.loads(
        run("srun", f"--jobid={job_id}", "--overlap", "-N1", "-n1", "-w", node, *probe)
    )


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def median_ms(call, times=300):
    took = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        took.append(time.perf_counter() - start)
    return 1000 * statistics.median(took)


def per_second(call, times=5000):
    """All are made before any is waited for."""
    start = time.perf_counter()
    for reply in [call() for _ in range(times)]:
        reply.get()
    return times / (time.perf_counter() - start)


def report(peer, nodes, **figures):
    load = round(os.getloadavg()[0], 1)
    print(json.dumps({"peer": peer, "nodes": nodes, "load": load, **figures}), flush=True)


if __name__ == "__main__":
    total = {"procs": 0, "threads": 0, "rss_mib": 0, "pss_mib": 0}
    for proc in Path("/proc").glob("[0-9]*"):
        try:
            if proc.stat().st_uid != os.getuid() or int(proc.name) == os.getpid():
                continue
            lines = (proc / "smaps_rollup").read_text().splitlines()[1:]
            total["threads"] += len(os.listdir(proc / "task"))
        except OSError:
            continue
        kib = {line.split()[0]: int(line.split()[1]) for line in lines}
        total["procs"] += 1
        total["rss_mib"] += kib["Rss:"] // 1024
        total["pss_mib"] += kib["Pss:"] // 1024
    print(json.dumps(total))
