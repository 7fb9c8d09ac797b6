"""The commands that look at runs, on ten months' journal, 10 GiB of logs and 100,000 runs."""

import os
import shutil
import signal
import time
from pathlib import Path

from benchmarks.figures import local_site
from meshctl import log_file, log_times
from meshctl.agent.election import CRASH_SECONDS
from meshctl.store import events as ev
from meshctl.store.journal import JournalReader, encode

ROUNDS = 3
JOURNAL_BYTES, READINGS_PER_FAILURE = 190 << 20, 150
LOGS, WRITTEN_LINES = 160, 10_000
NAMES, RUNS_PER_NAME = 1000, 100
NUMBERS = {f"loss_of_head_{head}": 2.345678901 for head in range(10)}
TRAINER = """
import itertools, time, meshctl
for step in itertools.count():
    meshctl.progress(step)
    time.sleep(0.5)
"""


def run(figures):
    with local_site() as site:
        site.write("train.py", TRAINER)
        config = site.config(mesh={"hosts_per_replica": 3}, trainer={"command": "python train.py"})
        site.cli("up", config, "--detach")
        site.wait_event("replica_joined")
        folder = site.run_dir()
        journal = folder / "events.jsonl"
        take_over(figures, site, "young")
        young = journal.read_bytes()
        with journal.open("ab") as file:
            file.writelines(ten_months(with_failures=False))
        take_over(figures, site, "old")
        site.cli("down", "mesh")
        site.assert_nothing_left()

        end = encode(ev.ended(ev.stopped("by the benchmark"), time.time()))
        journal.write_bytes(young + end)
        time_commands(figures, site, "young")
        add_runs(folder)
        with journal.open("wb") as file:
            file.writelines([young, *ten_months(with_failures=True), end])
        add_logs(folder)
        time_commands(figures, site, "old")
    for what in ("status", "ls", "logs --tail 100", "take-over"):
        figures.show(what, ("old", what), ("young", what), "1 s or less")
    figures.show("events", ("old", "events"))
    for what in ("status", "ls", "logs --tail 100", "events"):
        figures.show(f"{what}: memory", ("old", f"{what}, MiB"), ("young", f"{what}, MiB"))


def take_over(figures, site, age):
    def supervisors():
        events = JournalReader(site.run_dir() / "events.jsonl").read()
        return [event for event in events if isinstance(event, ev.SupervisorStarted)]

    for _ in range(ROUNDS):
        last, killed_at = supervisors()[-1], time.time()
        os.kill(last.pid, signal.SIGKILL)
        time.sleep(CRASH_SECONDS + 2)  # or the next one's death would count as a crash
        new = supervisors()[-1]
        assert new.epoch == last.epoch + 1
        figures.add(age, **{"take-over": new.time - killed_at})


def time_commands(figures, site, age):
    for command in ("status", "ls", "logs --tail 100") * ROUNDS + ("events",):
        with (site.folder / "output").open("w") as output:
            began = time.perf_counter()
            process = site.start_cli(*command.split(), stdout=output)
            peak = 0
            while process.poll() is None:
                peak = max(peak, resident_peak(process.pid))
                time.sleep(0.01)
        assert process.returncode == 0, process.stderr.read()
        figures.add(age, **{command: time.perf_counter() - began, f"{command}, MiB": peak / 1024})


def resident_peak(pid):
    """In KiB. A process that has ended has none."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def ten_months(*, with_failures):
    now, step, size = time.time(), 10**6, 0
    while size < JOURNAL_BYTES:
        step += 1
        events = [ev.Progress({0: step}, 0, {0: now}, 2.0, [], NUMBERS, time=now, seq=1)]
        if with_failures and step % READINGS_PER_FAILURE == 0:
            detail = "Traceback (most recent call last):\n" * 50
            events += [
                ev.ReplicaFailed(0, "exit", "local0", 0, "failed", detail, time=now, seq=1),
                ev.ReplicaStarting(0, step, time=now, seq=1),
                ev.ReplicaStarted(0, [ev.Worker(0, "local0", 1)], time=now, seq=1),
                ev.ReplicaJoined(0, step, time=now, seq=1),
            ]
        lines = b"".join(map(encode, events))
        size += len(lines)
        yield lines


def add_logs(folder):
    """Each is as long as a log gets. Only its end is written, and the rest is a hole."""
    now = time.time()
    for rank in range(LOGS):
        path = folder / "logs" / f"replica0.rank{rank}.elsewhere.log"
        with path.open("wb") as file:
            file.seek(log_file.MAX_FILE_BYTES - 100 * WRITTEN_LINES)
            spans = []
            for step in range(WRITTEN_LINES):
                line = f"step {step} of rank {rank}".ljust(99).encode() + b"\n"
                spans.append(log_times.TimedSpan(file.tell(), len(line), now + step, False))
                file.write(line)
        log_times.record(path, spans)


def add_runs(model):
    for name in range(NAMES):
        runs = [
            model.parents[1] / f"sweep{name}" / f"20200101-000000-{name:03}{n:02}"
            for n in range(RUNS_PER_NAME)
        ]
        for folder in runs:
            folder.mkdir(parents=True)
        for file in ("run.json", "events.jsonl", "ended"):
            shutil.copy(model / file, runs[0])
            for folder in runs[1:]:
                os.link(runs[0] / file, folder / file)
