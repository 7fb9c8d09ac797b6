"""The troubles of a history: a few, which begin close together and mostly overlap."""

import functools
import math

from tests.simulation.clock import TIMEOUT
from tests.simulation.cluster import DiskFault, LinkFault
from tests.simulation.training import Lighthouse, Worker

MOST_TROUBLES = 7
WINDOW = 2.5 * TIMEOUT  # within which they begin
# In host_timeouts, each with its weight. The longest outlast a tie between two halves.
DURATIONS = {(0.05, 0.6): 4, (0.6, 1.6): 8, (1.6, 3.5): 7, (3.5, 9): 1}


class Troubles:
    """Each kind is a method that begins one, and returns what ends it, if it ever ends."""

    def __init__(self, world):
        self._world, self._dice = world, world.dice
        self.unfinished = 0
        self.changed_at = -math.inf

    def schedule(self):
        kinds = {
            self.cut_host: 4,
            self.cut_every_link: 1,
            self.partition: 4,
            self.cut_pair: 2,
            self.delay: 2,
            self.spoil_disk: 5,
            self.hang_scheduler: 2,
            self.end_job: 1,
            self.freeze: 5,
            self.kill: 4,
            self.power_off: 2,
        }
        self.unfinished = self._dice.randint(2, MOST_TROUBLES)
        for kind in self._dice.choices(list(kinds), list(kinds.values()), k=self.unfinished):
            self._world.clock.after(
                self._dice.uniform(0, WINDOW), functools.partial(self._run, kind)
            )

    def _run(self, kind):
        world, dice = self._world, self._dice
        what, undo = kind() if self._hosts() else ("nothing", None)
        (bounds,) = dice.choices(list(DURATIONS), list(DURATIONS.values()))
        world.tell(f"TROUBLE {what}")
        self._changed()

        def end():
            if undo:
                undo()
                world.tell(f"OVER {what}")
                self._changed()
            self.unfinished -= 1

        world.clock.after(dice.uniform(*bounds) * TIMEOUT if undo else 0, end)

    def _changed(self):
        self.changed_at = self._world.clock.now
        self.avoid_the_undecidable_split()

    def avoid_the_undecidable_split(self):
        """The known limit: the hosts are split, both sides reach the scheduler, and only the side
        with fewer than half of the voters has the disk.

        To that side the other looks dead, and to the other side the disk looks down. The voters
        change as a history goes on, so this is watched for, and ended by mending the disk.
        """
        world = self._world
        if world.disk.faults and world.network.faults and self._is_undecidable_split():
            world.tell("OVER every trouble of the disk, which would make the split undecidable")
            world.disk.faults.clear()
            self.changed_at = world.clock.now

    def _is_undecidable_split(self):
        world, is_quick = self._world, self._world.network.is_quick
        live = [h.name for h in self._hosts() if world.scheduler.answers(h.name)]
        with_disk = [name for name in live if not world.disk.trouble(name)]
        without = [name for name in live if name not in with_disk]
        for name in without if with_disk else ():
            voters = world.hosts[name].agent.view.voters
            side = [voter for voter in voters if voter in without and is_quick(name, voter)]
            if 2 * len(side) > len(voters):
                for other in with_disk:
                    if not any(is_quick(other, voter) for voter in side):
                        return True
        return False

    # Whom it strikes

    def _hosts(self):
        return [host for host in self._world.hosts.values() if host.agent.alive]

    def _host(self):
        """The supervisor's more often than any other."""
        leading = [s.host for s in self._world.supervisors if s.alive]
        return self._dice.choice(
            leading if leading and self._dice.random() < 0.3 else self._hosts()
        )

    def _some(self):
        names = [host.name for host in self._hosts()]
        return sorted(self._dice.sample(names, self._dice.randint(1, max(1, len(names) - 1))))

    def _process(self):
        agent = self._host().agent
        choices = {f"the agent on {agent.name}": agent}
        for host in self._hosts():
            for proc in host.agent.procs.values():
                if type(proc) is Lighthouse and proc.alive:
                    choices[f"the lighthouse on {host.name}"] = proc
        for proc in agent.procs.values():
            if type(proc) is Worker and proc.alive:
                choices[f"the worker on {agent.name}"] = proc
        choices |= {s.name: s for s in self._world.supervisors if s.alive}
        return self._dice.choice(list(choices.items()))

    # The network, the disk and the scheduler

    def _add(self, *faults):
        world = self._world
        lists = [
            world.disk.faults if type(f) is DiskFault else world.network.faults for f in faults
        ]
        for fault, active in zip(faults, lists, strict=True):
            active.append(fault)

        def undo():
            for fault, active in zip(faults, lists, strict=True):
                if fault in active:
                    active.remove(fault)

        return " and ".join(map(str, faults)), undo

    def _cut_off(self, side, *, hides_scheduler):
        """Half of the time, the disk is on the same network."""
        link = LinkFault(side, hides_scheduler=hides_scheduler)
        if hides_scheduler and self._dice.random() < 0.5:
            return self._add(link, DiskFault("stalled", side))
        return self._add(link)

    def cut_host(self):
        return self._cut_off([self._host().name], hides_scheduler=True)

    def cut_every_link(self):
        return self._cut_off(None, hides_scheduler=self._dice.random() < 0.5)

    def partition(self):
        return self._cut_off(self._some(), hides_scheduler=self._dice.random() < 0.5)

    def cut_pair(self):
        return self._add(LinkFault([self._host().name], [self._host().name]))

    def delay(self):
        side = self._dice.choice([None, self._some(), [self._host().name]])
        return self._add(LinkFault(side, delay=round(self._dice.uniform(0.02, 0.6) * TIMEOUT, 1)))

    def spoil_disk(self):
        kind = self._dice.choice(["stalled", "failing", "read-only"])
        return self._add(
            DiskFault(kind, self._dice.choice([None, self._some(), [self._host().name]]))
        )

    def hang_scheduler(self):
        scheduler = self._world.scheduler
        scheduler.hung += 1

        def undo():
            scheduler.hung -= 1

        return "the scheduler hangs", undo

    def end_job(self):
        scheduler = self._world.scheduler
        job = scheduler.jobs[self._host().job]
        if all(host.job == job.id for host in self._hosts()):
            return self.power_off()
        scheduler.end(job, "a trouble")
        return f"{job.id} is ended", None

    # Processes and hosts

    def freeze(self):
        host = self._host()
        name, victim = (
            (f"all of {host.name}", host) if self._dice.random() < 0.25 else self._process()
        )
        if isinstance(victim, Worker | Lighthouse) and not victim.frozen:
            victim.frozen_at = self._world.clock.now
        victim.frozen += 1

        def undo():
            victim.frozen -= 1

        return f"{name} is frozen", undo

    def kill(self):
        name, victim = self._process()
        if isinstance(victim, Worker | Lighthouse):
            victim.alive = False
        elif victim in self._world.supervisors:
            victim.exit("it is killed")
        elif len(self._hosts()) > 1:
            victim.die()
        else:
            return "nothing, to spare the last agent", None
        return f"{name} is killed", None

    def power_off(self):
        """One host, or a rack of them."""
        names = self._some() if self._dice.random() < 0.3 else [self._host().name]
        if len(names) == len(self._hosts()):
            return "nothing, to spare the last agent", None
        for host in map(self._world.hosts.get, names):
            host.powered = False
            host.agent.die()
        return f"{names} are powered off", None
