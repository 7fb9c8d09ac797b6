"""A host that is excluded keeps its agent, and can still be lost."""

import pytest

from meshctl.remote.witnesses import Witnesses
from meshctl.store import events as ev
from meshctl.supervisor.policy.roster import Gone, Roster
from tests.supervisor.policy.world import World


@pytest.fixture
def world():
    world = World(mesh={"replicas": 2, "spares": 1}, slurm={"jobs": "per-replica"}).settle()
    world.record(ev.HostExcluded(world.state.lighthouse.host, "a bad GPU"))
    return world


def roster_of(world):
    roster = Roster(world.state, Witnesses(10), "elsewhere")
    roster.resume([], "", 0, now=0)
    return roster


@pytest.mark.parametrize("with_its_job", [False, True])
def test_its_lighthouse_is_replaced_and_no_later_supervisor_awaits_it(world, with_its_job):
    host = world.state.hosts[world.state.lighthouse.host]
    assert host.name in roster_of(world).members
    failed = ev.JobEnded(host.job, "NODE_FAIL", "node-failure")
    world.record(failed if with_its_job else ev.HostLost(host.name, "silent"))
    world.settle()
    assert world.state.lighthouse.host != host.name
    assert (host.role, host.reason) == ("excluded", "a bad GPU")
    assert host.name not in roster_of(world).members


def test_one_that_the_scheduler_takes_back_is_lost_once(world):
    roster = roster_of(world)
    roster.members[world.state.lighthouse.host].draining = True
    for _ in range(3):
        for outcome in roster.review([], Gone((), ()), now=0):
            if isinstance(outcome, ev.Event):
                world.record(outcome)
    assert world.count(ev.HostLost) == 1
