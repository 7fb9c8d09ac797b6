from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshctl import ConfigError
from meshctl.config.load import load
from meshctl.store import events as ev
from meshctl.store import journal
from meshctl.store.journal import JournalReader, JournalWriter
from meshctl.store.state import State


def messages(reader):
    return [event.message for event in reader.read()]


def test_a_torn_line_costs_only_itself(tmp_path):
    writer, reader = JournalWriter(tmp_path / "j"), JournalReader(tmp_path / "j")
    writer.append(ev.Notice("one"))
    with (tmp_path / "j").open("ab") as file:
        file.write(b'{"event":"notice","mess')
    assert messages(reader) == ["one"]
    writer.append(ev.Notice("two"))
    assert messages(reader) == ["two"]


def test_a_line_that_is_being_written_is_read_once_it_is_whole(tmp_path):
    sent = [str(number) for number in range(1000)]
    data = b"".join(journal.encode(ev.Notice(message)) for message in sent)

    def write_bytewise():
        with (tmp_path / "j").open("ab", buffering=0) as file:
            for at in range(len(data)):
                file.write(data[at : at + 1])

    reader, got = JournalReader(tmp_path / "j"), []
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write_bytewise)
        while not writing.done():
            got += messages(reader)
    assert got + messages(reader) == sent


def test_a_placement_whose_hosts_the_journal_has_lost_is_passed_over():
    state = State(load({"trainer": {"command": "true"}}))
    state.apply(ev.Placed("replica_0", ["node1"]))
    assert (state.hosts_of("replica_0"), state.is_whole("replica_0")) == ([], False)


def test_events_wait_out_a_full_disk(tmp_path):
    (tmp_path / "j").symlink_to("/dev/full")
    writer = JournalWriter(tmp_path / "j")
    writer.append(ev.Notice("held"))
    assert writer.is_behind
    (tmp_path / "j").unlink()
    writer.append(ev.Notice("next"))
    assert messages(JournalReader(tmp_path / "j")) == ["held", "next"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    JournalWriter(tmp_path / "j").append(ev.Created("x", version=ev.VERSION + 1))
    with pytest.raises(ConfigError, match="newer meshctl"):
        JournalReader(tmp_path / "j").read()


def test_a_replaced_supervisors_events_and_repeated_ones_are_dropped(tmp_path):
    path = tmp_path / "j"
    client, old, new = (JournalWriter(path, epoch) for epoch in (0, 1, 2))
    old.append(ev.Notice("old"))
    new.append(ev.Notice("new"))
    old.append(ev.Notice("too late"))
    with path.open("a") as file:  # as after a write that worked, but was reported as failed
        file.write(path.read_text().splitlines(keepends=True)[1])
    client.append(ev.Notice("client"))
    assert messages(JournalReader(path)) == ["old", "new", "client"]


def test_a_successor_writes_the_events_that_only_the_voters_had(tmp_path):
    old, new = JournalWriter(tmp_path / "j", 1), JournalWriter(tmp_path / "j", 2)
    written = old.add(ev.Notice("written"))
    old.write()
    new.inherit([written, old.add(ev.Notice("held"))])
    assert new.is_behind
    new.write()
    assert (messages(JournalReader(tmp_path / "j")), new.is_behind) == (["written", "held"], False)


_HAPPENINGS = st.sampled_from(["restart", "torn", "late"]) | st.sets(st.integers(0, 2), min_size=1)


@given(st.lists(_HAPPENINGS, max_size=40), st.sampled_from([2, 300, 1 << 20]))
def test_passing_over_old_progress_leaves_the_same_state(tmp_path_factory, happenings, batch):
    path = tmp_path_factory.mktemp("journal") / "j"
    replaced, writer = JournalWriter(path, 1), JournalWriter(path, 2)
    for replica in range(3):
        writer.append(ev.ReplicaStarting(replica, 0))
    for step, what in enumerate(happenings):
        if what == "restart":
            writer.append(ev.ReplicaStarting(0, step))
        elif what == "late":
            replaced.append(ev.Progress(dict.fromkeys(range(3), 999)))
        elif what == "torn":
            path.write_bytes(path.read_bytes() + b'{"event":"progress","ste')
        else:
            writer.append(ev.Progress(dict.fromkeys(what, step), quorum=step))

    def state_after(events):
        state = State(load({"mesh": {"replicas": 3}, "trainer": {"command": "true"}}))
        for event in events:
            state.apply(event)
        return [r.step for r in state.replicas], state.best_step, state.quorum, state.changed_at

    whole = state_after(JournalReader(path).read_all())
    with mock.patch.object(journal, "_BATCH_BYTES", batch):
        assert state_after(JournalReader(path).read()) == whole


def test_of_a_months_progress_only_a_few_lines_are_decoded(tmp_path):
    writer = JournalWriter(tmp_path / "j", 1)
    for step in range(43_200):
        writer.add(ev.Progress({0: step}))
    writer.write()
    found = JournalReader(tmp_path / "j").read()
    assert (len(found) < 10, found[-1].steps) == (True, {0: 43_199})
