"""Telling whether a job that runs is held up by its nodes' prologs, or was ended by one.

With `PrologFlags=Alloc` it has the reason `Prolog` until the last node is through. Without that
flag, or with `NoHold`, a node's prolog holds up the first step there, and squeue shows nothing.
"""

import logging
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from meshctl import hostlist
from meshctl.allocators import JobStatus
from meshctl.allocators.slurm import queries, states
from meshctl.errors import MeshError
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

UNSEEN_SECONDS = 300  # unless the site's BatchStartTimeout allows for more


def unseen_seconds(config: str) -> float:
    """How long a prolog may run that squeue does not show, by `scontrol show config`."""
    settings = dict(re.findall(r"(?m)^(\w+)(?:\[0\])?\s*= (\S+)", config))
    flags = settings.get("PrologFlags", "").split(",")
    is_shown = "Alloc" in flags and "NoHold" not in flags
    if is_shown or settings.get("Prolog", "(null)") == "(null)":
        return 0
    allowed = settings.get("BatchStartTimeout", "")
    return max(UNSEEN_SECONDS, int(allowed) if allowed.isdecimal() else 0)


class Prologs:
    def __init__(self, folder: Path) -> None:
        self._hosts = folder / "hosts"
        self._unseen_seconds: float | None = None
        self._first_seen: dict[str, float] = {}
        self._under_way: set[str] = set()

    def may_hold(self, job: str, seen: JobStatus) -> bool:
        """Whether a prolog may be why one of its hosts has not begun its script."""
        if seen.in_prolog:
            return True
        if seen.phase != "running":
            return False
        if self._unseen_seconds is None:
            self._unseen_seconds = unseen_seconds(queries.run("scontrol", "show", "config"))
        known_for = time.monotonic() - self._first_seen.setdefault(job, time.monotonic())
        return (seen.seconds_used or known_for) < self._unseen_seconds

    def pending_if_held(self, job: str, seen: JobStatus) -> JobStatus:
        """A job is pending for as long as prologs may hold up all its hosts."""
        if seen.phase != "running" or job in self._under_way:
            return seen
        if not self._has_begun(job) and self.may_hold(job, seen):
            return JobStatus("pending", seen.state, states.PROLOG, in_prolog=True)
        self._under_way.add(job)
        return seen

    def failed_if_so(
        self, job: str, seen: JobStatus, hosts_in: Callable[[str], Sequence[str]]
    ) -> JobStatus:
        """`seen`, marked as failed if a prolog ended the job.

        SLURM cancels such a job, so only the drained node tells that from a user's scancel.
        """
        if seen.end not in ("cancelled", "failed"):
            return seen
        failed = []
        with tolerate(log, f"look for failed prologs of job {job}", MeshError, OSError):
            files = {path.name for path in self._hosts.iterdir()}
            hosts = seen.hosts or hosts_in(job)
            unbegun = [host for host in hosts if f"{job}.{host}.begun" not in files]
            nodes = queries.describe_nodes(unbegun) if unbegun else []
            failed = [node.name for node in nodes if "prolog" in node.reason.lower()]
        if not failed:
            return seen
        state = f"the site's prolog failed on {hostlist.fold(failed)}"
        return replace(seen, state=state, end="failed", failed_prologs=tuple(failed))

    def _has_begun(self, job: str) -> bool:
        with tolerate(log, f"list {self._hosts}", OSError):
            return any(path.name.startswith(f"{job}.") for path in self._hosts.iterdir())
        return True
