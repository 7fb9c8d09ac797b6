"""Starting a replica's workers and their store, and preparing the hosts for that."""

import asyncio
import importlib.util
import json
import logging
import os
import secrets
from pathlib import Path

import msgspec
from msgspec.structs import replace

from meshctl import entry, future
from meshctl.errors import ConfigError, MeshError, SupervisionError
from meshctl.future import together
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import Proc, RemoteHost, start_procs
from meshctl.remote.protocol import ProcSpec
from meshctl.store import atomic
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.member import Member
from meshctl.supervisor.workload import backend, command, environment, mpi
from meshctl.supervisor.workload.command import Command
from meshctl.supervisor.workload.environment import Start

log = logging.getLogger(__name__)
_READ_SECONDS = 0.5
_IMPORT_SECONDS = 900  # torch, from a slow file system, on a busy host


class Launcher:
    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        assert context.config.trainer
        self._context, self._heartbeats, self._trainer = context, heartbeats, context.config.trainer
        self._usual_python = command.users_python(context.plan)
        parsed = Command.parse(self._trainer.command, self._usual_python)
        self.python = parsed.python if parsed.script else self._usual_python  # empty for ours
        if os.sep in self.python:  # our helpers start in other folders too
            self.python = str(Path(self._trainer.workdir, self.python))
        self._can_warm = command.can_start_warm(self._trainer, parsed)
        self._we_have_torch = importlib.util.find_spec("torch") is not None
        self._uses_torch = False

    @property
    def _warm(self) -> bool:
        return self._can_warm and self._uses_torch

    async def read_script(self) -> None:
        """If its disk is stalled, the workers will tell whether it uses torch."""
        with tolerate(log, "read the script", TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                self._uses_torch = await future.in_thread(command.mentions_torch, self._trainer)

    def warm_up_soon(self, member: Member) -> None:
        if self._warm:
            member.tasks.append(self._context.spawn(self._warm_up(member.host)))

    def saw_torch(self) -> None:
        """The script uses torch after all, so make its restarts fast."""
        if not self._uses_torch:
            self._uses_torch = True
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
        context, heartbeats = self._context, self._heartbeats
        await together(self._warm_up(heartbeats.host(name)) for name in replica.hosts)
        port = await self._reserve_store(replica)
        hosts = [heartbeats.host(name) for name in replica.hosts]  # raises if one is lost by now
        start = Start(replica, hosts, [self._procs(host) for host in hosts], port)
        relay_ports = {name: heartbeats.members[name].relay_port for name in replica.hosts}
        envs, nodes = environment.of_each_rank(context, start, relay_ports), start.nodes()
        commands = [self._command(start, node) for node in range(len(hosts))]
        specs = [
            ProcSpec(
                keys.worker_key(replica, rank),
                commands[node].cold,
                context.folder.worker_log(replica.index, rank, hosts[node].name).name,
                self._trainer.workdir,
                envs[rank],
                warm_args=list(commands[node].script or ()) if self._warm else None,
                is_users=True,
            )
            for rank, node in enumerate(nodes)
        ]
        if not (self.python or self._we_have_torch):  # a wrapper may bring one, whose rank 0 serves
            await hosts[0].stop([keys.store_key(replica)], 0)
            for spec in specs:
                spec.env["TORCHELASTIC_USE_AGENT_STORE"] = "False"
        if self._trainer.backend == "mpi":
            procs = [await self._start_mpirun(start, specs, commands[0])]
        else:
            procs = await start_procs(hosts, start.counts, specs.__getitem__)
        if self.python or self._we_have_torch:  # last, as early clients wait in its socket's queue
            await self._start_store(start, envs[0])
        return [ev.Worker(rank, proc.host.name, proc.pid) for rank, proc in enumerate(procs)]

    def _command(self, start: Start, node: int) -> Command:
        values = environment.placeholders(self._context, start, node)
        words = self._context.plan.frozen_command or self._trainer.command
        return Command.parse([command.fill(word, values) for word in words], self._usual_python)

    async def _reserve_store(self, replica: Replica) -> int:
        port = environment.own_port(self._context, replica)
        try:
            request = protocol.Reserve(keys.store_key(replica), port)
            return await self._heartbeats.host(replica.hosts[0]).call(request)
        except MeshError as error:
            if not port or isinstance(error, SupervisionError):
                raise
            raise MeshError(
                f"{error}; change MASTER_PORT in trainer.env, or leave it out"
            ) from None

    async def _start_store(self, start: Start, env: dict[str, str]) -> None:
        module, host, key = "meshctl.worker.store", start.hosts[0], keys.store_key(start.replica)
        is_ours = self._we_have_torch and not self._context.config.container
        arguments = [str(int(self._uses_torch))]
        spec = ProcSpec(
            key,
            entry.command(module, arguments, "" if is_ours else self.python),
            self._context.folder.log("store", host.name).name,
            self._trainer.workdir,
            env | {"MASTER_ADDR": host.address.ip},
            listener=key,
            is_users=True,
            stops_last=True,
        )
        warm_args = ["-m", module, *arguments] if self._warm else None
        await host.call(protocol.Spawn(replace(spec, warm_args=warm_args), host.epoch), None)

    async def _start_mpirun(self, start: Start, specs: list[ProcSpec], run: Command) -> Proc:
        context, on = self._context, [start.hosts[node] for node in start.nodes()]
        ranks = context.folder.path / "jobs" / f"{keys.prefix(start.replica)}ranks"
        whole = [{**host.settings.env, **spec.env} for host, spec in zip(on, specs, strict=True)]
        await future.in_thread(atomic.replace, ranks, json.dumps(whole).encode())
        await future.in_thread(mpi.write_shell, ranks)
        mpirun, local = Proc(on[0], specs[0].key), context.plan.on_one_machine
        await mpirun.start(mpi.launcher(specs[0], run.argv, on, ranks, local=local))
        return mpirun

    def _procs(self, host: RemoteHost) -> int:
        return self._context.config.mesh.procs_per_host or len(host.gpus) or 1

    def _shared(self, host: RemoteHost) -> dict[str, str]:
        return environment.of_a_host(self._context, self._procs(host))

    async def _warm_up(self, host: RemoteHost) -> None:
        """A host whose fork server fails starts its workers cold."""
        if not self._warm:
            return
        modules = ["torch", "torchft", "torch._dynamo"]
        # Without replicas, the first start should not wait for what only a restart gains from.
        now = len(modules) if self._context.config.lighthouse else 1
        request = protocol.Warm(
            self._shared(host), self._trainer.workdir, modules[:now], modules[now:], self.python
        )
        with tolerate(log, f"warm {host.name} up", MeshError):
            await host.call(request, _IMPORT_SECONDS)

    async def _capabilities(self, host: RemoteHost) -> backend.Capabilities | None:
        """Of the workers' torch. If that cannot be asked, a wrapper may lead to one like ours."""
        try:
            if self.python and self._we_have_torch and not self._context.config.container:
                with tolerate(log, f"ask {self.python} for its backends", ConfigError):
                    if (theirs := await self._probe(host, self.python)).backends:
                        return theirs
                return await self._probe(host, "")
            return await self._probe(host, self.python)
        except SupervisionError as error:
            log.warning("choosing the backend without %s: %s", host.name, error)
            return None

    async def _probe(self, host: RemoteHost, python: str) -> backend.Capabilities:
        module, key = "meshctl.worker.backends", f"backends.{secrets.token_hex(4)}"
        spec = ProcSpec(
            key,
            entry.command(module, (), python),
            self._context.folder.log("backends", host.name).name,
            self._trainer.workdir,
            self._shared(host),
            warm_args=["-m", module] if self._warm and python == self.python else None,
            is_users=True,
        )
        try:
            await Proc(host, key).start(spec)
            said = (await host.call(protocol.Wait(key), _IMPORT_SECONDS)).tail.strip()
        except SupervisionError:
            raise
        except MeshError as error:
            said = str(error)
        await host.stop([key], 0)
        try:
            return msgspec.json.decode(said.rpartition("\n")[2], type=backend.Capabilities)
        except msgspec.DecodeError:
            raise ConfigError(f"torch does not load on {host.name}:\n{said}") from None
