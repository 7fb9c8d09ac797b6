"""The moments before a job's time limit at which something is due. Pure."""

import math
import signal
from typing import NamedTuple

from meshctl.config.sbatch_options import TimeSignal
from meshctl.config.spec import Plan
from meshctl.store.records import Job

MAX_SAVING_SHARE = 0.5  # of a short job's time, however long checkpoint_time is
AFTER_WARNING_SHARE = 0.2  # of the time that slurm.signal gives, which is left when SIGTERM comes


class Saving(NamedTuple):
    """How the workers are told to save."""

    seconds: float  # from SIGTERM to the limit
    warning: TimeSignal | None  # another signal, which comes before that


def saving(plan: Plan) -> Saving:
    to_save, warning = plan.config.recovery.checkpoint_time, plan.time_signal
    if warning is None:
        return Saving(to_save, None)
    if warning.number == signal.SIGTERM:
        return Saving(warning.seconds, None)
    # SIGTERM would end a script that saves on the other signal.
    return Saving(min(to_save, AFTER_WARNING_SHARE * warning.seconds), warning)


def stop_at(plan: Plan, job: Job) -> float:
    """When its workers get SIGTERM."""
    if not (job.ends_at and job.started_at):
        return math.inf
    longest = MAX_SAVING_SHARE * (job.ends_at - job.started_at)
    return job.ends_at - min(saving(plan).seconds, longest)


def save_at(plan: Plan, job: Job) -> float:
    """When its workers get their first signal, whichever that is."""
    warning = saving(plan).warning
    warn_at = job.ends_at - warning.seconds if warning and job.ends_at else math.inf
    return min(warn_at, stop_at(plan, job))


def overlap_at(plan: Plan, job: Job) -> float:
    """When its successor is asked for.

    However long the overlap, that is not before half of the job's time to train has passed, or
    each job would be left as soon as it has come.
    """
    overlap = plan.config.recovery.overlap
    if not (overlap and job.ends_at and job.started_at):
        return math.inf
    trains_until = max(save_at(plan, job), (job.started_at + job.ends_at) / 2)
    return max(job.ends_at - overlap, (job.started_at + trains_until) / 2)
