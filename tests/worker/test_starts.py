"""A worker must not be able to tell a warm or a cold start from plain `python`."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

from meshctl.supervisor.workload.command import Command
from tests.site import PROGRAMS


def printed(output, tag):
    return [line.partition(f"{tag} ")[2] for line in output.splitlines() if f"{tag} " in line]


@contextlib.contextmanager
def children_inherit_sigint(disposition):
    before = signal.signal(signal.SIGINT, disposition)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def logged(local, pattern):
    """The messages in a log of ours, each of which must have its time."""
    text = "".join(path.read_text() for path in local.run_dir().glob(f"logs/{pattern}"))
    return "\n".join(re.findall(r"(?m)^\d{4}-\S+Z [A-Z]+ meshctl\.worker\.\w+: (.*)", text))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "warm"),
    [("sub/introspect.py", True), ("-m sub.introspect", True), ("sub/introspect.py", False)],
)
def test_a_script_sees_what_it_would_under_python(local, target, warm):
    (local.folder / "sub").mkdir()
    shutil.copy(PROGRAMS / "introspect.py", local.folder / "sub")
    args, env = [*target.split(), "a b", "--c"], {"OMP_NUM_THREADS": "2"}
    # A shell's background job ignores SIGINT, and hands that on. Workers get the default however
    # `meshctl up` was started, so the `python` to compare with is one in the foreground.
    with children_inherit_sigint(signal.SIG_DFL):
        (expected,) = printed(local.run(local.python, *args, env=env).stdout, "SAME")
    trainer = {"command": ["python", *args], "env": env, "warm_start": warm}

    with children_inherit_sigint(signal.SIG_IGN):
        output = local.cli("up", local.config(trainer=trainer)).stdout

    assert list(map(json.loads, printed(output, "SAME"))) == [json.loads(expected)] * 2
    assert printed(output, "PRELOADED") == [str(warm)] * 2
    first, second = map(json.loads, printed(output, "FRESH"))
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert local.events("replica_failed")[0]["summary"] == "exited with status 7"
    if warm:
        assert re.search(r"preloaded torch in \S+s\nready after", logged(local, "forkserver*"))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["python sum.py", "sh -c 'python sum.py'"])
def test_one_replica_is_a_plain_torch_distributed_launcher(local, command):
    local.write(
        "sum.py",
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group(os.environ['MESHCTL_BACKEND'])\n"
        "dist.all_reduce(total := torch.ones(1))\n"
        "print('SUM', total.item(), 'TORCHFT_LIGHTHOUSE' in os.environ)\n"
        "dist.destroy_process_group()\n",
    )
    config = local.config(mesh={"hosts_per_replica": 2}, trainer={"command": command})
    assert printed(local.cli("up", config).stdout, "SUM") == ["2.0 False"] * 2
    if command.startswith("sh"):
        assert re.search(r"starting.*\nready on port \d+", logged(local, "store*"))


def test_the_shim_imports_nothing_that_only_torch_needs():
    code = "import sys, meshctl.worker.shim; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"logging", "importlib.metadata", "meshctl.worker.compat"} & set(loaded)
    assert "inspect" not in loaded or sys.version_info >= (3, 14)  # where `traceback` needs it


def test_a_script_that_reports_progress_is_killed_when_it_hangs(local):
    local.write(
        "steps.py",
        "import os, time, meshctl\n"
        "def stuck_here(): time.sleep(1000)\n"
        "meshctl.progress(3)\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': stuck_here()\n",
    )
    local.cli(
        "up", local.config(trainer={"command": "python steps.py"}, recovery={"hang_timeout": 1})
    )
    (failure,) = local.events("replica_failed")
    assert (failure["kind"], "in stuck_here" in failure["detail"]) == ("hang", True)
    assert local.events("state_lost")[0]["step"] == 3


@pytest.mark.parametrize(
    ("argv", "flags", "script"),
    [
        ("python -u a.py -m", [], ["a.py", "-m"]),
        ("python3 -X dev -O -m a", ["-X", "dev", "-O"], ["-m", "a"]),
        ("python -i a.py", (), None),
        ("/other/python a.py", [], ["a.py"]),
        ("bash a.py", (), None),
    ],
)
def test_which_commands_get_the_shim(argv, flags, script):
    command = Command.parse(argv.split())
    assert (command.flags, command.script) == (flags, script)
