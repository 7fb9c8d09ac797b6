"""What the terminal views share. Piped output is plain, and its lines are never wrapped."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_WORDS_BY_STYLE = {
    "green": "pass ok succeeded ready running finished healthy",
    "yellow": "warn untested pending checking stopped starting stopping unknown slow",
    "bold red": "fail failed lost excluded hung",
    "dim": "info spare",
}
_STYLES = {word: style for style, words in _WORDS_BY_STYLE.items() for word in words.split()}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_PIPE_WIDTH = 10_000  # rich always wraps, so a pipe gets a width that no line reaches


def console(*, stderr: bool = False) -> Console:
    out = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    return out


def style_of(word: str) -> str:
    return _STYLES.get(word, "")


def mark(word: str) -> Text:
    return Text(word, style_of(word))


def clean(text: str) -> str:
    return _CONTROL.sub("?", text)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Only the last column wraps. Without any heading, there is no header."""
    result = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for number, heading in enumerate(headings, 1):
        is_last = number == len(headings)
        result.add_column(heading, no_wrap=not is_last, overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text("-" if value is None else clean(str(value)))


def show(out: Console, *parts: object) -> None:
    """Print without the spaces that pad a table's last column."""
    with out.capture() as captured:
        for part in parts:
            out.print(part)
    out.file.write(re.sub(r"(?m) +$", "", captured.get()))
    out.file.flush()
