"""WebDataset's tar shards, read in place: finding them, and grouping their members into samples."""

import glob
import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from data.formats.probe import UnreadableError
from models.runtime.console import InputError, require

MAX_SHARDS = 1_000_000  # in a pattern
_BRACES = re.compile(r"\{(?:([0-9]{1,9})\.\.([0-9]{1,9})|([^{}]*,[^{}]*))\}")  # {000..099} or {train,val}
_SKIPPED = re.compile(r"__[^/]*__($|/)|(.*/)?\.[^/]*$")  # WebDataset's metadata, and hidden files


@dataclass(frozen=True)
class Member:
    """A file inside a shard, with as much of Path's interface as the readers use."""

    shard: str
    name: str
    offset: int  # of its bytes in the shard
    size: int

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    def is_dir(self) -> bool:
        return False

    def is_file(self) -> bool:
        return os.path.isfile(self.shard)

    exists = is_file

    def stat(self) -> Any:
        """A member has changed if its shard has, or if it is at another place in it."""
        return SimpleNamespace(st_size=self.size, st_mtime_ns=os.stat(self.shard).st_mtime_ns + self.offset)

    @contextmanager
    def open(self, mode: str = "r", encoding: str | None = None) -> Iterator[Any]:
        info = tarfile.TarInfo()
        info.offset_data, info.size = self.offset, self.size
        with open(self.shard, "rb") as shard:
            content = tarfile.ExFileObject(SimpleNamespace(fileobj=shard), info)  # type: ignore[arg-type]
            yield content if mode == "rb" else TextIOWrapper(content, encoding)


File = Path | Member


def read_samples(shard: Path) -> list[dict[str, Member]]:
    """Each sample's members, by all that follows the first dot of their names, in lower case.

    Members that share the rest of their path are one sample. They need not be neighbours, as `tar` lists a folder
    in any order, so only a repeated name begins another sample.
    """
    samples: list[dict[str, Member]] = []
    latest: dict[tuple[str, str], dict[str, Member]] = {}
    try:
        with tarfile.open(shard, "r:") as tar:
            for info in tar:
                folder, _, name = info.name.rpartition("/")
                stem, _, extension = name.partition(".")
                if info.isreg() and extension and not _SKIPPED.match(info.name):
                    if (folder, stem) not in latest or extension.lower() in latest[folder, stem]:
                        samples.append({})
                        latest[folder, stem] = samples[-1]
                    member = Member(str(shard), info.name, info.offset_data, info.size)
                    latest[folder, stem][extension.lower()] = member
            # tarfile takes a missing or damaged header for the end, which is really a block of zeros.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
                return samples
    except OSError as error:
        raise UnreadableError(shard, f"cannot be read: {error.strerror}") from None
    except (tarfile.TarError, ValueError):
        if not samples:
            reason = "not a plain tar file: a compressed shard cannot be read in place, so decompress it"
            raise UnreadableError(shard, reason) from None
    raise UnreadableError(
        shard, f"cut off or damaged: the shard ends in sample {len(samples):,}; fetch it again"
    )


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[{].*\.tar$", str(path), re.I)) and not path.exists()


def expand_braces(pattern: str) -> list[str]:
    if not (match := _BRACES.search(pattern)):
        return [pattern]
    first, last, listed = match.groups()
    endings = expand_braces(pattern[match.end() :])
    choices = listed.split(",") if listed else range(int(first), int(last) + 1)
    require(
        len(choices) * len(endings) <= MAX_SHARDS, f"{pattern} is above the limit of {MAX_SHARDS:,} shards"
    )
    width = len(first) if first and first.startswith("0") else 0
    return [
        f"{pattern[: match.start()]}{str(choice).zfill(width)}{end}"
        for choice in choices
        for end in endings
    ]


def matching_shards(pattern: Path) -> list[Path]:
    """The files of a pattern with braces or wildcards. Each name that the braces spell out must match one."""
    top = next(folder for folder in pattern.parents if folder.is_dir())  # whose own name is only text
    shards = []
    for name in expand_braces(str(pattern.relative_to(top))):
        matches = sorted(glob.glob(name, root_dir=top, recursive=True))
        require(matches, f"{top / name}: no such shard")
        shards += matches
    require(shards, f"{pattern} names no shard")
    return [top / name for name in dict.fromkeys(shards)]


def has_shards(path: Path) -> bool:
    try:
        return is_pattern(path) and bool(matching_shards(path))
    except InputError:
        return False
