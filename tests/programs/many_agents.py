"""many_agents.py FIRST COUNT: real agents, many to one process, in place of one host's."""

import asyncio
import os
import sys

from meshctl import system, wire
from meshctl.agent.children import Children
from meshctl.agent.server import Agent
from meshctl.store import runfolder


async def main(first, count):
    folder = runfolder.current()
    plan, children, job = folder.plan(), Children(), os.environ["MESHCTL_JOB"]
    hosts = [f"local{i}" for i in range(first, first + count)]
    await asyncio.gather(*(Agent(folder, plan, job, host, children).run() for host in hosts))


system.raise_limits()
wire.tls.use_small_buffers()
asyncio.run(main(*map(int, sys.argv[1:])))
