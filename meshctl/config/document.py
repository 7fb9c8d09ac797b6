"""YAML as a tree of text that remembers where each piece was written.

Scalars stay as typed, and the spec decides what they mean. That is why `12:00:00`, `007` and `no`
never become 43200, 7 and False.
"""

import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import yaml

from meshctl import text
from meshctl.errors import ConfigError

MAX_BYTES = 1024 * 1024
MAX_NODES = 20_000
MAX_DEPTH = 16

_NO_BREAK_SPACE = "\xa0"


@dataclass
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    where: str
    typed: str = ""  # how a null was spelled
    literal: bool = False  # it came from Python, so ${VAR} means nothing

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.where}: {message}")


def from_file(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = "; `meshctl init` writes one" if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"cannot read the config {path}: {error.strerror}{hint}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may be {text.size(MAX_BYTES)} at most")
    try:
        # YAML tells its encodings apart as JSON does: by a BOM, or by where the zero bytes are.
        source = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 or UTF-16; save the file as UTF-8") from None
    return from_text(source, str(path))


def from_text(source: str, origin: str, *, lines: bool = True) -> Node:
    """Messages name `origin`, and the line too unless `lines` is false."""
    source = io.StringIO(source, newline=None).read()  # turns every kind of line ending into \n

    def where(line: int) -> str:
        return f"{origin}:{line + 1}" if lines else origin

    try:
        root = yaml.compose(source, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        raise ConfigError(f"{where(line)}: {_explain(error, source, line)}") from None
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position)
        raise ConfigError(f"{where(line)}: a control character; remove it") from None
    except RecursionError:
        raise ConfigError(f"{origin}: nested more than {MAX_DEPTH} deep") from None

    nodes_left = MAX_NODES

    def convert(node: yaml.Node, depth: int) -> Node:
        nonlocal nodes_left
        at = where(node.start_mark.line)
        nodes_left -= 1
        if nodes_left < 0 or depth > MAX_DEPTH:
            raise ConfigError(
                f"{at}: with its aliases expanded, the config has more than {MAX_NODES} values "
                f"or {MAX_DEPTH} levels"
            )
        if not node.tag.startswith("tag:yaml.org,2002:") or ":python/" in node.tag:
            raise ConfigError(f"{at}: YAML tags are not supported; put the value in quotes")
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":null"):
                return Node(None, at, typed=node.value)
            return Node(node.value, at)
        if isinstance(node, yaml.SequenceNode):
            return Node([convert(item, depth + 1) for item in node.value], at)
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, item in node.value:
            child = convert(item, depth + 1)
            child.where = where(key.start_mark.line)
            if not isinstance(key, yaml.ScalarNode):
                raise child.error("a key must be plain text; quote a value that starts with {")
            if key.tag.endswith(":merge"):
                merged = _merge(child) | merged
            elif key.value in own:
                first = own[key.value].where
                raise child.error(f"{key.value!r} is repeated (first at {first}); keep one")
            else:
                own[key.value] = child
        return Node(merged | own, at)

    return Node(None, where(0)) if root is None else convert(root, 0)


def _merge(node: Node) -> dict[str, Node]:
    """The keys that `<<` brings in. Among several mappings, the first to have a key wins."""
    merged: dict[str, Node] = {}
    sources = node.value if isinstance(node.value, list) else [node]
    for source in sources:
        if not isinstance(source.value, dict):
            raise node.error("<< takes a mapping, or a list of them")
        merged = source.value | merged
    return merged


def _explain(error: yaml.MarkedYAMLError, source: str, line: int) -> str:
    rows = source.split("\n")
    typed = rows[line] if line < len(rows) else ""
    if typed.lstrip().startswith("```"):
        return "a Markdown code fence; remove the lines that start with ```"
    if "\t" in typed:
        return "a tab; YAML needs spaces"
    # YAML reads `key:`, a no-break space and a value as one piece of text, and reports the error
    # only on the next line that is not blank.
    above = next((row for row in reversed(rows[:line]) if row.strip()), "")
    if _NO_BREAK_SPACE in typed or f":{_NO_BREAK_SPACE}" in above:
        return "a no-break space, here or on the line above; type an ordinary one"
    if "single document" in (error.context or ""):
        return "a second document; keep one config in a file"
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return f"not valid YAML ({problem}); check the indentation, and quote text with : or {{ in it"


def from_python(value: object, where: str = "config", depth: int = 0) -> Node:
    if depth > MAX_DEPTH:
        raise ConfigError(f"{where}: nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        items = {str(key): from_python(item, where, depth + 1) for key, item in value.items()}
        return Node(items, where)
    if isinstance(value, list | tuple):
        return Node([from_python(item, where, depth + 1) for item in value], where)
    if isinstance(value, timedelta):
        value = f"{value.total_seconds()}s"
    if value is None:
        return Node(None, where)
    if isinstance(value, str | int | float | os.PathLike):
        return Node(str(value), where, literal=True)
    raise ConfigError(f"{where}: {value!r} is not text, a number, a list or a dict")


def canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def override(root: Node, assignment: str) -> None:
    """Apply one `a.b=value`. A value in [], {} or quotes is YAML; any other is text."""
    dotted, equals, value = assignment.partition("=")
    where = f"--set {dotted}"
    path = dotted.split(".")
    if not equals or not all(path):
        raise ConfigError(f"{where}: expected KEY=VALUE, such as mesh.replicas=4")
    is_yaml = value in ("", "null") or value.startswith(("[", "{", '"', "'"))
    leaf = from_text(value, where, lines=False) if is_yaml else Node(value, where)
    graft(root, path, leaf)


def graft(root: Node, path: list[str], leaf: Node) -> None:
    """Put `leaf` at `path`, in place of what is there, and make any section that is missing."""
    node = root
    for depth, key in enumerate(path):
        if node.value is None:
            node.value = {}
        if not isinstance(node.value, dict):
            parent = ".".join(path[:depth]) or "the config"
            raise leaf.error(f"{parent} has no keys to set")
        names_a_variable = depth > 0 and canonical(path[depth - 1]) == "env"
        if not names_a_variable:  # those keep their case; any other key is spelled as in the file
            key = next((known for known in node.value if canonical(known) == canonical(key)), key)
        if depth == len(path) - 1:
            node.value[key] = leaf
        else:
            node = node.value.setdefault(key, Node(None, leaf.where))
