"""Whether a worker is seen to wait for others."""

import _thread
import queue
import sys
import threading

import pytest

from meshctl.worker import watcher
from tests.site import eventually


@pytest.mark.parametrize(("module", "waits"), [("torchft.manager", True), ("my_hooks", False)])
def test_on_a_gpu_a_backward_pass_waits_in_a_thread_of_torchs(module, waits):
    entered, release, answers = (queue.SimpleQueue() for _ in range(3))
    names = {"__name__": module, "entered": entered, "release": release, "ident": _thread.get_ident}
    _thread.start_new_thread(exec, ("entered.put(ident()); release.get()", names))
    hook = entered.get()

    def look():
        main = threading.main_thread().ident
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "_engine_run_backward")
        answers.put(watcher._main_thread_waits_for_peers())

    def _engine_run_backward():
        return answers.get(timeout=60)

    threading.Thread(target=look).start()
    try:
        assert _engine_run_backward() == waits
    finally:
        release.put(1)
        eventually(lambda: hook not in sys._current_frames())
