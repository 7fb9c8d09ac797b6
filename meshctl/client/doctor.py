"""The checks of `meshctl doctor`."""

import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Literal, NamedTuple

from meshctl import text
from meshctl.allocators.slurm import queries, sbatch
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError
from meshctl.rdma.host import survey
from meshctl.rdma.host.findings import FIXES
from meshctl.store import runfolder

_NODE_WAIT_SECONDS = 20
_JOB_OPTIONS = ("partition", "account", "qos", "reservation", "constraint", "gpus-per-node", "gres")


class Result(NamedTuple):
    verdict: Literal["ok", "info", "warn", "fail"]
    subject: str
    message: str
    fix: str = ""


def examine(plan: Plan | None) -> Iterator[Result]:
    yield _torchft()
    yield from _fabric()
    try:
        runfolder.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        token = tempfile.NamedTemporaryFile(dir=runfolder.home(), prefix=".doctor")  # noqa: SIM115
    except OSError as error:
        fix = "set MESHCTL_HOME to a writable folder that all hosts share"
        yield Result("fail", "run folder", f"{runfolder.home()}: {error.strerror}", fix)
        return
    yield Result("ok", "run folder", f"{runfolder.home()} is writable")
    with token:
        yield from _slurm(plan, token.name)


def _torchft() -> Result:
    if not all(map(importlib.util.find_spec, ("torch", "torchft"))):
        fix = "install meshctl with its `train` extra"
        return Result("warn", "torchft", "not installed, so replicas cannot train", fix)
    code = "import torch, torchft; print(torch.__version__)"
    try:
        done = subprocess.run(
            [sys.executable, "-Pc", code], capture_output=True, text=True, timeout=300
        )
    except subprocess.TimeoutExpired:
        return Result(
            "warn", "torchft", "took over 5 minutes to import", "use a faster file system"
        )
    if done.returncode:
        fix = "reinstall the `train` extra, which holds opentelemetry below 1.46"
        return Result("fail", "torchft", done.stderr.strip().rpartition("\n")[2], fix)
    return Result("ok", "torchft", f"imports, with torch {done.stdout.strip()}")


def _fabric() -> Iterator[Result]:
    here = survey.this_host(None, {})
    if here.selected and here.binding:
        ports = text.count(len(here.selected), "port")
        yield Result("ok", "verbs", f"{ports} on this machine, through {here.binding}")
    elif not here.ports:
        yield Result("info", "verbs", "no RDMA device on this machine, so checks here use TCP")
    for found in here.findings:
        yield Result(found.severity, found.code, found.message, found.fix)


def _slurm(plan: Plan | None, token: str) -> Iterator[Result]:
    severity: Literal["fail", "warn"] = (
        "fail" if plan and plan.config.allocator == "slurm" else "warn"
    )
    if not shutil.which("sbatch"):
        fix = "for a cluster, use its login host, or `module load slurm`"
        yield Result(
            "fail" if severity == "fail" else "info", "SLURM", "sbatch is not on PATH", fix
        )
        return
    try:
        partitions = queries.partitions()
        version = queries.run("sinfo", "--version").strip()
    except AllocationError as error:
        fix = "try `scontrol ping`, and check SLURM_CONF"
        yield Result(severity, "SLURM", str(error).rpartition("\n")[2], fix)
        return
    names = ", ".join(partition.name for partition in partitions)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (20, 11):
        yield Result("fail", "SLURM", f"{version} lacks srun --overlap", "it needs 20.11 or later")
        return
    yield Result("ok", "SLURM", f"{version} answers; partitions: {names}")
    yield from _node(plan, token)


def _node(plan: Plan | None, token: str) -> Iterator[Result]:
    options = plan.config.slurm.options if plan else {}
    python, home = shlex.quote(sys.executable), runfolder.home()
    script = [
        *(plan.config.setup if plan else ()),
        "echo; echo node=$SLURMD_NODENAME; echo memlock=$(ulimit -Hl)",
        "echo devices=$(ls /sys/class/infiniband 2>/dev/null | wc -l)",
        f"test -e {shlex.quote(token)} && echo home=yes",
        f"{python} -Pc 'import meshctl.agent.server' && echo python=yes; true",
    ]
    try:
        output = queries.run(
            *("env", *(f"--unset={name}" for name in sbatch.inherited_variables())),
            *("srun", "-N1", "-n1", "-t1", "-Jmeshctl-doctor", f"--immediate={_NODE_WAIT_SECONDS}"),
            *(f"--{name}={options[name]}" for name in _JOB_OPTIONS if name in options),
            *("--chdir=/", "bash", "-c", "\n".join(script)),
        )
    except AllocationError as error:
        fix = "try again later, or pass a config that names your partition and account"
        why = str(error).rpartition("\n")[2]
        yield Result("warn", "nodes", f"untested, as a small job did not run: {why}", fix)
        return
    seen = dict(re.findall(r"(?m)^(\w+)=(.*)$", output))
    node, limit = seen.get("node", "a node"), seen.get("memlock", "")
    for key, what, fix in (
        ("home", home, "set MESHCTL_HOME to a folder on a shared file system"),
        ("python", sys.executable, "make the virtual environment on a shared file system"),
    ):
        if key in seen:
            yield Result("ok", "nodes", f"{node} can use {what}")
        else:
            yield Result("fail", "nodes", f"{node} cannot use {what}", fix)
    if seen.get("devices") == "0":
        yield Result("info", "verbs", f"{node} has no RDMA device, so checks there use TCP")
    elif limit.isdecimal():
        message = f"{node} limits locked memory to {text.size(int(limit) << 10)}"
        yield Result("warn", "memlock", message, FIXES["memlock"])
    else:
        yield Result("ok", "memlock", f"unlimited on {node}; `meshctl rdma-check` tests its fabric")
