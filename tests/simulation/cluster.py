"""The hosts, and what joins them: the network, the shared disk and the scheduler."""

import itertools
import math
from dataclasses import dataclass, field

from tests.simulation.clock import TURN


@dataclass(eq=False)
class Host:
    name: str
    job: str
    powered: bool = True
    frozen: int = 0  # every process is, but the kernel still accepts connections
    evicted: bool = False  # its job is over or has dropped it, so it is cleared once reached
    silent_for: float = 0  # to the scheduler
    agent: object = None


@dataclass(eq=False)
class LinkFault:
    """Delays what passes between `side` and `others`, which by default are all the rest."""

    side: list[str] | None  # None for every link
    others: list[str] | None = None
    delay: float = math.inf
    hides_scheduler: bool = False  # from `side`

    def parts(self, a, b):
        if self.side is None:
            return True
        if self.others is None:
            return (a in self.side) != (b in self.side)
        return (a in self.side and b in self.others) or (b in self.side and a in self.others)


class Network:
    def __init__(self):
        self.faults = []

    def delay(self, a, b):
        """One way, in seconds, between two hosts' names."""
        longest = 0
        if a != b:
            for fault in self.faults:
                if fault.delay > longest and fault.parts(a, b):
                    longest = fault.delay
        return longest

    def is_quick(self, a, b):
        """Whether a question is answered within a turn."""
        return not self.faults or self.delay(a, b) < TURN / 2

    def is_up(self, a, b):
        return not self.faults or self.delay(a, b) < math.inf

    def hides_scheduler(self, name):
        return any(f.hides_scheduler and (f.side is None or name in f.side) for f in self.faults)


@dataclass(eq=False)
class DiskFault:
    kind: str  # stalled, failing or read-only
    hosts: list[str] | None  # None for all


class Disk:
    def __init__(self):
        self.faults = []
        self.epochs, self.journal = {}, []
        self.beats = {}  # when each host last wrote its heartbeat

    def trouble(self, name):
        return [f.kind for f in self.faults if f.hosts is None or name in f.hosts]

    def use(self, name, *, write):
        """Waits while it is stalled, and returns whether the operation succeeds."""
        while self.faults and (kinds := self.trouble(name)):
            if "stalled" not in kinds:
                return "failing" not in kinds and not write
            yield
        return True

    def newest(self):
        epoch = max(self.epochs, default=0)
        return epoch, self.epochs.get(epoch)

    def claim(self, epoch, file):
        return self.epochs.setdefault(epoch, file) is file

    def read_beats(self, names):
        return {name: self.beats[name] for name in names if name in self.beats}


@dataclass(eq=False)
class Job:
    id: str
    size: int
    starts_at: float
    phase: str = "pending"
    hosts: list[Host] = field(default_factory=list)  # without those that it has dropped


class Scheduler:
    """It has hosts enough, and never hands one out twice."""

    def __init__(self, world, patience):
        self._world, self._patience = world, patience  # with a silent host
        self.hung = 0
        self.jobs = {}
        self._numbers = itertools.count()

    def answers(self, name):
        return not self.hung and not self._world.network.hides_scheduler(name)

    def submit(self, size, wait):
        job = Job(f"job{len(self.jobs)}", size, self._world.clock.now + wait)
        self.jobs[job.id] = job
        return job

    def end(self, job, why):
        if job.phase != "ended":
            self._world.tell(f"{job.id} ends: {why}")
            job.phase = "ended"
            for host in job.hosts:
                host.evicted = True
            self._clear_evicted()

    def live_jobs(self):
        return [job for job in self.jobs.values() if job.phase != "ended"]

    def take_turn(self):
        if self.hung:
            return
        for job in self.live_jobs():
            if job.phase == "running":
                self._watch(job)
            elif self._world.clock.now >= job.starts_at:
                job.phase = "running"
                job.hosts = [Host(f"h{next(self._numbers)}", job.id) for _ in range(job.size)]
                for host in job.hosts:
                    self._world.boot(host)
        self._clear_evicted()

    def _reaches(self, host):
        network = self._world.network
        hidden = network.faults and network.hides_scheduler(host.name)
        return host.powered and not host.frozen and not hidden

    def _watch(self, job):
        for host in list(job.hosts):
            host.silent_for = 0 if self._reaches(host) else host.silent_for + TURN
            if host.silent_for > self._patience:
                self._world.tell(f"the scheduler drops {host.name} from {job.id}")
                job.hosts.remove(host)
                host.evicted = True
        if not any(host.agent.alive or not host.powered for host in job.hosts):
            self.end(job, "nothing of it runs")

    def _clear_evicted(self):
        for host in self._world.hosts.values():
            if host.evicted and host.agent.alive and self._reaches(host):
                host.agent.die()
