"""The GPU test's own code, on the CPU, and how its results are judged."""

import msgspec
import pytest

from meshctl.health import gpu_trials
from meshctl.health.gpu_readings import GpuReading, TrialResult
from meshctl.health.gpu_trials import PlacedGpu
from meshctl.worker import gpu_test
from tests.health.planted_gpu_test import plant

SOUND = TrialResult(setup="torch 2", digest=1, tflops=600)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", []),
        ("wrong", ["float32 product was wrong in 1 of", "bfloat16 product was wrong in 1 of"]),
        ("once", ["1 of 8 repeats"]),
        ("memory", ["2 words of memory"]),
    ],
)
def test_the_program_finds_what_is_planted(monkeypatch, fault, expected):
    monkeypatch.setattr(gpu_test, "_TIMED_SECONDS", 0)
    plant(fault, monkeypatch.setattr)
    found = msgspec.convert(gpu_test.run("cpu"), TrialResult)
    assert all(part in said for part, said in zip(expected, found.wrong, strict=True))
    assert found.tflops > 0 and found.memory > 0


def gpu(name, model="H100"):
    """As "a0", or "ab0" for one that two hosts share."""
    return PlacedGpu(tuple(name[:-1]), GpuReading(int(name[-1]), name, model=model))


def judged(sound, errors=(), **odd):
    results = {gpu(name): SOUND for name in sound.split()}
    results |= {gpu(name): msgspec.structs.replace(SOUND, **how) for name, how in odd.items()}
    found = gpu_trials.judge(results, {gpu(name): "it broke" for name in errors})
    return [(each.code, each.severity, each.device) for each in found]


def test_a_wrong_answer_fails_unless_every_one_of_many_gpus_gives_one():
    wrong = {"wrong": ("so",)}
    assert judged("a0 a1", b0=wrong) == judged("", b0=wrong) == [("gpu-wrong-result", "fail", "b0")]
    assert {severity for _, severity, _ in judged("", a0=wrong, a1=wrong, b0=wrong)} == {"warn"}


def test_other_bits_fail_only_beside_a_gpu_of_the_same_host():
    odd = {"digest": 2}
    assert judged("a0 b0", b1=odd) == [("gpu-wrong-result", "fail", "b1")]
    assert judged("a0 a1", b0=odd) == [("gpu-wrong-result", "warn", "b0")]
    assert {severity for _, severity, _ in judged("a0", a1=odd)} == {"warn"}
    assert judged("a0 a1", a2={"digest": 2, "tflops": 1, "setup": "torch 3"}) == []


def test_speed_is_judged_against_the_others():
    assert judged("a0 a1", b0={"tflops": 500}) == []
    assert judged("a0 a1", b0={"tflops": 400}) == [("gpu-slow", "warn", "b0")]
    assert judged("a0 a1", b0={"tflops": 200}) == [("gpu-slow", "fail", "b0")]
    assert judged("a0", b0={"tflops": 200}) == [("gpu-slow", "warn", "b0")]
    assert judged("a0 a1", b0={"tflops": 2000}) == []
    assert judged("a0 a1", bc0={"tflops": 200}) == []
    assert judged("a0 a1", b0={"tflops": 0, "digest": 0, "had_room": False}) == []


def test_a_test_that_breaks_fails_only_where_it_works_on_the_same_model():
    assert judged("a0", ["b0"]) == [("gpu-test-failed", "fail", "b0")]
    assert judged("", ["b0"]) == [("gpu-test-failed", "warn", "b0")]
    (found,) = gpu_trials.judge({gpu("a0"): SOUND}, {gpu("b0", "B200"): "no kernel image"})
    assert found.severity == "warn"
