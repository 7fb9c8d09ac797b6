"""`make gpu` itself, on a machine that shows no GPU."""

import os
import signal
import subprocess
import sys
import venv

import psutil
import pytest

from tests.gpu import __main__ as runner
from tests.gpu.scenarios import DEVICE_VARIABLE, SCENARIOS, Scenario
from tests.site import ROOT, eventually

FAULTY = """
import os, pathlib, signal, subprocess, time, pytest
pytestmark = pytest.mark.parametrize("device", ["cpu"])
def test_fails(device):
    assert not device, "wrong sums"
def test_skips(device):
    pytest.skip("no such thing")
def test_crashes(device):
    os._exit(7)
def test_hangs(device):
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    pathlib.Path(__file__).with_name("pid").write_text(str(child.pid))
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # deaf to pytest's timeout, as in a driver
    time.sleep(1000)
def test_passes(device):
    pass
"""


def make(*settings):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": "", "PYTHONPATH": ""}
    command = ["make", "--no-print-directory", "gpu", *settings]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=240)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare" / "bin" / "python"


def test_without_a_gpu_it_skips_with_the_reason_and_needs_no_package(bare_python):
    done = make(f"PYTHON={bare_python}")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(("skipped: there is no NVIDIA driver", "skipped: the NVIDIA"))


def test_missing_packages_are_named(bare_python):
    done = make(f"PYTHON={bare_python}", "DEVICE=cpu")
    assert done.returncode != 0
    assert [n for n in ("'torchft>=", "'msgspec>=", "'pytest'") if n not in done.stderr] == []


def test_an_unknown_scenario_is_refused():
    done = make(f"PYTHON={sys.executable}", "ONLY=kils")
    assert (done.returncode != 0, "there is no scenario kils" in done.stderr) == (True, True)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_cuda_is_used_only_on_request_and_every_scenario_is_listed(device):
    env = {name: value for name, value in os.environ.items() if name != DEVICE_VARIABLE}
    env |= {DEVICE_VARIABLE: device} if device else {}
    borrowed = [s.test for s in SCENARIOS if not s.test.startswith("tests/gpu/")]
    targets = ["tests/gpu/test_scenarios.py", *(f"{t}[{device or 'cpu'}]" for t in borrowed)]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *targets]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    collected = {line for line in done.stdout.splitlines() if "::" in line}
    assert collected == {f"{scenario.test}[{device or 'cpu'}]" for scenario in SCENARIOS}


def test_scenarios_that_all_hang_each_get_their_turn_within_the_budget():
    left = runner.BUDGET_SECONDS
    for number, scenario in enumerate(SCENARIOS, 1):
        seconds = runner.time_limit(scenario, left, len(SCENARIOS) - number)
        assert seconds >= 20
        left -= seconds
    assert left >= 0


def faulty(folder, *names, seconds=60):
    (folder / "test_faulty.py").write_text(FAULTY)
    return [Scenario(name, f"{folder}/test_faulty.py::test_{name}", seconds) for name in names]


@pytest.mark.slow
def test_one_failure_hides_no_other_result(tmp_path, capsys):
    scenarios = faulty(tmp_path, "fails", "crashes", "absent", "skips", "passes")
    with (tmp_path / "log").open("w") as log:
        verdicts = runner.run_all(scenarios, "cpu", float("inf"), tmp_path, log)
    assert verdicts == ["failed", "failed", "failed", "skipped", "passed"]
    table = capsys.readouterr().out
    assert [s for s in ("wrong sums", "exited with 7", "no such thing") if s not in table] == []


@pytest.mark.long
def test_a_scenario_that_hangs_is_killed_with_all_that_it_started(tmp_path):
    with (tmp_path / "log").open("w") as log:
        result = runner.run(*faulty(tmp_path, "hangs"), "cpu", 20, tmp_path, log)
    assert result == ("failed", "killed after 20 s")
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(tmp_path, number):
    def started():
        names = ["pid", "environ"]
        seen = (process.info for process in psutil.process_iter(names, ad_value={}))
        return [p["pid"] for p in seen if (p["environ"] or {}).get("TMPDIR") == str(tmp_path)]

    command = [sys.executable, "-m", "tests.gpu", "--device=cpu", f"--log={tmp_path}/log", "kills"]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        eventually(lambda: list(tmp_path.glob("gpu-*/kills/*/commits")), "training")
        assert len(started()) > 3
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert started() == []
