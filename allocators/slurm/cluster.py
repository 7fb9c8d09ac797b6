"""Which cluster a run is on. Two clusters can share a home, and each numbers its jobs from 1."""

import logging
import shutil
from pathlib import Path

from meshctl.allocators import OtherClusterError
from meshctl.allocators.slurm import queries
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)


class HomeCluster:
    """The file `jobs/cluster`, which holds a name. Runs of release 0.1.0 have none."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "jobs" / "cluster"
        self._is_here = False

    def record(self) -> None:
        """Note that the run is on this cluster. Safe to repeat."""
        if self._is_here:
            return
        with tolerate(log, "record the cluster's name", AllocationError, OSError):
            if not self._recorded():
                draft = self._file.with_suffix(".draft")
                draft.write_text(f"{queries.cluster_name()}\n")
                draft.replace(self._file)
                self._is_here = True

    def confirm(self) -> None:
        """Note that a job of the run was seen here, which settles it."""
        self._is_here = True

    def require(self) -> None:
        """Raises OtherClusterError if this cluster's word on the run's jobs means nothing."""
        if self._is_here or not (recorded := self._recorded()):
            return
        if not shutil.which("scontrol"):
            raise OtherClusterError(f"it runs on cluster {recorded}, and this host has no SLURM")
        here = queries.cluster_name()
        if here != recorded:
            raise OtherClusterError(f"it runs on cluster {recorded}, and this is {here}")
        self._is_here = True

    def _recorded(self) -> str:
        try:
            return self._file.read_text(errors="replace").strip()
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise AllocationError(f"cannot read {self._file}: {error.strerror}") from None
