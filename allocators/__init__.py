"""Getting hosts: from SLURM, from an allocation that exists already, or on this machine.

This module is the interface. A new scheduler implements `Allocator`, and is named in `registry`.
"""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from meshctl.errors import AllocationError

JobEnd = Literal[
    "completed", "cancelled", "preempted", "node-failure", "time-limit", "failed", "unknown"
]
"""Why a job ended, in words that are the same for every scheduler."""


class OtherClusterError(AllocationError):
    """The run is on another cluster, so this one can say nothing about its jobs."""


class JobRequest(Struct, frozen=True):
    """Run `host_script` with bash on each of `hosts` hosts, in the allocator's folder.

    The script finds its host's name in MESHCTL_HOST and the job's id in MESHCTL_JOB. It creates
    `hosts/JOB.HOST.begun` at once, and `hosts/JOB.HOST.json` when it has come up. If it fails, the
    allocator writes its status to `hosts/JOB.HOST.exit`.
    """

    name: str
    hosts: int
    host_script: str
    earlier_hosts: int = 0  # how many the run has asked for before
    exclude: tuple[str, ...] = ()
    is_later: bool = False  # it replaces or renews one of the run's first jobs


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
    seconds_used: float | None = None  # None for a job that started as it was submitted
    hopeless: bool = False  # it waits for something that will not come
    end: JobEnd = "unknown"
    closing: bool = False  # it is over, but still holds its hosts; an unknown `end` may yet be read
    forgotten: bool = False  # the scheduler has no such job, or has given its id to another
    in_prolog: bool = False  # the site is still preparing some of its hosts
    failed_prologs: tuple[str, ...] = ()  # the hosts where that failed, which ended the job


class Allocator(Protocol):
    """Every method blocks for a bounded time, and raises AllocationError if it cannot answer.

    An id is no proof that a job is the run's, since ids are reused. Only a job that was provably
    started from the allocator's folder is believed or cancelled.
    """

    def prepare(self, request: JobRequest) -> Submission:
        """What would be sent for `request`. This changes nothing."""

    def submit(self, submission: Submission) -> str:
        """Start or queue a job, and return its id."""

    def jobs(self) -> dict[str, int]:
        """The jobs that hold hosts or wait for them, even if `submit` never returned.

        Each comes with its number of hosts, or 0 if that is unknown.
        """

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        """The status of all `jobs`, from one query."""

    def may_be_in_prolog(self, job: str) -> bool:
        """Whether the site's own preparations may be why a host has not begun its script."""

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        """Ask for the jobs to end. Safe to repeat."""

    def exclude_only(self, job: str, hosts: Sequence[str]) -> None:
        """Replace the `exclude` of a queued job's request. It keeps its place in the queue."""

    def ping_command(self) -> list[str]:
        """A cheap command that exits 0 only if the controller answers, or [] if there is none."""

    def task_variables(self, hosts: Sequence[str], counts: Sequence[int]) -> list[dict[str, str]]:
        """For each rank, what the scheduler would tell a task in that place. It asks nobody."""

    def switches(self) -> dict[str, str]:
        """Each host's leaf switch, where the scheduler knows it."""

    def candidates(self) -> set[str]:
        """The hosts among which a new job's would be chosen. Empty if none can be excluded."""

    def warnings(self) -> list[str]:
        """What the user should know before anything is submitted."""
