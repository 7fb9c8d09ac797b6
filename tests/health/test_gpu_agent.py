"""An agent's GPUs: real forks and processes, and the real pynvml over a stand-in library."""

import asyncio
import contextlib
import multiprocessing
import os
import signal

import psutil
import pynvml
import pytest

from meshctl.agent import gpus as agent_gpus
from meshctl.agent.children import Children
from meshctl.health.gpu_readings import ReadGpus
from tests.labs.nvml import INIT, Nvml, pci

GIB = 1 << 30
READING = "nvmlDeviceGetRemappedRows"


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    monkeypatch.setattr(agent_gpus, "_READ_SECONDS", 0.05)
    return Nvml(tmp_path).load_here(monkeypatch)


class Agent:
    def __init__(self, log):
        self.children, self._alarms = Children(), asyncio.Queue()
        self.gpus = agent_gpus.Gpus(self.children, log, self._alarms.put_nowait)
        self.read = self.gpus.handlers()[ReadGpus]

    async def watch(self):
        while True:
            await self.gpus.watch()

    async def alarm(self):
        alarm = await self._alarms.get()
        return alarm.xid or alarm.code, alarm.response

    async def has_started(self, nvml):
        await until(lambda: nvml.is_watched(gpu=1))
        nvml.xid(63)  # which is answered only after a reading
        assert await self.alarm() == (63, "warn")


async def until(check):
    while not check():
        await asyncio.sleep(0.01)


@pytest.fixture
def on_agent(tmp_path):
    """Runs a scenario in a fork, since an agent reaps all children and adopts all orphans."""

    async def main(scenario):
        agent = Agent(tmp_path / "nvml.log")
        watching = asyncio.create_task(agent.watch())
        try:
            await asyncio.wait_for(scenario(agent), 60)
            assert not watching.done()
        finally:
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    child.kill()

    def run(scenario):
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=lambda: asyncio.run(main(scenario)))
        process.start()
        process.join()
        assert process.exitcode == 0

    return run


def test_a_host_without_gpus_forks_nothing(on_agent, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    async def scenario(agent):
        agent.children.fork = None
        assert (await agent.read(ReadGpus(10))).driver == "unneeded"
        assert await agent.gpus.wait_until_free() is None

    on_agent(scenario)


def test_a_fault_and_an_xid_become_alarms(on_agent, nvml):
    async def scenario(agent):
        await agent.has_started(nvml)
        nvml.set(gpu=1, remap_pending=1)
        assert await agent.alarm() == ("gpu-remap", "leave")
        nvml.xid(79)
        assert await agent.alarm() == (79, "leave")

    on_agent(scenario)


def test_a_driver_that_blocks_is_a_warning_and_holds_up_nothing(on_agent, nvml, monkeypatch):
    async def scenario(agent):
        await agent.has_started(nvml)
        monkeypatch.setattr(agent_gpus, "_SILENCE_SECONDS", 0.2)
        nvml.block(READING)
        assert await agent.alarm() == ("gpu-driver", "warn")
        assert (await agent.read(ReadGpus(0.2))).driver == "silent"
        assert await agent.gpus.wait_until_free() is None
        for number, response in ((119, "leave"), (62, "warn")):
            nvml.xid(number)
            assert await agent.alarm() == (number, response)
        await until(lambda: len(psutil.Process().children()) == 1)

        nvml.set(recovery_action=2, gpu=0)
        nvml.block(READING, False)
        assert await agent.alarm() == ("gpu-reset", "leave")

    on_agent(scenario)


def test_the_watch_starts_again_when_the_driver_does_or_its_fork_has_died(
    on_agent, nvml, monkeypatch
):
    monkeypatch.setattr(agent_gpus, "_RETRY_SECONDS", 0.05)
    nvml.fail(INIT, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    async def scenario(agent):
        assert await agent.alarm() == ("gpu-driver", "warn")
        nvml.fail(INIT, 0)
        await agent.has_started(nvml)
        psutil.Process().children()[-1].kill()
        assert await agent.alarm() == ("gpu-driver", "warn")
        nvml.set(gpu=0, remap_failed=1)
        assert await agent.alarm() == ("gpu-remap", "leave")

    on_agent(scenario)


def test_a_check_knows_of_a_contained_error_and_of_our_own_processes(on_agent, nvml):
    async def scenario(agent):
        await agent.has_started(nvml)
        nvml.xid(94, gpu=1)
        assert await agent.alarm() == (94, "restart")
        worker, _ = await agent.children.start(["sleep", "100"])
        nvml.hold(worker, GIB)
        nvml.hold(os.getppid(), GIB)
        nvml.set(gpu=1, clock_reasons=0x40)
        host = await agent.read(ReadGpus(30))
        assert [gpu.contained for gpu in host.gpus] == [False, True]
        assert [holder.is_ours for holder in host.gpus[0].holders] == [True, False]
        assert host.throttled == (1,)

    on_agent(scenario)


def test_a_restart_waits_only_for_the_memory_of_our_own_dead_workers(on_agent, nvml, monkeypatch):
    async def scenario(agent):
        await agent.has_started(nvml)
        worker, ended = await agent.children.start(["sleep", "100"])
        actor, _ = await agent.children.start(["sleep", "100"])
        of_another_namespace = 2**22 + 1
        nvml.set(lingering=True)
        for pid in (actor, os.getppid(), of_another_namespace):
            nvml.hold(pid, GIB, gpu=0)
        nvml.hold(worker, 60 * GIB, gpu=1)
        assert await agent.gpus.wait_until_free() is None

        os.kill(worker, signal.SIGKILL)
        await ended
        with monkeypatch.context() as patch:
            patch.setattr(agent_gpus, "_FREE_SECONDS", 0.3)
            said = await agent.gpus.wait_until_free()
        assert said.endswith(f"process {worker} still holds 60 GiB on GPU {pci(1)}")

        waiting = asyncio.create_task(agent.gpus.wait_until_free())
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        nvml.set(gpu=1, lingering=False)
        assert await waiting is None

    on_agent(scenario)
