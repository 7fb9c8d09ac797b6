"""Jobs: named meshes of checked hosts, for programs that do their own orchestration."""

import os
from collections.abc import Mapping, Sequence
from typing import Self

from meshctl.client.run import JobState, Run
from meshctl.client.submission import submit
from meshctl.config import load
from meshctl.config.spec import Plan
from meshctl.errors import ConfigError
from meshctl.rdma.analysis.results import Report

Section = Mapping[str, object]


class MeshJob:
    """Constructing a job only validates it. `apply`, or entering it, allocates the hosts."""

    def __init__(self, meshes: Mapping[str, int], spares: int, config: Section) -> None:
        given = {key: value for key, value in config.items() if value is not None}
        self._plan: Plan = load.with_groups(
            load.load({**given, "mesh": {"spares": spares}}), meshes
        )
        self._run: Run | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._plan.groups}, {self._run or 'not applied'})"

    def __enter__(self) -> Self:
        self.apply()
        self._pid = os.getpid()
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:  # and not in a forked child, on its way out
            self.kill()

    def apply(self, *, detach: bool = False, timeout: float | None = None) -> None:
        """Allocate, check the fabric and swap in spares. If that fails, nothing stays allocated.

        Unless `detach` is set, the job ends when this process does.
        """
        if self._run is None:
            self._run = Run(submit(self._plan, detach=False))
            try:
                self._run.state(timeout)
            except BaseException:
                self.kill()
                raise
        if detach:
            self._run.detach()

    def state(self) -> JobState:
        """The meshes as they are now. Applies the job if that has not been done."""
        self.apply()
        return self._applied.state()

    @property
    def report(self) -> Report:
        """The check that the hosts took when they were allocated."""
        return self._applied.report

    def rdma_check(self, *, full: bool = False) -> Report:
        """Check the fabric again. This only reports: no host is swapped because of it."""
        return self._applied.rdma_check(full=full)

    def replace(self, host: str) -> str:
        """Give up a host, and return the name of the checked spare that takes its place."""
        return self._applied.replace(host)

    def kill(self) -> None:
        """Release the hosts, and return once the scheduler agrees. Safe to repeat."""
        if self._run:
            self._run.kill()
            self._run = None

    @property
    def _applied(self) -> Run:
        if self._run is None:
            raise ConfigError("the job has no hosts; call apply(), or use it in a `with` block")
        return self._run


class LocalJob(MeshJob):
    """Each host is an agent on this machine. `rdma` and `recovery` are the config's sections."""

    def __init__(
        self,
        meshes: Mapping[str, int],
        *,
        spares: int = 0,
        name: str = "job",
        setup: Sequence[str] = (),
        rdma: Section | None = None,
        recovery: Section | None = None,
    ) -> None:
        config = {"name": name, "setup": setup, "rdma": rdma, "recovery": recovery}
        super().__init__(meshes, spares, config)


class SlurmJob(MeshJob):
    """Hosts from SLURM. Further keywords are the config's `slurm` keys, such as `partition`.

    `allocation="current"` uses the surrounding allocation in place of a new job.
    """

    def __init__(
        self,
        meshes: Mapping[str, int],
        *,
        spares: int = 0,
        name: str = "job",
        setup: Sequence[str] = (),
        rdma: Section | None = None,
        recovery: Section | None = None,
        **slurm: object,
    ) -> None:
        config = {"name": name, "setup": setup, "rdma": rdma, "recovery": recovery}
        super().__init__(meshes, spares, {**config, "allocator": "slurm", "slurm": slurm})
