"""The line that slurmstepd adds to a job's output when it ends the job.

squeue shows every end as COMPLETING until the job's processes are gone, and forgets the job some
minutes later. This line tells how the job ended in both cases.
"""

import logging
import os
import re
from pathlib import Path

from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_TAIL_BYTES = 256 << 10  # the srun of each of the job's steps adds a few lines after it
# What follows the time, in capitals, and the state that it stands for.
_STATES = {
    r"( DUE TO SIGNAL \w+)?": "CANCELLED",
    r" DUE TO PREEMPTION": "PREEMPTED",
    r" DUE TO TIME LIMIT": "TIMEOUT",
    r" DUE TO NODE FAILURE.*": "NODE_FAIL",
}


def state_in(output: Path, job: str) -> str | None:
    """The state in which the job ended, if its output says."""
    with tolerate(log, f"read {output}", OSError, level=logging.DEBUG), output.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        tail = file.read().decode(errors="replace").upper()
        line = re.search(rf"\*\*\* JOB {re.escape(job)} ON \S+ CANCELLED AT \S+(.*) \*\*\*", tail)
        for cause, state in _STATES.items():
            if line and re.fullmatch(cause, line[1]):
                return state
    return None
