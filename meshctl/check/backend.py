"""Choosing a torch.distributed backend from what the hosts turned out to have."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from meshctl import hostlist
from meshctl.errors import ConfigError
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import IMPORT_SECONDS, Interpreter


class Capabilities(Struct, frozen=True):
    """What `meshctl.worker.backends` found on one host."""

    backends: dict[str, list[str]]  # and the devices that each can take
    gpus: int
    mpirun: bool


async def ask(host: RemoteHost, interpreter: Interpreter) -> Capabilities:
    return await interpreter.run(host, "meshctl.worker.backends", Capabilities, IMPORT_SECONDS)


def share_gpus(hosts: Sequence[RemoteHost], *, on_one_machine: bool) -> bool:
    gpus = [gpu for host in hosts for gpu in host.gpus]
    return on_one_machine and len(set(gpus)) < len(gpus)


def odd_ones_out(
    hosts: Mapping[str, Capabilities], procs: Mapping[str, int], *, others_can: bool = False
) -> dict[str, str]:
    """The hosts that cannot use NCCL, with the reason, if at least as many can, or `others_can`.

    They are to be given up, as `auto` would else move the whole run to gloo for their sake.
    """
    problems = _problems("nccl", hosts, procs, shared_gpus=False)
    # Reversed, so that a host with several problems is given the first.
    odd = {name: problem for problem, names in reversed(problems.items()) for name in names}
    if 2 * len(odd) > len(hosts) and not others_can:
        return {}
    return {name: f"{problem}, unlike on the other hosts" for name, problem in odd.items()}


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
    problems = {f"there is no torch with {backend}": lacking}
    if backend == "nccl":
        short = [name for name, host in hosts.items() if host.gpus < procs[name] or shared_gpus]
        problems["not every worker has a GPU of its own"] = short
    return problems
