"""An agent and its keeper, around the real `election`. It mirrors meshctl/agent/candidate.py."""

from typing import NamedTuple

from msgspec.structs import asdict, replace

from meshctl.agent import election
from meshctl.agent.election import Claim, ElectionView, OwnSupervisor
from meshctl.lighthouse.rule import Roll
from meshctl.remote.witnesses import DEAF, Witnesses
from meshctl.store.epochs import EpochFile
from tests.simulation.clock import TIMEOUT, TURN, Process
from tests.simulation.supervisor import Supervisor
from tests.simulation.training import Worker

QUIET_SECONDS = 1.5


class Report(NamedTuple):
    """Of one process."""

    ended: bool
    stopped_for: float
    step: int = 0
    committed_in: int | None = None
    committed_at: float = 0


class HostState(NamedTuple):
    procs: dict
    relayed: bool
    torchft_id: str | None
    torchft_quiet: bool
    clock: float
    vouched: dict


class Agent(Process):
    def __init__(self, world, host):
        super().__init__(world, host)
        self.name = host.name
        self.view = ElectionView(host.name, TIMEOUT, Witnesses(TIMEOUT), self.clock.now)
        self.announced = False
        self.procs = {}
        self.relay_target, self.relayed, self.torchft_id = None, False, None
        self.supervisor = None  # the last that it started
        self.caller = None  # the last that it admitted
        self.backup_epoch, self.backup = 0, []
        self._membership = None
        self._deaf = self._disk_wanted = self._claiming = False
        self.begin(self._start())

    def is_fenced(self):
        """The keeper's part, which needs no help from the agent."""
        until = self.view.lease_until
        return until is not None and self.clock.now > until

    def die(self):
        """The keeper kills what it leaves behind."""
        self.alive = False
        for proc in self.procs.values():
            proc.alive = False
        if self.supervisor:
            self.supervisor.exit("its agent has gone")

    # What a supervisor asks, once it is admitted

    def admit(self, supervisor):
        if not self.view.admit(supervisor.epoch, self.clock.now, supervisor.host.name):
            return False
        self.caller = supervisor
        return True

    def configure(self, wanted):
        view = self.view
        view.place, view.voters, view.lost = wanted.place, wanted.voters, wanted.lost
        self.relay_target = wanted.lighthouse
        self._membership, view.some_are_missing = wanted.membership, wanted.some_are_missing
        view.require_lease()
        self._call_the_roll()

    def polled(self, in_touch_at, show_on_disk):
        if in_touch_at is not None:
            self.view.granted(in_touch_at)
        self._disk_wanted |= show_on_disk
        self._call_the_roll()

    def state(self):
        now, procs, quiet = self.clock.now, {}, False
        for key, proc in self.procs.items():
            stopped_for = proc.stopped_for(now)
            if type(proc) is Worker:
                trainer = proc.trainer
                procs[key] = Report(not proc.alive, stopped_for, *trainer.progress())
                trainer.given_up |= stopped_for > TIMEOUT  # it has hung, which is a failure
                quiet |= stopped_for > QUIET_SECONDS
            else:
                procs[key] = Report(not proc.alive, stopped_for)
        vouched = self.view.vouched_at
        ages = {name: now - at for name, at in vouched.items() if now - at < TIMEOUT}
        return HostState(procs, self.relayed, self.torchft_id, quiet, now, ages)

    def hold_backup(self, epoch, events):
        self.backup_epoch, self.backup = epoch, events

    def start(self, key, proc):
        self.stop([key])
        self.procs[key] = proc
        if type(proc) is Worker:
            self.torchft_id = None
            proc.trainer.workers.append(proc)

    def stop(self, keys=None):
        for key in list(self.procs) if keys is None else keys:
            if proc := self.procs.pop(key, None):
                if type(proc) is Worker:
                    self.world.invariants.killing(proc)
                proc.alive = False

    def _call_the_roll(self):
        if self._membership:
            key, membership = self._membership
            if lighthouse := self.procs.get(key):
                until = self.clock.now + DEAF * TIMEOUT
                lighthouse.quorums.roll = Roll(**asdict(membership), valid_until=until)

    # What other agents ask

    def standing(self, asker):
        standing = election.standing(self.view, asker, self.clock.now)
        backup = self.backup_epoch, len(self.backup)
        return replace(standing, backup=backup, starting=standing.starting or self._claiming)

    def vote(self, epoch):
        granted = election.vote(self.view, epoch, self.clock.now)
        if granted:
            self.view.awake_since, self.view.answers = self.clock.now, {}
        return granted

    # Its duties

    def _start(self):
        while not (yield from self.world.disk.use(self.name, write=True)):
            yield
        self.announced, self.view.awake_since = True, self.clock.now
        self.world.disk.beats[self.name] = self.clock.now
        for duty in (self._listen, self._canvass, self._use_disk, self._ping, self._decide):
            self.spawn(duty())

    def _listen(self):
        view, clock = self.view, self.clock
        while True:
            self._deaf = not election.hears(view, clock.now)
            if self._deaf:
                self._disk_wanted = True
            else:
                view.answers = {}
            began = clock.now
            yield
            if clock.now - began > 2 * TURN:
                view.awake_since = clock.now

    def _ask_voters(self, question, argument):
        """The answers that come in time. Waiting for a silent voter takes a turn."""
        world, answers, timed_out = self.world, {}, False
        for name in self.view.voters:
            host = world.hosts[name]
            if not host.powered or not world.network.is_quick(self.name, name):
                timed_out = True
            elif host.agent.awake:
                answers[name] = question(host.agent, argument)
            elif host.agent.alive:
                timed_out = True
        if timed_out:
            yield
        return answers

    def _canvass(self):
        view, clock = self.view, self.clock
        while True:
            began = clock.now
            if self._deaf and election.may_canvass(view, began):
                answers = yield from self._ask_voters(Agent.standing, self.name)
                view.canvassed(began, answers, clock.now)
            if clock.now == began:
                yield

    def _use_disk(self):
        view, clock, disk = self.view, self.clock, self.world.disk
        while True:
            while not self._disk_wanted:
                yield
            self._disk_wanted, began = False, clock.now
            if (yield from disk.use(self.name, write=False)):
                epoch, file = disk.newest()
                view.read_disk(began, epoch, file, clock.now)
                if file and election.goes_by_the_file(view):
                    view.voters = list(file.witnesses)
                if (yield from disk.use(self.name, write=True)):
                    disk.beats[self.name] = clock.now
                    beats = disk.read_beats(sorted(election.watched_on_disk(view)))
                    view.witnesses.disk_answered(began, clock.now, beats)
            yield

    def _ping(self):
        view = self.view
        while True:
            if self._deaf and election.needs_scheduler(view):
                yield from self.world.ping_scheduler(self.name, view.witnesses)
            yield

    def _decide(self):
        view = self.view
        while True:
            while not self._deaf:
                yield
            view.has_workers = any(proc.alive for proc in self.procs.values())
            action = election.decide(view, self.clock.now)
            if isinstance(action, Claim):
                self._claiming = action.by == "votes"
                yield from self.hiccup()
                if (yield from self._win(action)):
                    self._start_supervisor(action)
                self._claiming = False
            elif action == "kill-own":
                self.supervisor.exit("its agent kills it")
            elif action == "shut-down":
                self.world.tell(f"{self.name}'s agent shuts down")
                self.die()
            yield

    def _win(self, claim):
        view, clock, disk = self.view, self.clock, self.world.disk
        votes = yield from self._ask_voters(Agent.vote, claim.epoch)
        has_most = sum(votes.values()) > len(view.voters) / 2
        if not (has_most if claim.by == "votes" else all(votes.values())):
            view.awake_since = clock.now
            return False
        if claim.by == "votes":
            view.epoch = max(view.epoch, claim.epoch)
            if not view.witnesses.is_fresh(view.witnesses.disk_at, clock.now):
                return True
            if disk.trouble(self.name):
                return True
        if not (yield from disk.use(self.name, write=True)):
            return False
        won = disk.claim(claim.epoch, EpochFile(self.name, 0, dict.fromkeys(view.voters)))
        view.read_disk(clock.now, claim.epoch, None, clock.now)
        return won

    def _start_supervisor(self, claim):
        view, world = self.view, self.world
        world.tell(f"{self.name} wins epoch {claim.epoch} by {claim.by}")
        view.epoch = max(view.epoch, claim.epoch)
        view.own = OwnSupervisor(claim.epoch, self.clock.now)
        backup = self.backup
        best = max(view.answers, key=lambda name: view.answers[name].backup, default=None)
        if best and view.answers[best].backup > (self.backup_epoch, len(backup)):
            holder = world.hosts[best].agent
            backup = holder.backup if holder.awake and world.network.is_up(self.name, best) else []
        self.supervisor = Supervisor(world, self.host, claim, list(view.voters), backup)
