"""The collective's timeout is an hour here, so a survivor that waits it out fails the test."""

import pytest

from tests.site import Training, eventually, supervisor_on
from tests.worker.test_compat import run_worker

HOUR = 3600

CUT_ONE_OF_TWO = """
import asyncio, datetime, os, socket, threading, torch, torch.distributed as dist
from concurrent.futures import ThreadPoolExecutor
from meshctl.worker.compat import sockets

def pair():
    store, hour = dist.HashStore(), datetime.timedelta(hours=1)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, hour), (0, 1)))

loop, server, spared = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0)), pair()
before = sockets.open_files()
doomed, scripts_own = pair(), socket.create_connection(server.getsockname())
loop.add_reader(scripts_own, print)
known_by = sockets.of_new_gloo_group(before)

waiting = doomed[0].allreduce([torch.ones(1)])
sockets.cut_gloo_group(known_by)
try:
    waiting.wait()
except RuntimeError:
    print("freed")
sums = [torch.ones(1), torch.ones(1)]
for work in [group.allreduce([own]) for group, own in zip(spared, sums)]:
    work.wait()
print(int(sums[0]), scripts_own.send(b"still open"), flush=True)
os._exit(0)  # gloo's threads may abort an interpreter that ends while they let a tensor go
"""


@pytest.mark.slow
def test_only_the_sockets_of_one_group_are_cut():
    assert run_worker(["-c", CUT_ONE_OF_TWO]).out.split() == ["freed", "2", "10"]


# torch's CPU build has no NCCL, so torchft's group for it is given nothing to wrap.
AS_ON_NCCL = """
import os, threading, types, torchft
from meshctl.worker import watcher
from meshctl.worker.compat import survivors

MODE, aborted = "TORCH_NCCL_ASYNC_ERROR_HANDLING", threading.Event()

class Group(torchft.ProcessGroupNCCL):
    __init__ = torchft.process_group.ProcessGroupWrapper.__init__
    def _create_pg(self, *_):
        print("made in mode", os.environ[MODE])
    def abort(self, errored=True):
        if errored:
            aborted.set()

def configure(*members):
    quorum = types.SimpleNamespace(replica_ids=members)
    survivors._NotingClient(types.SimpleNamespace(_quorum=lambda: quorum))._quorum()
    group.configure(f"127.0.0.1:{os.environ['MASTER_PORT']}/a", "me", 0, len(members))

(lose,), group = watcher.on_lost_replicas, Group()
lose(["one of an earlier quorum"])
configure("me", "peer")
print("then", os.environ[MODE], aborted.is_set())
lose(["peer\\tevicted for now"])
print("aborted", aborted.wait(60))
configure("me", "peer")
lose(["peer\\tevicted for now", "peer"])
try:
    configure("me", "peer", "newcomer")
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_an_nccl_group_is_kept_from_the_watchdog_and_aborted_for_its_own_members_only():
    done = run_worker(["-c", AS_ON_NCCL], TORCH_NCCL_ASYNC_ERROR_HANDLING="3")
    assert done.out.splitlines() == [
        "made in mode 0",
        "then 3 False",
        "aborted True",
        "made in mode 0",  # the evicted one may come back
        "a replica of this quorum is lost",
    ]


LOST_WHILE_MEETING = """
import datetime, os, socket, sys, threading, torch.distributed as dist, torchft
from meshctl.worker import watcher
from meshctl.worker.compat import survivors

socket.setdefaulttimeout(3600)
port = int(os.environ["MASTER_PORT"])
own = dist.TCPStore("127.0.0.1", port)
if sys.argv[1] == "with its store":
    (unused := socket.socket()).bind(("127.0.0.1", 0))
    port = unused.getsockname()[1]

def lose():
    while sys.argv[1] == "awaited" and own.num_keys() == keys:  # until our address is there
        pass
    watcher.on_lost_replicas[0](["peer"])

keys, survivors._latest.members = own.num_keys(), survivors._Members(["me", "peer"])
threading.Timer(0.1, lose).start()
group = torchft.ProcessGroupGloo(datetime.timedelta(hours=1))
try:
    group.configure(f"127.0.0.1:{port}/a", "me", 0, 2)
except RuntimeError:
    print("freed", own.add("still ours", 1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["awaited", "with its store"])
def test_a_peer_that_is_lost_while_a_group_forms_is_not_waited_for(how):
    done = run_worker(["-c", LOST_WHILE_MEETING, how])
    assert (done.out, done.warnings) == ("freed 1\n", [])


def restarts(site):
    return [replica["restarts"] for replica in site.status()["replicas"]]


LOST_WHILE_HEALING = """
import datetime, socket, threading, torchft
from torchft.checkpointing.http_transport import HTTPTransport
from meshctl.worker import watcher
from meshctl.worker.compat import survivors

silent, hour = socket.create_server(("127.0.0.1", 0)), datetime.timedelta(hours=1)

def lose():
    global asking
    asking = silent.accept()
    watcher.on_lost_replicas[0](["source"])

survivors._latest.members = survivors._Members(["me", "source"])
threading.Thread(target=lose).start()
try:
    url = f"http://127.0.0.1:{silent.getsockname()[1]}/checkpoint/"
    HTTPTransport(hour, 0).recv_checkpoint(1, url, 5, hour)
except OSError:
    print("freed")
"""


@pytest.mark.slow
def test_a_replica_stops_healing_from_one_that_is_lost():
    done = run_worker(["-c", LOST_WHILE_HEALING])
    assert (done.out, done.warnings) == ("freed\n", [])


@pytest.mark.slow
@pytest.mark.parametrize("ddp", [False, True], ids=["allreduce", "DistributedDataParallel"])
def test_no_survivor_restarts_or_waits_for_a_killed_replica(local, ddp):
    training = Training(local, timeout=HOUR, step_time=0, ddp=ddp, mesh={"replicas": 3}).start()
    for kills in range(1, 6):
        local.cli("inject", "mesh", "kill", "--replica", "1")
        local.wait_event("replica_joined", kills + 1, replica=1)
        training.wait_full_strength()
    assert restarts(local) == [0, 5, 0]
    assert local.events("notice") == []
    training.finish()


@pytest.mark.long
def test_survivors_go_on_once_a_powered_off_host_is_given_up(slurm):
    training = Training(
        slurm,
        timeout=HOUR,
        mesh={"replicas": 3, "spares": 1},
        recovery={"host_timeout": 4},
        setup=supervisor_on("node1"),
    ).start()
    victim = next(w for w in slurm.status()["workers"] if w["host"] != "node1")
    slurm.lab.power_off(victim["host"])
    slurm.wait_event("host_lost")
    training.wait_full_strength()
    assert restarts(slurm) == [replica == victim["replica"] for replica in range(3)]
    training.finish()


# As if the lighthouse had died between its answers to this replica and to the others.
MISSES_AN_ANSWER = """
class MissingAnAnswer:
    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        return getattr(self._client, name)

    def _quorum(self, **request):
        if request["step"] == 20 and not os.path.exists("replaced"):
            self._client._quorum(**request)
            open("answered", "w").close()
            while not os.path.exists("replaced"):
                time.sleep(0.01)
        return self._client._quorum(**request)
"""


@pytest.mark.slow
def test_a_lighthouse_that_dies_between_two_answers_costs_no_timeout(local):
    training = Training(local, timeout=HOUR, mesh={"replicas": 3})
    script, made = local.folder / "ft_trainer.py", '    marks["manager"] ='
    wrapping = "    if replica == 2:\n        manager._client = MissingAnAnswer(manager._client)\n"
    text = script.read_text().replace("def main", f"{MISSES_AN_ANSWER}def main")
    script.write_text(text.replace(made, wrapping + made))
    local.cli("up", training.config, "--detach")
    eventually((local.folder / "answered").exists, "the answer that is missed")
    local.cli("inject", "mesh", "kill-lighthouse")
    local.wait_event("lighthouse_started", 2)
    local.write("replaced", "")
    training.wait_full_strength(timeout=45)
    assert local.events("replica_failed") == []
    training.finish()
