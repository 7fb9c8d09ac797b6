"""Three healthy replicas on a machine whose cores are all taken by other work."""

import contextlib
import os
import sys
import time

from tests.site import Training, frozen


def evictions(site):
    return [e["message"] for e in site.events("notice") if "goes on without" in e["message"]]


def participants_on_a_busy_machine(site, seconds):
    """Of each step."""
    training = Training(site, timeout=60, mesh={"replicas": 3}).start()
    first = len(training.commits(0))
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(site.start(sys.executable, "-c", "while True: pass").kill)
        with frozen(site.status()["hosts"][-1]["agent_pid"]):
            time.sleep(3)  # its heartbeat is late, and the others wait for its relay
        training.train_for(seconds)
    participants = [commit["participants"] for commit in training.commits(0)[first:]]
    assert evictions(site) == site.events("replica_behind") == []
    training.finish()
    return participants
