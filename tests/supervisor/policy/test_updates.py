"""The rules of an update, on a modelled world."""

import pytest

from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev
from meshctl.store.revisions import Revision
from meshctl.store.state import State
from meshctl.supervisor.policy import turns, updates
from meshctl.supervisor.workload.updates import end_of
from tests.supervisor.policy.world import World

OLD, NEW = "old", "new"


class Run(World):
    """Its replicas step at every tick, unless `fate` says what becomes of one."""

    def __init__(self, replicas=3, *, seed=0, snapshot=True, steps=True, **sections):
        sections["recovery"] = {"max_restarts": 1, **sections.get("recovery", {})}
        super().__init__(seed, mesh={"replicas": replicas}, **sections)
        self.at, self.has_steps, self.snapshot, self.starts = 0, steps, snapshot, []
        self.fate = lambda _replica: None
        self.go(40)
        self.update(OLD)  # as a modelled run has no snapshot of its own
        self.go(120)
        assert self.state.updates.latest.end.succeeded
        self.journal_before, self.starts = len(self.journal), []

    def update(self, name=NEW, *, rolling=True):
        revision = Revision(("train",), name, ("frozen",) if self.snapshot else ())
        rolling = rolling and updates.can_roll(self.state)
        self.record(ev.UpdateStarted(self.state.updates.next_number, revision, rolling))
        self.decide()

    def start_replica(self, index):
        self.starts.append((index, self.code(self.state.replicas[index])))
        super().start_replica(index)

    def code(self, replica):
        return self.state.updates.of(replica).id

    def go(self, ticks=200, until=lambda: False):
        for _ in range(ticks):
            if until():
                return
            self.at += 1
            for replica in self.running():
                self._live(replica)
            self.tick(1)

    def _live(self, replica):
        if fate := self.fate(replica):
            if fate != "hangs":
                self.crash(replica, -9 if fate == "killed" else 1, fate)
        elif self.has_steps and replica.step is None:
            self.record(ev.ReplicaJoined(replica.index, self.at, "torchft"))
        elif self.has_steps:
            self.record(ev.Progress({replica.index: self.at}, quorum=1))

    def when_new(self, fate, only=lambda _replica: True):
        self.fate = lambda r: fate if self.code(r) == NEW and only(r) else None

    def replace_supervisor(self):
        self.pending = [item for item in self.pending if not item[0]]
        self.state = State(self.plan)
        for event in self.journal:
            self.state.apply(event)
        self.record(ev.SupervisorStarted("elsewhere", 1, 1))

    def since(self, kind):
        return [event for event in self.journal[self.journal_before :] if type(event) is kind]

    def assert_all_on(self, name):
        assert [self.code(replica) for replica in self.running()] == [name] * len(self.state.groups)
        assert self.state.updates.latest.end.succeeded == (name != OLD)
        assert self.state.updates.settled.id == name

    def assert_nothing_counted(self):
        assert not any(replica.failures for replica in self.state.replicas)
        assert not any(host.failed_at for host in self.state.hosts.values())


def test_replicas_take_turns():
    run = Run()
    run.update()
    run.go(until=lambda: sum(r.holds_the_model for r in run.state.replicas) < 2)
    assert run.starts == [(0, NEW), (1, NEW), (2, NEW)]
    assert [stop.between_steps for stop in run.since(ev.ReplicaStopping)] == [True] * 3
    run.assert_all_on(NEW)


@pytest.mark.parametrize(
    ("fate", "only", "touched", "reason"),
    [
        ("raised", lambda _: True, 1, "replica 0 rank 0"),
        ("hangs", lambda _: True, 1, "took no step with the other replicas"),
        ("raised", lambda r: r.step is not None, 1, "raised"),
        ("hangs", lambda r: r.step is not None, 1, "took no further step"),
        ("raised", lambda r: r.index == 1, 2, "replica 1 rank 0"),
        ("raised", lambda r: r.index == 2 and r.step is not None, 3, "replica 2 rank 0"),
    ],
)
def test_a_broken_revision_is_taken_back(fate, only, touched, reason):
    run = Run()
    run.when_new(fate, only)
    run.update()
    run.go(500)
    assert reason in run.since(ev.UpdateFailed)[0].reason
    assert sorted(run.starts) == [(i, code) for i in range(touched) for code in (NEW, OLD)]
    assert not run.since(ev.StateLost)
    run.assert_all_on(OLD)
    run.assert_nothing_counted()


def test_a_revision_that_is_killed_twice_is_to_blame():
    run = Run()
    run.when_new("killed")
    run.update()
    run.go()
    assert run.starts == [(0, NEW), (0, NEW), (0, OLD)]
    run.assert_all_on(OLD)


def test_a_chance_failure_keeps_a_replica_on_its_revision():
    run = Run(4)
    run.update()
    run.go(until=lambda: (1, NEW) in run.starts)
    for index in (0, 3):
        run.crash(run.state.replicas[index])
    run.go()
    assert sorted(run.starts[2:4]) == [(0, NEW), (3, OLD)]
    run.assert_all_on(NEW)


def test_a_move_to_other_hosts_is_not_a_turn():
    run = Run(2)
    run.update()
    run.go(until=lambda: run.starts and run.state.replicas[0].holds_the_model)
    run.record(ev.ReplicaMoving(1))
    run.record(turns.leave(run.state, run.state.replicas[1]))
    run.stopped(1)
    run.go()
    assert run.starts == [(0, NEW), (1, OLD), (1, NEW)]


def test_harm_to_an_old_replica_stops_the_new_one_at_once():
    run = Run()
    run.update()
    run.go(until=lambda: run.starts and run.state.replicas[0].holds_the_model)
    run.crash(run.state.replicas[1], -6, "was aborted")
    run.decide()
    assert run.state.replicas[0].phase == "stopping"
    run.go()
    assert "beside the new revision" in run.since(ev.UpdateFailed)[0].reason
    run.assert_all_on(OLD)
    run.assert_nothing_counted()


def test_the_last_holder_keeps_a_revision_that_the_old_one_cannot_heal_from():
    run = Run(2)
    run.update()
    run.go(until=lambda: run.starts and run.state.replicas[0].holds_the_model)
    run.fate = lambda replica: "raised" if replica.index else None
    run.go()
    assert [(replica.index, run.code(replica)) for replica in run.running()] == [(0, NEW)]
    assert "replica 0 kept the new revision" in run.since(ev.UpdateEnded)[0].remark
    assert not run.since(ev.StateLost)


def test_without_a_snapshot_the_replica_waits_for_the_next_update():
    run = Run(2, snapshot=False)
    run.fate = lambda r: "raised" if any(index == r.index for index, _ in run.starts) else None
    run.update()
    run.go(2000)
    assert [replica.index for replica in run.running()] == [1]
    assert "no old code to go back to" in run.since(ev.UpdateEnded)[0].remark
    run.assert_nothing_counted()

    run.fate = lambda _: None
    run.update("mended")
    run.go()
    assert not run.since(ev.StateLost)
    run.assert_all_on("mended")


def test_a_replica_that_an_update_has_left_down_does_not_hold_up_the_others_moves():
    run = Run(3, snapshot=False)
    run.fate = lambda r: "raised" if any(index == r.index for index, _ in run.starts) else None
    run.update()
    run.go(2000)
    assert [turns.may_leave(run.state, replica) for replica in run.running()] == [True, True]


def test_hosts_on_which_nothing_can_train_are_given_up_in_the_end():
    run = Run(1, snapshot=False, recovery={"replace_timeout": 100})
    run.fate = lambda _: "raised" if run.starts else None
    run.update()
    run.go(until=lambda: run.since(ev.UpdateEnded))
    assert "NOTHING TRAINS" in run.since(ev.UpdateEnded)[0].remark
    run.go(90)
    assert not run.state.ending
    run.go(20)
    assert "could not be taken back" in run.state.ended.cause


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_broken", [False, True])
def test_all_at_once_never_mixes_revisions(seed, is_broken):
    run = Run(seed=seed)
    run.when_new("raised", lambda replica: is_broken and replica.index == 1)
    run.update(rolling=False)
    assert [stop.grace for stop in run.since(ev.ReplicaStopping)] == [120] * 3
    run.go(until=lambda: len({run.code(r) for r in run.state.replicas if r.live}) > 1)
    run.assert_all_on(OLD if is_broken else NEW)


def test_a_script_without_steps_passes_by_running_for_a_while():
    run = Run(1, steps=False)
    run.update()
    run.go(updates.QUIET_SECONDS)
    assert run.state.updates.under_way
    run.go(10)
    assert "shows no steps" in run.since(ev.UpdateEnded)[0].remark
    run.assert_all_on(NEW)


def test_a_new_supervisor_lets_the_workers_finish_saving():
    run = Run(1)
    run.update()
    run.replace_supervisor()
    run.go()
    assert [stop.grace for stop in run.since(ev.ReplicaStopping)] == [120, 120]
    run.assert_all_on(NEW)


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("trouble", ["supervisor", "time limit", "host"])
def test_trouble_at_any_moment_changes_no_outcome(trouble, is_broken):
    for moment in range(0, 36, 2):
        run = Run(seed=moment, recovery={"resubmit": 1, "max_restarts": 3})
        run.when_new("raised", lambda replica: is_broken and replica.index == 1)
        run.update()
        run.go(moment)
        if trouble == "supervisor":
            run.replace_supervisor()
        elif trouble == "host":
            run.record(ev.HostLost(run.state.replicas[moment % 3].hosts[0], "silent"))
        else:
            run.record(ev.TimeUp(run.now + 60))
        run.decide()
        run.go(150)
        run.assert_all_on(OLD if is_broken else NEW)
        assert trouble == "time limit" or not run.since(ev.StateLost)


def test_status_0_ends_the_run_only_if_training_is_over():
    run = Run(2)
    run.update()
    run.go(until=lambda: run.starts and run.state.replicas[0].phase == "running")
    new = run.state.replicas[0]

    def verdict(other):
        workers = {0: [ProcState(1, exit_code=0, step=new.step)], 1: [other]}
        return end_of(run.state, new, workers, torchft=True)

    assert "before its first step" in verdict(ProcState(2, step=run.at)).summary
    run.go(1)
    assert verdict(ProcState(2, step=new.step)) is None
    assert "the others trained on" in verdict(ProcState(2, step=new.step + 2)).summary
    assert verdict(ProcState(2, exit_code=0, step=new.step)) == ev.ReplicaFinished(0, torchft=True)


def test_a_loss_that_is_no_number_fails_the_trial():
    run = Run()
    run.update()
    run.go(until=lambda: any(trial.joined for trial in run.state.updates.open.trials.values()))
    run.record(ev.LossWentWrong("nan", 0, 0, run.at, "the loss is nan"))
    run.go()
    run.assert_all_on(OLD)
    assert "the weights may be ruined" in run.state.updates.latest.failure.reason
