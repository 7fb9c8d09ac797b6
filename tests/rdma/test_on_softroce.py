"""The check against real verbs: four guests with two SoftRoCE rails each, under SLURM."""

import contextlib
import itertools
import shlex
import sys
from typing import NamedTuple

import pytest

from tests.site import Training

# Root may lock any amount of memory, so the agents give that right up.
AS_A_USER = f"exec setpriv --bounding-set -ipc_lock {sys.executable} -P -m meshctl.agent"


class Fault(NamedTuple):
    code: str
    command: str  # for the lab; {n} is the victim, {m} another guest and {r} the rail
    undo: str = ""
    verdict: str = "fail"


FAULTS = {
    "link": Fault("port-down", "fault link {n} {r}"),
    "drop": Fault("unreachable", "fault drop {n} {m} {r}"),
    "black hole": Fault("mtu-black-hole", "fault blackhole {n} {r} 1500"),
    "mtu": Fault("mtu-mismatch", "fault mtu {n} {r} 1500", verdict="warn"),
    "slow": Fault("slow-link", "fault slow {n} {r} 10mbit"),
    "loss": Fault("link-errors", "fault netem {n} {r} loss 5%", verdict=""),
    "removed": Fault("no-device", "fault remove {n} {r}"),
    "memlock": Fault(
        "memlock",
        "exec {n} prlimit --pid {pid} --memlock=65536",
        "exec {n} prlimit --pid {pid} --memlock=unlimited",
    ),
    "gid": Fault(
        "bad-gid",
        "exec {n} sh -c 'echo NCCL_IB_GID_INDEX=5 >/etc/nccl.conf'",
        "exec {n} rm /etc/nccl.conf",
    ),
    "crash": Fault("host-timeout", "fault crash {n}"),
}


class Fabric:
    """A ready mesh on all four guests, to check again and again."""

    def __init__(self, site, binding="pyverbs", **env):
        self.site, self.binding = site, binding
        config = site.config(
            mesh={"hosts_per_replica": 4}, setup=[AS_A_USER], recovery={"host_timeout": 8}
        )
        site.cli("up", config, env={"MESHCTL_VERBS": binding, **env})
        self.pids = [host["agent_pid"] for host in site.status()["hosts"]]

    def check(self, *flags):
        report = self.site.json("rdma-check", "--run", "mesh", *flags, status=None)
        assert report["transport"] == "verbs"
        assert {host["binding"] for host in report["hosts"]} - {None} == {self.binding}
        return report

    @contextlib.contextmanager
    def broken(self, name, n, m, r):
        """Yields the hosts that may be blamed."""
        fault, lab = FAULTS[name], self.site.lab
        values = {"n": n, "m": m, "r": r, "pid": self.pids[n - 1]}
        lab(*shlex.split(fault.command.format(**values)))
        yield {f"node{n}", f"node{m}"} if name == "drop" else {f"node{n}"}
        lab(*(fault.undo.format(**values) or "fault clear").split())


def blamed(report):
    found = {}
    for finding in report["findings"]:
        if finding["severity"] != "info":
            found.setdefault(finding["code"], set()).update(finding["hosts"])
    return found


def check_one_fault(fabric, name, n=2, m=3, r=1):
    with fabric.broken(name, n, m, r) as culprits:
        report = fabric.check("--full")
    assert blamed(report) == {FAULTS[name].code: culprits}, report["findings"]
    assert FAULTS[name].verdict in report["verdict"]
    if name not in ("memlock", "gid", "crash"):
        assert {finding["device"] for finding in report["findings"]} == {f"rxe{r}"}


def test_up_checks_over_verbs_runs_its_command_and_exits_4_with_a_link_pulled(roce):
    command = "sh -c 'echo $NCCL_IB_HCA $NCCL_IB_GID_INDEX $NCCL_SOCKET_IFNAME $(ulimit -l)'"
    config = roce.config(
        mesh={"hosts_per_replica": 2}, trainer={"command": command}, setup=["ulimit -Sl 64"]
    )
    before = roce.lab.counter(1, 1, "sent_pkts")

    done = roce.cli("up", config)

    assert "pass over verbs: 2 hosts, 4 links" in done.stderr
    assert done.stdout.count("] =rxe0:1,rxe1:1 1 =mgmt unlimited\n") == 2
    assert roce.lab.counter(1, 1, "sent_pkts") > before + 100

    roce.lab("fault", "link", 2, 1)
    progress = roce.cli("up", config, status=4).stderr
    assert "cause: the fabric check failed: node2: rxe1:1 is DOWN" in progress
    assert roce.jobs() == []


def test_one_host_alone_checks_in_loopback_through_the_distributions_pyverbs(roce):
    roce.guest = 1
    report = roce.json("rdma-check")
    assert (report["verdict"], report["hosts"][0]["binding"]) == ("pass", "pyverbs")
    assert [(link["rail"], link["ok"]) for link in report["links"]] == [(0, True), (1, True)]


def test_torchft_trains_on_the_good_hosts_when_one_has_a_bad_rail(roce):
    roce.lab("fault", "blackhole", 1, 0, 1500)
    training = Training(
        roce, steps=5, timeout=120, mesh={"spares": 1}, lighthouse={"heartbeat_timeout": "20s"}
    )
    progress = roce.cli("up", training.config, timeout=800).stderr

    assert "swapped node1 for node3 in replica_0: rxe0 passes small packets" in progress
    assert {worker["host"] for worker in roce.status()["workers"]} == {"node2", "node3"}
    assert max(training.commits(replica)[-1]["step"] for replica in (0, 1)) == 5
    training.assert_consistent()
    assert roce.json("hosts")["hosts"][0]["name"] == "node1"


@pytest.mark.parametrize("binding", ["pyverbs", "ctypes"])
def test_datagram_probes(roce, binding):
    fabric = Fabric(roce, binding, MESHCTL_PROBE="ud")
    assert roce.events("checked")[0]["verdict"] == "pass"
    with fabric.broken("black hole", 3, 0, 0):
        assert blamed(fabric.check()) == {"mtu-black-hole": {"node3"}}


def test_a_flap_while_the_mesh_is_up_goes_into_the_journal(roce):
    roce.cli("up", roce.config())
    roce.lab("fault", "link", 1, 1)
    change = roce.wait_event("port_changed", device="rxe1")
    assert (change["host"], change["message"]) == ("node1", "rxe1:1 went from ACTIVE to DOWN")


@pytest.mark.parametrize("binding", ["ctypes", "pyverbs"])
def test_each_fault_is_named_and_no_innocent_host_blamed(roce, binding):
    fabric = Fabric(roce, binding)
    assert roce.events("checked")[0]["verdict"] == "pass"
    for name in FAULTS:
        if name != "crash" or binding == "pyverbs":  # it costs the lab
            check_one_fault(fabric, name)


@pytest.mark.long
@pytest.mark.parametrize("binding", ["pyverbs", "ctypes"])
def test_ten_clean_runs_blame_nobody(roce, binding):
    fabric = Fabric(roce, binding)
    assert [blamed(fabric.check("--full")) for _ in range(10)] == [{}] * 10


@pytest.mark.long
@pytest.mark.parametrize("first", list(FAULTS))
def test_two_faults_at_a_time(roce, first):
    """Every pair of kinds, on one rail or on both by turns. A crashed host stays down."""
    names = list(FAULTS)
    seconds = names[:-1] if first == "crash" else names[names.index(first) : -1]
    fabric = Fabric(roce, "ctypes" if names.index(first) % 2 else "pyverbs")
    with contextlib.ExitStack() as stack:
        crashed = stack.enter_context(fabric.broken("crash", 1, 2, 0)) if first == "crash" else None
        for second, rail in zip(seconds, itertools.cycle((0, 1))):
            one = contextlib.nullcontext(crashed) if crashed else fabric.broken(first, 1, 2, 0)
            with one as a, fabric.broken(second, 3, 4, rail) as b:
                report = fabric.check("--full")
            expected = {}
            for name, hosts in ((first, a), (second, b)):
                expected.setdefault(FAULTS[name].code, set()).update(hosts)
            assert blamed(report) == expected, (second, report["findings"])
