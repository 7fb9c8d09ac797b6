"""Applying a patch to a library that we do not control, and saying so when it does not apply.

The shape of a patch's target decides whether it applies. The version decides only whether the user
is told that the combination is untested: a nightly build usually works, and dropping its patches
would do certain harm to avoid a possible one.
"""

import contextlib
import re
import sys
from collections.abc import Iterator

from meshctl.worker.reports import warn

_MAX_REASON = 200  # characters: errors from C++ list every overload, or a whole stack


class UpstreamChanged(Exception):
    """A patch's target does not have the shape that the patch relies on."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise UpstreamChanged(otherwise)


class Upstream:
    """A library, and the (major, minor) releases of it that pyproject.toml allows."""

    def __init__(
        self,
        name: str,
        *,
        oldest: tuple[int, int],
        below: tuple[int, int] | None = None,
        nightly: str = "",
    ) -> None:
        self.name, self.nightly = name, nightly  # the one that is tested too
        self._oldest, self._below = oldest, below
        self._version_checked = False

    @property
    def requirement(self) -> str:
        lower = "{}>={}.{}".format(self.name, *self._oldest)
        return "{},<{}.{}".format(lower, *self._below) if self._below else lower

    def version(self) -> str:
        declared = getattr(sys.modules.get(self.name), "__version__", None)
        if declared:
            return str(declared)
        import importlib.metadata

        for distribution in (self.name, f"{self.name}-nightly"):
            # It may be absent, as for a source tree on PYTHONPATH, or its metadata may be damaged.
            with contextlib.suppress(Exception):
                if installed := importlib.metadata.version(distribution):
                    return installed
        return "(unknown version)"

    def supports(self, version: str) -> bool:
        numbers = re.match(r"(\d+)\.(\d+)", version)
        if not numbers:
            return False
        if version == self.nightly:
            return True
        release = int(numbers[1]), int(numbers[2])
        return release >= self._oldest and (self._below is None or release < self._below)

    def check_version(self) -> None:
        """Warn of an untested version: once for the library, and not for each of its patches."""
        if self._version_checked:
            return
        self._version_checked = True
        version = self.version()
        if not self.supports(version):
            warn(
                f"{self.name} {version} is untested with meshctl, which applies each patch that"
                f" still fits and names any that does not. Fix: install '{self.requirement}'"
            )


TORCH = Upstream("torch", oldest=(2, 7))


class Patch:
    """One thing that we change in a library, or one private part of it that we use.

    `loss` is what the user goes without if it does not apply. `workaround` is what they can do
    about that, other than change the library's version.
    """

    def __init__(self, upstream: Upstream, name: str, *, loss: str, workaround: str = "") -> None:
        self._upstream, self.name = upstream, name
        self._loss, self._workaround = loss, workaround
        self._warned = False

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Run code that relies on the library's shape. An error ends the block with a warning."""
        self._upstream.check_version()
        try:
            yield
        except UpstreamChanged as change:
            self.warn(str(change))
        except Exception as error:
            self.warn(f"{type(error).__name__}: {str(error)[:_MAX_REASON]}")

    def warn(self, reason: str) -> None:
        """Only the first failure is told, as some patches run at every step."""
        if self._warned:
            return
        self._warned = True
        name, version = self._upstream.name, self._upstream.version()
        if self._upstream.supports(version):
            fix = f"upgrade meshctl, or install an earlier {name}"
        else:
            fix = f"install '{self._upstream.requirement}'"
        if self._workaround:
            fix = f"{self._workaround}, or {fix}"
        warn(
            f"the patch '{self.name}' does not apply to {name} {version} ({reason}),"
            f" so {self._loss}. Fix: {fix}"
        )
