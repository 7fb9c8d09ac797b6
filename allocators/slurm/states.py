"""What SLURM's names for a job's states and reasons mean."""

import re

from meshctl.allocators import JobEnd

WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
WAITING |= {"SPECIAL_EXIT", "EXPEDITING"}
PROLOG = "Prolog"  # the reason of a job that is RUNNING
CLOSING = {"COMPLETING", "STAGE_OUT"}
ENDED: dict[str, JobEnd] = {
    "COMPLETED": "completed",
    "CANCELLED": "cancelled",
    "PREEMPTED": "preempted",
    "TIMEOUT": "time-limit",
    **dict.fromkeys(("BOOT_FAIL", "NODE_FAIL"), "node-failure"),
    **dict.fromkeys(("DEADLINE", "FAILED", "OUT_OF_MEMORY", "REVOKED"), "failed"),
}
# Every end shows as COMPLETING until the job's processes have gone. These reasons give it away.
_BEHIND_REASON = {"TimeLimit": "TIMEOUT", "NodeDown": "NODE_FAIL", "NonZeroExitCode": "FAILED"}

_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|DependencyNeverSatisfied|BadConstraints|MaxMemPerLimit"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?$"
    r"|launch.fail.*requeued.held"  # after a prolog, by PrologFlags=ForceRequeueOnFail
)


def end_of(state: str) -> JobEnd:
    return ENDED.get(state, "unknown")


def behind_closing(state: str, reason: str, exit_code: str) -> str:
    """The state that a closing job will end in, where squeue's other fields give it away."""
    # When the batch host has rebooted, slurmctld sets no reason, and a raw wait status of 1.
    if reason == "None" and exit_code in ("1", "0:1"):
        return "NODE_FAIL"
    return _BEHIND_REASON.get(reason, state)


def end_in_version_1(state: str) -> JobEnd:
    """What release 0.1.0 took a state for, and so what it means in that release's journals."""
    if state == "COMPLETING":
        return "cancelled"
    return "failed" if end_of(state) == "node-failure" else end_of(state)


def is_hopeless(reason: str) -> bool:
    """Whether a job that is pending for this reason can never start."""
    return bool(_HOPELESS.match(reason))
