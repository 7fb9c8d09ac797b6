import pytest
from msgspec.structs import replace

from meshctl.config.load import load
from meshctl.remote.protocol import ProcState
from meshctl.supervisor.workload.timeouts import stuck

PLAN = load({"recovery": {"hang_timeout": 60}})


def worker(step=5, **fields):
    return ProcState(1, step=step, first_step=step, **fields)


def verdict(since_last_kill=1e9, plan=PLAN, **replicas):
    return stuck({name: {0: each} for name, each in replicas.items()}, plan, since_last_kill)


def victim(**arguments):
    return (verdict(**arguments) or [None])[0]


def test_the_one_that_is_stuck_is_killed_and_not_those_that_wait_for_it():
    waiting = worker(idle_for=100)
    assert victim(a=waiting, b=worker(idle_for=61, busy_for=61)) == "b"
    assert victim(a=worker(busy_for=90), b=worker(silent_for=61)) == "b"
    assert victim(a=waiting, b=worker(step=None, stopped_for=11)) == "b"
    assert victim(a=worker(6, busy_for=70), b=worker(5, busy_for=65)) == "b"


def test_a_hang_is_named_by_its_cause_whichever_timer_runs_out_first():
    def summary(**times):
        return verdict(a=worker(idle_for=60.1, busy_for=60.1, **times))[2]

    assert "stopped by a signal" in summary(silent_for=59.9, stopped_for=9)
    assert "none of its threads ran" in summary(silent_for=59.9)
    assert "no step" in summary(silent_for=0.5)


def test_start_up_and_healing_are_not_hangs():
    starting = worker(step=None, idle_for=1e4, busy_for=1e4, silent_for=1e4)
    assert victim(a=starting, b=worker(idle_for=1e4)) is None


def test_a_deadlock_costs_one_worker_at_a_time():
    everyone = {"a": worker(6, idle_for=121), "b": worker(5, idle_for=121)}
    assert victim(**everyone) == "b"
    assert victim(since_last_kill=5, **everyone) is None


@pytest.mark.parametrize(
    ("recovery", "is_killed"),
    [({}, False), ({"hang_timeout": None}, False), ({"hang_timeout": "10m"}, True)],
)
def test_inferred_steps_bind_a_script_only_if_its_config_says_so(recovery, is_killed):
    plan = load({"recovery": recovery})
    asleep = worker(source="optimizer", is_watched=True, idle_for=1e5, busy_for=1e5)
    assert bool(victim(plan=plan, a=asleep)) == is_killed
    assert victim(plan=plan, a=replace(asleep, is_watched=False)) is None  # its wrapper goes on


def test_a_phase_excuses_everyone_until_its_own_timeout():
    waiting = worker(idle_for=1e4, busy_for=1e4)
    exporting = replace(waiting, phase="export", phase_ago=0, silent_for=1e4)
    assert victim(a=waiting, b=exporting) is None
    assert victim(a=waiting, b=replace(waiting, phase_ago=59)) is None
    assert victim(a=worker(), b=replace(waiting, phase_ago=61)) == "b"
    assert "'export' has run past" in verdict(a=waiting, b=replace(exporting, phase_overdue=1))[2]
