"""From a document to the spec's sections, refusing whatever does not fit with a place and a fix."""

import os
import re
import shlex
import typing
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from meshctl import hostlist, text
from meshctl.config import sbatch_options, spec, values
from meshctl.config.document import Node, canonical
from meshctl.errors import ConfigError

S = TypeVar("S", bound=spec.Section)

_VARIABLE = re.compile(
    r"""
      \$\$\{                                                      # the escape for a literal ${
    | \$\{ (?P<name>[A-Za-z_]\w*) (?: :- (?P<default>[^{}]*) )? \}
    | \$\{                                                        # anything else is a mistake
    """,
    re.VERBOSE,
)
# A word that a shell would take for an operator or a redirection, such as && or 2>&1.
_SHELL_SYNTAX = re.compile(r"&&?|\|\|?|;|[0-9&]?>>?(&[0-9])?|<")
_LONG_OPTION = re.compile(r"--(?P<name>[a-z][a-z0-9-]*)(?:[= ](?P<value>.*))?", re.DOTALL)
# Python gives the bytes of an argument that are not UTF-8 as surrogates.
_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
_MAX_QUOTED = 80  # characters of a bad value that its message repeats


def unwrap(hint: Any) -> tuple[Any, Callable[[str], Any] | None, str]:
    """A field's type without None, its value reader, and its help text."""
    extras: tuple[Any, ...] = ()
    if typing.get_origin(hint) is Annotated:
        hint, extras = hint.__origin__, hint.__metadata__
    if isinstance(hint, UnionType):
        (hint,) = (kind for kind in typing.get_args(hint) if kind is not NoneType)
    parse = next((extra for extra in extras if callable(extra)), None)
    description = next((extra for extra in extras if isinstance(extra, str)), "")
    return hint, parse, description


def keys_of(section: type[spec.Section]) -> dict[str, msgspec.structs.FieldInfo]:
    """The keys that a user may write. `options` is not one: the reader gathers it from others."""
    fields = msgspec.structs.fields(section)
    return {field.name: field for field in fields if field.name != "options"}


class Reader:
    """Reads one document, and keeps each key's node for messages about contradictions."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}

    def section(self, kind: type[S], node: Node, path: str = "") -> S:
        known = keys_of(kind)
        found: dict[str, Any] = {}
        options: dict[str, Node] = {}
        for typed, child in self._mapping(node, path or "the config").items():
            key = canonical(typed)
            full = f"{path}.{key}".lstrip(".")
            if not path and key.startswith("x_"):  # a place for anchors
                continue
            if full in self.nodes:
                first = self.nodes[full].where
                raise child.error(f"{typed!r} is repeated (first at {first}); keep one")
            self.nodes[full] = child
            if key in known:
                value = self._field(known[key].type, child, full)
                # An empty key keeps its default, whereas `off` and `auto` are read as None.
                if value is not None or child.value is not None:
                    found[key] = value
            elif kind is spec.SlurmConfig:
                options[key.replace("_", "-")] = child
            else:
                raise child.error(f"unknown key {typed!r}; {_guess(key, kind)}")
        if kind is spec.SlurmConfig:
            found["options"] = self._sbatch_options(options, found.pop("extra", ()))
            for option in found.get("srun", ()):
                _check_srun_option(option, self.nodes["slurm.srun"])
        for name, info in known.items():
            if info.required and name not in found:
                raise node.error(f"{path} needs {'an' if name[0] in 'aeiou' else 'a'} {name!r}")
        return kind(**found)

    def _field(self, hint: Any, node: Node, path: str) -> Any:
        kind, parse, _ = unwrap(hint)
        if isinstance(kind, type) and issubclass(kind, spec.Section):
            if kind in (spec.TrainerConfig, spec.ContainerConfig) and not node.value:
                return None
            return self.section(kind, node, path)
        if node.value is None:
            return None
        if path in ("trainer.command", "health.command", "notify"):
            return _command(node, path)
        if path == "trainer.env":
            variables = self._mapping(node, path)
            return {name: _variable(name, child) for name, child in variables.items()}
        if typing.get_origin(kind) is tuple:
            items = node.value if isinstance(node.value, list) else [node]
            if parse:
                return tuple(_parsed(parse, item, path) for item in items)
            # The shell that runs `setup` expands its variables, on the host.
            return tuple(_text(item, path, expand=path != "setup") for item in items)
        if path == "rdma.devices" and isinstance(node.value, list):
            names = ",".join(_text(item, path) for item in node.value)
            node = Node(f"={names}", node.where)  # to NCCL, = means whole names and not prefixes
        if typing.get_origin(kind) is Literal:
            return _parsed(lambda value: _choice(value, typing.get_args(kind)), node, path)
        if parse:
            return _parsed(parse, node, path)
        if kind is bool:
            return _parsed(values.boolean, node, path)
        return _text(node, path)

    def _mapping(self, node: Node, path: str) -> dict[str, Node]:
        if node.value is None:
            return {}
        if not isinstance(node.value, dict):
            raise node.error(f"{path} must hold `key: value` lines, with a space after each colon")
        return node.value

    def _sbatch_options(
        self, keys: dict[str, Node], extra: tuple[str, ...]
    ) -> dict[str, str | bool]:
        for name, node in keys.items():
            if name not in sbatch_options.KNOWN and name not in sbatch_options.RESERVED:
                key = name.replace("-", "_")
                raise node.error(f"unknown key {key!r}; {_guess(key, spec.SlurmConfig)}")
        flags = set()  # the options in `extra` that have no value
        for option in extra:
            node = self.nodes["slurm.extra"]
            match = _LONG_OPTION.fullmatch(option)
            if not match:
                raise node.error(f"slurm.extra: write {option!r} as --name or --name=value")
            name = match["name"]
            if name in keys:
                raise node.error(f"slurm.extra: --{name} is set twice; keep one")
            keys[name] = Node(match["value"] or "", node.where, literal=True)
            if match["value"] is None:
                flags.add(name)
        options: dict[str, str | bool] = {}
        for name, node in keys.items():
            path = f"slurm.{name.replace('-', '_')}"
            if why := sbatch_options.RESERVED.get(name):
                raise node.error(f"{path} cannot be set: {why}")
            if isinstance(node.value, list):
                node = Node(",".join(_text(item, path) for item in node.value), node.where)
            if name in flags:
                options[name] = True
            elif node.value is not None:
                value = _option(name, node, path)
                if value != "":  # an empty value, as from ${ACCOUNT:-}, leaves the option out
                    options[name] = value
        for group in sbatch_options.EXCLUSIVE:
            given = [name for name in group if name in options]
            if len(given) > 1:
                raise keys[given[1]].error(f"SLURM takes only one of {' and '.join(given)}")
        return options


def _check_srun_option(option: str, node: Node) -> None:
    match = _LONG_OPTION.fullmatch(option)
    if not match or option.startswith(f"--{match['name']} "):
        raise node.error(f"slurm.srun: write {option!r} as --name or --name=value")
    if why := sbatch_options.RESERVED_FOR_SRUN.get(match["name"]):
        raise node.error(f"slurm.srun cannot have --{match['name']}: {why}")
    if match["name"] in ("container-image", "container-mounts", "container-name"):
        raise node.error(f"slurm.srun cannot have --{match['name']}: use the `container` section")


def _guess(key: str, kind: type[spec.Section]) -> str:
    """Advice on a key that `kind` lacks: where it does belong, or what may have been meant."""
    homes = []
    for name, info in keys_of(spec.Config).items():
        if name == key:
            return "it belongs at the top level, without indentation"
        section, _, _ = unwrap(info.type)
        is_section = isinstance(section, type) and issubclass(section, spec.Section)
        if is_section and key in _accepted_keys(section):
            homes.append(repr(name))
    if homes:
        return f"it belongs under {' or '.join(homes)}"
    suggestion = text.suggest(key, _accepted_keys(kind))
    found_a_near_key = suggestion.endswith("?")
    if kind is spec.SlurmConfig and not found_a_near_key:
        return "pass an option that meshctl lacks in slurm.extra"
    return suggestion


def _accepted_keys(kind: type[spec.Section]) -> set[str]:
    keys = set(keys_of(kind))
    if kind is spec.SlurmConfig:
        keys.update(name.replace("-", "_") for name in sbatch_options.KNOWN)
    return keys


def _text(node: Node, path: str, *, expand: bool = True) -> str:
    if isinstance(node.value, dict) and len(node.value) == 1:
        # YAML reads a bare {replica} as a mapping, with one key that has no value.
        [(key, child)] = node.value.items()
        if child.value is None:
            return "{" + key + "}"
    if isinstance(node.value, list | dict):
        what = "a list" if isinstance(node.value, list) else "a mapping"
        raise node.error(f"{path} must be text, not {what}; put it in quotes")
    value = node.typed if node.value is None else node.value
    if _NUL_OR_SURROGATE.search(value):
        raise node.error(f"{path} holds a NUL or bytes that are not UTF-8; remove them")
    return _expand(value, node) if expand else value


def _expand(value: str, node: Node) -> str:
    def substitute(match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if match[0] == "$${":
            return "${"
        if name is None:
            raise node.error("write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise node.error(
                f"${{{name}}} is not set; export it, write ${{{name}:-default}}, "
                f"or write $${{{name}}} to pass it on as typed"
            )
        return os.environ[name]

    return value if node.literal else _VARIABLE.sub(substitute, value)


def _parsed(parse: Callable[[str], Any], node: Node, path: str) -> Any:
    value = _text(node, path).strip()
    try:
        return parse(value)
    except (ValueError, ConfigError) as error:
        raise node.error(f"{path} is {value[:_MAX_QUOTED]!r}: {error}") from None


def _choice(value: str, choices: tuple[str, ...]) -> str:
    word = canonical(value).replace("_", "-")
    if "off" in choices and word in ("false", "no"):
        return "off"
    if "on" in choices and word in ("true", "yes"):
        return "on"
    if word not in choices:
        raise ValueError(text.suggest(word, choices))
    return word


def _variable(name: str, node: Node) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise node.error(f"{name!r} cannot name a variable; write `NAME: value`")
    return _text(node, f"trainer.env.{name}")


def _command(node: Node, path: str) -> tuple[str, ...]:
    if isinstance(node.value, list):
        words = [_text(item, path) for item in node.value]
    else:
        command = _text(node, path, expand=False).replace("\\\n", "")  # joins continued lines
        try:
            # Split before expanding, so that a variable's value stays one word whatever is in it.
            typed = shlex.split(command)
        except ValueError as error:
            raise node.error(f"{path}: {str(error).lower()}; or give a list of words") from None
        if typed and re.match(r"\w+=", typed[0]):
            is_trainers = path == "trainer.command"
            fix = "put variables in trainer.env" if is_trainers else "put `env` in front"
            raise node.error(f"{path} runs without a shell; {fix}")
        if operator := next(filter(_SHELL_SYNTAX.fullmatch, typed), None):
            raise node.error(
                f"{path} runs without a shell, so {operator!r} would be an argument; "
                "use [bash, -c, '...'], or a list if that is what you mean"
            )
        words = [_expand(word, node) for word in typed]
    if not words or not words[0]:
        raise node.error(f"{path} is empty")
    return tuple(words)


def _option(name: str, node: Node, path: str) -> str | bool:
    def parse(value: str) -> str | bool:
        if not value:
            return ""
        if not value.isprintable() or "\\" in value:
            raise ValueError("an sbatch option cannot hold a line break, a tab or a backslash")
        if name in ("time", "time-min") and sbatch_options.parse_time(value) is None:
            try:
                return sbatch_options.format_time(values.duration(value))
            except ValueError:
                raise ValueError("expected a time such as 90, 12:00:00, 2-00 or 12h") from None
        if name in ("mem", "mem-per-cpu", "mem-per-gpu", "tmp"):
            return values.memory(value)
        if name in ("cpus-per-task", "cpus-per-gpu"):
            return str(values.positive(value))
        if name == "signal" and not sbatch_options.parse_signal(value):
            raise ValueError("expected a signal and seconds, such as USR1@90 or B:USR1@90")
        if name in ("nodelist", "exclude"):
            hostlist.expand(value)
        if name in sbatch_options.FLAGS and re.fullmatch("(?i)true|false|yes|no|on|off", value):
            return values.boolean(value)
        return value

    option: str | bool = _parsed(parse, node, path)
    return option
