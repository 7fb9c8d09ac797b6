"""RDMABuffer on one machine: beside memcpy, iperf3, Monarch, NIXL and torchft's HTTP transport."""

import ctypes
import json
import subprocess
import time

from benchmarks import baseline_torchrun
from benchmarks.figures import last_json, local_site, peer_beside, peer_environment
from tests.site import ROOT

PROGRAMS = ROOT / "benchmarks" / "programs"
MIB = 256
VERBS = ("read_into", "write_from")


def memcpy():
    source, target = (ctypes.create_string_buffer(b"x" * (MIB << 20)) for _ in "ab")
    start = time.perf_counter()
    for _ in range(5):
        ctypes.memmove(target, source, MIB << 20)
    return 5 * (MIB << 23) / 1e9 / (time.perf_counter() - start)


def iperf3():
    port = ["-p", str(baseline_torchrun.free_port())]
    server = ["iperf3", "-s1", "-B", "127.0.0.1", "--forceflush", *port]
    with subprocess.Popen(server, stdout=subprocess.PIPE) as listening:
        listening.stdout.readline()
        output = subprocess.check_output(["iperf3", "-Jt2", "-c", "127.0.0.1", *port], timeout=30)
    return json.loads(output)["end"]["sum_received"]["bits_per_second"] / 1e9


def nixl(site, channel):
    transports = {"memory": "sm,tcp", "tcp": "tcp"}[channel]
    folder = str(peer_beside("nixl", site.python))
    env = {"PYTHONPATH": folder, "UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
    return last_json(site.run(site.python, PROGRAMS / "nixl_speed.py", MIB, 5, env=env).stdout)


def run(figures):
    program, monarch = PROGRAMS / "buffer_speed.py", peer_environment("monarch") / "bin/python"
    with local_site() as site:
        for _ in range(3):
            for channel in ("memory", "tcp"):
                done = site.run(
                    site.python, program, "LocalJob", MIB, 5, env={"MESHCTL_CHANNELS": channel}
                )
                figures.add(channel, **last_json(done.stdout))
                figures.add(f"NIXL, {channel}", **nixl(site, channel))
            figures.add("memcpy", **{"Gb/s": memcpy()})
            figures.add("iperf3", **{"Gb/s": iperf3()})
            figures.add(
                "Monarch", **last_json(site.run(monarch, program, "monarch", MIB, 2).stdout)
            )
        for verb in VERBS:
            speed, cpu = f"{verb} Gb/s", f"{verb} CPU s/GiB"
            figures.show("Same host", ("memory", speed), ("memcpy", "Gb/s"), "0.5 or more")
            figures.show("TCP", ("tcp", speed), ("iperf3", "Gb/s"), "0.7 or more")
            figures.show("TCP", ("tcp", speed), ("Monarch", speed), "1 or more")
            figures.show("CPU", ("tcp", cpu), ("Monarch", cpu))
            for channel in ("memory", "tcp"):
                figures.show("Beside NIXL", (channel, speed), (f"NIXL, {channel}", speed))
                figures.show("CPU", (channel, cpu), (f"NIXL, {channel}", cpu))

        for channel in ("memory", "tcp"):
            for name in ("pull_speed.py", "heal_speed.py"):
                done = site.run(site.python, PROGRAMS / name, env={"MESHCTL_CHANNELS": channel})
                for line in done.stdout.splitlines():
                    if line.startswith("{"):
                        row = json.loads(line)
                        figures.add(f"{row.pop('who')}, {channel}", **row)
            pull, bare = f"pull, {channel}", f"bare, {channel}"
            figures.show("Pulling 1 GiB into place", (pull, "Gb/s"), (bare, "Gb/s"), "0.8 or more")
            figures.show("The reader's memory", (pull, "extra MiB"), target="51 MiB or less")
            http = f"HTTP, {channel}"
            for who in (f"meshctl, {channel}", f"meshctl in place, {channel}"):
                figures.show("Healing 1 GiB", (who, "s"), (http, "s"), "0.5 or less")
                figures.show(
                    "Memory of both ends",
                    (who, "extra MiB"),
                    (http, "extra MiB"),
                    "102 MiB or less",
                )
                figures.show("CPU of both ends", (who, "CPU s"), (http, "CPU s"))
