"""When the owner replaces a whole allocation, and how the jobs' ends are worded."""

import pytest
from msgspec.structs import replace

from meshctl.allocators import JobStatus
from meshctl.client import job_ends, resubmission
from meshctl.config.load import load
from meshctl.store import events as ev
from meshctl.store.state import State


def lose_a_job(state, end):
    job = str(len(state.jobs))
    for event in (ev.JobSubmitted(job, 1), ev.Queued(), ev.JobStarted(job, ["n1"], time=1)):
        state.apply(event)
    return job_ends.last_jobs(state, dict.fromkeys(state.jobs, JobStatus("ended", "X", end=end)))


@pytest.mark.parametrize(
    ("end", "max_restarts", "times"),
    [
        ("node-failure", 10, resubmission.MAX_RESUBMISSIONS),
        ("preempted", 2, 2),
        ("preempted", 0, 0),
        ("cancelled", 10, 0),
        ("unknown", 10, 0),
    ],
)
def test_only_jobs_that_were_taken_away_are_replaced_and_not_for_ever(end, max_restarts, times):
    state = State(load({"trainer": {"command": "x"}, "recovery": {"max_restarts": max_restarts}}))
    while resubmission.is_due(state, last := lose_a_job(state, end), now=1):
        for event in list(resubmission.events(state, last)):
            state.apply(event)
    assert (state.resubmissions, state.renewals) == (times, 0)
    assert ("cancelled" in job_ends.in_words(last)) == (end == "cancelled")


def test_a_run_that_trains_between_its_preemptions_is_always_resubmitted():
    state = State(load({"trainer": {"command": "x"}}))
    for hour in range(1, 3 * resubmission.MAX_RESUBMISSIONS):
        began, now = 3600 * hour, 3600 * hour + 600
        last = lose_a_job(state, "preempted")
        state.apply(ev.Placed("replica_0", ["n1"]))
        state.apply(ev.ReplicaStarting(0, hour, time=began))
        state.apply(ev.ReplicaJoined(0, step=hour, time=began))
        assert resubmission.is_due(state, last, now)
        for event in list(resubmission.events(state, last)):
            state.apply(replace(event, time=now))
