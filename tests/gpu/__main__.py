"""`make gpu`: each scenario in a pytest of its own, within one budget, and a table of the results.

Until it has said what is missing, it needs only the standard library.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.gpu import machine
from tests.gpu.scenarios import DEVICE_VARIABLE, SCENARIOS

ROOT = Path(__file__).resolve().parents[2]
BUDGET_SECONDS = 470

_IMPORT_SECONDS = 120  # torch, from a cold disk
_RESERVED_SECONDS = 20  # for each later scenario, so that a few that hang do not use up its time
_REPORT_SECONDS = 5  # for pytest to report its own timeout, before it is killed
_KILL_SECONDS = 10
_REASON_WIDTH = 160
_MARK = "GPU_SCENARIOS_FOLDER"  # in the environment of all that we start, detached or not


class Result(NamedTuple):
    verdict: str  # passed, failed or skipped
    reason: str = ""


def environment(device, folder):
    """meshctl comes from this tree, installed or not. Of several GPUs, only the first is used."""
    others = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *(str(Path(p).resolve()) for p in others)]),
        "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        DEVICE_VARIABLE: device,
        _MARK: str(folder),
    }


def describe_machine(device, folder):
    """Exits if this Python cannot run the scenarios."""
    advice = "Give another as PYTHON=..., or see docs/hardware.md"
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11. {advice}")
    if missing := machine.missing_packages(ROOT):
        sys.exit(f"{sys.executable} lacks: {' '.join(map(repr, missing))}\n{advice}")
    command, env = [sys.executable, "-m", machine.__name__, device], environment(device, folder)
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=_IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:
        sys.exit(f"torch did not load and reach the device in {_IMPORT_SECONDS} s")
    if done.returncode:
        sys.exit(f"{done.stderr}{sys.executable} cannot run the scenarios. {advice}")
    return done.stdout.splitlines()[-1]


def time_limit(scenario, seconds_left, later_scenarios):
    fair_share = seconds_left / (later_scenarios + 1)
    spare = seconds_left - later_scenarios * _RESERVED_SECONDS
    return min(scenario.seconds, max(spare, fair_share))


def run(scenario, device, seconds, folder, log):
    if seconds <= _REPORT_SECONDS + 1:
        return Result("failed", "not run: the budget is spent")
    report = folder / f"{scenario.name}.xml"
    command = [
        *(sys.executable, "-m", "pytest", f"{scenario.test}[{device}]"),
        *("-p", "pytest_timeout", f"--timeout={seconds - _REPORT_SECONDS:.0f}"),
        *("-p", "no:cacheprovider", "--tb=short", "--no-header"),
        *(f"--junitxml={report}", f"--basetemp={folder / scenario.name}"),
    ]
    print(f"\n##### {scenario.name}", file=log, flush=True)
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    process = subprocess.Popen(command, cwd=ROOT, env=environment(device, folder), **streams)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return Result("failed", f"killed after {seconds:.0f} s")
    finally:
        process.kill()
        kill_leftovers(folder)
        process.poll()
    return read_result(report, status)


def read_result(report, status):
    case = ElementTree.parse(report).find(".//testcase") if report.exists() else None
    if case is None:
        return Result("failed", f"pytest reported no test, and exited with {status}")
    for tag, verdict in (("failure", "failed"), ("error", "failed"), ("skipped", "skipped")):
        if (found := case.find(tag)) is not None:
            return Result(verdict, found.get("message", "").removeprefix("AssertionError: "))
    return Result("failed", f"pytest exited with {status}") if status else Result("passed")


def kill_leftovers(folder):
    """Again and again, since a supervisor may be starting more."""
    import psutil

    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        left = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):  # it has gone, or is another user's
                if process.environ().get(_MARK) == str(folder):
                    process.kill()
                    left.append(process.pid)
        if not left:
            return
        time.sleep(0.05)
    print(f"these processes outlive SIGKILL: {left}", file=sys.stderr)


def run_all(scenarios, device, deadline, folder, log):
    """Prints each row as it is known, and returns the verdicts."""
    verdicts = []
    for number, scenario in enumerate(scenarios, 1):
        began = time.monotonic()
        seconds = time_limit(scenario, deadline - began, len(scenarios) - number)
        verdict, reason = run(scenario, device, seconds, folder, log)
        took, reason = time.monotonic() - began, textwrap.shorten(reason, _REASON_WIDTH)
        print(f"{scenario.name:18} {verdict:7} {took:4.0f} s  {reason}".rstrip(), flush=True)
        verdicts.append(verdict)
    return verdicts


def main():
    began, names = time.monotonic(), [scenario.name for scenario in SCENARIOS]
    parser = argparse.ArgumentParser(prog="make gpu")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("only", nargs="*")
    args = parser.parse_args()
    if unknown := [name for name in args.only if name not in names]:
        parser.error(f"there is no scenario {unknown[0]}; there are: {' '.join(names)}")
    if args.device == "cuda" and (reason := machine.why_no_gpu()):
        print(f"skipped: {reason}")
        return 0

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # so that the clean-up runs
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    chosen = [scenario for scenario in SCENARIOS if scenario.name in (args.only or names)]
    folder = Path(tempfile.mkdtemp(prefix="gpu-"))
    try:
        heading = describe_machine(args.device, folder)
        args.log.parent.mkdir(parents=True, exist_ok=True)
        with args.log.open("w") as log:
            print(heading, file=log)
            print(heading, flush=True)
            verdicts = run_all(chosen, args.device, began + BUDGET_SECONDS, folder, log)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    counts = ", ".join(f"{verdicts.count(v)} {v}" for v in ("passed", "failed", "skipped"))
    print(f"{counts} in {time.monotonic() - began:.0f} s; the details are in {args.log}")
    return 1 if "failed" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
