from dataclasses import replace

import pytest

from meshctl.agent.election import (
    Claim,
    ElectionView,
    OwnSupervisor,
    decide,
    fence,
    witnesses_agree,
)
from meshctl.store.epochs import EpochFile

NOW = 100
FILE = EpochFile("boss", count=7)
CALM = ElectionView(
    host="me",
    timeout=10,
    place=0,
    heard_epoch=3,
    heard_at=NOW,
    connected=True,
    run_ended=False,
    epoch=3,
    file=FILE,
    file_changed_at=NOW,
)


@pytest.mark.parametrize(
    ("changes", "action"),
    [
        ({}, "wait"),
        ({"epoch": 0, "file": None}, Claim(1)),
        ({"run_ended": True}, "shut-down"),
        ({"crashes": 3}, "shut-down"),
        ({"file": None, "file_changed_at": 0}, "wait"),
        ({"file_changed_at": 94}, Claim(4, "boss", 6)),
        ({"file_changed_at": 94, "place": 7}, "wait"),
        ({"file_changed_at": 94, "file": EpochFile("boss")}, "wait"),  # it is still starting
        ({"file_changed_at": 99, "file": EpochFile("boss", 7, resigned=True)}, Claim(4, "boss", 1)),
        ({"heard_at": 98}, "wait"),
        ({"heard_at": 98, "connected": False}, "ask-witnesses"),
        ({"heard_at": 94, "witnesses_agree": True}, Claim(4, "boss", 6)),
        ({"heard_at": 0, "witnesses_agree": False}, "wait"),  # we are the one that is cut off
        ({"heard_at": 0, "file": EpochFile("boss", 7, lost=["me"])}, "wait"),
        ({"own": OwnSupervisor(3, exited=True)}, Claim(4)),
        ({"own": OwnSupervisor(3, exited=False), "file_changed_at": 94}, "wait"),
        ({"own": OwnSupervisor(3, exited=False), "file_changed_at": 89}, "kill-own"),
    ],
)
def test_what_an_agent_does(changes, action):
    assert decide(replace(CALM, **changes), NOW) == action


def test_witnesses_must_make_a_majority_with_the_asker():
    votes = [(0, 0), (1, 1), (1, 2), (1, 3), (2, 4)]
    assert [witnesses_agree(*vote) for vote in votes] == [False, True, True, False, True]


def test_workers_are_isolated_on_silence_and_stopped_only_on_word():
    assert fence(CALM, NOW + 9) == "none"
    assert fence(CALM, NOW + 11) == "isolate"
    assert fence(replace(CALM, file=EpochFile("boss", 7, lost=["me"])), NOW) == "stop"
