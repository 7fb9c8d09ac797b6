from meshctl.config.spec import RecoveryConfig
from meshctl.remote.protocol import ProcState
from meshctl.supervisor.workload.failures import describe, stuck

RECOVERY = RecoveryConfig(hang_timeout=60)


def worker(step=5, **times):
    return ProcState(1, step=step, first_step=step, **times)


def victim(since_last_kill=1e9, **workers):
    return (stuck(workers, RECOVERY, since_last_kill) or [None])[0]


def test_the_one_that_is_stuck_is_killed_and_not_those_that_wait_for_it():
    waiting = worker(idle_for=100)
    assert victim(a=waiting, b=worker(idle_for=61, busy_for=61)) == "b"
    assert victim(a=worker(busy_for=90), b=worker(silent_for=61)) == "b"
    assert victim(a=waiting, b=worker(step=None, stopped_for=11)) == "b"
    assert victim(a=worker(6, busy_for=70), b=worker(5, busy_for=65)) == "b"


def test_a_hang_is_named_by_its_cause_whichever_timer_runs_out_first():
    def summary(**times):
        return stuck({"a": worker(idle_for=60.1, busy_for=60.1, **times)}, RECOVERY, 1e9)[1]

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


def test_an_exception_is_summed_up_by_its_first_line():
    error = 'Traceback (most recent call last):\n  File "a", line 1\n    x\nValueError: bad\nmore\n'
    failure = describe(ProcState(1, error=error), 0, 0, "gpu07")
    assert (failure.summary, failure.error) == ("raised ValueError: bad", "ValueError: bad")
