"""The config's JSON Schema, for editors."""

import typing
from typing import Any, Literal

from meshctl.config import sbatch_options, spec, values
from meshctl.config.reader import keys_of, unwrap

_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_VARIABLE = {"type": "string", "pattern": r"\$\{"}


def schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "meshctl config",
        "version": 1,
        **_section(spec.Config),
        "patternProperties": {"^x[-_]": {}},
    }


def _section(kind: type[spec.Section]) -> dict[str, Any]:
    properties = {}
    for name, info in keys_of(kind).items():
        properties[name] = _field(info.type)
        # The default for `name` is a placeholder: a run is named after its config file.
        if isinstance(info.default, str | int | float) and name != "name":
            properties[name]["default"] = info.default
    if kind is spec.SlurmConfig:
        for option in sorted(sbatch_options.KNOWN):
            properties[option.replace("-", "_")] = {"description": f"sbatch --{option}"}
    with_hyphens = {name.replace("_", "-"): value for name, value in properties.items()}
    properties |= with_hyphens
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _field(hint: Any) -> dict[str, Any]:
    kind, parse, description = unwrap(hint)
    origin = typing.get_origin(kind)
    shape: dict[str, Any]
    if origin is Literal:
        choices = list(typing.get_args(kind))
        if "off" in choices:
            choices.append(False)  # which is what `off` is to a YAML 1.1 parser
        shape = {"anyOf": [{"enum": choices}, _VARIABLE]}
    elif origin is tuple or parse is values.device_filter:
        shape = {"type": ["string", "array"], "items": _SCALAR}
    elif origin is dict:
        shape = {"type": ["object", "null"], "additionalProperties": _SCALAR}
    elif issubclass(kind, spec.Section):
        return _section(kind)
    elif kind is int:
        auto = [{"const": "auto"}] if parse is values.positive_or_auto else []
        minimum = 0 if parse is values.count else 1
        shape = {"anyOf": [{"type": "integer", "minimum": minimum}, *auto, _VARIABLE]}
    elif kind is bool:
        shape = {"anyOf": [{"type": "boolean"}, _VARIABLE]}
    else:
        shape = _SCALAR
    return {"description": description, **shape}
