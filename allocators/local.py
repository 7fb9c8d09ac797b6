"""Hosts that are processes on this machine."""

import logging
import os
import secrets
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
import psutil

from meshctl import system, variables
from meshctl.allocators import JobRequest, JobStatus, Submission, bash
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_EXEC_SECONDS = 5  # for a new process to show its command line


class _Record(msgspec.Struct, frozen=True):
    machine: str
    pid: int
    hosts: tuple[str, ...]
    version: int = 1


class LocalAllocator:
    """A job is one bash process, in a session of its own, that outlives its submitter."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._records: dict[str, _Record] = {}  # they never change, and the disk may go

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
            _await_command_line(process)
            threading.Thread(target=process.wait, daemon=True).start()
            record = _Record(socket.gethostname(), process.pid, submission.hosts)
            self._records[job] = record
            draft = self._path(job, "draft")  # so that no reader sees half a record
            draft.write_bytes(msgspec.json.encode(record))
            draft.replace(self._path(job, "json"))
        except OSError as error:
            raise AllocationError(f"cannot start the hosts: {error}") from None
        return job

    def jobs(self) -> dict[str, int]:
        here = dict.fromkeys(self._processes(), 0)
        for job in here:
            with tolerate(log, f"count the hosts of job {job}", AllocationError):
                here[job] = len(self._record(job).hosts)
        return here or self._jobs_elsewhere()

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        try:
            return {job: self._status(job) for job in jobs}
        except OSError as error:
            raise AllocationError(f"cannot read {self._folder}: {error.strerror}") from None

    def may_be_in_prolog(self, job: str) -> bool:
        return False

    def cancel(self, jobs: Sequence[str], *, force: bool = False) -> None:
        if not jobs:
            return
        for job, process in self._processes().items():
            if job not in jobs:
                continue
            with tolerate(log, f"mark job {job} as cancelled", OSError):
                self._path(job, "cancelled").touch()
            if force:
                _kill_descendants(process)
            system.signal_group(process.pid, signal.SIGKILL if force else signal.SIGTERM)

    def exclude_only(self, job: str, hosts: Sequence[str]) -> None:
        """No job is ever queued."""

    def ping_command(self) -> list[str]:
        return []

    def task_variables(self, hosts: Sequence[str], counts: Sequence[int]) -> list[dict[str, str]]:
        return []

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
        if job not in self._records:
            path = self._path(job, "json")
            try:
                self._records[job] = msgspec.json.decode(path.read_bytes(), type=_Record)
            except (OSError, msgspec.DecodeError, UnicodeError) as error:
                raise AllocationError(f"cannot read {path}: {error}") from None
        return self._records[job]

    def _job_of(self, pid: int) -> str | None:
        """The job whose bash has this pid, if any. Pids are reused, so its script is the proof."""
        try:
            if pid <= 0 or os.getsid(pid) != pid:  # a job leads its session; its subshells do not
                return None
            process = psutil.Process(pid)
            command = process.cmdline() if process.uids().real == os.getuid() else []
        except (OSError, OverflowError, psutil.Error):  # it has gone, or is another user's
            return None
        if len(command) != 2 or command[0] != "bash":
            return None
        script = Path(command[1])
        return script.stem if script.parent.parts[-2:] == (self._folder.name, "jobs") else None

    def _processes(self) -> dict[str, psutil.Process]:
        """The run's jobs on this machine. This reads nothing from the run's folder."""
        found = {}
        for pid in psutil.pids():
            if job := self._job_of(pid):
                with tolerate(log, f"find job {job}", psutil.Error, level=logging.DEBUG):
                    found[job] = psutil.Process(pid)
        return found

    def _jobs_elsewhere(self) -> dict[str, int]:
        """The run's jobs on another machine. They count as live until the run is told to end."""
        if any(record.machine == socket.gethostname() for record in self._records.values()):
            return {}
        found = {}
        try:
            if self._was_told_to_end():
                return {}
            for path in self._folder.glob("jobs/*.json"):
                with tolerate(log, f"tell where job {path.stem} runs", AllocationError):
                    record = self._record(path.stem)
                    if record.machine != socket.gethostname():
                        found[path.stem] = len(record.hosts)
        except OSError as error:
            raise AllocationError(f"cannot read {self._folder}: {error.strerror}") from None
        return found

    def _was_told_to_end(self) -> bool:
        return (self._folder / "ended").exists()

    def _status(self, job: str) -> JobStatus:
        record = self._record(job)
        is_here = record.machine == socket.gethostname()
        runs_here = is_here and self._job_of(record.pid) == job
        if self._path(job, "cancelled").exists():
            return JobStatus("ended", "CANCELLED", end="cancelled", closing=runs_here)
        # Another machine cannot see the process, only that the run was told to end.
        if runs_here or not (is_here or self._was_told_to_end()):
            return JobStatus("running", "RUNNING", hosts=record.hosts)
        return JobStatus("ended", "GONE")  # nothing records how


def _await_command_line(process: "subprocess.Popen[bytes]") -> None:
    """A command line is empty for a moment after exec, when the job would seem to have ended."""
    deadline = time.monotonic() + _EXEC_SECONDS
    with tolerate(log, "watch a job start", psutil.Error, level=logging.DEBUG):
        while process.poll() is None and time.monotonic() < deadline:
            if psutil.Process(process.pid).cmdline():
                return
            time.sleep(0.001)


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
