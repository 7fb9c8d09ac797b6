import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshctl.diagnosis.results import Diagnosis
from meshctl.report import axes, curves, run_page, timeline_chart
from meshctl.store import events as ev
from meshctl.store.paces import RankPace
from tests.report import journals

MONTH = 30 * 86400
MAX_BYTES = 1_000_000
BEGINNING = [
    ev.JobStarted("1", ["a"], time=100),
    ev.ReplicaStarting(0, 0, time=100),
    ev.ReplicaStarted(0, [], time=100),
]


def page_of(*events, paces=()):
    return run_page.render(journals.summary_of([*BEGINNING, *events], paces))


def points(path):
    return [(float(x), float(y)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path)]


def restarted(source, at_step):
    return [
        ev.ReplicaJoined(0, 1, source, time=101),
        ev.Progress({0: 100}, time=200),
        ev.ReplicaFailed(0, "signal", "a", 0, "was killed", time=200),
        ev.ReplicaStarting(0, 1, time=201),
        ev.ReplicaJoined(0, at_step, source, time=210),
        ev.Progress({0: at_step + 90}, time=300),
    ]


def test_lost_work_shows_from_the_checkpoint_to_the_failure():
    summary = journals.summary_of([*BEGINNING, *restarted("script", 61)])
    time = axes.TimeAxis(summary.timeline)
    steps = curves.steps(time, summary.account)
    y = steps.axis.y
    assert points(steps.lost) == [(time.x(160), y(60)), (time.x(200), y(100))]
    assert [at for _, at in points(steps.path)] == [y(1), y(100), y(100), y(61), y(151)]
    assert 'class="redone"' in run_page.render(summary).partition('aria-label="Timeline"')[2]


def test_a_replica_that_stays_down_shows_in_a_shared_lane():
    events = [ev.ReplicaStarting(r, 0, time=100) for r in range(100)]
    events += [ev.ReplicaJoined(r, 1, "torchft", time=100) for r in range(100)]
    events += [ev.ReplicaFailed(5, "host", "a", None, "was lost", time=150)]
    events += [ev.Progress({r: 99 for r in range(100) if r != 5}, time=200)]
    summary = journals.summary_of(events)
    lanes = timeline_chart.lay_out(axes.TimeAxis(summary.timeline), summary.account).lanes
    down = [lane.label for lane in lanes if "recovery" in [s.cause for s in lane.stripes]]
    assert down == ["replicas 4-7"]


def test_what_is_not_known_is_said():
    blind = page_of(*restarted("optimizer since start", 1))
    assert "goodput at most" in blind and "the step to resume from was not seen" in blind
    stepless = page_of(ev.Notice("", time=200))
    assert "goodput unknown" in stepless and "No step was seen" in stepless
    assert "has had no hosts" in run_page.render(journals.summary_of([ev.Created("a", time=1)]))
    assert "Waiting was not timed" in page_of(paces=[RankPace(0, 0, "a", 0, None, 0)])


def test_failures_are_in_the_order_in_which_they_began_and_warnings_follow():
    page = page_of(
        ev.ReplicaStarting(1, 0, time=100),
        ev.Stalled([0], 101, Diagnosis("hung", "a stall"), time=110),
        ev.LossWentWrong("nan", 0, 0, 5, "a bad loss", time=111),
        ev.ReplicaFailed(0, "exit", "a", 0, "the second", time=120),
        ev.ReplicaFailed(1, "host", "b", None, "the first", since=115, time=130),
    )
    words = ["the first", "the second", "a stall", "a bad loss"]
    assert sorted(words, key=page.rindex) == words


@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_any_numbers_stay_within_their_plot(values):
    readings = [ev.Progress({0: i}, numbers={"x": v}, time=102 + i) for i, v in enumerate(values)]
    timeline = journals.summary_of(
        [*BEGINNING, ev.ReplicaJoined(0, 0, time=101), *readings]
    ).timeline
    curve = curves.number(axes.TimeAxis(timeline), "x", timeline.numbers["x"])
    assert not re.search(r"nan|inf|-[1-9]", curve.path)
    assert all(y <= curve.axis.height for _, y in points(curve.path))
    assert bool(curve.not_finite) == (None in values)
    assert 2 <= len(curve.axis.ticks()) <= 8


def test_one_spike_survives_thinning():
    timeline = journals.long_run(1, 8, MONTH, 0, readings=10_000).timeline
    losses = timeline.numbers["loss"]
    losses[5000] = losses[5000]._replace(value=1e9)
    curve = curves.number(axes.TimeAxis(timeline), "loss", losses)
    assert curve.axis.is_logarithmic and len(points(curve.path)) < 700
    assert min(y for _, y in points(curve.path)) == curve.axis.y(1e9)


@pytest.mark.parametrize(
    ("replicas", "ranks", "readings", "named"),
    [(1, 16384, 43200, "rank 7777"), (1000, 8000, 100, "replica 972 rank 1")],
)
def test_a_month_on_a_large_cluster_is_a_small_page(replicas, ranks, readings, named):
    page = run_page.render(journals.long_run(replicas, ranks, MONTH, 3000, readings, slow={7777}))
    assert len(page.encode()) < MAX_BYTES
    slowest = re.search(r"<td>(.*rank \d+)</td>\s*<td>(\w+)</td>", page)
    assert slowest.groups() == (named, "gpu0972")
    assert "more; <code>meshctl report --json</code> has them all" in page


def test_long_texts_do_not_swell_the_page():
    words = '"' * 10_000
    failure = ev.ReplicaFailed(0, "exit", "a", 0, words, words, time=101)
    warning = ev.Straggling("data", 0.5, words, [], time=101)
    assert len(page_of(*[failure, warning] * 500).encode()) < MAX_BYTES / 2
