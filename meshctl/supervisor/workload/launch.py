"""Starting a replica's workers, and preparing the hosts for that."""

import contextlib
import importlib.util
import json
import secrets
import signal
from collections.abc import Mapping

import msgspec

from meshctl import entry, files, variables
from meshctl.errors import ConfigError, MeshError, SupervisionError
from meshctl.future import all_of
from meshctl.remote import protocol, torch_env
from meshctl.remote.host import Proc, RemoteHost, start_procs
from meshctl.remote.protocol import ProcSpec
from meshctl.store import events as ev
from meshctl.store.state import Replica, State
from meshctl.supervisor.context import Ledger
from meshctl.supervisor.heartbeats import Link, Roster
from meshctl.supervisor.workload import backend, command, mpi
from meshctl.supervisor.workload.command import Command

_IMPORT_SECONDS = 900  # torch, from a slow file system, on a busy host


def prefix(replica: Replica) -> str:
    """What the keys of all processes of a replica's latest incarnation start with."""
    return f"replica{replica.index}.{replica.incarnation}."


def worker_key(replica: Replica, rank: int) -> str:
    return f"{prefix(replica)}rank{rank}."


def lighthouse_key(state: State) -> str:
    return f"lighthouse.{state.lighthouses}."


class Launcher:
    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        assert ledger.config.trainer
        self._ledger, self._roster, self._trainer = ledger, roster, ledger.config.trainer
        self._under_mpi = self._trainer.backend == "mpi"
        self.has_shim = bool(Command.parse(self._trainer.command).script) and not self._under_mpi
        self._can_warm = command.can_start_warm(self._trainer)
        self._warm = self._can_warm and command.mentions_torch(self._trainer)

    def greet(self, link: Link) -> None:
        if self._warm:
            link.tasks.append(self._ledger.run(self._warm_up(link.host)))

    def saw_torch(self) -> None:
        """The script uses torch after all, so make its restarts fast."""
        if self._can_warm and not self._warm:
            self._warm = True
            for link in self._roster.links.values():
                self.greet(link)

    async def prepare(self) -> None:
        """Have every host ready, so that the replicas start together, and choose the backend."""
        ledger, wanted = self._ledger, self._trainer.backend
        placed = [name for names in ledger.state.groups.values() for name in names]
        hosts = [self._roster.host(name) for name in placed if name in self._roster.links]
        await all_of(map(self._warm_up, hosts))
        if wanted == "auto" and not any(host.gpus for host in hosts):
            return ledger.record(ev.Prepared("gloo", "the job has no GPUs"))
        try:
            probed = await all_of(map(self._capabilities, hosts))
            found = {host.name: able for host, able in zip(hosts, probed, strict=True) if able}
            procs = {host.name: self._procs(host) for host in hosts}
            gpus = [gpu for host in hosts for gpu in host.gpus]
            shared = ledger.config.allocator == "local" and len(set(gpus)) < len(gpus)
            chosen = backend.choose(wanted, found, procs, shared_gpus=shared) if found else None
            return ledger.record(ev.Prepared(*chosen or ("gloo" if wanted == "auto" else wanted,)))
        except ConfigError as error:
            return ledger.record(ev.Ending("failed", error.exit_code, str(error)))

    async def start(self, replica: Replica) -> list[ev.Worker]:
        hosts = [self._roster.host(name) for name in replica.hosts]
        await all_of(map(self._warm_up, hosts))
        store = f"{prefix(replica)}store"
        port = await hosts[0].call(protocol.Reserve(store))
        counts = [self._procs(host) for host in hosts]
        ranks = torch_env.rank_variables(counts, hosts[0].address.ip, port)
        on = [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]
        envs = [self._variables(replica, host, own) for host, own in zip(on, ranks, strict=True)]
        values = self._placeholders(replica)
        run = Command.parse([command.fill(word, values) for word in self._trainer.command])

        def spec(rank: int) -> ProcSpec:
            return ProcSpec(
                worker_key(replica, rank),
                run.cold,
                self._ledger.folder.worker_log(replica.index, rank, on[rank].name).name,
                self._trainer.workdir,
                envs[rank],
                listener=store if self.has_shim and rank == 0 else None,
                warm_args=list(run.script or ()) if self._warm else None,
            )

        if not self.has_shim:
            await self._serve_store(hosts[0], store, envs)
        if self._under_mpi:
            plan = self._ledger.folder.path / "jobs" / f"{prefix(replica)}ranks"
            whole = [{**host.settings.env, **env} for host, env in zip(on, envs, strict=True)]
            files.replace(plan, json.dumps(whole).encode())
            local = self._ledger.config.allocator == "local"
            await (mpirun := Proc(hosts[0], spec(0).key)).start(
                mpi.launcher(spec(0), run.argv, on, plan, local=local)
            )
            return [ev.Worker(0, hosts[0].name, mpirun.pid)]
        procs = await start_procs(hosts, counts, spec)
        return [ev.Worker(rank, p.host.name, p.pid) for rank, p in enumerate(procs)]

    async def _serve_store(self, host: RemoteHost, key: str, envs: list[dict[str, str]]) -> None:
        if importlib.util.find_spec("torch"):
            argv = entry.command("meshctl.worker.store")
            spec = ProcSpec(f"{key}.", argv, f"store.{host.name}.log", "/", envs[0], listener=key)
            await Proc(host, spec.key).start(spec)
        else:  # the command brings its own torch, whose rank 0 then serves the store
            await host.stop([key], 0)
            for env in envs:
                env["TORCHELASTIC_USE_AGENT_STORE"] = "False"

    def _procs(self, host: RemoteHost) -> int:
        return self._ledger.config.mesh.procs_per_host or len(host.gpus) or 1

    def _placeholders(self, replica: Replica) -> dict[str, object]:
        replicas, run_dir = self._ledger.config.mesh.replicas, self._ledger.folder.path
        return {"replica": replica.index, "replicas": replicas, "run_dir": run_dir}

    def _shared(self, host: RemoteHost) -> dict[str, str]:
        return command.host_variables(
            self._ledger.plan, self._ledger.folder.path, self._procs(host)
        )

    def _variables(
        self, replica: Replica, host: RemoteHost, rank: Mapping[str, str]
    ) -> dict[str, str]:
        ledger, config = self._ledger, self._ledger.config
        error_file = f"replica{replica.index}.rank{rank['RANK']}.error.json"
        env = {
            **self._shared(host),
            **rank,
            "TORCHELASTIC_RESTART_COUNT": str(replica.incarnation),
            "TORCHELASTIC_MAX_RESTARTS": str(config.recovery.max_restarts),
            "TORCHELASTIC_RUN_ID": ledger.folder.path.name,
            "TORCHELASTIC_ERROR_FILE": str(ledger.folder.logs / error_file),
            "TORCHELASTIC_SIGNALS_TO_HANDLE": signal.SIGTERM.name,
            "REPLICA_GROUP_ID": str(replica.index),
            "NUM_REPLICA_GROUPS": str(config.mesh.replicas),
            variables.BACKEND: ledger.state.backend or "",
            variables.ADDRESS: host.address.ip,
        }
        if config.lighthouse:
            self._roster.host(host.name)  # raises if it has been lost meanwhile
            env["TORCHFT_LIGHTHOUSE"] = (
                f"http://127.0.0.1:{self._roster.links[host.name].relay_port}"
            )
        values = self._placeholders(replica)
        return env | {
            name: command.fill(value, values) for name, value in self._trainer.env.items()
        }

    async def _warm_up(self, host: RemoteHost) -> None:
        """A host whose fork server fails starts its workers cold."""
        if not self._warm:
            return
        modules = ["torch", "torchft", "torch._dynamo"]
        # Without replicas, the first start should not wait for what only a restart gains from.
        now = len(modules) if self._ledger.config.lighthouse else 1
        request = protocol.Warm(
            self._shared(host), self._trainer.workdir, modules[:now], modules[now:]
        )
        with contextlib.suppress(MeshError):
            await host.call(request, _IMPORT_SECONDS)

    async def _capabilities(self, host: RemoteHost) -> backend.Capabilities | None:
        module, key = "meshctl.worker.backends", f"backends.{secrets.token_hex(4)}"
        warm_args = ["-m", module] if self._warm else None
        argv, log = entry.command(module), f"backends.{host.name}.log"
        spec = ProcSpec(key, argv, log, "/", self._shared(host), warm_args=warm_args)
        try:
            await Proc(host, key).start(spec)
            output = (await host.call(protocol.Wait(key), _IMPORT_SECONDS)).tail.strip()
        except SupervisionError:
            return None
        await host.stop([key], 0)
        try:
            return msgspec.json.decode(output.rpartition("\n")[2], type=backend.Capabilities)
        except msgspec.DecodeError:
            raise ConfigError(f"torch does not load on {host.name}:\n{output}") from None
