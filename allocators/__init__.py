"""Getting hosts: from SLURM, from an allocation that exists already, or on this machine.

This module is the interface. A new scheduler implements `Allocator`, and is named in `registry`.
"""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

JobEnd = Literal["completed", "cancelled", "preempted", "time-limit", "failed", "unknown"]
"""Why a job ended, in words that are the same for every scheduler."""


class JobRequest(Struct, frozen=True):
    """Run `host_script` with bash on each of `hosts` hosts, in the allocator's folder.

    The script finds its host's name in MESHCTL_HOST and the job's id in MESHCTL_JOB. It shows that
    it came up by creating `hosts/JOB.HOST.json`. If it fails, the allocator writes its status to
    `hosts/JOB.HOST.exit`.
    """

    name: str
    hosts: int
    host_script: str
    earlier_hosts: int = 0  # how many the run has asked for before
    exclude: tuple[str, ...] = ()


class Submission(Struct, frozen=True):
    """One job, ready to be sent. `up --dry-run` prints its script."""

    script: str
    size: int
    hosts: tuple[str, ...] = ()  # where they are known beforehand


class JobStatus(Struct, frozen=True):
    phase: Literal["pending", "running", "ended"]
    state: str  # the scheduler's own word, only ever shown
    reason: str = ""  # why it waits, only ever shown
    hosts: tuple[str, ...] = ()
    seconds_left: float | None = None
    hopeless: bool = False  # it waits for something that will not come
    end: JobEnd = "unknown"
    closing: bool = False  # it is over, but still holds its hosts


class Allocator(Protocol):
    """Every method blocks for a bounded time, and raises AllocationError if it cannot answer."""

    def prepare(self, request: JobRequest) -> Submission:
        """What would be sent for `request`. This changes nothing."""

    def submit(self, submission: Submission) -> str:
        """Start or queue a job, and return its id."""

    def jobs(self) -> list[str]:
        """The jobs started from this folder that may be live, even if `submit` never returned."""

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        """The status of all `jobs`, from one query."""

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        """Ask for the jobs to end. Safe to repeat."""

    def switches(self) -> dict[str, str]:
        """Each host's leaf switch, where the scheduler knows it."""

    def candidates(self) -> set[str]:
        """The hosts among which a new job's would be chosen. Empty if none can be excluded."""

    def warnings(self) -> list[str]:
        """What the user should know before anything is submitted."""
