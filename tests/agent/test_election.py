import pytest

from meshctl.agent import election
from meshctl.agent.election import Claim, ElectionView, OwnSupervisor
from meshctl.remote.witnesses import Witnesses
from meshctl.store.epochs import EpochFile

FILE = EpochFile("boss", count=7)


def agent(host="me", voters=("me", "peer", "boss")):
    """It last heard supervisor 3 at time 0, and has a lease until 9."""
    view = ElectionView(host, 10, Witnesses(10), awake_since=-100, place=0, voters=voters)
    view.admit(3, 0, "boss")
    view.granted(0)
    return view


def canvass(view, now, *others, scheduler=True):
    if scheduler:
        view.witnesses.scheduler_answered(now)
    answers = {voter.host: election.standing(voter, view.host, now) for voter in (view, *others)}
    view.canvassed(now, answers, now)


def watch_disk(view, until, file=FILE, alive=()):
    for now in range(1, until + 1):
        view.read_disk(now, 3, file, now)
        beats = {name: now if name in alive else 0 for name in view.voters}
        view.witnesses.disk_answered(now, now, beats)


def test_the_first_epoch_is_claimed_on_the_disk():
    view = ElectionView("me", 10, Witnesses(10), awake_since=0)
    assert election.decide(view, 0) == "wait"
    view.read_disk(0, 0, None, 0)
    assert election.decide(view, 0) == Claim(1, "disk")


def test_of_two_supervisors_with_one_epoch_only_the_first_is_admitted():
    view = agent()
    assert [view.admit(3, 1, "rival"), view.admit(3, 1), view.admit(4, 2, "rival")] == [0, 1, 1]


def test_most_voters_elect_without_the_disk_unless_one_of_them_still_hears():
    view, peer = agent(), agent("peer")
    canvass(view, 6, peer)
    assert election.decide(view, 6) == Claim(4, "votes", "boss", 6)
    peer.admit(3, 6)
    canvass(view, 7, peer)
    assert election.decide(view, 7) == "wait"


def test_a_voter_has_one_vote_and_then_refuses_older_supervisors():
    view = agent()
    assert [election.vote(view, 4, now) for now in (1, 6, 6)] == [False, True, False]
    assert not view.admit(3, 7)


@pytest.mark.parametrize(
    ("alive", "scheduler", "claims"),
    [((), True, True), ((), False, False), (["peer"], True, False)],
)
def test_a_minority_claims_only_if_the_others_are_dead(alive, scheduler, claims):
    view = agent()
    watch_disk(view, 8, alive=alive)
    canvass(view, 8, scheduler=scheduler)
    assert election.decide(view, 8) == (Claim(4, "disk", "boss", 8) if claims else "wait")


def test_a_host_that_was_given_up_stands_only_when_no_member_is_left():
    view = agent()
    watch_disk(view, 8, EpochFile("boss", 7, lost=["me"]))
    canvass(view, 8, agent("peer"))
    assert (election.decide(view, 8), view.lease_until) == ("wait", 9)
    canvass(view, 8)
    assert election.decide(view, 8).by == "disk"


def test_a_voter_learns_from_the_disk_who_was_given_up():
    view = agent()
    watch_disk(view, 1, EpochFile("boss", 7, lost=["peer"]))
    assert election.standing(view, "peer", 8).disowns


@pytest.mark.parametrize(("now", "lease_until"), [(4.5, 9), (6, 15), (10, 9)])
def test_voters_renew_a_lease_neither_early_nor_once_it_has_run_out(now, lease_until):
    view = agent()
    canvass(view, now, agent("peer"))
    assert view.lease_until == lease_until


def test_no_worker_may_run_before_the_first_lease():
    view = ElectionView("me", 10, Witnesses(10), awake_since=0)
    view.admit(1, 5)
    view.require_lease()
    assert view.lease_until == 5


def test_an_agent_kills_its_own_supervisor_when_that_is_frozen_or_replaced():
    view = agent()
    view.own = OwnSupervisor(3, started_at=-50)
    assert [election.decide(view, now) for now in (10, 11)] == ["wait", "kill-own"]
    view.read_disk(1, 4, FILE, 1)
    assert election.decide(view, 1) == "kill-own"


def test_an_agent_shuts_down_after_the_run_or_a_crash_loop_but_not_over_its_workers():
    view = agent()
    view.crashes, view.has_workers = election.MAX_CRASHES, True
    assert election.decide(view, 5) == "wait"
    view.has_workers = False
    assert election.decide(view, 5) == "shut-down"
    view.crashes, view.run_ended = 0, True
    assert election.decide(view, 0) == "shut-down"


def test_a_large_run_leaves_voters_that_do_not_answer_in_peace():
    def next_canvass(place, *answering):
        view = agent(voters=("one", "two", "boss"))
        view.place = place
        assert not election.may_canvass(view, 3)
        view.canvassed(5, {v.host: election.standing(v, "me", 5) for v in answering}, 5)
        return next(now for now in range(6, 1000) if election.may_canvass(view, now))

    assert [next_canvass(place) for place in (8, 7 + 64, 7 + 1024)] == [6, 13, 133]
    assert next_canvass(7 + 1024, agent("one"), agent("two")) == 6


def test_a_newcomer_leaves_the_voters_alone_until_the_supervisors_file_stands_still():
    view = ElectionView("me", 10, Witnesses(10), awake_since=0, voters=("one", "boss"))

    def after_reading(now, file):
        view.read_disk(now, 3, file, now)
        view.witnesses.disk_answered(now, now, {})
        return election.may_canvass(view, now), election.watched_on_disk(view)

    calm, alert = (False, set()), (True, {"one", "boss"})
    assert [after_reading(now, EpochFile("boss", now)) for now in range(1, 9)] == [calm] * 8
    assert [after_reading(now, EpochFile("boss", 8)) for now in (9, 10, 11)] == [calm, calm, alert]
    assert after_reading(12, EpochFile("boss", 9)) == calm
    assert after_reading(13, EpochFile("boss", 10, resigned=True)) == alert
