"""Ways in which people launch a job of two workers, each with what should come of it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Outcome(NamedTuple):
    world: int = 0  # that both ranks were in
    status: str = "succeeded"  # or failed, stopped, hung
    saved: bool = False
    names_cause: bool = False


@dataclass
class Pattern:
    command: str  # for each worker, split as a shell would
    right: Outcome
    cause: str = ""  # a regular expression, for the launcher's own last words
    files: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    setup: str = ""
    has_launcher: bool = False  # so without meshctl it runs as it is


TRAINS, SAVES = Outcome(world=2), Outcome(status="stopped", saved=True)
TRAINS_AND_SAVES = SAVES._replace(world=2)
FAILS = Outcome(status="failed", names_cause=True)
RANK_1 = r"(?s)rank\s*:? 1\b.*"
TORCHRUN = "torchrun --standalone --nproc_per_node 2"


def wrapped(script, right, **more):
    return Pattern("bash run.sh", right, files={"run.sh": script}, **more)


PATTERNS = {
    # One world
    "a script": Pattern("python job.py train", TRAINS),
    "a module": Pattern("python -u -m job train", TRAINS),
    "an isolated interpreter": Pattern("python -I job.py train", TRAINS),
    "a console script": Pattern(
        "./train train", TRAINS, files={"train": "#!/usr/bin/env python\nimport job\njob.main()"}
    ),
    "a wrapper": wrapped("echo pinning $LOCAL_RANK\npython job.py train\necho done", TRAINS),
    "a script that executes itself again": Pattern("python job.py reexec train", TRAINS),
    "a Python wrapper": Pattern("python job.py delegate train", TRAINS),
    "a port set by the script": Pattern("python job.py own_port train", TRAINS),
    "a port set by a wrapper": wrapped("MASTER_PORT=$FREE_PORT python job.py train", TRAINS),
    "a tcp:// address": Pattern("python job.py train_over_tcp", TRAINS),
    "two scripts in turn": wrapped(
        "set -e\npython job.py train forget barrier\npython job.py train", TRAINS
    ),
    "rank 0 leaves first": Pattern("python job.py train use_the_store_late", TRAINS),
    "a launcher that the script starts": Pattern("python job.py train evaluate barrier", TRAINS),
    "a proxy": Pattern(
        "python job.py train fetch_from_rank_0",
        TRAINS,
        env={"http_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""},
    ),
    # A launcher in the command
    "torchrun": Pattern(f"{TORCHRUN} job.py train", TRAINS, has_launcher=True),
    "torchrun as a module": Pattern(
        "python -m torch.distributed.run --standalone --nproc-per-node=2 -m job train",
        TRAINS,
        has_launcher=True,
    ),
    "torch.distributed.launch": Pattern(
        "python -m torch.distributed.launch --standalone --nproc_per_node=2 job.py train",
        TRAINS,
        has_launcher=True,
    ),
    "torchrun in a wrapper": wrapped(f"{TORCHRUN} job.py train", TRAINS, has_launcher=True),
    "a launcher built on torchrun": Pattern(
        "python tune.py",
        TRAINS,
        files={
            "tune.py": "from torch.distributed import run\n"
            f"run.main('{TORCHRUN} job.py train'.split()[1:])"
        },
        has_launcher=True,
    ),
    # The environment
    "an activated environment": Pattern(
        "python -c 'import only_here'",
        Outcome(),
        files={
            "make.sh": "python -m venv --without-pip env\n"
            "touch $(echo env/lib/*/site-packages)/only_here.py"
        },
        setup="source env/bin/activate",
    ),
    "a sitecustomize of its own": Pattern(
        "sh -c 'python -c \"import sys; assert sys.customized\"'",
        Outcome(),
        files={"sitecustomize.py": "import sys; sys.customized = True"},
        setup="export PYTHONPATH=$PWD",
    ),
    # Stopping
    "a save on SIGTERM": Pattern("python job.py await_sigterm save", SAVES),
    "a save behind a wrapper": wrapped("python job.py await_sigterm save\necho done", SAVES),
    "a save before a wrapper goes on": wrapped(
        "python job.py await_sigterm save\necho 9 >world.$RANK", SAVES
    ),
    "a save by a spawned child": Pattern("python job.py spawn_a_saver", SAVES),
    "a save into a pipe": wrapped("python job.py await_sigterm save | tee log.$RANK", SAVES),
    "a save behind timeout": Pattern("timeout 1000 python job.py await_sigterm save", SAVES),
    "a save behind a Python wrapper": Pattern(
        "python job.py delegate train await_sigterm save", TRAINS_AND_SAVES
    ),
    "a save that needs its data loader": Pattern(
        "python job.py load_data await_sigterm read_data save", SAVES
    ),
    "a save that needs the store": Pattern(
        "python job.py train await_sigterm use_the_store_late save", TRAINS_AND_SAVES
    ),
    "a save without Python": wrapped(
        'bash -c \'trap "sleep 1; touch saved.$RANK; exit" TERM; touch ready.$RANK; '
        "while :; do sleep 0.1; done'\necho done",
        SAVES,
    ),
    # Ends
    "an exception": Pattern(
        "python job.py train raise_error barrier", FAILS._replace(world=2), f"{RANK_1}seventh shard"
    ),
    "an exception behind a wrapper": wrapped(
        "python job.py raise_error wait\nexit $?",
        FAILS,
        cause=f"{RANK_1}raised ValueError: the seventh",
    ),
    "a segmentation fault": Pattern("python job.py segfault wait", FAILS, f"{RANK_1}SIGSEGV"),
    "a kill while loading": Pattern("python job.py be_killed wait", FAILS, f"{RANK_1}memory"),
    "a rank that leaves early": Pattern(
        "python job.py train leave barrier", FAILS._replace(world=2), f"{RANK_1}status 0"
    ),
    "a rank that leaves with an error": Pattern(
        "python job.py train exit_3 barrier",
        FAILS._replace(world=2),
        f"{RANK_1}(status|exitcode *:) 3",
    ),
    "a helper that may fail": wrapped(
        "python -c 'raise OSError' || true\npython job.py", Outcome()
    ),
    "a thread that outlives success": Pattern("python job.py start_an_idle_thread", Outcome()),
    "a thread that outlives a wrapped script": wrapped(
        "python job.py start_an_idle_thread\ntouch saved.$RANK", Outcome(saved=True)
    ),
    "a thread that outlives sys.exit": Pattern(
        "python job.py start_an_idle_thread exit_3 wait", FAILS, f"{RANK_1}(status|exitcode *:) 3"
    ),
    "a thread that is still saving": Pattern(
        "python job.py save_in_a_busy_thread", Outcome(saved=True)
    ),
}
