"""Faults on request, to see that a run survives them."""

import asyncio
import random
import signal

from meshctl import future, text
from meshctl.errors import ConfigError
from meshctl.remote import protocol
from meshctl.store import events as ev
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import news
from meshctl.worker import reports

_SIGNALS = {"kill": signal.SIGKILL, "segfault": signal.SIGSEGV, "stop": signal.SIGSTOP}
_FLUSH_SECONDS = 0.2
_REPLY_SECONDS = 0.05  # for our answer to leave before we die


async def inject(context: Context, heartbeats: Heartbeats, request: protocol.Inject) -> str:
    """Bring about a fault, and say what it hit. A target that is not named is picked at random."""
    state, fault = context.state, request.fault
    if request.host and request.host not in heartbeats.members:
        raise ConfigError(
            f"{request.host} is not a live host; {text.suggest(request.host, heartbeats.members)}"
        )

    async def announce(target: str) -> str:
        context.record(ev.Injected(fault, target))
        await context.flushed(_FLUSH_SECONDS)  # the fault may take this very process with it
        return target

    if fault == "kill-supervisor":
        target = await announce(f"the supervisor on {context.host}")
        asyncio.get_running_loop().call_later(_REPLY_SECONDS, signal.raise_signal, signal.SIGKILL)
        return target
    if fault == "kill-lighthouse":
        if not isinstance(state.lighthouse, ev.LighthouseStarted):
            raise ConfigError("the run has no lighthouse at the moment")
        host, key = heartbeats.host(state.lighthouse.host), keys.lighthouse_key(state)
        target = await announce(f"the lighthouse on {host.name}")
        await host.call(protocol.Signal(key, signal.SIGKILL))
        return target

    workers = [
        (replica, worker)
        for replica in state.replicas
        for worker in replica.workers
        if replica.phase == "running"
        and request.replica in (None, replica.index)
        and request.rank in (None, worker.rank)
        and request.host in (None, worker.host)
    ]
    if fault in ("kill-agent", "cancel-job") and (request.replica, request.rank) == (None, None):
        name = request.host or random.choice(
            [w.host for _, w in workers] or list(heartbeats.members)
        )
    elif workers:
        replica, worker = random.choice(workers)
        name = worker.host
    else:
        raise ConfigError("no running worker fits; `meshctl status` lists them")

    if fault == "cancel-job":
        target = await announce(f"job {state.hosts[name].job}")
        await future.in_thread(context.allocator.cancel, [state.hosts[name].job])
    elif fault == "kill-agent":
        target = await announce(f"the agent on {name}")
        await heartbeats.host(name).call(protocol.Shutdown(crash=True))
    else:
        key = keys.worker_key(replica, worker.rank)
        if fault not in _SIGNALS and not await _has_script(heartbeats, name, key):
            raise ConfigError(
                f"{fault} needs a Python script, and that worker has none; try stop or kill"
            )
        number = {**_SIGNALS, **reports.FAULT_SIGNALS}[fault]
        target = await announce(f"replica {replica.index} rank {worker.rank} on {name}")
        await heartbeats.host(name).call(protocol.Signal(key, number, to_script=True))
    return target


async def _has_script(heartbeats: Heartbeats, name: str, key: str) -> bool:
    await heartbeats.members[name].refresh()
    worker = news.process(heartbeats, name, key)
    return bool(worker and worker.has_script)
