"""How a keeper tells what has killed its agent, which is only after that host has been lost."""

from pathlib import Path

from meshctl.store.runfolder import RunFolder


def known_kills(run_dir: Path, job: str, host: str) -> Path:
    """The count of memory kills that the agent has seen. It is absent for 0."""
    return RunFolder(run_dir).agent_file(job, host).with_suffix(".kills")


def alarm(run_dir: Path, job: str, host: str) -> Path:
    """An `Alarm`, as JSON."""
    return RunFolder(run_dir).agent_file(job, host).with_suffix(".alarm")
