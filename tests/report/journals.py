"""Modelled runs, of sizes that no test could start."""

import math
import random

from meshctl.client.status import Status
from meshctl.report import goodput, timeline
from meshctl.report.summary import RunSummary
from meshctl.store import events as ev
from meshctl.store.paces import RankPace

START = 1_800_000_000
STEP_SECONDS, RANKS_PER_HOST = 2, 8


def summary_of(events, paces=(), hosts_per_replica=1, **status):
    course = timeline.build(events, events[-1].time)
    unset = dict.fromkeys(("ended_at", "time_limit_at", "exit_code", "supervisor", "lighthouse"))
    empty = {name: [] for name in ("jobs", "hosts", "replicas", "workers")}
    usual = {"state": "running", "name": "llama", "id": "llama/1", "run_dir": "", "cause": ""}
    found = Status(created_at=course.start, **unset | empty | usual | status)
    return RunSummary(found, course, goodput.account(course, hosts_per_replica), list(paces))


def host_of(rank):
    return f"gpu{rank // RANKS_PER_HOST:04}"


def paces_of(replicas, ranks, slow):
    """`ranks` and `slow` count through all replicas."""
    noise, each = random.Random(1), ranks // replicas
    busy = [1.9 if rank in slow else noise.uniform(1.35, 1.45) for rank in range(ranks)]
    return [
        RankPace(rank // each, rank % each, host_of(rank), STEP_SECONDS, busy[rank], 0.1)
        for rank in range(ranks)
    ]


def long_run(replicas, ranks, seconds, failures, readings=500, slow=(), **status):
    """A lone replica resumes from a checkpoint. Several go on without the one that failed."""
    chance, hosts = random.Random(1), [host_of(r) for r in range(0, ranks, RANKS_PER_HOST)]
    source = "torchft" if replicas > 1 else "script"
    pause = seconds / readings
    events = [ev.Created("llama", time=START), ev.JobStarted("1", [*hosts, "spare"], time=START)]
    events += [ev.Ready(time=START + 30)]
    events += [ev.ReplicaStarting(r, 0, time=START + 30) for r in range(replicas)]
    events += [ev.ReplicaJoined(r, 1, source, time=START + 60) for r in range(replicas)]
    failing = [[] for _ in range(readings)]
    for _ in range(failures):
        failing[chance.randrange(readings)].append(chance.randrange(replicas))
    step, restarts = 1, [0] * replicas
    for reading, victims in enumerate(failing, 1):
        now = START + 60 + reading * pause
        step += round(pause / STEP_SECONDS)
        loss = 2 + 9 / math.sqrt(1 + step * 100 / seconds) + chance.gauss(0, 0.05)
        steps = dict.fromkeys(range(replicas), step)
        events.append(ev.Progress(steps, 0, {}, STEP_SECONDS, [], {"loss": loss}, time=now))
        victims, back_at = sorted(set(victims)), now + min(pause / 2, 90)
        for r in victims:
            restarts[r] += 1
            host, detail = chance.choice(hosts), "Traceback (most recent call last):\n" * 50
            events += [
                ev.ReplicaFailed(r, "exit", host, 3, "exited with status 1", detail, time=now),
                ev.ReplicaStarting(r, restarts[r], time=now),
            ]
        if victims and replicas == 1:
            step -= step % (seconds // STEP_SECONDS // 12)
        events += [ev.ReplicaJoined(r, step + 1, source, time=back_at) for r in victims]
    return summary_of(events, paces_of(replicas, ranks, slow), len(hosts) // replicas, **status)
