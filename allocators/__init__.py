"""Getting hosts: from SLURM, from an allocation that exists already, or on this machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct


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


class JobStatus(Struct, frozen=True):
    phase: Literal["pending", "running", "ended"]
    state: str  # the scheduler's own word
    reason: str = ""  # why it waits
    hosts: tuple[str, ...] = ()
    seconds_left: float | None = None
    hopeless: bool = False  # it waits for something that will not come
    closing: bool = False  # it is over, but still holds its hosts


class Allocator(Protocol):
    """Every method blocks for a bounded time, and raises AllocationError if it cannot answer."""

    folder: Path

    def script(self, request: JobRequest) -> str:
        """The very text that `submit` hands over."""

    def submit(self, request: JobRequest) -> str:
        """Start or queue a job, and return its id."""

    def jobs(self) -> list[str]:
        """The jobs started from this folder that may be live, even if `submit` never returned."""

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        """The status of all `jobs`, from one query."""

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        """Ask for the jobs to end. Safe to repeat."""

    def switches(self) -> dict[str, str]:
        """Each host's leaf switch, where the scheduler knows it."""
