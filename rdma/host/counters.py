"""A port's error counters. Only growth means anything: totals are history."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from meshctl import files
from meshctl.rdma.host.inventory import number_in

Meaning = Literal["flap", "corruption", "loss"]

# ACK timeouts are left out: a busy peer causes them too, and real loss breaks the sequence.
_COUNTERS: dict[Meaning, str] = {
    "flap": """counters/link_downed counters/link_error_recovery hw_counters/link_downed
        counters/local_link_integrity_errors counters/excessive_buffer_overrun_errors""",
    "corruption": """counters/symbol_error counters/port_rcv_errors
        counters/port_rcv_remote_physical_errors hw_counters/rx_icrc_encapsulated""",
    "loss": """counters/port_xmit_discards counters/port_xmit_constraint_errors
        counters/port_rcv_constraint_errors hw_counters/packet_seq_err hw_counters/out_of_sequence
        hw_counters/implied_nak_seq_err hw_counters/out_of_seq_request hw_counters/rcvd_seq_err
        hw_counters/rx_drops hw_counters/retrans_timeout_events
        hw_counters/unresponsive_remote_events""",
}
_PATHS = {path for paths in _COUNTERS.values() for path in paths.split()}
MEANING = {
    path.partition("/")[2]: meaning
    for meaning, paths in _COUNTERS.items()
    for path in paths.split()
}
# InfiniBand's counters are 8 or 16 bits wide, and stop at their maximum.
_CEILINGS = {"link_downed": 255, "link_error_recovery": 255, "symbol_error": 65535}


def read(port: Path) -> dict[str, int]:
    """A driver has few of these, so listing its folders is cheaper than trying each."""
    counts = {}
    for folder in ("counters", "hw_counters"):
        for name in files.names(port / folder):
            if f"{folder}/{name}" not in _PATHS:
                continue
            count = number_in(port / folder / name)
            if count is not None:
                counts[name] = int(count)
    return counts


def growth(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    """The counters that rose. One that fell was reset, which says nothing."""
    return {name: n - before[name] for name, n in after.items() if n > before.get(name, n)}


def saturated(counts: Mapping[str, int]) -> list[str]:
    """Counters stuck at their maximum, which can show no further errors."""
    return [name for name, ceiling in _CEILINGS.items() if counts.get(name) == ceiling]


def describe(grown: Mapping[str, int]) -> str:
    return ", ".join(f"{name} +{count}" for name, count in grown.items())
