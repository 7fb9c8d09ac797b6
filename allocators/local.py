"""Hosts that are processes on this machine."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec
import psutil

from meshctl import files, system, variables
from meshctl.allocators import JobRequest, JobStatus
from meshctl.allocators.slurm import launcher
from meshctl.errors import AllocationError


class _Record(msgspec.Struct, frozen=True):
    machine: str
    pid: int
    hosts: tuple[str, ...]
    version: int = 1


class LocalAllocator:
    """A job is one bash process, in a session of its own, that outlives its submitter."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def script(self, request: JobRequest) -> str:
        body = launcher.on_this_machine(request.host_script, self._hosts(request))
        return f"#!/bin/bash\n\n{body}\n"

    def submit(self, request: JobRequest) -> str:
        job = self._new_id()
        script = self._path(job, "sh")
        try:
            script.write_text(self.script(request))
            with self._path(job, "out").open("ab") as log:
                process = subprocess.Popen(
                    ["bash", script],
                    cwd=self.folder,
                    env={**self._environment(), variables.JOB: job},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            threading.Thread(target=process.wait, daemon=True).start()
            record = _Record(socket.gethostname(), process.pid, self._hosts(request))
            files.replace(self._path(job, "json"), msgspec.json.encode(record))
        except OSError as error:
            raise AllocationError(f"cannot start the hosts: {error}") from None
        return job

    def jobs(self) -> list[str]:
        return [path.stem for path in self.folder.glob("jobs/*.json")]

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        return {job: self._status(job) for job in jobs}

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        for job in jobs:
            if (process := self._process(job)) is None:
                continue
            self._path(job, "cancelled").touch()
            if force:
                with contextlib.suppress(psutil.Error):
                    for child in process.children(recursive=True):
                        with contextlib.suppress(psutil.Error):
                            child.kill()
            system.signal_group(process.pid, signal.SIGKILL if force else signal.SIGTERM)

    def switches(self) -> dict[str, str]:
        return {}

    def _new_id(self) -> str:
        return f"local-{secrets.token_hex(3)}"

    def _hosts(self, request: JobRequest) -> tuple[str, ...]:
        return tuple(f"local{request.earlier_hosts + i}" for i in range(request.hosts))

    def _environment(self) -> dict[str, str]:
        return dict(os.environ)

    def _path(self, job: str, suffix: str) -> Path:
        return self.folder / "jobs" / f"{job}.{suffix}"

    def _record(self, job: str) -> _Record:
        return msgspec.json.decode(self._path(job, "json").read_bytes(), type=_Record)

    def _process(self, job: str) -> psutil.Process | None:
        """The job's process, if it runs on this machine. Its id may have gone to another."""
        record = self._record(job)
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(record.pid)
            if record.machine == socket.gethostname() and process.status() != psutil.STATUS_ZOMBIE:
                command = process.cmdline()  # empty for a moment while bash starts
                if not command or command[-1].endswith(f"{job}.sh"):
                    return process
        return None

    def _status(self, job: str) -> JobStatus:
        record = self._record(job)
        # Another machine cannot see the process, only that the run was told to end.
        unseen = record.machine != socket.gethostname() and not (self.folder / "ended").exists()
        if self._path(job, "cancelled").exists():
            return JobStatus("ended", "CANCELLED", closing=self._process(job) is not None)
        if unseen or self._process(job):
            return JobStatus("running", "RUNNING", hosts=record.hosts)
        return JobStatus("ended", "COMPLETED")
