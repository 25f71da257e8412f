"""Types for command-line values, each with a message that says what it accepts."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from data.resolutions import FRAME_NAMES
from models.messages import InputError

MAX_SIDE = 16384
MAX_FRAMES = 100_000


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(usage="%(prog)s [flags]", description=description, formatter_class=Help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (--help lists the flags)")

    def typed(self, *names: str) -> bool:
        """Whether the command line has any of these spellings."""
        return any(word.partition("=")[0] in names for word in sys.argv[1:])


class Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        plain = action.default in (None, argparse.SUPPRESS) or action.nargs == 0
        return (action.help or "") + ("" if plain else " (default: %(default)s)")


def number(kind: type, low: float, high: float = 2**32 - 1) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            limits = f"of {low:g} or more" if high >= 2**32 - 1 and not value > high else f"from {low:g} to {high:,}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {limits}")
        return value

    return parse


positive = number(int, 1)
count = number(int, 0)
amount = number(float, 0, 1e38)
fraction = number(float, 0, 1)
rate = number(float, 0.01, 1000)


def length(text: str) -> int:
    """Frames, or one of Open-Sora's names for a length, such as 2s."""
    return FRAME_NAMES.get(text.lower()) or number(int, 1, MAX_FRAMES)(text)


def size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[xX×]\s*([0-9]{1,9}))?\s*", text)
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise argparse.ArgumentTypeError(f"{text!r} is not N or HxW, such as 32 or 32x48, of 1 to {MAX_SIDE:,} pixels")
    return height, width


def as_json(flags: dict[str, Any]) -> dict[str, Any]:
    """Flag values as they are saved and shown: paths and sizes become text."""
    plain = (bool, int, float, str, type(None))
    sizes = {key: "x".join(map(str, value)) for key, value in flags.items() if isinstance(value, tuple)}
    lists = {key: " ".join(map(str, value)) for key, value in flags.items() if isinstance(value, list)}
    return {key: value if isinstance(value, plain) else str(value) for key, value in flags.items()} | sizes | lists
