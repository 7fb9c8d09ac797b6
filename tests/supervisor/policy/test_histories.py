"""Whole runs under random faults: the policy may give up only when the world left it no way."""

import random

import pytest

from meshctl.store import events as ev
from meshctl.supervisor import policy
from tests.supervisor.policy.world import World

SEEDS = range(300)


def random_world(seed):
    dice = random.Random(seed)
    replicas, size, spares = dice.randint(1, 4), dice.randint(1, 3), dice.randint(0, 2)
    return World(
        seed,
        cluster=dice.choice([replicas * size + spares + dice.randint(0, 6), 10_000]),
        time_limit=dice.choice([None, 150]),
        mesh={"replicas": replicas, "hosts_per_replica": size, "spares": spares},
        slurm={"jobs": dice.choice(["single", "per-replica"])},
        recovery={
            "max_restarts": dice.choice([5, 1000, 1000]),
            "resubmit": dice.choice([0, 1, 1000]),
            "checkpoint_time": 20,
        },
    )


def excuse(world):
    """Why the run could not go on, by the world's own count, or None if it could have."""
    config, journal = world.plan.config, world.journal
    failed = [event.replica for event in journal if isinstance(event, ev.ReplicaFailed)]
    if any(failed.count(replica) > config.recovery.max_restarts for replica in failed):
        return "restarts"
    limits = [job.ends_at for job in world.state.jobs.values() if job.ends_at and not job.released]
    near_a_limit = any(world.now >= limit - config.recovery.checkpoint_time for limit in limits)
    if near_a_limit and world.allocations > config.recovery.resubmit:
        return "time limit"
    usable = sum(host.usable for host in world.state.hosts.values())
    refused = world.count(ev.HostsRefused) > 0
    if refused and usable < config.mesh.hosts_per_replica:
        return "cluster full"
    if not world.was_ready and (refused or world.hosts_hurt > config.mesh.spares):
        return "bad allocation"
    return None


def play(seed):
    """Faults, then calm until the run is back at full strength, and then its end."""
    world = random_world(seed)
    if seed % 4:
        world.settle()
    world.bad_rate = 0.1
    for _ in range(150):
        if not world.state.ending:
            world.misfortune()
            world.tick()
    world.bad_rate, world.time_limit = 0, None
    calm_from = world.now
    while not world.state.ending:
        assert world.now < calm_from + 4000, f"seed {seed}: it neither recovers nor ends"
        at_full_strength = len(world.running()) == len(world.state.replicas)
        all_that_can_be = world.count(ev.HostsRefused) and not world.pending
        if world.now > calm_from + 150 and (at_full_strength or all_that_can_be):
            for replica in world.running():
                world.finish(replica)
        world.tick(0.5 if world.pending else 10)
    outcome = "succeeded" if world.state.ending.state == "succeeded" else excuse(world)
    assert outcome, f"seed {seed}: it gave up when it could recover: {world.state.ending}"
    assert world.settle().state.ended, f"seed {seed}: it does not wind down"
    assert world.alive == {}
    return outcome, world


def test_every_history_succeeds_or_had_no_way_to():
    played = [play(seed) for seed in SEEDS]
    outcomes = [outcome for outcome, _ in played]
    assert {*outcomes} == {"succeeded", "restarts", "time limit", "cluster full", "bad allocation"}
    assert outcomes.count("succeeded") > len(played) / 4
    assert sum(o == "succeeded" and world.count(ev.Renewing) > 0 for o, world in played) >= 10


def gives_up_when(condition):
    def rule(state, now):
        if condition(state):
            yield ev.Ending("failed", 1, "too soon")

    return rule


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [
        ("endings", "cancelled", gives_up_when(lambda state: True)),
        ("endings", "too_few_hosts", gives_up_when(lambda state: state.last_loss)),
        ("endings", "restarts_used_up", gives_up_when(lambda state: state.first_failure)),
        ("endings", "hand_over", gives_up_when(lambda state: True)),
        ("jobs", "resize", gives_up_when(lambda state: False)),
    ],
    ids=["at once", "on a lost host", "on a crash", "never renews", "never asks for hosts"],
)
def test_a_policy_that_gives_up_too_soon_is_caught(monkeypatch, module, name, broken):
    monkeypatch.setattr(getattr(policy, module), name, broken)
    with pytest.raises(AssertionError, match=r"gave up when it could|neither recovers"):
        for seed in SEEDS:
            play(seed)
