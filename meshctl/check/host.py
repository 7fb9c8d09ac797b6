"""The host stage of a check: paths, memory, load, clocks, and the site's own command."""

import logging
import shlex
import time

from meshctl import text, variables
from meshctl.check.stage import Outcome, Subjects
from meshctl.errors import MeshError, SupervisionError
from meshctl.health import host_rules
from meshctl.health.host import HostReading, ReadHost
from meshctl.health.host_rules import Offset
from meshctl.rdma.host.findings import Finding, finding
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost

log = logging.getLogger(__name__)
_PATH_SECONDS = 10  # at least; an automounter may take some
_MAX_QUOTED = 300


async def check(subjects: Subjects, *, is_training: bool) -> Outcome:
    health = subjects.plan.config.health
    readings: dict[str, HostReading] = {}
    offsets: dict[str, Offset] = {}
    found: list[Finding] = []

    async def examine(host: RemoteHost) -> None:
        patience, sent_at = max(_PATH_SECONDS, host.timeout), time.time()
        try:
            reading = await host.call(ReadHost(patience), patience + subjects.timeout)
            readings[host.name] = reading
            offsets[host.name] = Offset.of(reading, sent_at, time.time())
            if health.command and (problem := await _site_check(host, subjects)):
                found.append(finding("site-check", "fail", problem, hosts=[host.name]))
        except SupervisionError as error:
            found.append(finding("host-timeout", "fail", str(error), hosts=[host.name]))
        except MeshError as error:  # as from the agent of an older release
            log.warning("could not read %s: %s", host.name, error)

    subjects.progress("reading the hosts")
    await subjects.turnstile.map(examine, subjects.hosts)
    found += host_rules.judge_paths(readings, health.paths, is_training=is_training)
    found += host_rules.judge_idle({n: r for n, r in readings.items() if n not in subjects.busy})
    found += host_rules.judge_clocks(offsets)
    if not readings:
        return Outcome("no host could be read", found, tested=False)
    what = "paths, memory, load, clocks" + (" and health.command" if health.command else "")
    return Outcome(f"{what} of {text.count(len(readings), 'host')}", found)


async def _site_check(host: RemoteHost, subjects: Subjects) -> str | None:
    """What went wrong, if anything did."""
    plan = subjects.plan
    command, timeout = plan.config.health.command, plan.config.recovery.start_timeout
    name = shlex.join(command)[:_MAX_QUOTED]
    env = {variables.BUSY: "1"} if host.name in subjects.busy else {}
    try:
        done = await host.call(
            protocol.Execute(list(command), plan.base, env, timeout), timeout + subjects.timeout
        )
    except SupervisionError:
        raise
    except MeshError as error:
        return f"{name}: {error}"
    if not done.exit_code:
        return None
    ending = f"exited with status {done.exit_code}"
    if done.exit_code == protocol.TIMED_OUT:
        ending = "ran out of time"
    said = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace")
    last_line = said.rpartition("\n")[2][:_MAX_QUOTED]
    return f"{name} {ending}" + (f": {last_line}" if last_line else "")
