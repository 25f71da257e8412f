"""What the user reads: lines printed once for all ranks, and mistakes reported without a traceback."""

import importlib
import io
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from tqdm import tqdm


class InputError(ValueError):
    """A mistake that the user can mend. The message names the flag or file, and what would be accepted."""


def printable(text: str) -> str:
    """Escape control characters, so that a file name or caption cannot drive the terminal."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def print0(text: str) -> None:
    """Print on rank 0, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(text))


def progress_bar(
    label: str, total: int | None = None, initial: int = 0, unit: str = "it", delay: float = 0
) -> tqdm:
    """A progress bar on rank 0. In a log file it is redrawn twice a minute."""
    hidden = os.environ.get("RANK", "0") != "0"
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label, total=total, initial=initial, unit=unit, delay=delay, disable=hidden, smoothing=0.05,
        mininterval=interval, maxinterval=60, dynamic_ncols=True,
    )  # fmt: skip


def list_some(names: Iterable[object], shown: int = 5) -> str:
    """The first few names, and how many more there are."""
    names = [str(name) for name in names]
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class MissingExtraError(InputError):
    """An optional package is absent. Unlike a damaged file, that is never a reason to skip something."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = {"yaml": "PyYAML"}.get(module, module.partition(".")[0])
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra: pip install {package} ({error})"
        ) from None


@contextmanager
def short_errors(out_of_memory_advice: str) -> Iterator[None]:
    """Wrap a script's main function. Mistakes end it with a message, and bugs with their traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if is_out_of_memory(error):
            message = f"out of memory. {out_of_memory_advice}"
        else:
            message = (
                str(error) if isinstance(error, InputError) or getattr(error, "strerror", None) else ""
            )
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not (
            message and os.environ.get("LOCAL_RANK") == "0"
        ):
            # torchrun ends all ranks once one has left. A rank that waits a moment is therefore heard only if the
            # failure is its own, and neither repeats rank 0's message nor reports the connection it has lost.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(5)
        if not message:
            raise
        sys.exit(f"error: {printable(message)}")


def is_out_of_memory(error: BaseException) -> bool:
    """A failed allocation on the CPU is only a RuntimeError."""
    on_cpu = "can't allocate memory" in str(error) or "std::bad_alloc" in str(error)
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or on_cpu
