"""Choosing a torch.distributed backend from what the hosts turned out to have. Pure."""

from collections.abc import Mapping

from msgspec import Struct

from meshctl import hostlist
from meshctl.errors import ConfigError


class Capabilities(Struct, frozen=True):
    """What `meshctl.worker.backends` found on one host."""

    backends: dict[str, list[str]]  # and the devices that each can take
    gpus: int
    mpirun: bool


def choose(
    wanted: str, hosts: Mapping[str, Capabilities], procs: Mapping[str, int], *, shared_gpus: bool
) -> tuple[str, str]:
    """The backend and the reason for it. Raises ConfigError if `wanted` cannot work."""

    def obstacle(backend: str) -> str | None:
        for problem, names in _problems(backend, hosts, procs, shared_gpus).items():
            if names:
                return f"{problem} on {hostlist.fold(names)}"
        return None

    if wanted == "auto":
        problem = obstacle("nccl")
        return ("gloo", problem) if problem else ("nccl", "every worker has a GPU")
    if problem := obstacle(wanted):
        usable = [name for name in ("nccl", "gloo", "mpi", "ucc") if not obstacle(name)]
        raise ConfigError(
            f"trainer.backend is {wanted}, but {problem}; "
            f"these would work: {', '.join(usable) or 'none'}"
        )
    devices = set.intersection(*(set(host.backends[wanted]) for host in hosts.values()))
    return wanted, f"it takes {' and '.join(sorted(devices))} tensors"


def _problems(
    backend: str, hosts: Mapping[str, Capabilities], procs: Mapping[str, int], shared_gpus: bool
) -> dict[str, list[str]]:
    lacking = [name for name, host in hosts.items() if backend not in host.backends]
    if backend == "mpi":
        return {
            "there is no mpirun": [name for name, host in hosts.items() if not host.mpirun],
            "neither torch nor mpi4py has MPI": lacking,
        }
    problems = {f"torch is missing or was built without {backend}": lacking}
    if backend == "nccl":
        short = [name for name, host in hosts.items() if host.gpus < procs[name] or shared_gpus]
        problems["not every worker has a GPU of its own"] = short
    return problems
