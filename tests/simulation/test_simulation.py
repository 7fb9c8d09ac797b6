"""A failure prints its seed's story. So does `python -m tests.simulation.world SEED`."""

import dataclasses
import math
import os
import subprocess
import sys

import pytest

from meshctl.remote.protocol import QuorumMembership
from meshctl.supervisor.policy import copies, liveness
from tests.simulation.agent import Agent
from tests.simulation.invariants import ViolationError
from tests.simulation.world import World
from tests.site import ROOT

USUAL, LONG, CHUNK = 2_000, 100_000, 2_000


def run_chunk(first):
    for seed in range(first, first + CHUNK):
        World(seed).run()


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, USUAL, CHUNK))
def test_the_invariants_hold(first):
    run_chunk(first)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, LONG, CHUNK))
def test_the_invariants_hold_in_many_histories(first):
    run_chunk(first)


@pytest.mark.parametrize("seed", [21013, 23762, 30684, 85753])
def test_they_hold_where_a_supervisor_is_lost_just_after_a_change_of_quorum(seed):
    assert World(seed).run().invariants.weakness() is None


def test_a_seed_replays_exactly_in_another_process():
    seeds = range(30)
    stories = [World(seed).run().story() for seed in seeds]
    assert len(set(stories)) == len(seeds)
    script = (
        f"from tests.simulation.world import *\nfor s in {seeds}: print(World(s).run().story())"
    )
    env = os.environ | {"PYTHONHASHSEED": "1"}
    told = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=env, text=True)
    assert told == "\n".join(stories) + "\n"


def find(invariant):
    for seed in range(CHUNK):
        try:
            World(seed).run()
        except ViolationError as violation:
            if violation.invariant == invariant:
                assert f"The story of seed {seed}:" in violation.__notes__[0]
                return
    pytest.fail(f"no history breaks the invariant: {invariant}")


def test_it_finds_a_supervisor_that_judges_without_a_majority(monkeypatch):
    real = liveness.mandate

    def mandate(*arguments, **options):
        sure = {"in_touch": True, "may_act": True, "majority_since": -math.inf}
        return dataclasses.replace(real(*arguments, **options), **sure)

    monkeypatch.setattr(liveness, "mandate", mandate)
    find("one supervisor")


def test_it_finds_a_lighthouse_that_counts_only_those_it_hears(monkeypatch):
    monkeypatch.setattr(copies, "membership", lambda *_, **__: QuorumMembership([], hold=False))
    find("one history")


def test_it_finds_a_frozen_agents_workers_unfenced(monkeypatch):
    real = Agent.is_fenced
    monkeypatch.setattr(Agent, "is_fenced", lambda agent: not agent.frozen and real(agent))
    find("no rank twice")
