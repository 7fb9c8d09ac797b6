"""Telling of a straggler, and asking for its host to be replaced when that pays."""

import math
import time
from dataclasses import dataclass

from meshctl.diagnosis import stragglers
from meshctl.diagnosis.stragglers import Slowness
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor.context import Context
from meshctl.supervisor.policy.alarms import trusted_spares
from meshctl.supervisor.workload.evidence import Evidence

_REPEAT_SECONDS = 3600  # before the same news is told again
_QUIET_SECONDS = 60  # between any two, unless a replica has restarted
_LINK_SECONDS = 10  # for which links must stay slow, as nothing else in the run shows that
_GONE_SECONDS = 10  # without slowness, after which its time is counted afresh
_HORIZON_SECONDS = 3600  # that a run without a time limit is taken to have left, at least

_Key = tuple[object, ...]


@dataclass
class _Spell:
    """A time for which the same ranks have been slow."""

    key: _Key
    slowness: Slowness
    since: float
    seen_at: float


class Stragglers:
    def __init__(self, context: Context, evidence: Evidence) -> None:
        self._context, self._evidence = context, evidence
        self._spell: _Spell | None = None
        self._best_transfers: dict[_Key, float] = {}
        self._told: dict[_Key, float] = {}
        self._last_told: tuple[_Key, float] = (), -math.inf  # of which incarnations, and when
        self.current: Slowness | None = None

    def observe(self, workers: dict[int, dict[int, ProcState]]) -> None:
        context, now = self._context, self._context.clock()
        if context.config.recovery.stragglers == "off":
            return
        replicas = [context.state.replicas[index] for index in workers]
        slowness, self.current = self._find([r for r in replicas if r.step is not None]), None
        if slowness is None:
            return
        key = slowness.cause, *((rank.replica, rank.rank, rank.host) for rank in slowness.ranks)
        spell = self._spell
        if spell is None or spell.key != key or now - spell.seen_at > _GONE_SECONDS:
            spell = self._spell = _Spell(key, slowness, now, now)
        spell.slowness, spell.seen_at = slowness, now
        if slowness.cause == "link" and now - spell.since < _LINK_SECONDS:
            return
        self.current = slowness
        self._tell(spell, _incarnations(context.state.replicas))
        if context.config.recovery.stragglers == "replace" and slowness.culprits:
            self._consider_replacing(spell, workers[slowness.culprits[0].replica])

    def _find(self, replicas: list[Replica]) -> Slowness | None:
        """torchft's replicas take their steps together. Any other keeps its own time."""
        together = [[replica for replica in replicas if replica.source == "torchft"]]
        together += [[replica] for replica in replicas if replica.source != "torchft"]
        with_replicas, found = len(self._context.state.replicas) > 1, []
        earlier, self._best_transfers = self._best_transfers, {}
        for team in filter(None, together):
            ranks = [rank for replica in team for rank in self._evidence.ranks(replica)]
            key = _incarnations(team)
            best = min(earlier.get(key, math.inf), stragglers.transfer_time(ranks))
            self._best_transfers[key] = best
            found.append(stragglers.find(ranks, with_replicas=with_replicas))
            if not self._context.plan.on_one_machine:
                found.append(stragglers.slow_links(ranks, best))
        return next(filter(None, found), None)

    def _tell(self, spell: _Spell, incarnations: _Key) -> None:
        now, slowness = spell.seen_at, spell.slowness
        self._told = {key: at for key, at in self._told.items() if now - at < _REPEAT_SECONDS}
        is_soon = self._last_told[0] == incarnations and now - self._last_told[1] < _QUIET_SECONDS
        if spell.key not in self._told and not is_soon:
            self._told[spell.key], self._last_told = now, (incarnations, now)
            share = round(slowness.share, 3)
            self._context.record(
                ev.Straggling(slowness.cause, share, slowness.summary, slowness.culprits)
            )

    def _consider_replacing(self, spell: _Spell, workers: dict[int, ProcState]) -> None:
        state, culprits = self._context.state, spell.slowness.culprits
        host, replica = culprits[0].host, state.replicas[culprits[0].replica]
        ranks = [culprit.rank for culprit in culprits if culprit.rank is not None]
        moves = (each for each in state.slow_hosts if each.replica == replica.index)
        former = next((m.host for m in moves if m.host != host and {*m.ranks} & {*ranks}), None)
        if former:
            self._context.notify(
                f"replica {replica.index} rank {ranks[0]} is slow on {host} as it was on "
                f"{former}, so the cause is its data or code; no host is replaced for it"
            )
        elif not state.hosts[host].is_slow and self._pays(spell, replica, workers):
            if trusted_spares(state):
                self._context.record(ev.HostSlow(host, replica.index, ranks))
            else:
                self._context.notify(f"{host} is slow, but stays for now: there is no sound spare")

    def _pays(self, spell: _Spell, replica: Replica, workers: dict[int, ProcState]) -> bool:
        """It must have cost a restart's time already, and be set to cost more than the swap."""
        state, now, share = self._context.state, time.time(), spell.slowness.share
        restart = replica.joined_at - replica.started_at
        limits = [job.ends_at - now for job in state.jobs.values() if job.live and job.ends_at]
        time_left = min(limits, default=max(_HORIZON_SECONDS, now - state.created_at))
        has_peers = replica.source == "torchft" and len(state.replicas) > 1
        saves = [w.saved_ago for w in workers.values() if w.saved_ago is not None]
        unsaved = 0 if has_peers else min(saves, default=now - replica.joined_at)
        lost_so_far = share * (spell.seen_at - spell.since)
        return lost_so_far > restart and share * time_left > restart + unsaved


def _incarnations(replicas: list[Replica]) -> _Key:
    return tuple((replica.index, replica.incarnation) for replica in replicas)
