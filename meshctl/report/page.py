"""Building a self-contained HTML page, in which text is escaped unless `tag` made it."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources


class Markup(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, and is dropped at the end."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, Markup) else html.escape(str(c)) for c in children)
    return Markup(f"<{name}{listed}>{inner}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    body = (tag("tr", *(tag("td", "-" if cell is None else cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", heading) for heading in headings)), *body)


def verdict(word: str) -> Markup:
    return tag("b", word, class_=word)


def document(title: str, *body: str) -> str:
    style = Markup(resources.files(__package__).joinpath("page.css").read_text())
    meta = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    head = tag("head", meta, tag("title", title), tag("style", style))
    return "<!doctype html>\n" + tag("html", head, tag("body", *body), lang="en") + "\n"
