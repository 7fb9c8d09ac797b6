"""The checks of `meshctl doctor`."""

import importlib.util
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from meshctl import text
from meshctl.allocators.slurm import doctor as slurm
from meshctl.checkup import Checkup
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError
from meshctl.rdma.host import survey
from meshctl.rdma.host.findings import FIXES
from meshctl.store import runfolder

_IMPORT_SECONDS = 300


def examine(plan: Plan | None) -> Iterator[Checkup]:
    yield _torchft()
    yield from _fabric()
    try:
        runfolder.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        token = tempfile.NamedTemporaryFile(dir=runfolder.home(), prefix=".doctor")  # noqa: SIM115
    except OSError as error:
        fix = "set MESHCTL_HOME to a writable folder that all hosts share"
        yield Checkup("fail", "run folder", f"{runfolder.home()}: {error.strerror}", fix)
        return
    yield Checkup("ok", "run folder", f"{runfolder.home()} is writable")
    with token:
        scheduler = slurm.examine(plan)
        yield scheduler
        if scheduler.verdict == "ok":
            yield from _node(plan, token.name)


def _torchft() -> Checkup:
    if not all(map(importlib.util.find_spec, ("torch", "torchft"))):
        fix = "install meshctl with its `train` extra"
        return Checkup("warn", "torchft", "not installed, so replicas cannot train", fix)
    code = "import torch, torchft; print(torch.__version__)"
    try:
        done = subprocess.run(
            [sys.executable, "-Pc", code], capture_output=True, text=True, timeout=_IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Checkup(
            "warn", "torchft", "took over 5 minutes to import", "use a faster file system"
        )
    if done.returncode:
        fix = "reinstall the `train` extra, which holds opentelemetry below 1.46"
        return Checkup("fail", "torchft", done.stderr.strip().rpartition("\n")[2], fix)
    return Checkup("ok", "torchft", f"imports, with torch {done.stdout.strip()}")


def _fabric() -> Iterator[Checkup]:
    here = survey.this_host(None, {})
    if here.selected and here.binding:
        ports = text.count(len(here.selected), "port")
        yield Checkup("ok", "verbs", f"{ports} on this machine, through {here.binding}")
    elif not here.ports:
        yield Checkup("info", "verbs", "no RDMA device on this machine, so checks here use TCP")
    for found in here.findings:
        yield Checkup(found.severity, found.code, found.message, found.fix)


def _node(plan: Plan | None, token: str) -> Iterator[Checkup]:
    """What a node sees. `token` is a file in the run folders' home."""
    python, home = shlex.quote(sys.executable), runfolder.home()
    script = [
        *(plan.config.setup if plan else ()),
        "echo; echo node=$MESHCTL_HOST; echo memlock=$(ulimit -Hl)",
        "echo devices=$(ls /sys/class/infiniband 2>/dev/null | wc -l)",
        f"test -e {shlex.quote(token)} && echo home=yes",
        f"{python} -Pc 'import meshctl.agent.server' && echo python=yes; true",
    ]
    try:
        output = slurm.run_on_a_node(plan, "\n".join(script))
    except AllocationError as error:
        fix = "try again later, or pass a config that names your partition and account"
        why = str(error).rpartition("\n")[2]
        yield Checkup("warn", "nodes", f"untested, as a small job did not run: {why}", fix)
        return
    seen = dict(re.findall(r"(?m)^(\w+)=(.*)$", output))
    node, limit = seen.get("node", "a node"), seen.get("memlock", "")
    for key, what, fix in (
        ("home", home, "set MESHCTL_HOME to a folder on a shared file system"),
        ("python", sys.executable, "make the virtual environment on a shared file system"),
    ):
        if key in seen:
            yield Checkup("ok", "nodes", f"{node} can use {what}")
        else:
            yield Checkup("fail", "nodes", f"{node} cannot use {what}", fix)
    if seen.get("devices") == "0":
        yield Checkup("info", "verbs", f"{node} has no RDMA device, so checks there use TCP")
    elif limit.isdecimal():
        message = f"{node} limits locked memory to {text.size(int(limit) << 10)}"
        yield Checkup("warn", "memlock", message, FIXES["memlock"])
    else:
        yield Checkup(
            "ok", "memlock", f"unlimited on {node}; `meshctl rdma-check` tests its fabric"
        )
