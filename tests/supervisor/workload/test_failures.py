from meshctl.remote.protocol import ProcState
from meshctl.supervisor.workload.failures import describe


def test_an_exception_is_summed_up_by_its_first_line():
    error = 'Traceback (most recent call last):\n  File "a", line 1\n    x\nValueError: bad\nmore\n'
    failure = describe(ProcState(1, error=error), 0, 0, "gpu07")
    assert (failure.summary, failure.error) == ("raised ValueError: bad", "ValueError: bad")
