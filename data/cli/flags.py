"""Command-line flags: the argument parser, and value types that say what they accept."""

import argparse
import math
import os
import re
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from data.buckets import FRAME_NAMES, MAX_FRAMES, MAX_SIDE
from models.runtime.console import InputError, print0

_SCHEDULE = ("steps", "epochs", "lr", "warmup_steps", "decay_steps")
_UINT32_MAX = 2**32 - 1


class Parser(argparse.ArgumentParser):
    """Reports a mistake without the usage text, and ends each line of --help with the flag's default."""

    def __init__(self, description: str | None, tiny_defaults: dict[str, Any] | None = None) -> None:
        """`tiny_defaults` are the tiny preset's flag values, which --help gives as examples."""
        super().__init__(usage="%(prog)s [flags]", description=description, allow_abbrev=False)
        self.formatter_class = partial(Help, tiny_defaults=as_json(tiny_defaults or {}))

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (--help lists the flags)")

    def typed(self, *names: str) -> bool:
        """Whether any of these flags was typed on the command line, as --flag or --flag=value."""
        return any(word.partition("=")[0] in names for word in sys.argv[1:])


class Help(argparse.RawDescriptionHelpFormatter):
    """Appends a flag's default to its help line, unless the line states one itself."""

    def __init__(self, *args: Any, tiny_defaults: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tiny_defaults = tiny_defaults or {}

    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        if "default:" in text or "(required)" in text or action.default == argparse.SUPPRESS:
            return text
        if action.dest in self.tiny_defaults:
            value = self.tiny_defaults[action.dest]
            if isinstance(value, bool):
                value = "on" if value else "off"
            return f"{text} (default: the preset's; tiny: {value})"
        if action.nargs == 0:
            return f"{text} (default: off)"
        default = "none" if action.default is None else "%(default)s"
        return f"{text} (default: {default})"


def fill_defaults(args: argparse.Namespace, defaults: dict[str, Any]) -> None:
    """Give these values to the flags that the script has and the command line left unset."""
    for name, value in defaults.items():
        if name in args and getattr(args, name) is None:
            setattr(args, name, value)


def fill_from_preset(args: argparse.Namespace, defaults: dict[str, Any]) -> None:
    """`fill_defaults`, and print the schedule. A run of the preset's own length decays over its last third."""
    if defaults.get("fps") and not args.fps:
        if args.frame_interval > 1:
            defaults = defaults | {"fps": None}
        else:
            print0(
                f"clips are read at {defaults['fps']:g} frames a second, this model's rate; "
                "--fps, or a --frame-interval above 1, changes that"
            )
    if args.steps or args.epochs:  # a run of a chosen length may be extended later, so it has no decay
        defaults = defaults | {"steps": None, "epochs": None, "decay_steps": 0}
    if "workers" in defaults:
        defaults = defaults | {"workers": min(defaults["workers"], os.cpu_count() or 1)}
    fill_defaults(args, {"decay_steps": (defaults.get("steps") or 0) // 3} | defaults)
    given = {name: value for name in _SCHEDULE if (value := vars(args).get(name)) is not None}
    print0("schedule: " + " ".join(f"--{name.replace('_', '-')} {value}" for name, value in given.items()))
    if args.steps and args.steps < given.get("warmup_steps", 0):
        print0("the run ends before its learning rate has risen: lower --warmup-steps for a short trial")


def find_preset(presets: dict[str, Any], name: str, init_ckpt: dict[str, Any] | None) -> dict[str, Any]:
    """The preset of this name. A line says what holds if the checkpoint has another, or an unknown one."""
    if name not in presets:
        print0(
            f"the checkpoint's preset {name} is unknown here: its model is kept, with tiny's flag defaults"
        )
        return presets["tiny"]
    if init_ckpt and name != init_ckpt["config"]["preset"]:
        print0(f"--preset {name} gives only the flag defaults: the network keeps the checkpoint's size")
    return presets[name]


def note_new_size(init_ckpt: dict[str, Any] | None, size: tuple[int, int]) -> None:
    """Say so if training goes on at another resolution than the checkpoint's."""
    old_size = init_ckpt["config"].get("sampling", {}).get("size") if init_ckpt else None
    if old_size and tuple(old_size) != size:
        old, new = (f"{height}x{width}" for height, width in (old_size, size))
        print0(f"this run trains at --size {new}, and the checkpoint's own size is {old}")


def number(kind: type, low: float, high: float = _UINT32_MAX) -> Callable[[str], Any]:
    """An argparse type for an int or a float in [low, high]."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if low <= value <= high:
            return value
        noun = "whole number" if kind is int else "number"
        # A huge upper limit is mentioned only to someone who exceeds it.
        show_high = high < _UINT32_MAX or value > high
        limits = f"from {low:g} to {high:,}" if show_high else f"of {low:g} or more"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {limits}")

    return parse


positive = number(int, 1)
count = number(int, 0)
amount = number(float, 0, 1e38)
fraction = number(float, 0, 1)
rate = number(float, 0.01, 1000)
workers = number(int, 0, 256)


def length(text: str) -> int:
    """A number of frames, or one of Open-Sora's names for a length, such as 2s."""
    return FRAME_NAMES.get(text.lower()) or number(int, 1, MAX_FRAMES)(text)


def size(text: str) -> tuple[int, int]:
    """(H, W) from HxW, or from one number for a square."""
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[xX×]\s*([0-9]{1,9}))?\s*", text)
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not N or HxW, such as 32 or 32x48, of 1 to {MAX_SIDE:,} pixels"
        )
    return height, width


def as_json(flags: dict[str, Any]) -> dict[str, Any]:
    """Flag values as they are saved and shown: paths, sizes and lists become text."""
    values = dict(flags)
    for name, value in flags.items():
        if isinstance(value, tuple):
            values[name] = "x".join(map(str, value))
        elif isinstance(value, list):
            values[name] = shlex.join(map(str, value))
        elif value is not None and not isinstance(value, (bool, int, float, str)):
            values[name] = str(value)
    return values
