"""Who holds a run up, now or at its last failure: the JSON document of `meshctl why`."""

import time

from msgspec import Struct
from msgspec.structs import asdict, replace

from meshctl.client import requests, status
from meshctl.client.status import Status
from meshctl.client.view import RunView
from meshctl.diagnosis import stacks
from meshctl.diagnosis.results import Culprit, Diagnosis, StackGroup, Verdict
from meshctl.errors import MeshError
from meshctl.remote import protocol
from meshctl.store import events as ev
from meshctl.store import narration
from meshctl.store.state import State

_ASK_SECONDS = 60


class Explanation(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    summary: str
    culprits: list[Culprit]
    stacks: list[StackGroup]
    time: float  # of the evidence
    cause: ev.Cause = "unknown"  # of a failure


class WhyDocument(Explanation, frozen=True, kw_only=True):
    version: int = 1
    last_failure: Explanation | None = None  # of a run that has gone on since


def explain(view: RunView) -> WhyDocument:
    state = view.refresh(thorough=True)
    now, problem = None, ""
    if not state.ended and any(replica.phase == "running" for replica in state.replicas):
        try:
            now = requests.ask(view, protocol.Why(), _ASK_SECONDS)
        except MeshError as error:
            problem = str(error)
    events = view.take_events()
    past = _last_trouble(events)
    if now:
        return _document(_dated(now, time.time()), past)
    current = status.current(view)
    if state.ended:
        has_failed_workers = any(isinstance(event, ev.ReplicaFailed) for event in events)
        is_a_workers_end = has_failed_workers and current.exit_code == MeshError.exit_code
        if past and (current.state != "failed" or is_a_workers_end):
            return _document(past, None)
        return _document(_dated(_of_the_end(current, events), state.ended.time), past)
    if past and current.state == "running" and not problem:  # between a failure and the restart
        return _document(past, None)
    return _document(_dated(_without_workers(state, current, problem), time.time()), past)


def _of_the_end(current: Status, events: list[ev.Event]) -> Diagnosis:
    cause = current.cause or "nothing held it up"
    if current.state == "stopped" and not any(isinstance(e, ev.ReplicaJoined) for e in events):
        return Diagnosis("unknown", f"the run has stopped, and no step was seen: {cause}")
    verdict: Verdict = "failed" if current.state == "failed" else "healthy"
    return Diagnosis(verdict, f"the run has {current.state}: {cause}")


def _without_workers(state: State, current: Status, problem: str) -> Diagnosis:
    if problem or current.state == "unknown":
        return Diagnosis("unknown", f"cannot look into the workers: {current.cause or problem}")
    if not state.replicas:
        return Diagnosis("unknown", f"the run is {current.state}, and has no trainer to look into")
    waiting = f": {current.cause}" if current.cause else ""
    return Diagnosis("starting", f"no worker runs yet, as the run is {current.state}{waiting}")


def _last_trouble(events: list[ev.Event]) -> Explanation | None:
    """The last failure, or a stall that never ended. Else the last straggler or lost host."""
    has_moved = False
    for event in reversed(events):
        has_moved |= isinstance(event, ev.Unstalled)
        if isinstance(event, ev.ReplicaFailed):
            return _explained(ev.with_last_words(event, events))
        if isinstance(event, ev.Stalled) and not has_moved:
            return _dated(event.diagnosis, event.time)
    for event in reversed(events):
        if isinstance(event, ev.Straggling):
            return _dated(Diagnosis("slow", event.summary, event.culprits), event.time)
        if isinstance(event, ev.HostLost) and event.kind != "reclaimed":  # it had no worker
            return _dated(Diagnosis("failed", narration.describe(event).message), event.time)
    return None


def _explained(event: ev.ReplicaFailed) -> Explanation:
    found = event.diagnosis or _of_a_failure(event)
    if event.diagnosis and event.cause != "unknown":  # the stacks alone do not tell it
        found = replace(found, summary=f"{ev.cause_of(event)}. Before that, {found.summary}")
    return replace(_dated(found, event.time), cause=event.cause)


def _of_a_failure(event: ev.ReplicaFailed) -> Diagnosis:
    verdict: Verdict = "hung" if event.kind == "hang" else "failed"
    stack = stacks.from_traceback(event.detail)
    where = stacks.where(stack)
    culprit = Culprit(event.replica, event.rank, event.host, event.summary, where)
    shown = "\n".join(stacks.lines(stack)) or event.detail
    ranks = [] if event.rank is None else [event.rank]
    groups = [StackGroup(ranks, [event.replica], shown)] if shown and ranks else []
    summary = ev.cause_of(event) + (f"; it was in {where}" if where else "")
    return Diagnosis(verdict, summary, [culprit] if event.host else [], groups)


def _dated(found: Diagnosis, when: float) -> Explanation:
    return Explanation(**asdict(found), time=round(when, 3))


def _document(found: Explanation, past: Explanation | None) -> WhyDocument:
    return WhyDocument(**asdict(found), last_failure=past)
