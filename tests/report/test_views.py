import io
import shutil
from html.parser import HTMLParser

import jinja2
import pytest
from rich.console import Console

from meshctl.client.status import Status
from meshctl.rdma.analysis.results import HostResult, Link, Report
from meshctl.rdma.host.findings import finding
from meshctl.report import fabric, fabric_page, folding, page, timeline, timeline_views
from meshctl.store import events as ev
from tests.rdma import model
from tests.site import ROOT

MAX_PAGE_BYTES = 2 * 1024 * 1024
MARKUP = '"><script src="x">&amp;{{ 1 + 1 }}'


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.texts = []  # (the tag that was opened last, the text after it)
        self._last_tag = None
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self._last_tag = tag
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append((self._last_tag, data))

    def tags_showing(self, wanted):
        return [tag for tag, text in self.texts if wanted in text]

    def assert_self_contained(self):
        assert "svg" in self.tags
        assert not self.tags & {"script", "link"}
        assert not self.attributes & {"src", "href"}
        assert self.tags_showing("color-scheme") == ["style"]


def large_report(seed=1):
    hosts, switches, ports = model.random_faults(seed, 1000, 8)
    probe = model.with_bad_ports(ports)
    found, rounds = model.check(hosts, 8, probe, switches=switches)
    links = []
    for turn in rounds:
        for src, dst in turn.pairs:
            code = probe(turn.rail, src, dst)
            gbps = 390 + len(src)  # any small spread will do
            links.append(Link(src, dst, turn.rail, not code, gbps, latency_us=2.5, code=code))
    bad = {host for host, _ in ports}
    results = [HostResult(host, "fail" if host in bad else "pass") for host in hosts]
    return Report(verdict="fail", transport="verbs", findings=found, hosts=results, links=links)


def test_a_thousand_hosts_fit_a_screen():
    report = large_report()
    console = Console(file=io.StringIO(), width=80)
    console.print(fabric.summary(report))
    assert len(report.findings) > 20
    assert len(console.file.getvalue().splitlines()) <= 40
    assert len(fabric_page.render(report)) < MAX_PAGE_BYTES


def test_the_fabric_page_is_self_contained_and_escapes_names():
    report = Report(
        verdict="fail",
        transport="verbs",
        findings=[finding("unreachable", "fail", MARKUP, hosts=[MARKUP])],
        hosts=[HostResult(MARKUP, "fail", env={"A": MARKUP})],
        links=[Link(MARKUP, MARKUP, 0, False, code="unreachable", detail=MARKUP)],
    )
    parsed = ParsedPage(fabric_page.render(report))
    parsed.assert_self_contained()
    # The finding's hosts and message, the cell's tooltip, and the host's name and settings.
    assert parsed.tags_showing(MARKUP) == ["td", "td", "title", "td", "td"]


def test_the_timeline_page_is_self_contained_and_escapes_names():
    status = Status(
        state="failed",
        name=MARKUP,
        id="id",
        run_dir="folder",
        created_at=100,
        ended_at=130,
        time_limit_at=None,
        exit_code=1,
        cause=MARKUP,
        jobs=[],
        supervisor=None,
        lighthouse=None,
        hosts=[],
        replicas=[],
        workers=[],
    )
    events = [
        ev.ReplicaStarting(0, 0, time=100),
        ev.ReplicaFailed(0, "host", MARKUP, None, MARKUP, detail=MARKUP, time=110),
        ev.LighthouseLost(reason=MARKUP, time=120),
    ]
    parsed = ParsedPage(timeline_views.as_page(status, timeline.build(events, now=130)))
    parsed.assert_self_contained()
    assert parsed.tags_showing(MARKUP) == ["title", "h1", "p", "summary", "pre", "td"]


def test_a_value_that_a_template_lacks_is_an_error():
    with pytest.raises(jinja2.UndefinedError, match="headline"):
        page.render("fabric.html", report={"verdict": "pass"})


@pytest.mark.parametrize("command", [("report", "demo"), ("rdma-check",)], ids=" ".join)
def test_jinja_is_imported_only_to_write_a_page(local, command):
    shutil.copytree(ROOT / "tests" / "stored" / "1", local.home)

    def imports(*options):
        python = [local.python, "-X", "importtime"]
        return local.run(*python, "-m", "meshctl", *command, *options).stderr

    assert "jinja2" not in imports()
    assert "jinja2" in imports("--html", "page.html")


def test_a_failures_cost_and_its_context():
    events = [ev.Created("run", time=100)]
    for replica in (0, 1):
        events += [ev.ReplicaStarting(replica, 0, time=101), ev.ReplicaJoined(replica, 1, time=110)]
    events += [
        ev.PortChanged("h1", "mlx5_0", "mlx5_0:1 went from ACTIVE to DOWN", time=149),
        ev.ReplicaFailed(1, "host", "h1", None, "was lost", since=150, time=160),
        ev.ReplicaStopped(1, time=160),
        ev.ReplicaStarting(1, 1, time=161),
        ev.ReplicaJoined(1, 50, time=170),
        ev.Ending("succeeded", 0, time=210),
    ]
    built = timeline.build(events, now=999)
    (failure,) = built.failures
    assert (failure.noticed - failure.began, failure.recovered - failure.began) == (10, 20)
    assert failure.context == ["h1 mlx5_0:1 went from ACTIVE to DOWN"]
    assert [span.activity for span in built.spans[1]] == [
        "starting",
        "training",
        "down",
        "starting",
        "training",
    ]
    assert built.goodput == pytest.approx(0.9)


def test_folding_keeps_a_traceback_in_one_piece():
    logs = {"a": ["start", "a1", "a2", "end"], "b": ["start", "b1", "b2", "end"]}
    folded = folding.fold((label, line) for label, lines in logs.items() for line in lines)
    assert [line for _, line in folded] == ["start", "a1", "a2", "b1", "b2", "end"]
