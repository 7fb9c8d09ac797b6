import io
from html.parser import HTMLParser

import pytest
from rich.console import Console

from meshctl.rdma.analysis.results import HostResult, Link, Report
from meshctl.rdma.host.findings import finding
from meshctl.report import fabric, fabric_page, folding, timeline
from meshctl.store import events as ev
from tests.rdma import model


def large_report(seed=1):
    hosts, switches, ports = model.random_faults(seed, 1000, 8)
    probe = model.with_bad_ports(ports)
    found, rounds = model.check(hosts, 8, probe, switches=switches)
    links = [
        Link(a, b, turn.rail, not (code := probe(turn.rail, a, b)), 390 + len(a), 2.5, code=code)
        for turn in rounds
        for a, b in turn.pairs
    ]
    bad = {host for host, _ in ports}
    results = [HostResult(host, "fail" if host in bad else "pass") for host in hosts]
    return Report(verdict="fail", transport="verbs", findings=found, hosts=results, links=links)


def test_a_thousand_hosts_fit_a_screen():
    report = large_report()
    console = Console(file=io.StringIO(), width=80)
    console.print(fabric.summary(report))
    assert len(report.findings) > 20
    assert len(console.file.getvalue().splitlines()) <= 40
    assert len(fabric_page.render(report)) < 2 << 20


def test_the_page_is_self_contained_and_escapes_names():
    evil = '<script src="x">'
    report = Report(
        verdict="fail",
        transport="verbs",
        findings=[finding("unreachable", "fail", evil, hosts=[evil])],
        hosts=[HostResult(evil, "fail", env={"A": evil})],
        links=[Link(evil, evil, 0, False, code="unreachable", detail=evil)],
    )
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(fabric_page.render(report))
    assert "svg" in dict(tags)
    assert [
        tag for tag in tags if tag[0] in ("script", "link") or {"src", "href"} & tag[1].keys()
    ] == []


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
    line = timeline.build(events, now=999)
    (failure,) = line.failures
    assert (failure.noticed - failure.began, failure.recovered - failure.began) == (10, 20)
    assert failure.context == ["h1 mlx5_0:1 went from ACTIVE to DOWN"]
    assert [span.activity for span in line.spans[1]] == [
        "starting",
        "training",
        "down",
        "starting",
        "training",
    ]
    assert line.goodput == pytest.approx(0.9)


def test_folding_keeps_a_traceback_in_one_piece():
    logs = {"a": ["start", "a1", "a2", "end"], "b": ["start", "b1", "b2", "end"]}
    folded = folding.fold((label, line) for label, lines in logs.items() for line in lines)
    assert [line for _, line in folded] == ["start", "a1", "a2", "b1", "b2", "end"]
