"""SLURM's variables, as they would be if srun had started each worker as a task."""

import itertools
from collections.abc import Sequence

from meshctl import hostlist


def variables(hosts: Sequence[str], counts: Sequence[int]) -> list[dict[str, str]]:
    folded = hostlist.fold(hosts)
    # Scripts take the first name for rank 0's host, and folding sorts.
    nodelist = folded if hostlist.expand(folded) == list(hosts) else ",".join(hosts)
    runs = ((count, len(list(same))) for count, same in itertools.groupby(counts))
    per_node = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
    shared = {
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"), len(hosts)),
        **dict.fromkeys(("NODELIST", "JOB_NODELIST", "STEP_NODELIST"), nodelist),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), per_node),
    }
    found: list[dict[str, str]] = []
    for node, count in enumerate(counts):
        ranks = range(len(found), len(found) + count)
        host = shared | {
            "NODEID": node,
            "NTASKS_PER_NODE": count,
            "GTIDS": ",".join(map(str, ranks)),
        }
        for local, rank in enumerate(ranks):
            own = host | {"PROCID": rank, "LOCALID": local}
            found.append({f"SLURM_{name}": str(value) for name, value in own.items()})
    return found
