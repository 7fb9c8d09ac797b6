"""The bar that a link's bandwidth must clear."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from meshctl.rdma.analysis.results import Link

SLOW_FRACTION = 0.5  # of the upper quartile, which holds even when half the links are slow


def measured(links: Iterable[Link]) -> list[Link]:
    """Those with a bandwidth between two hosts."""
    return [link for link in links if link.gbps and link.src != link.dst]


def usual_gbps(links: Sequence[Link]) -> float:
    """The upper quartile."""
    return sorted(link.gbps or 0 for link in links)[(3 * len(links) - 1) // 4]


def _best_pair_gbps(links: Sequence[Link]) -> float:
    """The most that any two hosts reach in both directions."""
    gbps = {(link.src, link.dst): link.gbps or 0 for link in links}
    return max(min(there, gbps.get((dst, src), 0)) for (src, dst), there in gbps.items())


class SpeedBar:
    """The user's, or else one set by the links of the same rail and MTU.

    Rails can differ on every host, by their slots or switches, and that is no host's fault.
    """

    def __init__(self, links: Iterable[Link], min_gbps: float | None, enabled: bool) -> None:
        self._stated, self._enabled = min_gbps, enabled
        by_mtu: dict[int | None, list[Link]] = defaultdict(list)
        by_rail: dict[tuple[int, int | None], list[Link]] = defaultdict(list)
        for link in measured(links):
            by_mtu[link.mtu].append(link)
            by_rail[link.rail, link.mtu].append(link)
        self._of_all_rails = {mtu: usual_gbps(alike) for mtu, alike in by_mtu.items()}
        # Where slow ports spoil most links, one sound pair still shows what the rail can do.
        self._usual = {
            (rail, mtu): max(usual_gbps(own), min(_best_pair_gbps(own), self._of_all_rails[mtu]))
            for (rail, mtu), own in by_rail.items()
        }
        self._single_pairs = {key for key, own in by_rail.items() if len(own) <= 2}

    def lags(self, rail: int) -> bool:
        """Whether no two hosts on `rail` have come near the other rails."""
        return any(
            usual < SLOW_FRACTION * self._of_all_rails[mtu]
            for (number, mtu), usual in self._usual.items()
            if number == rail
        )

    def judge(self, link: Link, control_gbps: float = math.inf) -> Link:
        """`control_gbps` is what a sound link reached at about the same time."""
        usual = self._usual.get((link.rail, link.mtu), 0) if link.src != link.dst else 0
        if usual and link.code == "link-errors" and (link.rail, link.mtu) in self._single_pairs:
            usual = self._of_all_rails[link.mtu]  # a lossy pair must not set its own bar
        usual = min(usual, control_gbps)
        minimum = self._stated or usual * SLOW_FRACTION
        if not self._enabled or not link.gbps or link.gbps >= minimum:
            return link
        bar = f"min_gbps is {self._stated:g}" if self._stated else f"other links reach {usual:.3g}"
        detail = ", ".join(filter(None, (f"{link.gbps:.3g} Gb/s where {bar}", link.detail)))
        return replace(link, ok=False, code=link.code or "slow-link", detail=detail)
