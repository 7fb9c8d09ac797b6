"""`meshctl why` in the terminal: one sentence, and then the ranks' stacks on one screen."""

import time
from pathlib import PurePath

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import text
from meshctl.client.why import Explanation, WhyDocument
from meshctl.diagnosis import stacks, wording
from meshctl.diagnosis.results import StackGroup
from meshctl.report import terminal

_STACK_LINES = 20  # of all groups together, with their headings
_MAX_GROUPS = 5
_RECENT_SECONDS = 5  # evidence that is older is shown with its age


def in_terminal(found: WhyDocument, *, with_replicas: bool) -> RenderableType:
    parts: list[RenderableType] = [Text(terminal.clean(found.summary), "bold"), _verdict(found)]
    shown: Explanation = found
    if past := found.last_failure:
        parts += ["", Text(terminal.clean(f"{_age(past)}: {past.summary}"))]
        if past.stacks and found.verdict in ("healthy", "starting", "unknown"):
            shown = past
    groups = shown.stacks[:_MAX_GROUPS]
    for group in groups:
        who = wording.name_ranks(
            zip(group.replicas, group.ranks, strict=True), with_replicas=with_replicas
        )
        parts += [
            "",
            Text(who + ("" if shown is found else ", at that time"), "bold"),
            *_frames(group, _STACK_LINES // len(groups) - 1),
        ]
    if rest := shown.stacks[_MAX_GROUPS:]:
        ranks = text.count(sum(len(group.ranks) for group in rest), "more rank")
        parts += ["", Text(f"{ranks} elsewhere; --json has their stacks", "dim")]
    return Group(*parts)


def _verdict(found: Explanation) -> Text:
    line = Text.assemble("verdict: ", terminal.mark(found.verdict))
    return line.append(f", {_age(found)}") if time.time() - found.time > _RECENT_SECONDS else line


def _age(found: Explanation) -> str:
    return f"{text.duration(time.time() - found.time)} ago"


def _frames(group: StackGroup, room: int) -> list[Text]:
    """The innermost frame and the user's own. With more room, what each of those has called."""
    lines = group.stack.split("\n")
    users = [index for index, line in enumerate(lines) if stacks.is_users(line)]
    innermost, callees = 0, [index - 1 for index in users if index > 0]
    by_worth = dict.fromkeys([*users[:1], innermost, *users, *callees, *range(len(lines))])
    shown, rows = sorted(list(by_worth)[:room]), []
    for index, following in zip(shown, [*shown[1:], len(lines)], strict=True):
        row = Text(terminal.clean(f"  {_short(lines[index])}"), "" if index in users else "dim")
        if skipped := following - index - 1:
            row.append(f"  < {text.count(skipped, 'frame')}", "dim")
        rows.append(row)
    return rows


def _short(line: str) -> str:
    """A file by its last folder and its name."""
    function, bracket, path = line.partition(" (/")
    return f"{function} ({PurePath(*PurePath(path).parts[-2:])}" if bracket else line
