"""Hosts that are processes on this machine."""

import logging
import os
import secrets
import shlex
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec
import psutil

from meshctl import system, variables
from meshctl.allocators import JobRequest, JobStatus, Submission, bash
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)


class _Record(msgspec.Struct, frozen=True):
    machine: str
    pid: int
    hosts: tuple[str, ...]
    version: int = 1


class LocalAllocator:
    """A job is one bash process, in a session of its own, that outlives its submitter."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def prepare(self, request: JobRequest) -> Submission:
        hosts = tuple(f"local{request.earlier_hosts + i}" for i in range(request.hosts))
        body = _on_this_machine(request.host_script, hosts)
        return Submission(f"#!/bin/bash\n\n{body}\n", request.hosts, hosts)

    def submit(self, submission: Submission) -> str:
        job = self._new_id()
        script = self._path(job, "sh")
        try:
            script.write_text(submission.script)
            with self._path(job, "out").open("ab") as output:
                process = subprocess.Popen(
                    ["bash", script],
                    cwd=self._folder,
                    env={**self._environment(), variables.JOB: job},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            threading.Thread(target=process.wait, daemon=True).start()
            record = _Record(socket.gethostname(), process.pid, submission.hosts)
            draft = self._path(job, "draft")  # so that no reader sees half a record
            draft.write_bytes(msgspec.json.encode(record))
            draft.replace(self._path(job, "json"))
        except OSError as error:
            raise AllocationError(f"cannot start the hosts: {error}") from None
        return job

    def jobs(self) -> list[str]:
        return [path.stem for path in self._folder.glob("jobs/*.json")]

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        return {job: self._status(job) for job in jobs}

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        for job in jobs:
            if (process := self._process(job)) is None:
                continue
            self._path(job, "cancelled").touch()
            if force:
                _kill_descendants(process)
            system.signal_group(process.pid, signal.SIGKILL if force else signal.SIGTERM)

    def switches(self) -> dict[str, str]:
        return {}

    def candidates(self) -> set[str]:
        return set()

    def warnings(self) -> list[str]:
        return []

    def _new_id(self) -> str:
        return f"local-{secrets.token_hex(3)}"

    def _environment(self) -> dict[str, str]:
        return dict(os.environ)

    def _path(self, job: str, suffix: str) -> Path:
        return self._folder / "jobs" / f"{job}.{suffix}"

    def _record(self, job: str) -> _Record:
        return msgspec.json.decode(self._path(job, "json").read_bytes(), type=_Record)

    def _process(self, job: str) -> psutil.Process | None:
        """The job's process, if it runs on this machine. Its id may have gone to another."""
        record = self._record(job)
        with tolerate(log, f"find job {job}", psutil.Error, level=logging.DEBUG):
            process = psutil.Process(record.pid)
            if record.machine == socket.gethostname() and process.status() != psutil.STATUS_ZOMBIE:
                command = process.cmdline()  # empty for a moment while bash starts
                if not command or command[-1].endswith(f"{job}.sh"):
                    return process
        return None

    def _status(self, job: str) -> JobStatus:
        record = self._record(job)
        # Another machine cannot see the process, only that the run was told to end.
        unseen = record.machine != socket.gethostname() and not (self._folder / "ended").exists()
        if self._path(job, "cancelled").exists():
            closing = self._process(job) is not None
            return JobStatus("ended", "CANCELLED", end="cancelled", closing=closing)
        if unseen or self._process(job):
            return JobStatus("running", "RUNNING", hosts=record.hosts)
        return JobStatus("ended", "COMPLETED", end="completed")


def _kill_descendants(process: psutil.Process) -> None:
    with tolerate(log, "list a job's processes", psutil.Error, level=logging.DEBUG):
        for child in process.children(recursive=True):
            with tolerate(log, f"kill process {child.pid}", psutil.Error, level=logging.DEBUG):
                child.kill()


def _on_this_machine(script: str, hosts: Sequence[str]) -> str:
    """Start `script` once for each name in `hosts`."""
    return f"""\
{bash.holding(script)}
# Stay until every host has gone, so that the job's end means that they all have.
trap : TERM
for host in {shlex.join(hosts)}; do
    (
        trap : TERM
        MESHCTL_HOST=$host bash -c "$host_script" || echo $? >"hosts/$MESHCTL_JOB.$host.exit"
    ) &
done
until wait; do :; done"""
