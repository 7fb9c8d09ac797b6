"""Deaths in a mesh: what its callers see, and starting the dead again."""

import os
import signal
import sys
import threading

import cloudpickle
import psutil
import pytest

import meshctl
from meshctl import ActorError, AllocationError, ConfigError, SupervisionError, endpoint
from tests.site import eventually, frozen

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Runner(meshctl.Actor):
    def __init__(self, prepare=lambda: None):
        self.kept = prepare()

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def use(self, function):
        return function(self.kept)


def rank():
    return meshctl.current_rank().rank


def pids(actors):
    return actors.run.call(os.getpid).get(60).values()


def kill(actors, which):
    pid = actors.run.call_alive(os.getpid).get(60)[which]
    os.kill(pid, signal.SIGKILL)
    return pid


def test_callers_can_do_without_the_dead(procs):
    actors = procs.spawn("runner", Runner)
    kill(actors, 2)
    assert actors.run.call_alive(rank).get(60) == {0: 0, 1: 1, 3: 3}
    assert {actors.run.choose(rank).get(60) for _ in range(100)} == {0, 1, 3}
    with pytest.raises(SupervisionError) as caught:
        actors.slice(hosts=1, gpus=0).run.call_alive(rank).get(60)
    assert (caught.value.rank, caught.value.host) == (2, "local1")
    with pytest.raises(ActorError, match=r"(?s)test_mending.py.*1 / rank\(\).*ZeroDivision"):
        actors.run.call_alive(lambda: 1 / rank()).get(60)


def test_choose_prefers_the_idle(procs):
    actors = procs.slice(hosts=0).spawn("runner", Runner)
    actors.slice(gpus=0).run.broadcast(signal.pause)
    assert {actors.run.choose(rank).get(60) for _ in range(20)} == {1}


def test_mending_keeps_every_handle_working(shared_job):
    hosts = shared_job.state().a
    procs = hosts.spawn_procs({"gpus": 2}, lambda: os.environ.update(BOOTED="yes"))
    actors = procs.spawn("all", Runner, lambda: os.environ["BOOTED"])
    some = procs.slice(hosts=1).spawn("some", Runner, rank)
    others = hosts.slice(hosts=0).spawn_procs()
    holder = others.spawn("holder", Runner, lambda: (actors, procs))
    before = holder.use.call_one(lambda kept: pids(kept[0])).get(60)

    kill(actors, 3)
    assert (procs.mend(60), procs.mend(60)) == ([3], [])

    after = holder.use.call_one(lambda kept: pids(kept[0])).get(60)
    assert (after[:3], after[3] != before[3], after) == (before[:3], True, pids(actors))
    assert actors.use.call(str).get().values() == ["yes"] * 4
    assert some.use.call(int).get().values() == [0, 1]
    with pytest.raises(ActorError, match="mended by the process that spawned it"):
        holder.use.call_one(lambda kept: kept[1].mend()).get(60)
    procs.stop().get()
    others.stop().get()
    assert not any(map(psutil.pid_exists, after))
    with pytest.raises(ConfigError, match="until its stop"):
        procs.mend()


def test_mending_unasked_has_a_limit(shared_job):
    procs = shared_job.state().a.spawn_procs(max_restarts=2)
    actors = procs.spawn("runner", Runner)
    victim = actors.slice(hosts=1)
    for _ in range(3):
        with pytest.raises(SupervisionError, match="exited with"):
            victim.run.call_one(os._exit, 1).get(60)
    with pytest.raises(SupervisionError, match="used its 2 restarts"):
        victim.run.call_one(rank).get(60)
    assert procs.mend(60) == [1]
    last = pids(actors)
    procs.stop().get()
    with pytest.raises(SupervisionError):
        victim.run.call_one(rank).get(60)
    assert not any(map(psutil.pid_exists, last))


def test_a_mending_that_fails_can_be_tried_again(procs, tmp_path):
    (needed := tmp_path / "needed").touch()
    actors = procs.spawn("runner", Runner, needed.read_text)
    needed.unlink()
    kill(actors, 1)
    with pytest.raises(ActorError, match="FileNotFoundError") as caught:
        procs.mend(60)
    assert caught.value.rank == 1
    needed.touch()
    assert procs.mend(60) == [1]
    assert len(pids(actors)) == 4


@pytest.mark.parametrize("fault", [lambda: 1 / 0, os.abort], ids=["raising", "dying"])
def test_a_failed_spawn_gives_its_first_cause_and_is_undone(procs, fault):
    with pytest.raises((ActorError, SupervisionError)) as caught:
        procs.spawn("runner", Runner, lambda: [int, threading.Event().wait, int, fault][rank()]())
    assert (caught.value.rank, caught.value.host) == (3, "local1")
    actors = procs.spawn("runner", Runner, lambda: "second")
    kill(actors, 0)
    procs.mend(60)
    assert actors.use.call(str).get(60).values() == ["second"] * 4


def test_a_constructor_that_calls_an_earlier_actor_can_be_mended(procs):
    first = procs.spawn("first", Runner)
    second = procs.spawn("second", Runner, lambda: pids(first))
    kill(first, 1)
    assert procs.mend(60) == [1]
    assert second.use.call(list).get(60).values()[1] == pids(first)


def test_a_second_try_at_a_spawn_spares_the_actors_that_others_have_spawned(procs):
    (group := procs.slice(hosts=0)).setup_torch_env()
    other = procs.slice(hosts=1, gpus=0).spawn("other", Runner)
    theirs = other.run.call_one(group.spawn, "theirs", Runner).get(60)
    before = pids(theirs)
    with pytest.raises(ActorError, match="ZeroDivision"):
        group.spawn("ours", Runner, lambda: 1 / 0)
    group.spawn("ours", Runner)
    assert pids(theirs) == before


@pytest.mark.slow
def test_a_torch_group_starts_again_as_a_whole(procs):
    def join(fails=False):
        import torch.distributed as dist

        dist.init_process_group("gloo")
        assert not (fails and rank())

    def add_up(dies=False):
        import torch

        if dies and rank():
            os._exit(1)
        torch.distributed.all_reduce(total := torch.ones(1))
        return total.item()

    (group := procs.slice(gpus=0)).setup_torch_env()
    with pytest.raises(ActorError, match="AssertionError"):
        group.spawn("runner", Runner, lambda: join(fails=True))
    actors = group.spawn("runner", Runner, join)
    with pytest.raises(SupervisionError, match="exited with") as caught:
        actors.run.call(add_up, True).get(60)
    assert caught.value.rank == 1
    assert procs.mend(120) == [0, 2]
    assert actors.run.call(add_up).get(60).values() == [2, 2]


@pytest.mark.slow
def test_the_processes_of_a_lost_host_move_to_a_spare(local):
    def where():
        return actors.run.call(lambda: os.environ["MESHCTL_HOST"]).get(60).values()

    with meshctl.LocalJob({"a": 2}, spares=1, recovery={"host_timeout": 3}) as job:
        procs = job.state().a.spawn_procs({"gpus": 2})
        actors = procs.spawn("runner", Runner)
        agent = actors.run.call(os.getppid).get().values()[2]
        with frozen(agent, *pids(actors)[2:]):
            assert actors.run.call_alive(rank).get(60) == {0: 0, 1: 1}
            assert procs.mend(60) == [2, 3]
            os.kill(agent, signal.SIGKILL)  # thawed, it would come back as a spare
        assert where() == ["local0", "local0", "local2", "local2"]

        os.kill(actors.run.call(os.getppid).get().values()[2], signal.SIGKILL)
        eventually(lambda: len(actors.run.call_alive(rank).get(60)) == 2)
        with pytest.raises(AllocationError, match="no spare to replace local2"):
            procs.mend(60)
    local.assert_nothing_left()


def test_mending_moves_the_processes_of_a_host_that_was_given_up(local):
    with meshctl.LocalJob({"a": 2}, spares=1) as job:
        procs = job.state().a.spawn_procs()
        actors = procs.spawn("runner", Runner)
        before = pids(actors)
        assert (job.replace("local1"), procs.mend(60)) == ("local2", [1])
        hosts = actors.run.call(lambda: os.environ["MESHCTL_HOST"]).get(60).values()
        assert (hosts, list(map(psutil.pid_exists, before))) == (
            ["local0", "local2"],
            [True, False],
        )


@pytest.mark.slow
def test_a_half_formed_group_among_other_actors_is_refused_and_not_waited_for(procs):
    def join():
        import torch.distributed as dist

        if not rank():
            dist.init_process_group("gloo")

    def fail_once_the_other_waits():
        join()
        while not others.slice(hosts=0).run.call_one(groups_begun).get():
            pass
        raise ValueError

    def groups_begun():
        import torch.distributed as dist

        return dist.distributed_c10d._world.group_count

    (group := procs.slice(gpus=0)).setup_torch_env()
    others = group.spawn("other", Runner)
    others.run.call(groups_begun).get(120)
    with pytest.raises(ActorError, match="ValueError"):
        group.spawn("runner", Runner, fail_once_the_other_waits)
    with pytest.raises(ActorError, match="half formed"):
        group.spawn("runner", Runner)
