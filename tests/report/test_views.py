import io
import shutil
from html.parser import HTMLParser

import jinja2
import pytest
from rich.console import Console

from meshctl.rdma.analysis.results import HostResult, Link, Report
from meshctl.rdma.host.findings import finding
from meshctl.report import fabric, fabric_page, page, run_page
from meshctl.store import events as ev
from meshctl.store.paces import RankPace
from tests.rdma import model
from tests.report import journals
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


def test_the_run_page_is_self_contained_and_escapes_names():
    events = [
        ev.ReplicaStarting(0, 0, time=100),
        ev.ReplicaJoined(0, 1, time=101),
        ev.Progress({0: 5}, numbers={MARKUP: 1}, time=105),
        ev.Straggling("data", 0.5, MARKUP, [], time=106),
        ev.ReplicaFailed(0, "host", MARKUP, None, MARKUP, detail=MARKUP, time=110),
        ev.LighthouseLost(reason=MARKUP, time=120),
    ]
    paces = [RankPace(0, 0, MARKUP, 1, 0.5, 0)]
    summary = journals.summary_of(events, paces, name=MARKUP, cause=MARKUP)
    parsed = ParsedPage(run_page.render(summary))
    parsed.assert_self_contained()
    # The run, its cause, the number, the host twice, a failure with its detail, another, a warning.
    shown_in = ["title", "h1", "p", "h2", "title", "td", "summary", "pre", "td", "td"]
    assert parsed.tags_showing(MARKUP) == shown_in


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
