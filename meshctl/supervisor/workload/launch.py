"""Starting a replica's workers and their store, and preparing the hosts for that."""

import dataclasses
import json
import logging

from msgspec.structs import replace

from meshctl import entry, future, variables
from meshctl.check import backend
from meshctl.errors import ConfigError, MeshError, SupervisionError
from meshctl.future import together
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import Proc, RemoteHost, start_procs
from meshctl.remote.interpreter import ProgramError
from meshctl.remote.protocol import ProcSpec
from meshctl.store import atomic
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import command, environment, mpi, updates
from meshctl.supervisor.workload.command import Command
from meshctl.supervisor.workload.environment import Start
from meshctl.supervisor.workload.python import WorkersPython

log = logging.getLogger(__name__)


class Launcher:
    def __init__(self, context: Context, heartbeats: Heartbeats, python: WorkersPython) -> None:
        assert context.config.trainer
        self._context, self._heartbeats, self._trainer = context, heartbeats, context.config.trainer
        self._python = python
        self._read_for = ""  # the id of the revision whose script was read last

    async def prepare(self) -> None:
        """Have every host ready, so that the replicas start together, and choose the backend."""
        context, wanted = self._context, self._trainer.backend
        await updates.take_queued(context)
        await self._follow_the_script()
        placed = [name for names in context.state.groups.values() for name in names]
        hosts = [self._heartbeats.host(name) for name in placed if name in self._heartbeats.members]
        await together(map(self._python.warm_up, hosts))
        if wanted == "auto" and not any(host.gpus for host in hosts):
            return context.record(ev.Prepared("gloo", "the job has no GPUs"))
        try:
            probed = await together(map(self._capabilities, hosts))
            found = {host.name: able for host, able in zip(hosts, probed, strict=True) if able}
            if not found:  # every host was lost meanwhile
                return context.record(ev.Prepared("gloo" if wanted == "auto" else wanted))
            procs = {host.name: self._python.procs(host) for host in hosts}
            shared = backend.share_gpus(hosts, on_one_machine=context.plan.on_one_machine)
            if wanted == "auto" and not shared:
                for name, why in backend.odd_ones_out(found, procs).items():
                    context.record(ev.HostExcluded(name, why))
                    del found[name]
            chosen, reason = backend.choose(wanted, found, procs, shared_gpus=shared)
            return context.record(ev.Prepared(chosen, reason))
        except ConfigError as error:
            return context.record(ev.Ending("failed", error.exit_code, str(error)))

    async def start(self, replica: Replica) -> list[ev.Worker]:
        context, heartbeats = self._context, self._heartbeats
        await self._follow_the_script()
        is_warm = self._starts_warm(replica)
        if is_warm:
            await together(self._python.warm_up(heartbeats.host(name)) for name in replica.hosts)
        port = await self._reserve_store(replica)
        hosts = [heartbeats.host(name) for name in replica.hosts]  # raises if one is lost by now
        start = Start(replica, hosts, [self._python.procs(host) for host in hosts], port)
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
                warm_args=list(commands[node].script or ()) if is_warm else None,
                is_users=True,
            )
            for rank, node in enumerate(nodes)
        ]
        may_have_torch = self._python.path or self._python.we_have_torch
        if not may_have_torch:  # a wrapper may bring one, whose rank 0 serves the store
            await hosts[0].stop([keys.store_key(replica)], 0)
            for spec in specs:
                spec.env["TORCHELASTIC_USE_AGENT_STORE"] = "False"
        if self._trainer.backend == "mpi":
            procs = [await self._start_mpirun(start, specs, commands[0])]
        else:
            procs = await start_procs(hosts, start.counts, specs.__getitem__)
        if may_have_torch:  # last, as early clients wait in its socket's queue
            await self._start_store(start, envs[0], is_warm=is_warm)
        return [ev.Worker(rank, proc.host.name, proc.pid) for rank, proc in enumerate(procs)]

    async def _follow_the_script(self) -> None:
        target = self._context.state.updates.target
        if self._read_for != target.id:
            self._read_for = target.id
            await self._python.read_script()

    def _starts_warm(self, replica: Replica) -> bool:
        """During an update, its command may not be the one that the fork servers are for."""
        python, words = self._python, self._context.state.updates.of(replica).command
        own = Command.parse(words, python.usual)
        fits = command.interpreter(self._trainer, own, python.usual) == python.path
        return python.is_warm and fits and command.can_start_warm(self._trainer, own)

    def _command(self, start: Start, node: int) -> Command:
        values = environment.placeholders(self._context, start, node)
        revision = self._context.state.updates.of(start.replica)
        words = revision.frozen_command or revision.command
        return Command.parse([command.fill(word, values) for word in words], self._python.usual)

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

    async def _start_store(self, start: Start, env: dict[str, str], *, is_warm: bool) -> None:
        module, host, key = "meshctl.worker.store", start.hosts[0], keys.store_key(start.replica)
        is_ours = self._python.we_have_torch and not self._context.config.container
        arguments = [str(int(self._python.uses_torch))]
        env = {name: value for name, value in env.items() if name != variables.WARM}
        spec = ProcSpec(
            key,
            entry.command(module, arguments, "" if is_ours else self._python.path),
            self._context.folder.log("store", host.name).name,
            self._trainer.workdir,
            env | {"MASTER_ADDR": host.address.ip},
            listener=key,
            is_users=True,
            stops_last=True,
        )
        warm_args = ["-m", module, *arguments] if is_warm else None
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

    async def _capabilities(self, host: RemoteHost) -> backend.Capabilities | None:
        """Of the workers' torch. If that cannot be asked, a wrapper may lead to one like ours."""
        python, interpreter = self._python, self._python.interpreter()
        try:
            if python.path and python.we_have_torch and not self._context.config.container:
                with tolerate(log, f"ask {python.path} for its backends", ProgramError):
                    if (theirs := await backend.ask(host, interpreter)).backends:
                        return theirs
                interpreter = dataclasses.replace(interpreter.cold(), python="")
            return await backend.ask(host, interpreter)
        except ProgramError as error:
            raise ConfigError(f"torch does not load on {host.name}:\n{error}") from None
        except SupervisionError as error:
            log.warning("choosing the backend without %s: %s", host.name, error)
            return None
