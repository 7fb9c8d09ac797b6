"""The variables that torchrun gives a worker."""

from collections.abc import Sequence


def rank_variables(procs_per_host: Sequence[int], master: str, port: int) -> list[dict[str, str]]:
    """For each rank of one group, whose store the launcher serves at `master`:`port`."""
    world = sum(procs_per_host)
    places = [(node, local, n) for node, n in enumerate(procs_per_host) for local in range(n)]
    return [
        {
            "RANK": str(rank),
            "LOCAL_RANK": str(local),
            "GROUP_RANK": str(node),
            "ROLE_RANK": str(rank),
            "ROLE_NAME": "default",
            "WORLD_SIZE": str(world),
            "LOCAL_WORLD_SIZE": str(local_world),
            "GROUP_WORLD_SIZE": str(len(procs_per_host)),
            "ROLE_WORLD_SIZE": str(world),
            "MASTER_ADDR": master,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        for rank, (node, local, local_world) in enumerate(places)
    ]
