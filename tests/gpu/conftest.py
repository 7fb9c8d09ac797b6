import os

import pytest

from tests.gpu.scenarios import DEVICE_VARIABLE

_LOG_CHARACTERS = 4000


@pytest.fixture(params=[os.environ.get(DEVICE_VARIABLE, "cpu")])
def device(request, monkeypatch):
    """Only `make gpu` asks for cuda. Any other run is a rehearsal, from which GPUs are hidden."""
    if request.param == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CUDA's and NCCL's errors are in the workers' logs, and the machine may soon be gone."""
    report = yield
    if report.failed and call.when == "call" and "local" in item.funcargs:
        for log in sorted(item.funcargs["local"].home.glob("runs/*/*/logs/*.log")):
            is_in_the_story = log.name.startswith(("super", "agent", "guard", "lighth"))
            if not is_in_the_story and (text := log.read_text(errors="replace")):
                report.sections.append((log.name, text[-_LOG_CHARACTERS:]))
    return report
