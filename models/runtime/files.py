"""Writing files so that a kill or a full disk loses nothing that was there."""

import os
import threading
import uuid
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from models.runtime.console import InputError


@contextmanager
def background_fsync(descriptor: int) -> Iterator[None]:
    """Flush a large file while it is being written, so that the final fsync is short."""
    done = threading.Event()

    def flush() -> None:
        while not done.wait(0.1):
            os.fsync(descriptor)

    with ThreadPoolExecutor(1) as background:
        flushed = background.submit(flush)
        try:
            yield
        finally:
            done.set()
        flushed.result()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which then becomes `path`. After any failure, `path` is as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # other processes may be writing the same file
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: object) -> None:
    """Write a string as text, bytes as they are, and anything else with torch.save."""
    try:
        with path.open("wb") as file, background_fsync(file.fileno()):
            if isinstance(content, (str, bytes)):
                file.write(content.encode() if isinstance(content, str) else content)
            else:
                torch.save(content, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError.
        path.unlink(missing_ok=True)
        reason = getattr(error.__context__, "strerror", None) or getattr(error, "strerror", error)
        raise InputError(f"cannot write {path}: {reason}. What was saved earlier is untouched") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file if it cannot be written, for the error of a full disk does not."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def replace_text(path: Path, text: str) -> None:
    with writing(path), replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


def is_intact(path: Path) -> bool:
    """Whether a file of torch.save's exists and passes its zip checksums, which torch.load does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged zip header can raise anything.
        return False


def fsync_paths(*paths: Path) -> None:
    """Return only when these files or folders would survive a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
