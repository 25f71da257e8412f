"""The outputs of sample.py: each sample's file, and its line in samples.jsonl, which says how it was made."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import torch.distributed as dist

from data.formats.parsers import read_jsonl
from data.formats.writer import ClipWriter, clip_name, clip_path
from models.runtime.console import list_some, pluralize, print0

RECORDS = "samples.jsonl"


def sample_paths(out: Path, captions: list[str], frames: int, format: str | None) -> list[Path]:
    """The file of each sample, after naming those that will be replaced. Every rank calls this."""
    paths = [clip_path(out, clip_name(index, text), frames, format) for index, text in enumerate(captions)]
    if dist.get_rank() == 0 and (names := [path.name for path in paths if path.exists()]):
        print0(f"replacing {pluralize(len(names), 'earlier sample')} in {out}: {list_some(names, 3)}")
    dist.barrier()  # no rank writes before rank 0 has looked
    return paths


@contextmanager
def _open_records(out: Path) -> Iterator[TextIO]:
    """For appending, one process at a time, because other ranks and launches write to the same file."""
    with (out / RECORDS).open("a") as file:
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


@contextmanager
def open_sample(path: Path, fps: float, record: dict[str, Any]) -> Iterator[ClipWriter]:
    """A writer whose file is recorded as soon as it is in place, so that a later failure loses no line."""
    with ClipWriter(path, fps) as writer:
        yield writer
    with _open_records(path.parent) as file:
        file.write(json.dumps({"file": path.name} | record, default=str) + "\n")


def tidy_records(out: Path) -> None:
    """Keep the newest line of each file that still exists, in the order of their names."""
    if not (out / RECORDS).exists():
        return
    with _open_records(out) as file:
        newest = {record["file"]: record for record in read_jsonl(out / RECORDS) if "file" in record}
        lines = [json.dumps(newest[name]) + "\n" for name in sorted(newest) if (out / name).exists()]
        file.truncate(0)
        file.writelines(lines)
