"""An agent's table of processes, without its server."""

import asyncio
import contextlib
import multiprocessing
import sys
import time
from types import SimpleNamespace

import psutil

from meshctl.agent.children import Children
from meshctl.agent.processes import Processes
from meshctl.remote.protocol import ProcSpec
from meshctl.store.runfolder import RunFolder

PRELUDE = "import os, sys, time, subprocess, mmap\nfrom meshctl.worker import reports, steps\n"


class Host:
    def __init__(self, path):
        (path / "logs").mkdir()
        self.path, self.log = path, path / "logs" / "w.log"
        self.news, self.skipped_seconds = 0, 0
        self.children = Children()
        self.processes = Processes(
            self.children, RunFolder(path), "h", self.clock, self.changed, loopback=True
        )

    def clock(self):
        return time.monotonic() + self.skipped_seconds

    def changed(self):
        self.news += 1

    def spawn(self, key, code, *, supervised=False, argv=None, **fields):
        args = ["-c", PRELUDE + code]
        argv = argv or [sys.executable, "-u", "-m", "meshctl.worker.shim", *args]
        fields = {"cwd": str(self.path), "warm_args": args} | fields
        caller = SimpleNamespace(closed=asyncio.Future())
        spec = ProcSpec(key, argv, self.log.name, **fields)
        return self.processes.spawn(spec, caller, supervised=supervised)

    async def run(self, code):
        await self.spawn("w", code)
        state = await self.processes.wait("w", for_port=False)
        await self.processes.stop(["w"], 0)
        return state

    def state(self, key):
        return self.processes.states()[key]

    async def stepped(self, key):
        await until(lambda: self.state(key).step is not None)
        return self.state(key).step


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.01)


def in_an_agent(tmp_path):
    """Runs a scenario in a fork, since an agent reaps all children and adopts all orphans."""

    async def main(scenario):
        host = Host(tmp_path)
        try:
            await asyncio.wait_for(scenario(host), 90)
        finally:
            await host.processes.stop([""], 0)
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()

    def run(scenario):
        fork = multiprocessing.get_context("fork")
        agent = fork.Process(target=lambda: asyncio.run(main(scenario)))
        agent.start()
        agent.join()
        assert agent.exitcode == 0

    return run
