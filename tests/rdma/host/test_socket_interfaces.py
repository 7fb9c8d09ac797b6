"""Hosts agree on a network for NCCL's sockets. The SoftRoCE lab has the same with real ones."""

import asyncio

import pytest

from meshctl.check import socket_interfaces
from meshctl.rdma.host.addresses import Interface
from meshctl.rdma.probing.prober import Step
from meshctl.remote import protocol
from meshctl.remote.turnstile import Turnstile
from meshctl.store.events import HostSettings
from meshctl.wire import Address


class ModelledHost:
    interface = "eth0"

    def __init__(self, number, *, given=None, ib="ib0", cut=False, gpus=("0",)):
        self.name, self.gpus, self._cut = f"h{number}", gpus, cut
        self.address = Address(f"10.0.0.{number}", 1)
        self.settings = HostSettings({"NCCL_SOCKET_IFNAME": f"={given}"} if given else {})
        self._interfaces = [Interface("eth0", self.address.ip, "10.0.0.0/24")]
        self._interfaces += [Interface(ib, f"10.1.0.{number}", "10.1.0.0/24")] if ib else []

    async def call(self, request, _timeout):
        if isinstance(request, protocol.Hello):
            return protocol.AgentInfo(self.name, 1, 1, self._interfaces, list(self.gpus))
        return Step("unreachable" if self._cut else None)


def choose(*hosts):
    names, found = asyncio.run(socket_interfaces.choose(hosts, 5, Turnstile(10)))
    return names, [(f.severity, f.hosts) for f in found]


@pytest.mark.parametrize("fault", [{"cut": True}, {"ib": None}])
def test_one_host_without_the_network_keeps_all_off_it_and_fails_none(fault):
    assert choose(ModelledHost(1), ModelledHost(2), ModelledHost(3, **fault)) == (
        {},
        [("info", ())],
    )


def test_a_host_that_joins_takes_the_network_that_the_run_uses():
    assert choose(ModelledHost(1, given="eth0"), ModelledHost(2)) == ({}, [])
    names, found = choose(ModelledHost(1, given="ib0"), ModelledHost(2, ib="ibp24s0"))
    assert (names, found) == ({"h1": "ib0", "h2": "ibp24s0"}, [])


@pytest.mark.parametrize("fault", [{"cut": True}, {"ib": None}])
@pytest.mark.parametrize(("gpus", "severity"), [(("0",), "fail"), ((), "warn")])
def test_a_host_that_cannot_join_that_network_fails_if_it_has_gpus(fault, gpus, severity):
    names, found = choose(ModelledHost(1, given="ib0"), ModelledHost(2, gpus=gpus, **fault))
    assert (names, found) == ({"h1": "ib0"}, [(severity, ("h2",))])


def test_a_broken_host_of_the_run_does_not_fail_one_that_joins():
    run = ModelledHost(1, given="ib0", cut=True), ModelledHost(2, given="ib0")
    names, found = choose(*run, ModelledHost(3))
    assert (names["h3"], found) == ("ib0", [])
