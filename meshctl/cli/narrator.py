"""Showing a run as it happens: its events on stderr, and its workers' output on stdout."""

import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable

from rich.text import Text

from meshctl import text
from meshctl.client.control import RunControl
from meshctl.client.updates import written_into
from meshctl.client.view import RunView
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.report import fabric, terminal
from meshctl.store import events as ev
from meshctl.store import narration, revisions
from meshctl.store.logs import Follower
from meshctl.store.narration import Remark
from meshctl.store.state import State

log = logging.getLogger(__name__)
_BACKLOG_BYTES = 2000  # of each log, for someone who attaches late
_FEW_HOSTS = 16  # up to so many, all output is shown before the news of a replica's end
# At most so many alarms of one kind are shown in that time, as a shared disk alarms every host.
_LIKE_ALARMS, _LIKE_SECONDS = 4, 60
_QUICK_CHECK_SECONDS = 1  # a check that ends within this time shows no progress


class Narrator:
    def __init__(self, view: RunView, *, late: bool = False, with_output: bool = True) -> None:
        self._view, self._late, self._with_output = view, late, with_output
        self._err = terminal.console(stderr=True)
        self._logs = Follower()
        self._said: dict[str, str] = {}
        self._disk_is_away = False
        self._alarms: dict[object, tuple[float, int]] = {}  # of a kind: since when, and how many

    @property
    def state(self) -> State:
        return self._view.state

    def follow(self, news: Iterable[list[ev.Event]], until: Callable[[State], object]) -> None:
        view = self._view
        for events in news:
            for event in events:
                self._tell(event)
            self._late = False
            print_lines(self._logs.lines())
            if self.state.checking:
                with tolerate(log, "read the check's progress", OSError, level=logging.DEBUG):
                    self._once("check", view.folder.check_progress.read_text(errors="replace"))
            self._once("pending", view.waiting_for and f"SLURM's reason: {view.waiting_for}")
            self._tell_of_the_disk()
            if until(self.state):
                break
        print_lines(self._logs.rest())

    def own(self, control: RunControl, until: Callable[[State], object] = lambda _: False) -> bool:
        """Follow a run that ends with us. Returns False if it was interrupted, and so stopped."""
        try:
            self.follow(control.follow(), until)
            if self.state.ended:
                control.release()
            control.detach()
        except KeyboardInterrupt:
            self._say(Remark("end", "releasing the hosts", "warn"))
            # After a second Ctrl-C, the lease's guard finishes this.
            control.stop(ev.stopped("interrupted"))
            self.follow(self._view.follow(), lambda _: False)
            return False
        return True

    def summarise(self) -> int:
        """Say how the run ended, and return its exit status."""
        ended, folder = self._view.refresh().ended, self._view.folder
        assert ended
        took = text.duration(ended.time - self.state.created_at)
        restarts = sum(replica.restarts for replica in self.state.replicas)
        extra = f", with {text.count(restarts, 'restart')}" if restarts else ""
        name = self.state.plan.config.name
        parts = [Text.assemble(f"{name} ", terminal.mark(ended.state), f" after {took}{extra}")]
        if ended.cause:
            parts.append(Text(terminal.clean(f"cause: {ended.cause}")))
        if ended.detail:
            parts += [
                Text(f"  {terminal.clean(line)}", "dim") for line in ended.detail.splitlines()
            ]
        parts += map(Text, self._written_into_the_snapshot())
        for part in [*parts, Text(f"logs: {folder.logs}")]:
            self._err.print(part, soft_wrap=True)
        return ended.exit_code

    def _written_into_the_snapshot(self) -> list[str]:
        if self.state.plan.has_snapshot:
            later = (rollout.revision for rollout in self.state.updates.rollouts.values())
            each = [revisions.first(self.state.plan), *later]
            with tolerate(log, "look through the snapshot", OSError):
                if written := [path for one in each for path in written_into(self._view, one)]:
                    count = text.count(len(written), "file")
                    return [terminal.clean(f"{count} went into the snapshot, such as {written[0]}")]
        return []

    def _say(self, remark: Remark, when: float | None = None) -> None:
        elapsed = text.duration((when or time.time()) - self.state.created_at)
        style = terminal.style_of(remark.tone)
        row = (
            Text(f"{elapsed:>7}", "dim"),
            Text(f"{remark.topic:<8}", "bold"),
            Text(terminal.clean(remark.message), style),
        )
        terminal.show(self._err, terminal.table(("", "", ""), [row]))

    def _once(self, topic: str, message: str) -> None:
        """Show a change of what is going on, unless it is all over in a moment."""
        slow = (
            not self.state.checking or time.time() - self.state.checking.time > _QUICK_CHECK_SECONDS
        )
        if message and slow and self._said.get(topic) != message:
            self._said[topic] = message
            self._say(Remark(topic, message))

    def _tell_of_the_disk(self) -> None:
        """Once for each spell of trouble."""
        error = self._view.disk_error
        if error and not self._disk_is_away and not self.state.ended:
            message = f"cannot read the run's folder ({error.strerror}); still trying"
            self._say(Remark("note", message, "warn"))
        self._disk_is_away = error is not None

    def _tell(self, event: ev.Event) -> None:
        if isinstance(event, ev.ReplicaStarted) and self._with_output:
            for worker in event.workers:
                self._logs.add(
                    self._view.folder.worker_log(event.replica, worker.rank, worker.host),
                    f"replica {event.replica} rank {worker.rank}",
                    last=_BACKLOG_BYTES if self._late else 0,
                )
        elif isinstance(event, ev.ReplicaFailed | ev.ReplicaStopped | ev.ReplicaFinished):
            self._catch_up_with_output(event)
        remark = narration.describe(event)
        if isinstance(event, ev.Checked):
            if not self.state.plan.check_only:
                self._tell_check(event, remark)
        elif isinstance(event, ev.HostAlarm):
            self._tell_alarm(event, remark)
        elif not remark.routine:
            self._say(remark, event.time)

    def _catch_up_with_output(
        self, event: ev.ReplicaFailed | ev.ReplicaStopped | ev.ReplicaFinished
    ) -> None:
        """Other replicas may be in the middle of a line, and so may one that has only failed."""
        if self.state.plan.hosts <= _FEW_HOSTS:
            has_ended, own = not isinstance(event, ev.ReplicaFailed), f"replica {event.replica} "
            print_lines(self._logs.rest(lambda label: has_ended and label.startswith(own)))

    def _tell_alarm(self, event: ev.HostAlarm, remark: Remark) -> None:
        kind = event.code, event.xid, event.path, event.is_over
        since, count = self._alarms.get(kind, (event.time, 0))
        if event.time - since > _LIKE_SECONDS:
            since, count = event.time, 0
        self._alarms[kind] = since, count + 1
        if count < _LIKE_ALARMS:
            self._say(remark, event.time)
        elif count == _LIKE_ALARMS:
            more = "and more like it; `meshctl events` has them all"
            self._say(remark._replace(message=more), event.time)

    def _tell_check(self, event: ev.Checked, remark: Remark) -> None:
        try:
            report = self._view.report(event.number, patience=5)
        except MeshError as error:
            log.warning("showing a check without its report: %s", error)
            self._say(remark, event.time)
            return
        self._say(remark._replace(message=fabric.headline(report)), event.time)
        notable = [found for found in report.findings if found.severity != "info"]
        for found in report.findings:
            if found.severity == "info" and found.code == "no-device" and event.number == 1:
                self._say(Remark("check", found.message), event.time)
        terminal.show(self._err, *fabric.findings(notable))


def print_lines(lines: Iterable[tuple[str, str]]) -> None:
    print_text("".join(f"[{label}] {line}\n" for label, line in lines))


def print_text(chunk: str) -> None:
    if chunk:
        sys.stdout.buffer.write(chunk.encode(sys.stdout.encoding, errors="replace"))
        sys.stdout.flush()


def signals_interrupt() -> None:
    """Treat SIGTERM, and a SIGINT that the parent shell told us to ignore, like Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
