"""From the typed fields of a dataclass to a command line, and from a command line to a layer of flags.

A `flag` is typed as --name. A `setting` has no flag of its own, and is changed by --set name=value.
"""

import argparse
import inspect
from collections.abc import Callable
from dataclasses import field, fields
from typing import Any, Literal, NoReturn, get_args, get_origin

from models.runtime.config import Layer, SettingError, convert_field, field_types, merge, nested
from models.runtime.console import InputError, require


def flag(
    default: Any,
    help: str,
    *aliases: str,
    replaces: tuple[str, ...] = (),
    saved: bool = True,
    bare: Any = None,
) -> Any:
    """Giving this flag resets those that it `replaces`. One that is not `saved` describes only one launch.

    `bare` is its value when it is typed without one.
    """
    metadata = {"help": help, "aliases": aliases, "replaces": replaces, "saved": saved, "bare": bare}
    return field(default_factory=lambda: default, metadata=metadata | {"default": default})


def setting(default: Any) -> Any:
    return field(default=default, metadata={"default": default, "replaces": (), "saved": True})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Returns only what was typed, and reports a mistake without the usage text."""

    def __init__(self, description: str | None, cls: Any = None, tiny_flags: Layer | None = None) -> None:
        """Each flag of the dataclass `cls` is added. --help gives `tiny_flags` as examples of a preset's."""
        super().__init__(
            usage="%(prog)s [flags]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.cls = cls
        specs = {spec.name: spec for spec in fields(cls) if "help" in spec.metadata} if cls else {}
        for owner in cls.__mro__ if cls else ():
            group = self.add_argument_group((owner.__doc__ or "").partition("\n")[0])
            for name in inspect.get_annotations(owner):
                if spec := specs.pop(name, None):
                    _add_flag(
                        group.add_argument, name, field_types(cls)[name], spec.metadata, tiny_flags or {}
                    )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (--help lists the flags)")

    def typed(self, words: list[str] | None = None) -> Layer:
        """The flags on the command line, as a layer."""
        return checked(self.cls, vars(self.parse_args(words)))


def _add_flag(add: Callable[..., Any], name: str, kind: Any, metadata: Any, tiny_flags: Layer) -> None:
    kinds = [kind, *get_args(kind)]  # with the X of `X | None`
    options: Layer = {}
    if bool in kinds:
        options["action"] = argparse.BooleanOptionalAction
    elif name == "set" or get_origin(kind) is tuple:
        options |= {"nargs": "+", "action": "extend"}
    elif metadata["bare"]:
        options |= {"nargs": "?", "const": metadata["bare"]}
    elif choices := [get_args(each) for each in kinds if get_origin(each) is Literal]:
        options["metavar"] = "{" + ",".join(choices[0]) + "}"
    text = metadata["help"]
    if "(default: " not in text and "(required)" not in text:
        origin = "the preset's; tiny: " if name in tiny_flags else ""
        text += f" (default: {origin}{as_typed(tiny_flags.get(name, metadata['default']))})"
    add(flag_name(name), *metadata["aliases"], dest=name, help=text.replace("%", "%%"), **options)


def as_typed(value: Any) -> str:
    """A flag's value as a person would write it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict):
        value = [f"{key}={as_typed(item)}" for key, item in value.items()]
    if isinstance(value, (tuple, list)):
        is_size = len(value) == 2 and all(isinstance(item, int) for item in value)
        value = ("x" if is_size else " ").join(map(str, value))
    return "none" if value in (None, "") else str(value)


def checked(cls: Any, layer: Layer) -> Layer:
    """A layer with each flag converted to its type. Those keys of --set that name a `setting` move there."""
    specs = {spec.name: spec for spec in fields(cls)}
    flags = dict(layer)
    try:
        for name in layer.keys() & specs.keys():
            if "help" in specs[name].metadata:
                flags[name] = convert_field(flag_name(name), field_types(cls)[name], layer[name])
    except SettingError as error:
        raise InputError(str(error)) from None
    for key, value in flags.get("set", {}).items():
        if spec := specs.get(key.partition(".")[0]):
            require("help" not in spec.metadata, f"--set {key[:80]}: {flag_name(spec.name)} decides this")
            flags = merge(flags, nested({key: value}))
            flags["set"] = {other: text for other, text in flags["set"].items() if other != key}
    return flags


def merge_flags(cls: Any, *layers: Layer) -> Layer:
    """`merge`, in which a flag also resets those of earlier layers that it replaces."""
    specs = {spec.name: spec.metadata for spec in fields(cls)}
    merged: Layer = {}
    for layer in layers:
        given = [name for name, value in layer.items() if value is not None and name in specs]
        replaced = {other for name in given for other in specs[name]["replaces"] if other in specs}
        merged = merge(merged, {name: specs[name]["default"] for name in replaced}, layer)
    return merged
