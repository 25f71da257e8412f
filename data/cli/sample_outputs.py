"""The outputs of sample.py: each sample's file, and its line in samples.jsonl, which says how it was made."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from data.clips import file_stamp
from data.formats.parsers import read_jsonl
from data.formats.writer import ClipWriter, clip_name, clip_path, numbered
from models.runtime.console import InputError, at_exit, list_some, print0
from models.runtime.distributed import on_rank_zero
from models.runtime.files import writing

RECORDS = "samples.jsonl"
Record = dict[str, Any]


def stamps(*inputs: Path) -> Record:
    """The part of a record that changes when one of the sample's input files does."""
    return {"stamps": [file_stamp(path) for path in inputs]} if inputs else {}


def claim_paths(
    out: Path, names: list[str], records: list[Record], frames: int, format: str | None
) -> list[Path]:
    """The path of each sample. A file is replaced only if it is as an identical request left it.

    Every rank calls this.
    """
    return on_rank_zero(lambda: _claim_paths(out, names, records, frames, format))


def _claim_paths(
    out: Path, names: list[str], records: list[Record], frames: int, format: str | None
) -> list[Path]:
    out.mkdir(parents=True, exist_ok=True)
    paths = []
    with _open_records(out):
        earlier = list(read_jsonl(out / RECORDS))
        if not all("file" in record and "checkpoint" in record for record in earlier):
            raise InputError(f"{out / RECORDS} was not written by sample.py: give another --out")
        at_exit.callback(_tidy_records, out)  # also after a failure, which may have replaced some files
        earlier_lines = {json.dumps(record) for record in earlier}
        for index, (name, record) in enumerate(zip(names, records, strict=True)):
            for stem in numbered(clip_name(index, name)):
                path = clip_path(out, stem, frames, format)
                claim = out / f".{path.name}.claim"  # keeps the name from a launch that runs meanwhile
                is_free = not path.exists() or _line(path, record) in earlier_lines
                if is_free and not claim.exists():
                    break
            claim.touch()
            at_exit.callback(claim.unlink, missing_ok=True)
            paths.append(path)
    print0(f"writing {list_some([path.name for path in paths], 3)}")
    return paths


def _line(path: Path, record: Record) -> str:
    return json.dumps({"file": path.name} | record | {"file_stamp": file_stamp(path)}, default=str)


@contextmanager
def _open_records(out: Path) -> Iterator[TextIO]:
    """For appending, one process at a time, because other ranks and launches write to the same file."""
    with writing(out / RECORDS), (out / RECORDS).open("a") as file:
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


@contextmanager
def open_sample(path: Path, fps: float, record: Record) -> Iterator[ClipWriter]:
    """A writer whose file is recorded as soon as it is in place, so that a later failure loses no line."""
    with writing(path), ClipWriter(path, fps) as writer:
        yield writer
    with _open_records(path.parent) as file:
        file.write(_line(path, record) + "\n")


def _tidy_records(out: Path) -> None:
    """Keep the newest line of each file that still exists, in the order of their names."""
    if not (out / RECORDS).exists():
        return
    with _open_records(out) as file:
        newest = {record["file"]: record for record in read_jsonl(out / RECORDS)}
        lines = [json.dumps(newest[name]) + "\n" for name in sorted(newest) if (out / name).exists()]
        file.truncate(0)
        file.writelines(lines)
