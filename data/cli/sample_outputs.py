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
from models.runtime.console import InputError, at_exit, list_some, pluralize, print0

RECORDS = "samples.jsonl"


def prepare_outputs(out: Path, names: list[str], frames: int, format: str | None) -> list[Path]:
    """The path of each sample, after naming them and those that they replace. Every rank calls this."""
    paths = [clip_path(out, clip_name(index, name), frames, format) for index, name in enumerate(names)]
    if dist.get_rank() == 0:
        if not all("file" in record and "checkpoint" in record for record in read_jsonl(out / RECORDS)):
            raise InputError(f"{out / RECORDS} was not written by sample.py: give another --out")
        if old := [path.name for path in paths if path.exists()]:
            print0(f"replacing {pluralize(len(old), 'earlier sample')} in {out}: {list_some(old, 3)}")
        print0(f"writing {list_some([path.name for path in paths], 3)}")
        at_exit.callback(_tidy_records, out)  # also after a failure, which may have replaced some files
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


def _tidy_records(out: Path) -> None:
    """Keep the newest line of each file that still exists, in the order of their names."""
    if not (out / RECORDS).exists():
        return
    with _open_records(out) as file:
        newest = {record["file"]: record for record in read_jsonl(out / RECORDS)}
        lines = [json.dumps(newest[name]) + "\n" for name in sorted(newest) if (out / name).exists()]
        file.truncate(0)
        file.writelines(lines)
