"""What SLURM's names for a job's states and reasons mean."""

import re

from meshctl.allocators import JobEnd

WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
WAITING |= {"SPECIAL_EXIT", "EXPEDITING"}
CLOSING = {"COMPLETING", "STAGE_OUT"}
ENDED: dict[str, JobEnd] = {
    "COMPLETED": "completed",
    "CANCELLED": "cancelled",
    "PREEMPTED": "preempted",
    "TIMEOUT": "time-limit",
    **dict.fromkeys(("BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL"), "failed"),
    **dict.fromkeys(("OUT_OF_MEMORY", "REVOKED"), "failed"),
}

_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|DependencyNeverSatisfied|BadConstraints|MaxMemPerLimit"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?$"
)


def end_of(state: str) -> JobEnd:
    # squeue shows a cancelled job as COMPLETING until its processes have gone.
    return "cancelled" if state == "COMPLETING" else ENDED.get(state, "unknown")


def is_hopeless(reason: str) -> bool:
    """Whether a job that is pending for this reason can never start."""
    return bool(_HOPELESS.match(reason))
