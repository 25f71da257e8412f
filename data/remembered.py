"""What a scan leaves in the run folder for later launches, so that they need not open the files again.

data.jsonl     has each file's probe, which holds until the file's size or time changes.
probes.jsonl   has those of a large dataset as they are found, so a scan that was killed goes on.
data.npz       has a large dataset's whole result, which holds until a listed folder, table or shard changes.
"""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data.clips import file_stamp, segment_key
from data.dataset import Index, Record
from data.formats.paths import find_path
from data.pool import Pool
from models.runtime.files import replacing


class Table(NamedTuple):
    """What training needs of a source's scan."""

    # int64 (N, 7), for each usable row: its offset in the index, its cut, T, H, W, and its name's hash.
    rows: np.ndarray
    fingerprint: str
    fps: float
    fits_in_memory: bool
    summary: str  # as it was printed
    scale: float = 1  # how many rows each stands for, in a dry run that checked a sample


class KnownProbes:
    """Earlier records by path and segment. Only their places are in memory."""

    def __init__(self, earlier: Path | None, trusted: bool) -> None:
        self.log = earlier and earlier.with_name("probes.jsonl")
        self.places: dict[int, tuple[Path, int]] = {}
        for path in (earlier, self.log):
            if trusted and path and path.exists():
                self._read(path)

    def _read(self, path: Path) -> None:
        offset = 0
        with path.open("rb") as file:
            for line in file:
                if b'"probe": {' in line:
                    with contextlib.suppress(ValueError):  # a kill has cut the line short
                        self.places[self._key(json.loads(line))] = (path, offset)
                offset += len(line)

    def _key(self, record: Record) -> int:
        return hash(record["path"] + segment_key(record))

    def get(self, record: Record) -> Record | None:
        if place := self.places.get(self._key(record)):
            path, offset = place
            return Index(path, path).record(offset)
        return None

    def append(self, records: list[Record]) -> None:
        if self.log and records:
            with self.log.open("a") as file:
                file.writelines("\n" + json.dumps(record | {"caption": ""}) for record in records)


def path_stamp(path: str) -> list[int]:
    return file_stamp(find_path(Path(path)))


def write_tables(index: Index, key: str, stamps: dict[str, list[int]], tables: list[Table]) -> None:
    """`key` is all that was asked of the scan, and `stamps` are those of all that it read."""
    if index.earlier:
        facts = [key, file_stamp(index.file), stamps, [table[1:] for table in tables]]
        with replacing(index.earlier.with_suffix(".npz")) as partial, partial.open("wb") as file:
            np.savez(file, *(table.rows for table in tables), facts=json.dumps(facts).encode())


def read_tables(index: Index, key: str, pool: Pool) -> list[Table] | None:
    """The result of the scan that wrote `index.earlier`, if nothing that it depends on has changed."""
    if not index.earlier:
        return None
    try:
        with np.load(index.earlier.with_suffix(".npz"), allow_pickle=False) as saved:
            old_key, index_stamp, stamps, facts = json.loads(saved["facts"].item())
            tables = [Table(saved[f"arr_{number}"], *each) for number, each in enumerate(facts)]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # it is only a short cut
        return None
    if old_key != key or index_stamp != file_stamp(index.earlier):
        return None
    return tables if list(pool.map(path_stamp, stamps)) == list(stamps.values()) else None
