"""Console output: printing and progress bars on rank 0, and user errors reported without a traceback."""

import importlib
import io
import os
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, TextIO

import torch
from tqdm import tqdm

at_exit = ExitStack()  # unwound when `short_errors` ends, before any error is printed

# Outside torch's own device allocator, a failed allocation is a plain RuntimeError, known only by its text.
_FAILED_ALLOCATION = re.compile(
    "can't allocate memory|std::bad_alloc"  # the CPU
    "|out of memory"  # the CUDA driver, Ascend and MPS
    "|_ALLOC_FAILED|_ALLOCATION_FAILED"  # cuBLAS and cuDNN
)
# torch passes over each convolution kernel whose workspace does not fit, and then says that it found none.
_NO_CUDNN_KERNEL = re.compile("unable to find an engine|Unable to find a valid cuDNN algorithm")


class InputError(ValueError):
    """A mistake that the user can fix. The message names the flag or file, and what would be accepted."""


class MissingExtraError(InputError):
    """An optional package is not installed. Unlike a damaged file, this is never a reason to skip data."""


class DivergedError(InputError):
    def __init__(self, skipped: int) -> None:
        """`skipped` counts the steps whose gradient was not finite. With 0, it is the loss that was not."""
        cause = f"{skipped} steps in a row had a gradient" if skipped else "the weights now give a loss"
        super().__init__(
            f"{cause} that is not finite. The checkpoints are as they were: "
            "try a lower --lr or another --precision"
        )


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def printable(text: str) -> str:
    """Escape control characters, so that a file name or caption cannot control the terminal."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def print0(text: str) -> None:
    """Print on rank 0, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(text))


def progress_bar(
    label: str, total: int | None = None, initial: int = 0, unit: str = "it", delay: float = 0
) -> tqdm:
    """A progress bar on rank 0. In a log file it is redrawn twice a minute."""
    bar = tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        delay=delay,
        disable=os.environ.get("RANK", "0") != "0",
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        dynamic_ncols=True,
    )
    at_exit.callback(bar.close)  # so that an error starts on a line of its own
    return bar


def list_some(names: Iterable[object], shown: int = 5) -> str:
    """The first few names, and how many more there are."""
    names = [str(name) for name in names]
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to install it and that `purpose` needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = {"yaml": "PyYAML"}.get(module, module.partition(".")[0])
        message = f"{purpose} needs the '{extra}' extra: pip install {package} ({error})"
        raise MissingExtraError(message) from None


@contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Wrap work that training can go on without, so that its failure costs no steps. Any rank may warn."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        if not isinstance(error, InputError):
            cause = f"{type(error).__name__}: {cause}"
        tqdm.write(printable(f"warning: {what} failed, and training goes on without it: {cause}"))


class _LossyOutput(io.FileIO):
    """Drops what cannot be written, because a closed pipe or terminal must not end a run."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def _lossy(stream: TextIO) -> TextIO:
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__):
        return stream  # it is closed, or a caller has redirected it
    stream.flush()
    output = io.BufferedWriter(_LossyOutput(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(output, stream.encoding, errors="backslashreplace", line_buffering=True)


@contextmanager
def short_errors(out_of_memory_advice: str) -> Iterator[None]:
    """Wrap a script's main function. A user's mistake ends it with a message, and a bug with a traceback."""
    sys.stdout = _lossy(sys.stdout)
    sys.stderr = _lossy(sys.stderr)
    try:
        with at_exit:
            yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        message = ""
        cause = str(error).strip().partition("\n")[0]
        if is_out_of_memory(error):
            message = f"out of memory. {out_of_memory_advice}"
            if _NO_CUDNN_KERNEL.search(cause):
                message = f"{cause}, which usually means {message}"
        elif "Gloo connectFullMesh failed" in cause:
            message = (
                "the ranks cannot connect over gloo, as when a host name resolves to loopback. "
                "On every node, set GLOO_SOCKET_IFNAME to the interface that reaches the others, "
                f"such as eth0\n{cause}"
            )
        elif isinstance(error, InputError) or getattr(error, "strerror", None):  # OSErrors have a strerror.
            message = str(error)
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
        reports_first = message and os.environ.get("LOCAL_RANK") == "0"
        if world_size > 1 and not reports_first:
            # torchrun kills all ranks once one has exited. A rank that waits here therefore prints only if
            # the failure is its own. It neither repeats rank 0's message nor reports its lost connection.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(5)
        if not message:
            raise
        sys.exit(f"error: {printable(message)}")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    text = str(error) if isinstance(error, RuntimeError) else ""
    return bool(_FAILED_ALLOCATION.search(text) or _NO_CUDNN_KERNEL.search(text))
