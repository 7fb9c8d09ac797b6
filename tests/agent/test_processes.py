"""An agent's processes, real ones, under a disk and workers that misbehave."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
import pytest

from meshctl import MeshError, log_file, system
from meshctl.agent import output
from meshctl.remote.protocol import Warm
from meshctl.supervisor.workload import failures
from tests.agent.host import until

SHM = Path("/dev/shm")


@pytest.fixture
def block_name():
    name = f"meshctl-test-{secrets.token_hex(4)}"
    yield name
    for path in SHM.glob(f"{name}*"):
        path.unlink()


def test_a_burst_onto_a_healthy_disk_is_whole_when_the_exit_is_reported(on_host):
    async def scenario(host):
        await host.run("for _ in range(40): sys.stdout.write(('x' * 1023 + '\\n') * 1024)")
        assert host.log.stat().st_size == 40 << 20

    on_host(scenario)


def test_shells_that_are_stopped_do_not_run_on_to_their_next_command(on_host):
    async def scenario(host):
        nest = "[ $1 = 0 ] && touch began && exec sleep 60; sh nest $(($1 - 1)); : > ran_on"
        (host.path / "nest").write_text(nest)
        kill = os.kill
        os.kill = lambda *args: (kill(*args), time.sleep(0.01))  # as on a busy host
        for _ in range(12):  # with other process ids each time
            await host.spawn("w", "", argv=["sh", "nest", "3"], supervised=True)
            await until((host.path / "began").exists)
            await host.processes.stop(["w"], 30)
            assert not (host.path / "ran_on").exists()
            (host.path / "began").unlink()

    on_host(scenario)


def test_a_stalled_log_holds_up_neither_prints_nor_exits_nor_restarts(on_host):
    lines, restarts = 3000, 5

    async def scenario(host):
        os.mkfifo(host.log)  # opening it blocks until there is a reader
        for first in range(0, lines * restarts, lines):
            state = await host.run(
                f"for n in range({first}, {first + lines}): print(f'{{n:999}}')\n"
                "print(time.monotonic(), file=open('finished', 'w'), flush=True)"
            )
            assert state.exit_code == 0
            assert time.monotonic() - float((host.path / "finished").read_text()) < 1
        assert [thread.name for thread in threading.enumerate()].count("meshctl-log") == 1

        reader, written = os.open(host.log, os.O_RDWR | os.O_NONBLOCK), bytearray()
        while not written.endswith(b" %d\n" % (lines * restarts - 1)):
            with contextlib.suppress(BlockingIOError):
                written += os.read(reader, 1 << 20)
            await asyncio.sleep(0)
        note = re.search(rb"\n?\[meshctl: (\d+) bytes of output were dropped.*\n", written)
        assert len(written) < 1.5 * log_file.MAX_WAITING_BYTES
        assert abs(len(written) - len(note[0]) + int(note[1]) - 1000 * lines * restarts) <= 1
        numbers = list(map(int, written[note.end() :].split()))
        assert numbers == list(range(numbers[0], lines * restarts))

    on_host(scenario)


def test_output_is_kept_while_the_disk_is_full(on_host):
    async def scenario(host):
        host.log.symlink_to("/dev/full")
        await host.run("print('one')")
        await host.run("print('two')")
        host.log.unlink()
        await output.flush_logs(30)
        assert host.log.read_text() == "one\ntwo\n"

    on_host(scenario)


@pytest.mark.parametrize("fork_module", [None, "meshctl.actors.server"])
def test_a_stuck_start_blocks_nothing_and_can_be_stopped(on_host, fork_module):
    async def scenario(host):
        with pytest.raises(MeshError, match="could not start: /missing: No such file"):
            await host.spawn("w", "", cwd="/missing", fork_module=fork_module)
        change_folder = os.chdir
        os.chdir = lambda to: time.sleep(1000) if to == "/stalled" else change_folder(to)
        stuck = host.spawn("stuck", "", cwd="/stalled", fork_module=fork_module)
        assert (await host.run("")).exit_code == 0
        await asyncio.gather(*(host.processes.stop(["stuck"], 60) for _ in range(2)))
        with pytest.raises(MeshError, match="stuck"):
            await stuck
        await until(lambda: not psutil.Process().children())

    on_host(scenario)


def test_a_warm_start_that_was_stopped_never_runs(on_host):
    async def scenario(host):
        assert await host.processes.warm(Warm({}, "/", [], []))
        psutil.Process().children()[0].suspend()
        stuck = host.spawn("w", "time.sleep(1000)")
        await host.processes.stop(["w"], 60)
        with pytest.raises(MeshError, match="stuck"):
            await stuck
        await until(lambda: not psutil.Process().children())
        assert await host.processes.warm(Warm({}, "/", [], []))

    on_host(scenario)


def test_whatever_is_reported_can_be_sent_on_and_described(on_host):
    cases = {
        r"raise ValueError(os.fsdecode(b'caf\xe9'))": r"ValueError: caf\udce9",
        r"reports.error('\U0001f600' * 9000)": "\U0001f600",
        r"reports.error(' \n')": "no text",
        "reports.error('')": "no text",
        "reports.error('Traceback (most recent call last):')": "Traceback",
        "for n in (2**64, -5, 10**5000): steps.progress(n)": "status 0",
        "for kind in ('step', 'error', 'warning', 'port', [], None):\n"
        " for v in (2**70, 1.5, True, [], {}):\n"
        "  reports.send(kind, v, retry=True); reports.send(kind, v, v, retry=True)": "status 0",
    }

    async def scenario(host):
        for code, summary in cases.items():
            state = await host.run(code)
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(state), type=type(state)) == state
            assert summary in failures.describe(state, 0, 0, "h").summary
            assert (state.step, state.quorum, state.port) == (None, None, None)

    on_host(scenario)


def test_a_flood_of_reports_is_no_news_and_drowns_nobody(on_host):
    async def scenario(host):
        await host.spawn("flood", "while True: reports.send('error', 'e'); reports.send('torch')")
        await until(lambda: host.state("flood").uses_torch)
        assert (await host.run("steps.progress(7)")).step == 7
        assert host.news < 10

    on_host(scenario)


LEAKY = """
from multiprocessing import shared_memory
subprocess.run('setsid env -i sleep 1000 & (env -i setsid sleep 1000 &)', shell=True)
shared_memory.SharedMemory(NAME + 'tracked', create=True, size=10).close()
def block(name):
    with open(f'/dev/shm/{NAME}{name}', 'a+b') as file:
        file.truncate(10)
        return mmap.mmap(file.fileno(), 10)
held = [block(name) for name in ('own', 'earlier', 'shared')]
checkpoint = open(f'/dev/shm/{NAME}checkpoint', 'wb')
steps.progress(1)
time.sleep(1000)
"""


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_a_restart_removes_what_is_the_workers_and_nothing_else(on_host, block_name, start):
    async def scenario(host):
        if start == "warm":
            assert await host.processes.warm(Warm({}, "/", [], []))
        (SHM / f"{block_name}earlier").touch()
        await host.spawn("other", "steps.progress(1); time.sleep(1000)", warm_args=None)
        await host.stepped("other")
        daemon = "import subprocess; subprocess.Popen(['sleep', '1000'], start_new_session=True)"
        _, ended = await host.children.start([sys.executable, "-c", daemon])
        await ended
        others = {child.pid for child in psutil.Process().children(recursive=True)}

        await host.spawn("w", f"NAME = {block_name!r}{LEAKY}")
        (SHM / f"{block_name}unrelated").touch()
        with (SHM / f"{block_name}shared").open("a+b"):
            await host.stepped("w")
            await host.processes.stop(["w"], 0)
        assert {child.pid for child in psutil.Process().children(recursive=True)} == others
        left = {path.name.removeprefix(block_name) for path in SHM.glob(f"{block_name}*")}
        assert left == {"earlier", "shared", "unrelated", "checkpoint"}

    on_host(scenario)


def test_a_block_goes_with_the_last_rank_that_uses_it_even_if_that_is_killed(on_host, block_name):
    path = SHM / block_name
    code = f"held = open('{path}', 'a+b'); steps.progress(1); time.sleep(1000)"

    async def scenario(host):
        await host.spawn("rank0", code)
        await host.stepped("rank0")
        last = await host.spawn("rank1", code)
        await host.stepped("rank1")
        await host.processes.stop(["rank0"], 0)
        assert path.exists()
        os.kill(last, signal.SIGKILL)
        await until(lambda: not path.exists())

    on_host(scenario)


def test_lines_arrive_whole_and_the_newest_always_does(on_host):
    code = "for line in sys.stdin:\n assert len(line) == 300_001\n steps.progress(int(line[:9]))"

    async def scenario(host):
        starting = host.spawn("w", code, reads_lines=True)
        for number in range(100):
            host.processes.tell("w", f"{number:<300000}")
        await starting
        await until(lambda: host.state("w").step == 99)
        await host.processes.stop(["w"], 0)
        host.processes.tell("w", "too late")

    on_host(scenario)


def test_a_fence_is_not_held_against_a_worker(on_host):
    code = "steps.report(1, 4); steps.report(None, 5); time.sleep(1000)"

    async def scenario(host):
        def longest_timer():
            state = host.state("w")
            return max(state.stopped_for, state.silent_for, state.busy_for, state.idle_for)

        await host.spawn("other", "time.sleep(1000)")
        pid = await host.spawn("w", code, supervised=True)
        assert (host.processes.supervised_groups(), os.getpgid(pid)) == ([pid], pid)
        await until(lambda: host.state("w").quorum == 5)
        assert host.state("w").committed_in == 4

        host.skipped_seconds += 100
        host.processes.set_fenced(True)
        os.killpg(pid, signal.SIGSTOP)
        await until(lambda: system.is_stopped(pid))
        host.skipped_seconds += 1000
        await host.processes.stacks("w")
        assert system.is_stopped(pid)
        assert 100 <= longest_timer() < 200
        host.processes.set_fenced(False)
        assert 100 <= longest_timer() < 200
        host.processes.set_fenced(False)
        assert longest_timer() < 50

    on_host(scenario)


def test_an_agent_holds_no_log_open_for_its_children_to_inherit(local):
    local.cli("up", local.config())
    agent = psutil.Process(local.status()["hosts"][0]["agent_pid"])
    assert Path(f"/proc/{agent.pid}/fd/2").readlink().name.startswith("pipe:")
    code = (
        "import os, threading; from meshctl import system\n"
        "def work(): system.keep_descriptors_apart(); os.dup2(1, 99)\n"
        "thread = threading.Thread(target=work); thread.start(); thread.join()\n"
        "assert '99' not in os.listdir('/proc/self/fd')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_stop_with_no_grace_begins_no_save(on_host):
    code = (
        "import signal; signal.signal(15, lambda *_: os.mkdir('torn'))\n"
        "steps.progress(1); signal.pause()"
    )

    async def scenario(host):
        for _ in range(5):
            await host.spawn("w", code)
            await host.stepped("w")
            await host.processes.stop(["w"], 0)
        assert not (host.path / "torn").exists()

    on_host(scenario)
