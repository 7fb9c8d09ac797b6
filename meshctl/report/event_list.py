"""A journal in the terminal, printed as it is read."""

import textwrap
import time
from collections.abc import Iterable, Iterator

from rich.text import Text

from meshctl.report import terminal
from meshctl.store import narration
from meshctl.store.events import Event

_TIME = "%m-%d %H:%M:%S"
_INDENT = " " * len("01-31 14:05:00  allocate  ")
_NARROWEST = 20  # of a message, in a terminal


def show(events: Iterable[Event]) -> None:
    out = terminal.console()
    width = max(_NARROWEST, out.width - len(_INDENT))
    for event in events:
        remark = narration.describe(event)
        when = time.strftime(_TIME, time.localtime(event.time))
        topic = f"  {remark.topic:<8}  "
        message = f"\n{_INDENT}".join(_wrapped(terminal.clean(remark.message), width))
        if out.is_terminal:
            line = Text.assemble((when, "dim"), topic, (message, terminal.style_of(remark.tone)))
            out.print(line, soft_wrap=True)
        else:
            out.file.write(f"{when}{topic}{message}\n")
    out.file.flush()


def _wrapped(message: str, width: int) -> Iterator[str]:
    for line in message.splitlines():
        yield from textwrap.wrap(line, width) if len(line) > width else [line]
