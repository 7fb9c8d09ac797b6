"""Starting a replica's workers, and preparing the hosts for that."""

import asyncio
import importlib.util
import json
import logging
import secrets
import signal
from collections.abc import Mapping

import msgspec

from meshctl import entry, future, variables
from meshctl.errors import ConfigError, MeshError, SupervisionError
from meshctl.future import together
from meshctl.process_log import tolerate
from meshctl.remote import protocol, torch_env
from meshctl.remote.host import Proc, RemoteHost, start_procs
from meshctl.remote.protocol import ProcSpec
from meshctl.store import atomic
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.member import Member
from meshctl.supervisor.workload import backend, command, mpi
from meshctl.supervisor.workload.command import Command

log = logging.getLogger(__name__)
_READ_SECONDS = 0.5
_IMPORT_SECONDS = 900  # torch, from a slow file system, on a busy host


class Launcher:
    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        assert context.config.trainer
        self._context, self._heartbeats, self._trainer = context, heartbeats, context.config.trainer
        self._under_mpi = self._trainer.backend == "mpi"
        self.has_shim = bool(Command.parse(self._trainer.command).script) and not self._under_mpi
        self._can_warm = command.can_start_warm(self._trainer)
        self._warm = False

    async def read_script(self) -> None:
        """If its disk is stalled, the workers will tell whether it uses torch."""
        with tolerate(log, "read the script", TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                uses_torch = await future.in_thread(command.mentions_torch, self._trainer)
                self._warm = self._can_warm and uses_torch

    def warm_up_soon(self, member: Member) -> None:
        if self._warm:
            member.tasks.append(self._context.spawn(self._warm_up(member.host)))

    def saw_torch(self) -> None:
        """The script uses torch after all, so make its restarts fast."""
        if self._can_warm and not self._warm:
            self._warm = True
            for member in self._heartbeats.members.values():
                self.warm_up_soon(member)

    async def prepare(self) -> None:
        """Have every host ready, so that the replicas start together, and choose the backend."""
        context, wanted = self._context, self._trainer.backend
        placed = [name for names in context.state.groups.values() for name in names]
        hosts = [self._heartbeats.host(name) for name in placed if name in self._heartbeats.members]
        await together(map(self._warm_up, hosts))
        if wanted == "auto" and not any(host.gpus for host in hosts):
            return context.record(ev.Prepared("gloo", "the job has no GPUs"))
        try:
            probed = await together(map(self._capabilities, hosts))
            found = {host.name: able for host, able in zip(hosts, probed, strict=True) if able}
            procs = {host.name: self._procs(host) for host in hosts}
            gpus = [gpu for host in hosts for gpu in host.gpus]
            shared = context.plan.on_one_machine and len(set(gpus)) < len(gpus)
            if not found:  # every host was lost meanwhile
                return context.record(ev.Prepared("gloo" if wanted == "auto" else wanted))
            chosen, reason = backend.choose(wanted, found, procs, shared_gpus=shared)
            return context.record(ev.Prepared(chosen, reason))
        except ConfigError as error:
            return context.record(ev.Ending("failed", error.exit_code, str(error)))

    async def start(self, replica: Replica) -> list[ev.Worker]:
        hosts = [self._heartbeats.host(name) for name in replica.hosts]
        await together(map(self._warm_up, hosts))
        store = f"{keys.prefix(replica)}store"
        port = await hosts[0].call(protocol.Reserve(store))
        counts = [self._procs(host) for host in hosts]
        ranks = torch_env.rank_variables(counts, hosts[0].address.ip, port)
        on = [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]
        envs = [self._variables(replica, host, own) for host, own in zip(on, ranks, strict=True)]
        values = self._placeholders(replica)
        run = Command.parse([command.fill(word, values) for word in self._trainer.command])

        def spec(rank: int) -> ProcSpec:
            return ProcSpec(
                keys.worker_key(replica, rank),
                run.cold,
                self._context.folder.worker_log(replica.index, rank, on[rank].name).name,
                self._trainer.workdir,
                envs[rank],
                listener=store if self.has_shim and rank == 0 else None,
                warm_args=list(run.script or ()) if self._warm else None,
            )

        if not self.has_shim:
            await self._serve_store(hosts[0], store, envs)
        if self._under_mpi:
            plan = self._context.folder.path / "jobs" / f"{keys.prefix(replica)}ranks"
            whole = [{**host.settings.env, **env} for host, env in zip(on, envs, strict=True)]
            await future.in_thread(atomic.replace, plan, json.dumps(whole).encode())
            local = self._context.plan.on_one_machine
            await future.in_thread(mpi.write_shell, plan)
            mpirun = Proc(hosts[0], spec(0).key)
            await mpirun.start(mpi.launcher(spec(0), run.argv, on, plan, local=local))
            return [ev.Worker(0, hosts[0].name, mpirun.pid)]
        procs = await start_procs(hosts, counts, spec)
        return [ev.Worker(rank, p.host.name, p.pid) for rank, p in enumerate(procs)]

    async def _serve_store(self, host: RemoteHost, key: str, envs: list[dict[str, str]]) -> None:
        if importlib.util.find_spec("torch"):
            argv = entry.command("meshctl.worker.store")
            spec = ProcSpec(
                f"{key}.",
                argv,
                self._context.folder.log("store", host.name).name,
                "/",
                envs[0],
                listener=key,
            )
            await Proc(host, spec.key).start(spec)
        else:  # the command brings its own torch, whose rank 0 then serves the store
            await host.stop([key], 0)
            for env in envs:
                env["TORCHELASTIC_USE_AGENT_STORE"] = "False"

    def _procs(self, host: RemoteHost) -> int:
        return self._context.config.mesh.procs_per_host or len(host.gpus) or 1

    def _placeholders(self, replica: Replica) -> dict[str, object]:
        replicas, run_dir = self._context.config.mesh.replicas, self._context.folder.path
        return {"replica": replica.index, "replicas": replicas, "run_dir": run_dir}

    def _shared(self, host: RemoteHost) -> dict[str, str]:
        return command.host_variables(
            self._context.plan, self._context.folder.path, self._procs(host)
        )

    def _variables(
        self, replica: Replica, host: RemoteHost, rank: Mapping[str, str]
    ) -> dict[str, str]:
        context, config = self._context, self._context.config
        error_file = f"replica{replica.index}.rank{rank['RANK']}.error.json"
        env = {
            **self._shared(host),
            **rank,
            "TORCHELASTIC_RESTART_COUNT": str(replica.incarnation),
            "TORCHELASTIC_MAX_RESTARTS": str(config.recovery.max_restarts),
            "TORCHELASTIC_RUN_ID": context.folder.path.name,
            "TORCHELASTIC_ERROR_FILE": str(context.folder.logs / error_file),
            "TORCHELASTIC_SIGNALS_TO_HANDLE": signal.SIGTERM.name,
            "REPLICA_GROUP_ID": str(replica.index),
            "NUM_REPLICA_GROUPS": str(config.mesh.replicas),
            variables.BACKEND: context.state.backend or "",
            variables.ADDRESS: host.address.ip,
        }
        if config.lighthouse:
            self._heartbeats.host(host.name)  # raises if it has been lost meanwhile
            env["TORCHFT_LIGHTHOUSE"] = (
                f"http://127.0.0.1:{self._heartbeats.members[host.name].relay_port}"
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
        now = len(modules) if self._context.config.lighthouse else 1
        request = protocol.Warm(
            self._shared(host), self._trainer.workdir, modules[:now], modules[now:]
        )
        with tolerate(log, f"warm {host.name} up", MeshError):
            await host.call(request, _IMPORT_SECONDS)

    async def _capabilities(self, host: RemoteHost) -> backend.Capabilities | None:
        module, key = "meshctl.worker.backends", f"backends.{secrets.token_hex(4)}"
        warm_args = ["-m", module] if self._warm else None
        argv, output = entry.command(module), self._context.folder.log("backends", host.name)
        spec = ProcSpec(key, argv, output.name, "/", self._shared(host), warm_args=warm_args)
        try:
            await Proc(host, key).start(spec)
            said = (await host.call(protocol.Wait(key), _IMPORT_SECONDS)).tail.strip()
        except SupervisionError as error:
            log.warning("choosing the backend without %s: %s", host.name, error)
            return None
        await host.stop([key], 0)
        try:
            return msgspec.json.decode(said.rpartition("\n")[2], type=backend.Capabilities)
        except msgspec.DecodeError:
            raise ConfigError(f"torch does not load on {host.name}:\n{said}") from None
