"""Finding a torchrun in a worker that has not attached, and so would start a world of its own."""

from collections.abc import Mapping
from pathlib import Path

from meshctl import files, future
from meshctl.agent.process import Process
from meshctl.config import launchers

_FIRST_PAUSE, _LAST_PAUSE = 0.25, 120  # seconds between two looks
_BACKOFF = 1.5  # by which the pause grows after a look that finds nothing


async def find(process: Process, env: Mapping[str, str]) -> str | None:
    """Why the run must be refused, if that shows while the worker starts."""
    pause, suspects = _FIRST_PAUSE, set[int]()
    while pause < _LAST_PAUSE and process.belongings and not process.scripts(at_least="torch"):
        await future.pause(pause, unless=process.ended)
        if not process.is_alive():
            break
        unseen = {*process.belongings.processes()} - process.reported.pythons.keys()
        found = await future.in_thread(_torchruns_among, unseen)
        found = {pid: launch for pid, launch in found.items() if not _spans_hosts(launch, env)}
        for pid in suspects & found.keys():  # seen twice, so it has had time to attach
            return (
                "torchrun, inside the command, would start a world of its own, since a wrapper has "
                "replaced PYTHONPATH or cleared the variables; keep those, or make that line "
                f"`{' '.join(found[pid].command)}`"
            )
        suspects = set(found)
        pause = _FIRST_PAUSE if found else _BACKOFF * pause
    return None


def _torchruns_among(pids: set[int]) -> dict[int, launchers.Launch]:
    found = {}
    for pid in pids:
        words = (files.read_text(Path(f"/proc/{pid}/cmdline")) or "").rstrip("\0").split("\0")
        if launchers.is_python(words[0]) and words[1:]:  # a console script is its second word
            launch = launchers.parse(words) or launchers.parse(words[1:])
            if launch and launch.name.startswith("torch"):
                found[pid] = launch
    return found


def _spans_hosts(launch: launchers.Launch, env: Mapping[str, str]) -> bool:
    """Whether each host runs one such launcher, so that together they make a single world."""
    return env["LOCAL_WORLD_SIZE"] == "1" and launch.option("nnode") not in (None, "1")
