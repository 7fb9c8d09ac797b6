"""Restarts from a template, under a real agent, with small libraries that each do one thing."""

import json
import logging

import pytest

from meshctl import variables
from meshctl.agent import templates, warm
from meshctl.remote.protocol import Warm
from meshctl.worker.place import Place
from tests.agent.host import until

HEAD = "import json, os, sys\nearly = sorted(name for name in sys.modules if name[:3] == 'lib')\n"
TAIL = """
from meshctl.worker import steps
with open(os.environ["SAID"], "w") as file:
    json.dump({"early": early, "value": globals().get("value")}, file)
steps.progress(1), steps.progress(2)
"""


class Project:
    """A script that imports `lib_a` and then does `body`. `libraries` are installed."""

    def __init__(self, host, body, **libraries):
        self.host, self.starts = host, 0
        self.packages, self.folder = host.path / "site-packages", host.path / "project"
        self.env = {"PYTHONPATH": str(self.packages), "PYTHONDONTWRITEBYTECODE": "1"}
        for folder in (self.packages, self.folder):
            folder.mkdir(exist_ok=True)
        for name, source in {"lib_a": "", **libraries}.items():
            (self.packages / f"{name}.py").write_text(source)
        self.write(body)

    def write(self, body):
        (self.folder / "train.py").write_text(f"{HEAD}import lib_a\n{body}\n{TAIL}")

    async def start(self, ranks=1, *, settle=True, args=(), **env):
        """What each rank said: which libraries were there at its start, and its `value`."""
        processes, said = self.host.processes, []
        assert await processes.warm(Warm(self.env, str(self.folder), [], []))
        for rank in range(ranks):
            file = self.host.path / "said.json"
            own = {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "LOCAL_WORLD_SIZE": str(ranks),
                "TORCHELASTIC_RESTART_COUNT": str(self.starts),
                "MASTER_PORT": str(2000 + self.starts),
                "SAID": str(file),
                variables.WARM: "1",
                variables.PLACE: str(Place(rank, ranks, rank, ranks, 1, "127.0.0.1", 1, "run")),
            }
            words, cwd = ["train.py", *args], str(self.folder)
            await self.host.spawn("w", "", warm_args=words, cwd=cwd, env=self.env | own | env)
            state = await processes.wait("w", for_port=False)
            await processes.stop(["w"], 0)
            assert state.exit_code == 0, state.tail
            said.append(json.loads(file.read_text()) | {"warnings": state.warnings})
        self.starts += 1
        if settle:
            await settled(self.host)
        return said if ranks > 1 else said[0]

    def log(self):
        return "".join(path.read_text() for path in self.host.path.glob("logs/forkserver*"))


async def settled(host):
    building = host.processes._templates._building
    await until(lambda: not building or building.done())


def test_a_restart_finds_its_libraries_imported_and_all_else_as_before(on_host):
    library = (
        "import __main__, os, random\n"
        "os.environ.setdefault('OF_THE_LIBRARY', 'set')\n"
        "own = {k: v for k, v in os.environ.items() if k.startswith('LIB_')}\n"
        "chance, drawn = random.Random(), random.random()\n"
        "pid = os.getpid(); os.register_at_fork(after_in_child=os.getpid)\n"
    )
    body = (
        "os.environ['UNREAD'] = '1'\nimport lib_mine, lib_b\n"
        "value = [lib_b.chance.random(), sys.argv, sys.path, os.environ['OF_THE_LIBRARY'],"
        " vars(lib_b.__main__) is globals(), os.listdir('/proc/self/fd')]"
    )

    async def scenario(host):
        project = Project(host, body, lib_b=library, lib_c="", lib_installed="import lib_c")
        (project.folder / "lib_mine.py").write_text("import lib_installed")
        (note := project.packages / "mine-1.dist-info").mkdir()
        (note / "direct_url.json").write_text('{"url": "file:///mine", "dir_info": {}}')
        (note / "RECORD").write_text("lib_installed.py,,\n")
        first, second, third = [await project.start() for _ in range(3)]
        assert first["early"] == []
        assert second["early"] == third["early"] == ["lib_a", "lib_b", "lib_c"]
        assert first["value"][1:] == second["value"][1:]
        assert second["value"][0] != third["value"][0]
        assert (await project.start(LIB_MODE="other"))["early"] == []

    on_host(scenario)


UNSAFE = {
    "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()": "a thread",
    "import socket; kept = socket.socket(socket.AF_UNIX)": "a socket",
    "import os; kept = os.dup(2)": "a file",
    "import os; pid = os.getpid()": "its process id",
    "from sys import argv": "sys.argv",
    "import random; random.seed(1)": "random numbers",
    "import signal; signal.signal(signal.SIGUSR1, print)": "handles a signal",
    "import tempfile; kept = tempfile.TemporaryDirectory()": "temporary folder",
    "import os; port = os.getenv('MASTER_PORT')": "reads MASTER_PORT",
    "import os; kept = dict(os.environ)": "which is not known ahead",
    "import os; home = os.getenv('HF_HOME')": "uses HF_HOME, which the script sets",
    "import os; own = [k for k in os.environ if k.startswith('HF_')]": "uses HF_HOME",
    "import numpy.random; kept = numpy.random.default_rng()": "seeds a random generator",
    "import lib_mine": "which is the user's",
    "import os; os.environ['MESHCTL_REPORT']": "fails with KeyError",
    "import os; 'MESHCTL_REPORT' in os.environ or os.abort()": "",
    "import os, time; 'MESHCTL_REPORT' in os.environ or time.sleep(1000)": "",
}


@pytest.mark.parametrize(("library", "reason"), UNSAFE.items())
def test_preloading_stops_short_of_an_unsafe_library(on_host, monkeypatch, library, reason):
    if "sleep" in library:
        monkeypatch.setattr(warm, "IMPORT_SECONDS", 2)

    async def scenario(host):
        body = "os.environ['HF_HOME'] = '/cache'\nimport lib_b, lib_c"
        project = Project(host, body, lib_b=library, lib_c="")
        (project.folder / "lib_mine.py").write_text("")
        await project.start()
        assert (await project.start())["early"] == ["lib_a"]
        await until(lambda: reason in project.log())

    on_host(scenario)


@pytest.mark.parametrize(
    "change",
    [
        "json.dumps = lambda *_: ''",
        "sys.modules['absent'] = None",
        "sys.stdout = sys.stderr",
        "os.chdir('/')",
        "import random; random.seed(1)",
        "lib_a.CONFIG['type'] = 'bf16'",
        "import warnings; warnings.simplefilter('error', UserWarning)",
        "import logging; logging.basicConfig()",
        "import logging; logging.getLogger('lib_b').setLevel(10)",
    ],
)
def test_nothing_is_imported_ahead_of_a_change_that_it_could_see(on_host, change):
    async def scenario(host):
        project = Project(host, f"{change}\nimport lib_b", lib_a="CONFIG = {}", lib_b="")
        await project.start()
        assert (await project.start())["early"] == ["lib_a"]

    on_host(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "library"),
    [
        ("torch.set_float32_matmul_precision('medium')", ""),
        ("", "torch.backends.cudnn.benchmark = True"),
        ("", "kept = torch.Generator(); kept.seed()"),
    ],
)
def test_torchs_settings_and_generators_end_the_preloading(on_host, script, library):
    async def scenario(host):
        body, library_b = f"import torch\n{script}\nimport lib_b", f"import torch\n{library}"
        project = Project(host, body, lib_b=library_b)
        await host.processes.warm(Warm(project.env, str(project.folder), ["torch"], []))
        await project.start()
        assert (await project.start())["early"] == ["lib_a"]

    on_host(scenario)


def test_a_library_keeps_its_seed_and_never_an_outdated_file(on_host):
    library = (
        "import pathlib, random\n"
        "chance = random.Random(); chance.seed(42)\n"
        "class Opener: open = open\n"
        "text = pathlib.Path('read.txt').read_text()\n"
    )
    body = "from lib_b import *; value = [chance.random(), text, Opener().open('read.txt').read()]"

    async def scenario(host):
        project = Project(host, body, lib_b=library)
        (project.folder / "read.txt").write_text("old")
        first, second = await project.start(), await project.start()
        assert (second["early"], second["value"]) == (["lib_a", "lib_b"], first["value"])
        (project.folder / "read.txt").write_text("newer")
        assert (await project.start())["value"][1] == "newer"

    on_host(scenario)


def test_a_library_that_reads_the_rank_is_preloaded_for_each(on_host):
    async def scenario(host):
        library = "import os; rank = os.environ['RANK']"
        project = Project(host, "import lib_b; value = lib_b.rank", lib_b=library)
        await project.start(2)
        said = [(each["early"], each["value"]) for each in await project.start(2)]
        assert said == [(["lib_a", "lib_b"], "0"), (["lib_a", "lib_b"], "1")]

    on_host(scenario)


@pytest.mark.parametrize("what", ["upgrade", "shadow", "script", "command", "snapshot"])
def test_outdated_code_never_runs(on_host, what):
    async def scenario(host):
        project = Project(host, "import lib_b; value = lib_b.value", lib_b="value = 1")
        await project.start()
        assert (await project.start())["early"] == ["lib_a", "lib_b"]
        options = {}
        if what in ("upgrade", "shadow"):
            folder = project.packages if what == "upgrade" else project.folder
            (folder / "lib_b.py").write_text("value = 22")
        elif what == "script":
            project.write("value = 22")
        elif what == "command":
            options = {"args": ["--other"]}
        else:
            options = {variables.SNAPSHOT: json.dumps(["/no/code", "/no/copy"])}
        said = await project.start(**options)
        assert (said["early"], said["value"]) == ([], 1 if options else 22)
        assert "lib_a" in (await project.start(**options))["early"]

    on_host(scenario)


def test_a_script_that_sets_a_variable_only_on_resuming_starts_over_cold(on_host):
    body = (
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] != '0': os.environ['OFFLINE'] = '1'\n"
        "import lib_b; value = lib_b.offline"
    )

    async def scenario(host):
        project = Project(host, body, lib_b="import os; offline = os.getenv('OFFLINE')")
        first, second, third = [await project.start() for _ in range(3)]
        assert [each["value"] for each in (first, second, third)] == [None, "1", "1"]
        assert "changes OFFLINE" in second["warnings"][0]
        assert (third["early"], third["warnings"]) == (["lib_a"], [])

    on_host(scenario)


def test_a_restart_does_not_wait_for_the_preloading(on_host):
    library = (
        "import os, time\nif 'MESHCTL_REPORT' not in os.environ: print('in'); time.sleep(1000)"
    )

    async def scenario(host):
        project = Project(host, "import lib_b", lib_b=library)
        project.env["PYTHONUNBUFFERED"] = "1"
        await project.start(settle=False)
        await until(lambda: "\nin\n" in project.log())
        assert (await project.start(settle=False))["early"] == []

    on_host(scenario)


def test_a_spare_preloads_what_another_host_has_recorded(on_host, monkeypatch, caplog):
    monkeypatch.setattr(templates, "_SPARES_POLL_SECONDS", 0.05)
    caplog.set_level(logging.INFO)

    async def scenario(host):
        project = Project(host, "import lib_b", lib_b="import os; os.getenv('RANK')")
        await project.start(SECRET="hidden")
        assert "hidden" not in (host.path / "imports.json").read_text()
        caplog.clear()
        host.processes = type(host.processes)(
            host.children, host.processes._folder, "spare", host.clock, host.changed, loopback=True
        )
        await host.processes.warm(Warm(project.env, str(project.folder), [], []))
        await until(lambda: "a template has made" in caplog.text)
        assert (await project.start())["early"] == ["lib_a"]
        assert (await project.start())["early"] == ["lib_a", "lib_b"]

    on_host(scenario)


def test_a_script_with_nothing_to_preload_is_recorded_again_only_once_it_has_changed(on_host):
    async def scenario(host):
        project = Project(host, "")
        script = project.folder / "train.py"
        script.write_text(f"{HEAD}value = 'MESHCTL_WARM' in os.environ{TAIL}")
        assert [(await project.start())["value"] for _ in range(2)] == [True, False]
        project.write("")
        assert [(await project.start())["early"] for _ in range(2)] == [[], ["lib_a"]]

    on_host(scenario)


def test_templates_give_way_when_memory_is_short(on_host, monkeypatch, caplog):
    monkeypatch.setattr(templates, "_MEMORY_POLL_SECONDS", 0.05)
    caplog.set_level(logging.INFO)

    async def scenario(host):
        project = Project(host, "")
        await project.start()
        assert (await project.start())["early"] == ["lib_a"]
        monkeypatch.setattr(templates.memory, "spare", lambda: 100 << 20)
        await until(lambda: "the templates have ended" in caplog.text)
        assert [(await project.start())["early"] for _ in range(2)] == [[], []]

    on_host(scenario)


def test_a_failed_import_is_shown_without_our_frames(on_host):
    async def scenario(host):
        project = Project(host, "import lib_b", lib_b="raise ValueError('broken')")
        with pytest.raises(AssertionError, match="broken") as failure:
            await project.start()
        assert not any(word in str(failure.value) for word in ("importlib", "recorder"))

    on_host(scenario)
