"""The check and RDMABuffer over SoftRoCE, beside perftest; and blame on a modelled fabric."""

import contextlib
import re
import subprocess
import time

from benchmarks.figures import last_json
from tests.labs.clusters import RoceLab
from tests.rdma import model
from tests.site import ROOT, eventually

RATE = "60mbit"  # low enough for two rails to fit within what the emulated CPUs can do
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def perftest(lab, tool, client, server, rail, *flags):
    """Gb/s from a client to a server, as the tool reports it."""
    common = [tool, "-d", f"rxe{rail}", "-x", "1", "-F", "-u", "18", *map(str, flags)]
    with subprocess.Popen([lab.script, "exec", str(server), *common], env=lab.env, **_QUIET):
        eventually(lambda: "18515" in lab("exec", server, "ss", "-Hltn"), "perftest to listen")
        output = lab("exec", client, *common, f"node{server}")
    mebibytes = re.findall(r"(?m)^\s*\d+\s+\d+\s+[\d.]+\s+([\d.]+)", output)[-1]
    return float(mebibytes) * 2**23 / 1e9


def blame(figures):
    for seed in range(6):
        hosts, switches, ports = model.random_faults(seed, 1024, 8)
        start = time.perf_counter()
        model.check(hosts, 8, model.with_bad_ports(ports), switches=switches)
        figures.add("1,024 hosts, 8 rails", s=time.perf_counter() - start)
    figures.show(
        "Planning and blame, with the model's own time",
        ("1,024 hosts, 8 rails", "s"),
        target="2 or less",
    )


def buffers(figures, site, who, rails, rounds=1):
    program = ROOT / "benchmarks" / "programs" / "buffer_speed.py"
    output = site.run(site.python, program, "SlurmJob", 24, rounds, env={"RAILS": rails}).stdout
    figures.add(who, **last_json(output))


def run(figures):
    blame(figures)
    with RoceLab(2) as lab, contextlib.closing(lab.site()) as site:
        config, large = site.config(mesh={"hosts_per_replica": 2}), ("-s", 2**20, "-t", 4, "-n", 24)
        site.cli("up", config)
        for _ in range(2):
            began = time.monotonic()
            links = site.json("rdma-check", "--run", "mesh")["links"]
            figures.add("rdma-check", s=time.monotonic() - began)
            began = time.monotonic()
            for link in links:  # for one second each, a tenth of what its defaults would take here
                perftest(
                    lab,
                    "ib_write_bw",
                    link["src"][-1],
                    link["dst"][-1],
                    link["rail"],
                    "-t",
                    16,
                    "-D",
                    1,
                )
            figures.add("ib_write_bw", s=time.monotonic() - began)
        figures.show("Four links", ("rdma-check", "s"), ("ib_write_bw", "s"), "0.5 or less")

        for node in (1, 2):
            for rail in (0, 1):
                lab("fault", "slow", node, rail, RATE)
        for _ in range(3):
            links = site.json("rdma-check", "--run", "mesh")["links"]
            gbps = next(k["gbps"] for k in links if (k["src"], k["rail"]) == ("node2", 0))
            figures.add("rdma-check", **{"Gb/s": gbps})
            for tool in ("ib_write_bw", "ib_read_bw"):
                figures.add(tool, **{"Gb/s": perftest(lab, tool, 2, 1, 0, *large)})
        figures.show(
            f"A link of {RATE}", ("rdma-check", "Gb/s"), ("ib_write_bw", "Gb/s"), "0.85 to 1.15"
        )
        site.cli("down", "mesh")

        buffers(figures, site, "one rail", "rxe0:1")
        buffers(figures, site, "two rails", "rxe0:1,rxe1:1")
        lab("fault", "clear")
        largest = "-s", 2**23, "-t", 4, "-n", 9  # 72 MiB, as ours moves
        for _ in range(3):
            buffers(figures, site, "unlimited", "rxe0:1", rounds=3)
            for tool in ("ib_write_bw", "ib_read_bw"):
                figures.add(f"unlimited {tool}", **{"Gb/s": perftest(lab, tool, 2, 1, 0, *largest)})
        for verb, tool in (("write_from", "ib_write_bw"), ("read_into", "ib_read_bw")):
            speed = f"{verb} Gb/s"
            figures.show(
                f"RDMABuffer at {RATE}", ("one rail", speed), (tool, "Gb/s"), "0.9 or more"
            )
            figures.show(
                "RDMABuffer", ("unlimited", speed), (f"unlimited {tool}", "Gb/s"), "0.9 or more"
            )
            figures.show("Striping", ("two rails", speed), ("one rail", speed), "1.7 or more")
            figures.show("Emulated CPU", ("unlimited", f"{verb} CPU s/GiB"))
