"""What `make gpu` runs, in order."""

from typing import NamedTuple

DEVICE_VARIABLE = "GPU_SCENARIOS_DEVICE"


class Scenario(NamedTuple):
    name: str
    test: str  # pytest's id, less the device
    seconds: float = 75  # at most


def _own(test):
    return f"tests/gpu/test_scenarios.py::test_{test}"


SCENARIOS = (
    Scenario("gpu-stage", _own("the_gpu_stage")),
    Scenario("collective", _own("the_collective_stage_on_one_host")),
    Scenario("collective-shared", _own("the_collective_stage_on_hosts_that_share_the_device")),
    Scenario("starter", _own("the_starter_alone")),
    Scenario("demo", _own("the_demo")),
    Scenario("warm-restarts", _own("restarts_are_warm")),
    Scenario("why", _own("why_names_the_rank_and_the_line_of_a_hang")),
    Scenario("waits-ddp", _own("timed_waits_name_a_slow_rank")),
    Scenario("waits-torchft", _own("timed_waits_name_a_slow_replica")),
    Scenario("buffers", "tests/rdma/buffers/test_buffers.py::test_device_memory_at_either_end"),
    Scenario("healing", _own("a_killed_replica_heals_on_the_device")),
    Scenario("checkpoints", _own("a_killed_worker_loads_its_last_step_from_memory")),
    Scenario("first-quorum", _own("the_first_quorum_heals_beside_the_backends_collectives")),
    Scenario("kills", _own("survivors_outlive_kills_and_the_victims_rejoin"), 240),
)
