import pytest

from meshctl import ConfigError
from meshctl.store import events as ev
from meshctl.store.journal import JournalReader, JournalWriter


def messages(journal):
    return [event.message for event in journal.read()]


def test_a_torn_line_costs_only_itself(tmp_path):
    writer, reader = JournalWriter(tmp_path / "j"), JournalReader(tmp_path / "j")
    writer.append(ev.Notice("one"))
    with (tmp_path / "j").open("ab") as file:
        file.write(b'{"event":"notice","mess')
    assert messages(reader) == ["one"]
    writer.append(ev.Notice("two"))
    assert messages(reader) == ["two"]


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
