"""Reading version 1 of the journal, which gave causes only as sentences.

This is the one place that derives a cause from a wording. The sentences are those of release
0.1.0, and must stay as they are whatever today's messages say.
"""

import re
import signal

from msgspec.structs import replace

from meshctl.allocators.slurm import states
from meshctl.store import events as ev

_LOSSES: dict[str, ev.HostLoss] = {
    "the scheduler is taking it back": "reclaimed",
    "its agent is gone": "agent-gone",
    "its agent could not start": "no-agent",
    "its agent did not start": "no-agent",
    "its agent cannot be reached": "unreachable",
}


def upgrade(event: ev.Event) -> ev.Event:
    match event:
        case ev.JobEnded():
            return replace(event, kind=states.end_in_version_1(event.outcome))
        case ev.HostLost():
            kinds = (kind for start, kind in _LOSSES.items() if event.reason.startswith(start))
            return replace(event, kind=next(kinds, "silent"))
        case ev.ReplicaFailed(kind="exit" | "signal"):
            return _with_exit(event)
    return event


def _with_exit(failure: ev.ReplicaFailed) -> ev.ReplicaFailed:
    summary = failure.summary
    if found := re.fullmatch(r"exited with status (\d+)", summary):
        return replace(failure, exit_code=int(found[1]))
    if found := re.fullmatch(r"was killed by signal (\d+)", summary):
        return replace(failure, exit_code=-int(found[1]))
    if number := signal.Signals.__members__.get(summary.removeprefix("was killed by ")):
        return replace(failure, exit_code=-number.value)
    return replace(failure, error=summary.removeprefix("raised "))
