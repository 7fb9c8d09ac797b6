"""The check against real verbs: four guests with two SoftRoCE rails each, under SLURM."""

import contextlib
import itertools
import json
import shlex
import sys
from typing import NamedTuple

import pytest

from tests.site import Training

# Odd guests use one binding and even guests the other, so every check goes through both.
BINDINGS = ("ctypes", "pyverbs")
MIXED = "case $MESHCTL_HOST in *[24]) export MESHCTL_VERBS=ctypes;; esac"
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

    def __init__(self, site, hosts=4, **env):
        self.site = site
        config = site.config(
            mesh={"hosts_per_replica": hosts},
            slurm={"nodelist": f"node[1-{hosts}]"},
            setup=[MIXED, AS_A_USER],
            recovery={"host_timeout": 8},
        )
        site.cli("up", config, env=env)
        assert site.events("checked")[0]["verdict"] == "pass"
        self.pids = [host["agent_pid"] for host in site.status()["hosts"]]

    def check(self, *flags):
        report = self.site.json("rdma-check", "--run", "mesh", *flags, status=None)
        assert report["transport"] == "verbs"
        for host in report["hosts"]:
            assert host["binding"] in (BINDINGS[int(host["name"][-1]) % 2], None)
        return report

    def expect(self, *faults):
        """Break the fabric with each (name, victim, other guest, rail), and check all pairs."""
        expected, devices = {}, set()
        with contextlib.ExitStack() as stack:
            for name, n, m, r in faults:
                culprits = stack.enter_context(self.broken(name, n, m, r))
                expected.setdefault(FAULTS[name].code, set()).update(culprits)
                if name not in ("memlock", "gid", "crash"):
                    devices.add((FAULTS[name].code, f"rxe{r}"))
            report = self.check("--full")
        found = report["findings"]
        assert blamed(report) == expected, (faults, found)
        assert devices <= {(finding["code"], finding["device"]) for finding in found}
        if any(FAULTS[name].verdict == "fail" for name, *_ in faults):
            assert report["verdict"] == "fail"

    @contextlib.contextmanager
    def broken(self, name, n, m, r):
        """Yields the hosts that may be blamed."""
        fault, lab = FAULTS[name], self.site.lab
        values = {"n": n, "m": m, "r": r, "pid": self.pids[n - 1]}
        if name != "crash" or f"node{n} running" in lab("status"):
            lab(*shlex.split(fault.command.format(**values)))
        try:
            yield {f"node{n}", f"node{m}"} if name == "drop" else {f"node{n}"}
        finally:
            lab(*(fault.undo.format(**values) or "fault clear").split())


def blamed(report):
    found = {}
    for finding in report["findings"]:
        if finding["severity"] != "info":
            found.setdefault(finding["code"], set()).update(finding["hosts"])
    return found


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


@pytest.mark.long
def test_one_host_alone_checks_in_loopback_through_the_distributions_pyverbs(roce):
    roce.guest = 1
    report = roce.json("rdma-check")
    assert (report["verdict"], report["hosts"][0]["binding"]) == ("pass", "pyverbs")
    assert [(link["rail"], link["ok"]) for link in report["links"]] == [(0, True), (1, True)]


@pytest.mark.long
def test_torchft_trains_on_the_good_hosts_and_heals_over_verbs(roce):
    roce.lab("fault", "link", 1, 0)
    (roce.folder / "unused").mkdir()
    roce.write("unused/torch.py", "")  # spares the host that will not train a minute of importing
    sections = {
        "setup": ["[ $MESHCTL_HOST != node1 ] || export PYTHONPATH=$PWD/unused"],
        "mesh": {"spares": 1},
        "slurm": {"nodelist": "node[1-3]"},  # or a fourth guest would come, and import torch
        "lighthouse": {"heartbeat_timeout": "8s"},
    }
    training = Training(roce, timeout=60, healing=True, **sections).start(600)
    assert {worker["host"] for worker in roce.status()["workers"]} == {"node2", "node3"}

    assert training.kill_and_heal(300) == "verbs"

    progress = roce.cli("attach", "mesh", status=130).stderr
    assert "swapped node1 for node3 in replica_0: rxe0:1 is DOWN" in progress
    assert roce.json("hosts")["hosts"][0]["name"] == "node1"


@pytest.mark.long
def test_datagram_probes_and_a_flap_in_the_journal(roce):
    fabric = Fabric(roce, 2, MESHCTL_PROBE="ud")
    with fabric.broken("black hole", 2, 0, 0):
        assert blamed(fabric.check()) == {"mtu-black-hole": {"node1", "node2"}}

    roce.lab("fault", "link", 1, 1)
    change = roce.wait_event("port_changed", host="node1", device="rxe1")
    assert change["message"] == "rxe1:1 went from ACTIVE to DOWN"


@pytest.mark.long
def test_each_fault_is_named_and_no_innocent_host_blamed(roce):
    fabric = Fabric(roce)
    fabric.expect(("link", 1, 0, 0), ("slow", 2, 0, 1))
    fabric.expect(("drop", 1, 2, 0), ("removed", 4, 0, 1))
    fabric.expect(("black hole", 2, 0, 0), ("gid", 3, 0, 0))
    fabric.expect(("mtu", 4, 0, 0), ("loss", 3, 0, 1))
    fabric.expect(("memlock", 1, 0, 0), ("crash", 4, 0, 0))


@pytest.mark.long
def test_rails_that_are_apart_fail_nobody_and_one_host_that_cannot_cross_them_fails(roce):
    fabric = Fabric(roce, 3)

    def settings(report):
        return {host["env"].get("NCCL_CROSS_NIC") for host in report["hosts"]}

    apart = fabric.check("--full")
    assert (apart["verdict"], settings(apart), len(apart["links"])) == ("pass", {"0"}, 12)
    assert "cross-rail" in [finding["code"] for finding in apart["findings"]]
    assert {crossing["ok"] for crossing in apart["crossings"]} == {False}

    roce.lab("fault", "route", 1)
    roce.lab("fault", "route", 3)
    assert blamed(fabric.check("--full")) == {"cross-rail": {"node2"}}

    roce.lab("fault", "route", 2)
    routed = fabric.check("--full")
    assert (blamed(routed), settings(routed)) == ({}, {None})
    assert {crossing["ok"] for crossing in routed["crossings"]} == {True}


@pytest.mark.long
def test_a_rail_that_is_slow_on_both_hosts_warns_and_one_slow_port_fails(roce):
    fabric = Fabric(roce, 2)
    for guest in (1, 2):
        roce.lab("fault", "route", guest)
    roce.lab("fault", "slow", 2, 1, "5mbit")
    assert "node2" in blamed(fabric.check())["slow-link"]
    roce.lab("fault", "slow", 1, 1, "5mbit")
    assert blamed(fabric.check()) == {"slow-rail": set()}


@pytest.mark.long
def test_nccls_sockets_take_ib0_only_if_it_works_between_the_hosts(roce):
    def interfaces():
        config = roce.config(
            mesh={"hosts_per_replica": 2},
            slurm={"nodelist": "node[1-2]"},
            trainer={"command": "sh -c 'echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME'"},
        )
        return [line.partition("] ")[2] for line in roce.cli("up", config).stdout.splitlines()]

    with contextlib.ExitStack() as stack:
        for guest in (1, 2):
            ip = ("exec", guest, "ip")
            roce.lab(*ip, "link", "add", "ib0", "link", "mgmt", "up", "type", "vlan", "id", 7)
            stack.callback(roce.lab, *ip, "link", "delete", "ib0")
            roce.lab(*ip, "address", "add", f"10.77.7.{guest}/24", "dev", "ib0")
        assert interfaces() == ["=ib0 mgmt"] * 2
        roce.lab("exec", 2, "ip", "route", "add", "blackhole", "10.77.7.1")
        stack.callback(roce.lab, "exec", 2, "ip", "route", "delete", "blackhole", "10.77.7.1")
        assert interfaces() == ["=mgmt mgmt"] * 2


def test_both_bindings_register_with_relaxed_ordering(roce):
    program = """if True:
        from meshctl.rdma import verbs
        from meshctl.rdma.buffers.membership import rails
        from meshctl.rdma.probing.probe import ProbeEnd
        device = verbs.binding().open("rxe0")
        a, b = (ProbeEnd(device, rails()[0], datagrams=False) for _ in "ab")
        a.connect(b.target, passive=False)
        b.connect(a.target, passive=True)
        is_relaxed = a.target.stream_rkey != a.target.rkey
        print(verbs.binding().NAME, is_relaxed, a.run(brief=False).gbps > 0)
    """
    for name in BINDINGS:
        said = roce.lab("exec", 1, "env", f"MESHCTL_VERBS={name}", roce.python, "-c", program)
        assert said.split() == [name, "True", "True"]


@pytest.mark.long
def test_ten_clean_runs_blame_nobody(roce):
    fabric = Fabric(roce)
    assert [blamed(fabric.check("--full")) for _ in range(10)] == [{}] * 10


@pytest.mark.long
@pytest.mark.parametrize("first", list(FAULTS))
def test_a_fault_alone_and_with_each_earlier_one(roce, first):
    """The victims' bindings and rails take turns. The crash comes last, as its host stays down."""
    fabric, index = Fabric(roce), list(FAULTS).index(first)
    a, b, c, d = (1, 2, 4, 3) if index % 2 else (2, 1, 3, 4)
    fabric.expect((first, a, b, 0))
    for second, rail in zip(list(FAULTS)[:index], itertools.cycle((0, 1))):
        fabric.expect((first, a, b, 0), (second, c, d, rail))


def test_the_look_into_an_image_uses_each_device(roce):
    roce.guest = 1
    described = json.loads(roce.run(roce.python, "-m", "meshctl.worker.image").stdout)
    assert described["devices"] == {"rxe0": "", "rxe1": ""}
