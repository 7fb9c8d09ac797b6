"""Running one command on many of a run's hosts."""

import sys
from collections.abc import Collection, Sequence

from meshctl import future, hostlist, text
from meshctl.client.view import RunView
from meshctl.errors import ConfigError, MeshError, SupervisionError
from meshctl.remote import protocol
from meshctl.remote.host import CALL_SECONDS, RemoteHost
from meshctl.store.records import Host

_CANNOT_START, _UNREACHABLE = 127, 255  # as a shell and ssh report them


def choose(view: RunView, names: Collection[str], replicas: Collection[int]) -> list[Host]:
    view.ask_scheduler()
    run, title = view.state, view.plan.config.name
    if run.ended:
        raise MeshError(f"{title} has ended ({run.ended.state}), so it has no hosts")
    live = {h.name: h for h in run.hosts.values() if h.agent and not h.is_gone}
    if not live:
        raise MeshError(f"{title} has no hosts yet; `meshctl status` shows why")
    if unknown := set(names) - live.keys():
        raise ConfigError(
            f"{hostlist.fold(unknown)} is not among {title}'s hosts, {hostlist.fold(live)}"
        )
    groups = {f"replica_{replica}" for replica in replicas}
    chosen = [
        h
        for h in live.values()
        if (not names or h.name in names) and (not groups or h.group in groups)
    ]
    if not chosen:
        raise ConfigError("no host fits; `meshctl status` shows the replicas and their hosts")
    return sorted(chosen, key=lambda host: text.natural(host.name))


def execute(
    view: RunView, hosts: Sequence[Host], argv: Sequence[str], timeout: float
) -> list[tuple[str, protocol.CommandResult]]:
    plan = view.plan
    argv = [sys.executable if argv[0] == "python" else argv[0], *argv[1:]]

    async def on(record: Host) -> tuple[str, protocol.CommandResult]:
        host = RemoteHost.of(record, view.folder, plan.config.recovery.host_timeout)
        try:
            request = protocol.Execute(list(argv), plan.workdir, record.settings.env, timeout)
            return host.name, await host.call(request, timeout + CALL_SECONDS)
        except MeshError as error:
            code = _UNREACHABLE if isinstance(error, SupervisionError) else _CANNOT_START
            return host.name, protocol.CommandResult(code, b"", str(error).encode())

    return future.start(future.together(map(on, hosts))).get()
