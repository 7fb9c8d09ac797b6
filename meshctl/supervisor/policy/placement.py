"""Which hosts form which group, and which keep each other's checkpoints. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence

from meshctl import text
from meshctl.store.records import Host


def place(hosts: Sequence[Host], sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Fill as many groups as the hosts allow, each within one job and under few switches."""
    free = sorted(hosts, key=lambda host: text.natural(host.name))
    pools: dict[tuple[str, str | None], list[str]] = {}
    for host in free:
        pools.setdefault((host.job, host.switch), []).append(host.name)
    placed = {}
    for group, size in sorted(sizes.items(), key=lambda item: -item[1]):
        jobs: Counter[str] = Counter()  # how many free hosts each has
        for (job, _), pool in pools.items():
            jobs[job] += len(pool)
        if jobs.total() < size:
            continue
        home = min((job for job in jobs if jobs[job] >= size), key=jobs.__getitem__, default=None)
        choices = [pool for (job, _), pool in pools.items() if home in (None, job)]
        members: list[str] = []
        while (need := size - len(members)) > 0:
            # The tightest fit leaves the large pools whole for the other groups.
            fitting = [pool for pool in choices if len(pool) >= need]
            pool = min(fitting, key=len) if fitting else max(choices, key=len)
            members += pool[:need]
            del pool[:need]
        placed[group] = members
    return {group: placed[group] for group in sizes if group in placed}


def best_spares(spares: Sequence[Host], mates: Sequence[Host], count: int) -> list[Host]:
    """The spares to join `mates`: lasting ones that never failed, then under their switches."""
    switches, jobs = {mate.switch for mate in mates}, {mate.job for mate in mates}

    def cost(host: Host) -> tuple[object, ...]:
        distant = host.switch not in switches, host.job not in jobs
        return host.expiring, host.suspect, len(host.failed_at), *distant, text.natural(host.name)

    return sorted(spares, key=cost)[:count]


def peers(hosts: Sequence[Host]) -> dict[str, str]:
    """Which host keeps copies of each one's checkpoints: one apiece, across switches if it can.

    Hosts that go at a time limit keep each other's, and those of the next allocation likewise.
    """
    found = {}
    for expiring in (False, True):
        ring = [host for host in hosts if host.expiring == expiring]
        if len(ring) < 2:
            continue
        ring.sort(key=lambda host: (host.switch or "", text.natural(host.name)))
        # Skip as many hosts as the largest switch has, to land under another switch.
        largest = max(Counter(host.switch for host in ring).values())
        shift = largest if largest < len(ring) else 1
        for index, host in enumerate(ring):
            found[host.name] = ring[(index + shift) % len(ring)].name
    return found
