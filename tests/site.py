"""A place to run meshctl as its user would: this machine, or a lab's login host."""

import compileall
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
import yaml

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"

# As pip would. A lab's user, or anyone under PYTHONDONTWRITEBYTECODE, would compile at every start.
for _package in ("meshctl", "allocators", "rdma"):
    compileall.compile_dir(ROOT / _package, quiet=1)


def eventually(check, what="the condition", timeout=90):
    """The first true result of `check`. Journals and queues offer no event to block on."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def named(name, processes):
    """Those whose name starts so. Any of them may end while we look."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith(name):
                found.append(process)
    return found


def send(number, processes):
    """To those that are still there."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _can_run(pid):
    """SIGSTOP takes hold only once a thread has been scheduled to receive it."""
    try:
        threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
        return any(t.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING) for t in threads)
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def frozen(*pids):
    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        eventually(lambda: not any(map(_can_run, pids)), "every thread to stop")
        yield
    finally:
        send(signal.SIGCONT)


def supervisor_on(host):
    """A `setup` that delays every other host, since the first agent starts the supervisor."""
    return [f'[ "$MESHCTL_HOST" = "{host}" ] || sleep 1']


class Site:
    python = sys.executable
    defaults: dict = {}  # noqa: RUF012

    def __init__(self, folder):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.env = {"MESHCTL_HOME": str(self.home)}
        self._started = []

    def wrap(self, argv, env):
        """The command line that runs `argv` here, as this site's user."""
        return ["env", *(f"{name}={value}" for name, value in env.items()), *argv]

    def start(self, *argv, env=None, **options):
        command = self.wrap([*map(str, argv)], {**self.env, **(env or {})})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=self.folder, text=True, **pipes | options)
        self._started.append(process)
        return process

    def run(self, *argv, status=0, timeout=240, env=None):
        process = self.start(*argv, env=env)
        out, err = process.communicate(timeout=timeout)
        assert status in (None, process.returncode), (
            f"exit {process.returncode}\n{out[-1500:]}\n{err[-3000:]}"
        )
        return subprocess.CompletedProcess(argv, process.returncode, out, err)

    def cli(self, *args, **options):
        done = self.run(self.python, "-m", "meshctl", *args, **options)
        ours = [line for line in done.stderr.splitlines() if "/meshctl/" in line and "File" in line]
        assert not ours, done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).stdout)

    def start_cli(self, *args, **options):
        return self.start(self.python, "-m", "meshctl", *args, **options)

    def write(self, name, text):
        (path := self.folder / name).write_text(text)
        return path

    def config(self, name="mesh", **sections):
        merged = dict(self.defaults)
        for key, value in sections.items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
        return self.write(f"{name}.yaml", yaml.safe_dump(merged))

    def run_dir(self, name="mesh"):
        return max(eventually(lambda: list(self.home.glob(f"runs/{name}/*")), "a run folder"))

    def events(self, kind=None, name="mesh", **fields):
        journal = self.run_dir(name) / "events.jsonl"
        lines = journal.read_text().splitlines(keepends=True) if journal.exists() else []
        found = [json.loads(line) for line in lines if line.endswith("}\n") and line[0] == "{"]
        wanted = {"event": kind, **fields} if kind else fields
        return [event for event in found if wanted.items() <= event.items()]

    def wait_event(self, kind, count=1, name="mesh", timeout=90, **fields):
        def enough():
            ended, found = self.events("ended", name), self.events(kind, name, **fields)
            assert len(found) >= count or not ended, f"no {kind}, and the run ended: {ended}"
            return found[count - 1 :]

        return eventually(enough, f"{kind} {fields}", timeout)[0]

    def status(self, name="mesh"):
        return self.json("status", name)

    def processes(self, saying=""):
        """Whatever runs on behalf of this site's runs, with that in its command line."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_ours = process.environ().get("MESHCTL_HOME") == str(self.home)
                if is_ours and saying in " ".join(process.cmdline()):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def jobs(self):
        return []

    def assert_nothing_left(self):
        """SLURM keeps a job until it has given up on each node of it that is powered off."""
        try:
            eventually(lambda: not self.processes() and not self.jobs())
        except AssertionError:
            left = [process.cmdline() for process in self.processes()]
            raise AssertionError(f"left behind: {left}, jobs {self.jobs()}") from None

    def close(self):
        for process in self._started:
            process.kill()
        for _ in range(3):  # a supervisor may be starting more
            send(signal.SIGKILL, self.processes())
        for process in self._started:
            process.communicate()

    def story(self):
        """The newest run's journal and system logs, for a failed test's report."""
        runs = sorted(self.home.glob("runs/*/*"), key=lambda path: path.name)[-1:]
        patterns = (
            "events.jsonl",
            "logs/super*",
            "logs/agent*",
            "logs/guard*",
            "logs/lighth*",
            "jobs/*.out",
        )
        paths = [path for run in runs for pattern in patterns for path in run.glob(pattern)]
        texts = {path.name: path.read_text(errors="replace") for path in paths}
        texts = {
            name: text[-4000 if name.endswith("jsonl") else -1500 :] for name, text in texts.items()
        }
        return "\n".join(f"--- {name}\n{text}" for name, text in texts.items() if text)


class Training:
    """A detached run of ft_trainer.py, which logs a hash of its weights at every commit."""

    def __init__(
        self, site, *, steps=10**6, step_time=0.05, timeout=5, healing=False, ddp=False, **sections
    ):
        self.site = site
        self.mesh = {"replicas": 2, **sections.pop("mesh", {})}
        if sections.get("slurm", {}).get("jobs") == "per-replica":
            self.mesh.setdefault("procs_per_host", 1)  # such jobs hold their nodes' four GPUs
        shutil.copy(PROGRAMS / "ft_trainer.py", site.folder)
        command = f"python ft_trainer.py {steps} {step_time} --log-dir commits --timeout {timeout}"
        command += " --rdma-transport" * healing + " --ddp-wrapper" * ddp
        trainer = {"command": command, **sections.pop("trainer", {})}
        self.config = site.config(mesh=self.mesh, trainer=trainer, **sections)
        self._read = defaultdict(int)
        self._commits = defaultdict(list)

    def start(self, timeout=120):
        self.site.cli("up", self.config, "--detach")
        self.wait_full_strength(timeout)
        return self

    def commits(self, replica, rank=0):
        path = self.site.folder / "commits" / f"replica{replica}_rank{rank}.jsonl"
        if path.exists():
            with path.open("rb") as file:
                file.seek(self._read[path])
                new = file.read()
            new = new[: new.rfind(b"\n") + 1]
            self._read[path] += len(new)
            self._commits[path] += [
                r for r in map(json.loads, new.splitlines()) if r["event"] == "commit"
            ]
        return self._commits[path]

    def wait_full_strength(self, timeout=90):
        """Until every replica has committed a fresh step that all of them took part in."""
        since, replicas = time.time(), self.mesh["replicas"]

        def full():
            assert not self.site.events("ended"), self.site.events("ended")
            last = [self.commits(replica)[-1:] for replica in range(replicas)]
            return all(
                r and r[0]["time"] > since and r[0]["participants"] == replicas for r in last
            )

        eventually(full, "full strength", timeout)

    def longest_pause(self, since):
        """Between two commits of any replica, from then until now."""
        commits = (c for replica in range(self.mesh["replicas"]) for c in self.commits(replica))
        times = sorted([since, *(c["time"] for c in commits if c["time"] > since), time.time()])
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    def train_for(self, seconds):
        """Until every replica has committed a step, with all others, that many seconds from now."""
        until = time.time() + seconds
        while time.time() < until:
            self.wait_full_strength()

    def kill_and_heal(self, timeout=90):
        """Ends the run, and returns the channel over which replica 0 got its state back."""
        self.site.cli("inject", "mesh", "kill", "--replica", "0")
        self.site.wait_event("replica_joined", 3, timeout=timeout)
        self.wait_full_strength(timeout)
        self.finish()
        return self.commits(0)[-1]["channel"]

    def assert_consistent(self):
        """Equal weights at every step, no step missing, and no replica ever went back."""
        hashes = defaultdict(set)
        for replica in range(self.mesh["replicas"]):
            for rank in range(self.mesh.get("hosts_per_replica", 1)):
                steps = [commit["step"] for commit in self.commits(replica, rank)]
                assert steps == sorted(set(steps)), f"replica {replica} repeated or lost steps"
                for commit in self.commits(replica, rank):
                    hashes[commit["step"]].add(commit["hash"])
        assert [step for step, found in hashes.items() if len(found) > 1] == []
        assert sorted(hashes) == list(range(1, len(hashes) + 1))

    def finish(self):
        self.site.cli("down", "mesh")
        self.assert_consistent()
        self.site.assert_nothing_left()
