"""--set KEY=VALUE: changing any setting of a preset by its dotted name, such as model.depth=3."""

import ast
import copy
import difflib
from dataclasses import dataclass, fields
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from models.runtime.console import InputError, print0

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NOUNS = {int: "a whole number", float: "a number", bool: "True or False", str: "text", type(None): "None"}


@dataclass(frozen=True)
class Adam:
    """The `adam` section of every preset."""

    betas: tuple[float, float]
    eps: float = 1e-8


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(f"--set {message}")


def apply_settings(
    preset: dict[str, Any],
    assignments: list[str],
    classes: dict[str, type],
    stored: dict[str, dict[str, Any]],
    fixed: dict[str, str],
    show: bool = False,
) -> dict[str, Any]:
    """A copy of the preset with the assignments applied. With `show`, every setting in force is printed.

    `classes` has the dataclass of a section, which gives its keys, types and defaults. `stored` has the
    checkpoint's sections, which outrank the preset's and are changed in place. `fixed` maps each key or
    section that cannot be set to what decides it.
    """
    classes = classes | {"adam": Adam}
    fixed = fixed | {f"flags.{name}": "--" + name.replace("_", "-") for name in preset["flags"]}
    result = copy.deepcopy(preset) | stored
    settings = {}  # by dotted name: the dict that holds it, its type and its default
    for section, content in preset.items():
        if section in classes:
            types = get_type_hints(classes[section])
            for field in fields(classes[section]):
                settings[f"{section}.{field.name}"] = result[section], types[field.name], field.default
        elif isinstance(content, dict):
            settings |= {f"{section}.{key}": (result[section], type(x), x) for key, x in content.items()}
        else:
            settings[section] = result, list[str] if isinstance(content, list) else type(content), content
    settings = {name: entry for name, entry in settings.items() if not _decider(name, fixed)}

    for assignment in assignments:
        name, has_value, text = assignment.partition("=")
        name = name.strip()
        require(has_value, f"{assignment[:80]}: expected KEY=VALUE, as in model.depth=3")
        require(not _decider(name, fixed), f"{name}: {_decider(name, fixed)} decides this")
        if name not in settings:
            [nearest] = difflib.get_close_matches(name[:80], settings, n=1, cutoff=0)
            raise InputError(
                f"--set {name[:80]}: no such setting. The nearest is {nearest}; --dry-run lists all"
            )
        holder, kind, _ = settings[name]
        try:
            value = _convert(_parse(text, kind), kind)
        except ValueError:
            raise InputError(f"--set {assignment[:80]}: {name} must be {_describe(kind)}") from None
        require(value != 0 or kind is not int, f"{assignment}: {name} must be 1 or more")
        holder[name.rpartition(".")[2]] = value

    require(max(result["adam"]["betas"]) < 1, "adam.betas must be below 1")
    if show:
        print0("settings, which --set can change:")
        for name, (holder, _, default) in settings.items():
            print0(f"  {name}={holder.get(name.rpartition('.')[2], default)!r}")
    return result


def _decider(name: str, fixed: dict[str, str]) -> str | None:
    return fixed.get(name) or fixed.get(name.partition(".")[0])


def _parse(text: str, kind: Any) -> Any:
    """A Python literal, which is never executed. The shell takes quotes away, so text needs none."""
    text = text.strip()
    if kind is str:
        return text.strip("'\"")
    if kind == list[str]:
        return [word.strip("'\" ") for word in text.strip("[]()").split(",") if word.strip()]
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def _convert(value: Any, kind: Any) -> Any:
    """The value as this type, or a ValueError. No setting is negative."""
    origin, options = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `something | None`
        return None if value is None else _convert(value, options[0])
    if origin in (tuple, list):
        items = value if isinstance(value, (tuple, list)) else [value]
        kinds = options[:1] * len(items) if origin is list or ... in options else options
        return origin(_convert(item, each) for item, each in zip(items, kinds, strict=True))
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < 2**31:
        return kind(value)
    if kind in (bool, str) and type(value) is kind:
        return value
    raise ValueError(value)


def _describe(kind: Any) -> str:
    origin, options = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return " or ".join(map(_describe, options))
    if origin:
        count = "values" if origin is list or ... in options else f"{len(options)} values"
        return f"{count} joined by commas, each {_describe(options[0])}"
    return _NOUNS[kind] + (" that is not negative" if kind in (int, float) else "")
