"""Watching ports while a job trains."""

from collections.abc import Iterator
from pathlib import Path

from meshctl.rdma.host import counters, inventory

_QUIET_SECONDS = 60  # between two reports of one port's counters


class PortWatch:
    """Remembers each port's state and error counters, and reports what changes."""

    def __init__(self, sysfs: Path = inventory.SYSFS) -> None:
        self._sysfs = sysfs
        self._states: dict[str, str | None] = {}
        self._counts: dict[str, dict[str, int]] = {}
        self._quiet_until: dict[str, float] = {}

    def changes(self, ports: list[str], now: float) -> Iterator[tuple[str, str]]:
        """A (device, message) for each change on `ports`, which are named `device:port`."""
        for name in ports:
            device, _, number = name.partition(":")
            folder = inventory.port_folder(device, int(number), self._sysfs)
            state = inventory.read_state(folder)
            before = self._states.get(name, state)
            if before != state:
                yield device, f"{name} went from {before or 'gone'} to {state or 'gone'}"
            self._states[name] = state
            if now >= self._quiet_until.get(name, now):
                counts = counters.read(folder)
                if grown := counters.growth(self._counts.get(name, counts), counts):
                    self._quiet_until[name] = now + _QUIET_SECONDS
                    yield device, f"{name} counted errors: {counters.describe(grown)}"
                self._counts[name] = counts
