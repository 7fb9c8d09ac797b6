"""Meshes and actors, with real processes on one shared job."""

import asyncio
import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
import types

import cloudpickle
import psutil
import pytest

import meshctl
from meshctl import ActorError, ConfigError, MeshError, SupervisionError, endpoint
from meshctl.actors.shape import ValueMesh
from tests.site import ROOT, eventually

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Plain(meshctl.Actor):
    def __init__(self, start=0):
        self.seen = [start]

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def note(self, value):
        self.seen.append(value)
        return self.seen

    @endpoint
    def size(self):
        return "mine"

    def private(self):
        pass


class Waiter(meshctl.Actor):
    def __init__(self):
        self.opened = asyncio.Event()

    @endpoint
    async def wait(self):
        await self.opened.wait()
        return meshctl.current_rank().rank

    @endpoint
    async def run(self, function, *args):
        return function(*args)

    @endpoint
    async def open(self):
        self.opened.set()

    @endpoint
    async def relay(self, other):
        return await other.note.call_one("relayed")


def test_shapes():
    mesh = ValueMesh({"hosts": 4, "gpus": 3}, range(12))
    assert mesh.slice(hosts=slice(1, None, 2), gpus=-1).values() == [5, 11]
    split = mesh.split(hosts=("replica", "host"), replica=2)
    assert (split.sizes, split.item(replica=1, host=0, gpus=2)) == (
        {"replica": 2, "host": 2, "gpus": 3},
        8,
    )
    assert (mesh.flatten("all").size("all"), dict(mesh.items()[7][0])) == (
        12,
        {"hosts": 2, "gpus": 1},
    )
    for bad, message in [
        (lambda: mesh.slice(host=0), "did you mean 'hosts'"),
        (lambda: mesh.slice(gpus=3), "there are 3 gpus"),
        (lambda: mesh.split(hosts=("a", "b"), a=3), "cannot split 4 hosts"),
        (lambda: mesh.split(hosts=("a", "gpus"), a=2), "twice"),
    ]:
        with pytest.raises(ConfigError, match=message):
            bad()


def test_calls_of_every_kind_arrive_in_order(procs):
    actors = procs.spawn("plain", Plain, start="first")
    one = actors.slice(hosts=1, gpus=0)
    for value in range(200):
        (one.note.broadcast, one.note.call, one.note.choose, one.note.stream)[value % 4](value)
    assert one.note.call_one("last").get() == ["first", *range(200), "last"]
    places = actors.run.call(lambda: dict(meshctl.current_rank())).get()
    assert places.item(hosts=1, gpus=0) == {"hosts": 1, "gpus": 0}
    assert actors.size.choose().get() == "mine"
    assert repr(actors) == "ActorMesh('plain', Plain, hosts=2, gpus=2)"


def test_async_endpoints_interleave_and_handles_travel(procs):
    waiters, plain = (
        procs.spawn("waiters", Waiter),
        procs.slice(hosts=0, gpus=0).spawn("plain", Plain),
    )
    replies = iter(waiters.wait.stream())
    waiters.slice(hosts=1, gpus=1).open.broadcast()
    assert next(replies) == 3
    with pytest.raises(TimeoutError):
        waiters.wait.call().get(timeout=0.01)

    async def in_a_notebook():
        waiters.open.call().get()  # blocking inside a running loop works too
        ranks = [rank async for rank in waiters.wait.stream()]
        return sorted(ranks), await waiters.slice(hosts=1, gpus=0).relay.call_one(plain)

    assert asyncio.run(in_a_notebook()) == ([0, 1, 2, 3], [0, "relayed"])


def test_errors_name_their_cause_and_leave_the_actor_usable(procs):
    actors = procs.spawn("plain", Plain)
    one = actors.slice(hosts=1, gpus=1)
    with pytest.raises(
        ActorError, match=r"(?s)rank 3 hosts=1 gpus=1 \(local1\).*<lambda>.*ZeroDivision"
    ):
        one.run.call_one(lambda: 1 / 0).get()
    with pytest.raises(ConfigError, match="an argument of run cannot be pickled"):
        one.run.call_one(threading.Lock())
    with pytest.raises(ActorError, match="its result cannot be pickled"):
        one.run.call_one(lambda: threading.Lock()).get()
    with pytest.raises(MeshError, match=r"over the limit of 128 MiB.*RDMABuffer"):
        one.note.call_one(bytes(129 << 20))
    with pytest.raises(MeshError, match="over the limit"):
        one.run.call_one(bytes, 129 << 20).get()
    with pytest.raises(AttributeError, match="mark the method with @endpoint"):
        one.private()
    with pytest.raises(ConfigError, match="call_one needs one actor, not 4"):
        actors.note.call_one(1)
    with pytest.raises(ConfigError, match="already there"):
        procs.spawn("plain", Plain)
    assert one.note.call_one(1).get() == [0, 1]


def test_a_class_that_the_host_cannot_import(procs, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    module.Missing = type("Missing", (meshctl.Actor,), {"__module__": "only_here"})
    with pytest.raises(ActorError, match=r"local. cannot import the actor's class.*'only_here'"):
        procs.spawn("missing", module.Missing)


def test_a_dead_process_fails_its_calls_and_no_others(procs):
    actors = procs.spawn("plain", Plain)
    victim = actors.slice(hosts=0, gpus=1)
    pid = victim.run.call_one(os.getpid).get()
    pending = victim.run.call_one(signal.pause)
    os.kill(pid, signal.SIGKILL)
    for call in (pending, actors.note.call(1)):
        with pytest.raises(
            SupervisionError, match=f"process {pid} on local0 was killed by SIGKILL"
        ):
            call.get(timeout=10)
    assert actors.slice(hosts=1).note.call(2).get().values() == [[0, 1, 2]] * 2


class TakesTwoError(Exception):
    def __init__(self, first, second):
        super().__init__(first)


class Unprintable(BaseException):
    def __getattr__(self, name):
        raise RuntimeError

    def __str__(self):
        raise RuntimeError


def throw(make):
    raise make()


@pytest.mark.parametrize("kind", [Plain, Waiter])
def test_whatever_an_actor_raises_or_returns_is_answered(procs, kind):
    one = procs.spawn("actor", kind).slice(hosts=1, gpus=0)
    for arguments, words in [
        ((throw, lambda: ValueError(os.fsdecode(b"caf\xe9"))), r"caf\\udce9"),
        ((throw, lambda: ValueError("x" * (200 << 20))), "cut short"),
        ((throw, Unprintable), "Unprintable"),
        ((throw, StopIteration), "StopIteration"),
        ((throw, asyncio.CancelledError), "CancelledError"),
        ((sys.exit, 3), "SystemExit: 3"),
        ((exec, "raise KeyError(1)", {}), "KeyError: 1"),
        ((lambda: TakesTwoError(1, 2),), "cannot unpickle the reply of rank 2"),
        ((bytes, 129 << 20), "over the limit"),
    ]:
        with pytest.raises(ActorError, match=words) as caught:
            one.run.call_one(*arguments).get(60)
        assert (caught.value.rank, caught.value.host) == (2, "local1")
    assert one.run.call_one(abs, -1).get(60) == 1


def test_a_forked_child_has_connections_of_its_own(local):
    code = """
import asyncio, os, sys, meshctl
class A(meshctl.Actor):
    @meshctl.endpoint
    def offer(self): return meshctl.RDMABuffer(b"abc")
    @meshctl.endpoint
    async def never(self): await asyncio.Event().wait()
def read():
    a.offer.call_one().get(60).read_into(got := bytearray(3)).get()
    print(got.decode(), flush=True)
with meshctl.LocalJob({"a": 1}) as job:
    a = job.state().a.spawn_procs().spawn("a", A)
    read()
    pending = a.never.call_one()
    if not os.fork():
        read()
        try: pending.get(60)
        except meshctl.MeshError as error: sys.exit("before a fork" not in str(error))
    assert os.wait()[1] == 0
    read()
"""
    assert local.run(local.python, "-c", code).stdout == "abc\n" * 3
    local.assert_nothing_left()


def test_output_that_the_terminal_cannot_show_costs_only_those_characters(shared_job):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        procs = shared_job.state().a.spawn_procs(bootstrap=lambda: print("50% \N{FULL BLOCK}"))
        procs.stop().get()
    assert b"50% ?" in terminal.buffer.getvalue()


def test_environment_bootstrap_output_and_stop(shared_job, capsys):
    def bootstrap():
        os.environ["CHILD"] = str(subprocess.Popen(["sleep", "1000"]).pid)
        print("hello from", os.environ["WHO"], meshctl.current_size())

    procs = shared_job.state().a.spawn_procs(bootstrap=bootstrap, env={"WHO": "me"}, name="greeter")
    procs.setup_torch_env({"EXTRA": "x"})
    env = procs.spawn("plain", Plain).run.call(lambda: dict(os.environ)).get().item(hosts=1)
    procs.stop().get()

    assert [env[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "EXTRA")] == [
        "1",
        "0",
        "2",
        "x",
    ]
    assert "[greeter hosts=1] hello from me {'hosts': 2}" in capsys.readouterr().out
    eventually(lambda: not psutil.pid_exists(int(env["CHILD"])))
    with pytest.raises(ActorError, match="the bootstrap function failed"):
        shared_job.state().a.spawn_procs(bootstrap=lambda: 1 / 0)


def test_a_handler_runs_whichever_thread_the_signal_reaches(shared_job, tmp_path):
    def bootstrap():
        signal.signal(signal.SIGUSR2, lambda *_: (tmp_path / "handled").touch())

    procs = shared_job.state().a.slice(hosts=0).spawn_procs(bootstrap=bootstrap)
    procs.spawn("plain", Plain).run.call_one(lambda: signal.raise_signal(signal.SIGUSR2)).get()
    eventually((tmp_path / "handled").exists, "the handler", 10)
    procs.stop().get()


def test_a_forked_process_cannot_be_told_from_a_new_one(shared_job, tmp_path, monkeypatch, capsys):
    def bootstrap():
        import atexit

        atexit.register(print, "left in good order", end="")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        assert asyncio.run(asyncio.sleep(0, "slept")) == "slept"

    def facts():
        import multiprocessing

        with multiprocessing.get_context("spawn").Pool(1) as pool:
            squared = pool.apply(pow, (3, 2))
        me = psutil.Process()
        return me.name(), {
            "cwd": me.cwd(),
            "own group": os.getpgid(0) == me.pid,
            "listens on": sum(c.status == "LISTEN" for c in me.net_connections()),
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
            "sigchld": signal.getsignal(signal.SIGCHLD),
            "child": (subprocess.run(["sh", "-c", "exit 5"]).returncode, squared),
            "variables": sorted(os.environ.keys() - {"COLD"}),
        }

    monkeypatch.chdir(tmp_path)
    host, seen = shared_job.state().a.slice(hosts=0), []
    for env in (None, {"COLD": "1"}):
        procs = host.spawn_procs(bootstrap=bootstrap, env=env)
        seen.append(procs.spawn("plain", Plain).run.call_one(facts).get())
        procs.stop().get()
        assert "left in good order" in capsys.readouterr().out

    (forked_name, forked), (cold_name, cold) = seen
    assert (forked_name, cold_name[:6], forked) == ("meshctl-actor", "python", cold)
    assert (cold["cwd"], cold["listens on"]) == (str(tmp_path), 1)


def test_replacing_a_host(local):
    with meshctl.LocalJob({"a": 2}, spares=1) as job:
        assert job.replace("local0") == "local2"
        assert job.state().a.names == ["local2", "local1"]
        assert job.rdma_check().verdict == "pass"
        with pytest.raises(meshctl.AllocationError, match="no spare"):
            job.replace("local1")
    local.assert_nothing_left()


def test_a_job_is_validated_when_it_is_made_and_released_when_its_check_fails(local):
    with pytest.raises(ConfigError, match="did you mean 'partition'"):
        meshctl.SlurmJob({"a": 1}, partiton="gpu")
    with pytest.raises(meshctl.FabricError, match="RDMA is required"):
        meshctl.LocalJob({"a": 1}, rdma={"mode": "require"}).apply()
    local.assert_nothing_left()


def test_a_function_under_the_supervisor(local):
    def train():
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("once")

    assert meshctl.up({"name": "f"}, function=train).wait().replicas[0].restarts == 1
    with pytest.raises(MeshError, match="RuntimeError: once"):
        meshctl.up({"recovery": {"max_restarts": 0}}, function=train).wait()
    assert meshctl.attach("f").status().state == "succeeded"


@pytest.mark.slow
def test_types_flow_through_endpoints(tmp_path):
    (tmp_path / "typed.py").write_text(
        "import meshctl\n"
        "class A(meshctl.Actor):\n"
        "    @meshctl.endpoint\n"
        "    async def f(self, x: int) -> str: return str(x)\n"
        "a = meshctl.LocalJob({'a': 1}).state().a.spawn_procs().spawn('a', A)\n"
        "reveal_type(a.slice(hosts=0).f.call(1).get().values())\n"
        "a.f.call_one('wrong')\n"
    )
    mypy = [sys.executable, "-m", "mypy", tmp_path / "typed.py"]
    output = subprocess.run(mypy, cwd=ROOT, capture_output=True, text=True).stdout
    assert 'list[str]"' in output.replace("builtins.", "")
    assert ":7: error: Argument 1" in output
    assert "Found 1 error" in output
