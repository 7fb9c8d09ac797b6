"""Random faults, one after another, on a run that must come through all of them whole."""

import random
import time

from tests.site import Training, eventually

FAULTS = {
    "kill": 8,
    "segfault": 3,
    "abort": 2,
    "stop": 1,
    "hang": 1,
    "gil": 1,
    "kill-lighthouse": 2,
    "kill-supervisor": 2,
    "kill-agent": 1,
    "cancel-job": 1,
}
_SIGNS = {"kill-lighthouse": "lighthouse_started", "kill-supervisor": "supervisor_started"}


def soak(site, count, seed):
    """Returns each fault's seconds to full strength, and the most descriptors an agent holds."""
    dice = random.Random(seed)
    training = Training(
        site,
        mesh={"replicas": 3, "spares": 1},
        slurm={"jobs": "per-replica"},
        recovery={"max_restarts": 1000, "host_timeout": "4s", "hang_timeout": "3s"},
    ).start()
    took = []
    for fault in dice.choices(list(FAULTS), list(FAULTS.values()), k=count):
        sign = _SIGNS.get(fault, "replica_failed")
        before, began = len(site.events(sign)), time.monotonic()
        command = "inject", "mesh", fault, "--replica", dice.randrange(3)
        # The supervisor may be moving, as the last fault's doing.
        eventually(lambda: site.cli(*command, status=None).returncode == 0)  # noqa: B023
        if fault != "abort":  # which only voids a step
            site.wait_event(sign, before + 1)
        training.wait_full_strength()
        took.append(time.monotonic() - began)
    agents = [p for p in site.processes() if p.cmdline()[-1:] == ["meshctl.agent"]]
    descriptors = max(agent.num_fds() for agent in agents)
    assert site.events("state_lost") == []
    training.finish()
    return took, descriptors
