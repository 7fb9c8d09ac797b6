"""What a worker reports of its steps, under real torch."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import meshctl
from meshctl import variables
from meshctl.worker import numbers, pace

PRELUDE = """
import copy, torch, meshctl
net = torch.nn.Linear(2, 1)
def train(*optimizers, steps, model=net):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
def resumed(kind):
    saved = kind(net.parameters(), 0.1)
    meshctl.worker.steps.may_infer = False
    train(saved, steps=40)
    meshctl.worker.steps.may_infer = True
    optimizer = kind(net.parameters(), 0.1)
    net.load_state_dict(net.state_dict())
    optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
    return optimizer
Adam, SGD = torch.optim.Adam, torch.optim.SGD
"""


def run(agent, code):
    env = os.environ | agent.env | {variables.PATIENCE: "inf", variables.TIME_WAITS: "1"}
    argv = [sys.executable, "-m", "meshctl.worker.shim", "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    agent.close()
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "last"),
    [
        ("train(Adam([net.weight]), SGD([net.bias]), steps=7)", [7, True]),
        (
            "a, b = SGD([net.weight]), SGD([net.bias])\ntrain(a, b, steps=2); train(b, steps=5)",
            [7, True],
        ),
        ("train(resumed(Adam), steps=7)", [47, True]),
        ("train(resumed(SGD), steps=7)", [7, False]),
        (
            """
            from torch.distributed.checkpoint.state_dict import get_state_dict
            get_state_dict(net, optimizer := Adam(net.parameters()))
            train(optimizer, steps=7)
            """,
            [7, True],
        ),
        (
            """
            optimizer = Adam(net.parameters())
            whole = torch.compile(lambda: train(optimizer, steps=1), backend="eager")
            for _ in range(7): whole()
            """,
            [7, True],
        ),
        (
            """
            torch._dynamo.config.compiled_autograd = True
            optimizer = SGD(net.parameters())
            model = torch.compile(net, backend="eager", fullgraph=True)
            whole = torch.compile(lambda: train(optimizer, steps=1, model=model), backend="eager")
            for _ in range(7): whole()
            """,
            [7, True],
        ),
    ],
    ids=["two", "one goes on", "adam", "sgd", "dcp", "compiled", "compiled autograd"],
)
def test_steps_are_inferred(agent, code, last):
    done = run(agent, code)
    assert agent.heard("inferred")[-1][:2] == last
    assert "meshctl" not in done.stderr


@pytest.mark.slow
def test_a_step_can_be_compiled_into_one_graph(agent):
    done = run(
        agent,
        """
        class Plain(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weights in self.param_groups[0]["params"]:
                    weights.zero_()

        torch.compile(Plain(net.parameters(), {}).step, backend="eager", fullgraph=True)()
        print(net.bias.tolist())
        """,
    )
    assert ("0.0" in done.stdout, "meshctl" in done.stderr) == (True, False)


@pytest.mark.slow
def test_progress_takes_over_and_survives_any_number(agent):
    run(
        agent,
        """
        optimizer = SGD(net.parameters())
        for step in (101, 102):
            train(optimizer, steps=1)
            meshctl.progress(step, loss=net.bias * 0 + 2, a=torch.ones(2), b="3", c=None, d=10**999)
        """,
    )
    assert sorted({step for step, *_ in agent.heard("step")}) == [101, 102]
    assert agent.heard("numbers")[-1] == [{"loss": 2.0}]
    assert len(agent.heard("warning")) == 3


@pytest.mark.slow
def test_progress_within_compiled_code(agent):
    code = """
    def step(number):
        meshctl.progress(number, loss=net(torch.ones(2)).sum())
    for number in (1, 2, 3):
        torch.compile(step, backend="eager")(number)
    """
    assert "meshctl" not in run(agent, code).stderr
    assert agent.heard("step")[-1][0] == 3


@pytest.mark.slow
def test_a_commit_that_progress_repeats_is_timed_once(agent):
    code = """
    import time
    for step in range(1, 10):
        time.sleep(0.02)
        meshctl.worker.steps.report(step, 1)
        meshctl.progress(step, loss=1)
    """
    run(agent, code)
    assert agent.heard("pace")[-1][0]["step"] >= 0.02


@pytest.mark.slow
def test_timing_waits_leaves_a_subclass_of_work_as_it_was(agent):
    code = """
    import datetime
    class Own(torch.distributed.Work): pass
    train(SGD(net.parameters()), steps=3)
    assert meshctl.worker.pace.stopwatch.sees_waits
    try:
        Own().wait(datetime.timedelta(milliseconds=1))
    except RuntimeError as error:
        print(error)
    """
    assert "timed out" in run(agent, code).stdout


@pytest.mark.parametrize(
    ("losses", "alarms"),
    [
        ([2.0] * 20 + [11, 12, 2], [21]),
        ([2.0] * 20 + [9], []),
        ([0.1, 1.0] * 10 + [2.9], []),
        ([-0.1, 0.1] * 10 + [5], []),
        ([1, "inf", "nan", 1, "nan"], [2, 5]),
    ],
)
def test_when_a_loss_is_alarming(monkeypatch, losses, alarms):
    sent, watched = [], numbers.Numbers()
    monkeypatch.setattr(numbers.reports, "send", lambda kind, step, *_: sent.append(step))
    for step, loss in enumerate(losses, 1):
        watched.add(step, {"loss": float(loss)})
    assert sent == alarms


def test_a_gpus_waits_are_read_only_once_it_has_passed_them(monkeypatch):
    """Events stand in for a GPU that runs three steps behind its host."""
    now, sent, watch = SimpleNamespace(step=0), [], pace.Stopwatch()
    monkeypatch.setattr(pace.time, "monotonic", lambda: float(now.step))
    monkeypatch.setattr(pace.reports, "send", lambda kind, times, _: sent.append(times))
    watch.sees_waits = True
    watch.read_spans = lambda spans: 0.25 if spans[0][1] <= now.step - 3 else None
    for now.step in range(30):
        watch.step.waiting = 0.9  # the host's own, for its GPU
        watch.step.add_span(now.step, now.step)
        watch.lap()
    assert (sent[-1]["step"], sent[-1]["busy"]) == (1, 0.75)


def test_a_gpus_waits_within_a_phase_are_not_the_steps(monkeypatch):
    monkeypatch.setattr(pace.stopwatch, "step", step := pace.Lap())
    step.add_span("start", "end")
    with meshctl.phase("evaluation"):
        step.add_span("start of the phase's", "its end")
    assert step.spans == [("start", "end")]
