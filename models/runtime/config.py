"""Typed settings. Layers of plain values are merged, the later one winning, and then typed and checked once.

A `Config` is a frozen dataclass that converts each field to its annotated type, whether the value came from a
flag, from --set, from a stored file or from Python. `plain` is the way back.
"""

import difflib
import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from models.runtime.console import InputError, require

MAX_SIDE = 16384
MAX_FRAMES = 100_000
_HUGE = 2**32 - 1
Layer = dict[str, Any]


class SettingError(InputError):
    """A bad value. Each section that it passes on its way up puts its own name before `key`."""

    def __init__(self, reason: str, key: str = "") -> None:
        super().__init__(f"{key}: {reason}" if key else reason)
        self.reason = reason
        self.key = key


def bad_value(value: object, expected: str) -> SettingError:
    return SettingError(f"{repr(value)[:80]} is not {expected}")


def number(kind: type, low: float, high: float = _HUGE) -> Callable[[Any], Any]:
    """A converter to an int or a float from `low` to `high`."""

    def convert_number(value: Any) -> Any:
        try:
            result = kind(str(value))  # through text, so that neither 2.5 nor True passes for an int
        except ValueError:
            result = math.nan
        if low <= result <= high:
            return result
        noun = "a whole number" if kind is int else "a number"
        shows_high = high < _HUGE or result > high
        raise bad_value(
            value, f"{noun} from {low:g} to {high:,}" if shows_high else f"{noun} of {low:g} or more"
        )

    return convert_number


def convert_size(value: Any) -> tuple[int, int]:
    """(H, W) from a pair, from HxW, or from one number for a square."""
    text = "x".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value)
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[xX×]\s*([0-9]{1,9}))?\s*", text)
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise bad_value(value, f"N or HxW, such as 32 or 32x48, of 1 to {MAX_SIDE:,} pixels")
    return height, width


# The second part of each type converts and checks a value.
Count = Annotated[int, number(int, 0)]
Positive = Annotated[int, number(int, 1)]
Depth = Annotated[int, number(int, 1, 1000)]
Width = Annotated[int, number(int, 1, 65536)]
Frames = Annotated[int, number(int, 1, MAX_FRAMES)]
SamplingSteps = Annotated[int, number(int, 1, 10_000)]
Amount = Annotated[float, number(float, 0, 1e38)]
Factor = Annotated[float, number(float, 1e-30)]  # above 0
Fraction = Annotated[float, number(float, 0, 1)]
Rate = Annotated[float, number(float, 0.01, 1000)]
Ratio = Annotated[float, number(float, 0.01, 100)]
Size = Annotated[tuple[int, int], convert_size]  # height and width in pixels
Shape = tuple[int, int, int]  # frames, height and width in pixels
Name = Annotated[str, str]  # of weights: a path, a hub name or a keyword


def convert(kind: Any, value: Any) -> Any:
    """Text, or plain stored data, as this type."""
    origin, options = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return options[1](value)
    if origin in (Union, UnionType) and NoneType in options:
        says_none = isinstance(value, str) and value.lower() in ("none", "null")
        if value is None or (says_none and options[0] is not str):  # free text stays text
            return None
        return convert(options[0], value)
    if origin in (Union, UnionType):  # of sections, among which the owner has chosen
        return value
    if origin is Literal:
        if value not in options:
            raise bad_value(value, " or ".join(map(str, options)))
        return value
    if origin is tuple:
        return _convert_tuple(options, value)
    if isinstance(kind, type) and issubclass(kind, Config):
        return kind.of(value)
    if kind in (int, float):
        return number(kind, -_HUGE)(value)
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise bad_value(value, "True or False")
        return str(value).lower() == "true"
    if kind in (str, Path) and not isinstance(value, (str, Path)):
        raise bad_value(value, "text")
    return kind(value) if kind in (str, Path) else value


def _convert_tuple(kinds: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    items = value
    if not isinstance(value, (tuple, list)):
        items = [item.strip("'\" ") for item in str(value).strip("()[]").split(",") if item.strip()]
    if ... not in kinds and len(items) != len(kinds):
        raise bad_value(value, f"{len(kinds)} values joined by commas")
    return tuple(convert(kinds[0], item) for item in items)


def field_types(cls: Any) -> dict[str, Any]:
    return {spec.name: spec.type for spec in fields(cls)}


def convert_field(name: str, kind: Any, value: Any) -> Any:
    try:
        return convert(kind, value)
    except SettingError as error:
        raise SettingError(error.reason, f"{name}.{error.key}".rstrip(".")) from None


def _no_such_setting(key: str, names: Iterable[str]) -> str:
    [nearest] = difflib.get_close_matches(key[:80], list(names), n=1, cutoff=0)
    return f"no such setting. The nearest is {nearest}"


C = TypeVar("C", bound="Config")


@dataclass(frozen=True)
class Config:
    """A subclass checks what concerns several fields in a __post_init__ of its own, after calling this one."""

    def __post_init__(self) -> None:
        for name, kind in field_types(type(self)).items():
            self.convert_field(name, kind)

    def convert_field(self, name: str, kind: Any) -> None:
        object.__setattr__(self, name, convert_field(name, kind, getattr(self, name)))

    @classmethod
    def of(cls: type[C], values: Any) -> C:
        """Like cls(**values), but a mistyped key is the user's mistake."""
        if isinstance(values, cls):
            return values
        names = list(field_types(cls))
        if not isinstance(values, dict):
            raise bad_value(values, f"a section: name one of its settings, such as {names[0]}")
        for key in map(str, values.keys() - set(names)):
            raise SettingError(_no_such_setting(key, names), key[:80])
        return cls(**values)


def plain(value: Any) -> Any:
    """A value as JSON and torch's weights_only loader take it. All sequences become tuples."""
    if isinstance(value, Config):
        return {spec.name: plain(getattr(value, spec.name)) for spec in fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(map(plain, value))
    return str(value) if isinstance(value, Path) else value


def merge(*layers: Layer) -> Layer:
    """The later layer wins, key by key, at any depth."""
    merged: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            are_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if are_sections else value
    return merged


def without_none(layer: Layer) -> Layer:
    """The values of flags that were given."""
    return {key: value for key, value in layer.items() if value is not None}


def nested(dotted: Layer) -> Layer:
    """{"model.depth": 3} -> {"model": {"depth": 3}}."""
    layers = []
    for name, value in dotted.items():
        for key in reversed(name.split(".", 3)):
            value = {key: value}
        layers.append(value)
    return merge(*layers)


def flattened(layer: Layer, prefix: str = "") -> Layer:
    """The inverse of `nested`."""
    dotted: Layer = {}
    for key, value in layer.items():
        dotted |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return dotted


def convert_assignments(texts: Iterable[str] | Layer) -> dict[str, str]:
    """--set's words: ["model.depth=3"] -> {"model.depth": "3"}."""
    if isinstance(texts, dict):
        return texts
    assignments = {}
    for text in texts:
        key, has_value, value = text.partition("=")
        if not has_value:
            raise bad_value(text, "KEY=VALUE, as in model.depth=3")
        assignments[key.strip()] = value.strip().strip("'\"")
    return assignments


def _is_storable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_storable, value))
    return type(value) in (NoneType, bool, int, float, str)


def fork_keywords(network: type | None) -> dict[str, inspect.Parameter]:
    """The parameters of a fork's class whose defaults a checkpoint can hold, unlike a layer's class."""
    parameters = inspect.signature(network, eval_str=True).parameters if network else {}
    return {name: each for name, each in parameters.items() if _is_storable(each.default)}


M = TypeVar("M", bound="ModelConfig")


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Config):
    """All that builds a task's model, and what model.pt stores as its "config". Its paths are --set's keys."""

    preset: str
    network: str | None = None  # a fork's class, as "mine:Mine". It is shown, and never imported
    fork: Layer = field(default_factory=dict)  # the keywords that this class takes after the config

    # Stored weights fix these sections, but for the settings that only say how to train them.
    fixed_by_weights: ClassVar[tuple[str, ...]] = ("model",)
    free_of_weights: ClassVar[tuple[str, ...]] = ()

    def deciders(self) -> dict[str, str]:
        """The keys and sections that --set cannot change, and what does."""
        return {"preset": "--preset", "network": "the script's NETWORK"}

    def decider(self, key: str) -> str | None:
        deciders = self.deciders()
        return deciders.get(key) or deciders.get(key.partition(".")[0])

    def settings(self) -> Layer:
        """What --set can change, by dotted key."""
        return {key: value for key, value in flattened(plain(self)).items() if not self.decider(key)}

    def changed(self: M, layer: Layer) -> M:
        return self.of(merge(plain(self), layer))

    @classmethod
    def merged(
        cls: type[M],
        preset: Layer,
        start: Layer | None,
        flags: Layer,
        assignments: dict[str, str],
        network: type | None = None,
    ) -> M:
        """(The config of the weights to start from, else the preset's) < flags < --set."""
        keywords = fork_keywords(network)
        defaults = {"fork": {name: keyword.default for name, keyword in keywords.items()}}
        base = merge(defaults, start["config"] if start else preset, flags, {"preset": preset["preset"]})
        before = cls.of(base)
        old_settings = before.settings()
        for key in assignments.keys() - old_settings.keys():
            require(not before.decider(key), f"--set {key[:80]}: {before.decider(key)} decides this")
            raise InputError(
                f"--set {key[:80]}: {_no_such_setting(key, old_settings)}; --dry-run lists all"
            )
        try:
            changes = nested(assignments)
            for name in keywords.keys() & changes.get("fork", {}).keys():
                kind, default = keywords[name].annotation, keywords[name].default
                kind = type(default) if kind is inspect.Parameter.empty else kind
                changes["fork"][name] = convert_field(f"fork.{name}", kind, changes["fork"][name])
            config = cls.of(merge(base, changes))
        except InputError as error:
            raise InputError(f"--set {error}") from None
        for key, value in config.settings().items():
            is_fixed = key.partition(".")[0] in cls.fixed_by_weights and key not in cls.free_of_weights
            is_fixed |= key in flattened(keywords, "fork.") and bool(start and start.get("resumed"))
            if start and is_fixed and value != old_settings[key]:
                raise InputError(
                    f"--set {key}={value} would make another model of the stored weights, "
                    f"which have {old_settings[key]}"
                )
        return config
