"""many_agents.py FIRST COUNT: real agents, many to one process, in place of one host's."""

import asyncio
import functools
import os
import sys

from meshctl import system, wire
from meshctl.agent import watch
from meshctl.agent.children import Children
from meshctl.agent.server import Agent
from meshctl.store import runfolder

AT_ONCE = 64


async def until(condition):
    while not condition():
        await asyncio.sleep(0.05)


async def main(first, count):
    """They start in turns, since the cores that make their handshakes also carry the heartbeats."""
    folder = runfolder.current()
    plan, children, job = folder.plan(), Children(), os.environ["MESHCTL_JOB"]
    agents = []
    async with asyncio.TaskGroup() as group:
        for number in range(first, first + count):
            if len(agents) >= AT_ONCE:
                await until(lambda: agents[-AT_ONCE]._candidate.view.heard_epoch)
            agents.append(Agent(folder, plan, job, f"local{number}", children))
            group.create_task(agents[-1].run())
            await asyncio.sleep(0)


# What is costly and never reaches the supervisor: each would load the key, and watch the machine.
wire.tls.preload = functools.cache(wire.tls.preload)
watch._LOOK_SECONDS = 3600
system.raise_limits()
wire.tls.use_small_buffers()
asyncio.run(main(*map(int, sys.argv[1:])))
