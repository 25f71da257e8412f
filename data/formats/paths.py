"""Finding files by the names that people give them, and telling media from other files."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from data.formats.media import MEDIA_SUFFIXES, media_kind
from data.formats.tables import TABLE_SUFFIXES

SIDECAR_SUFFIXES = (".txt", ".caption")
URL = re.compile(r"[a-z][a-z0-9+]+://", re.I)
MEDIA_NAME = rf"\.({'|'.join(suffix[1:] for suffix in sorted(MEDIA_SUFFIXES))})\b"
_HIDDEN_FOLDERS = (".", "__MACOSX", "@eaDir")  # name prefixes; macOS and Synology keep metadata in these


def fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@functools.cache  # unbounded, or a shuffled manifest would list a folder again for each missing file
def names_by_folded_case(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else []:
        names.setdefault(fold_case(name), []).append(name)
    return names


def find_path(path: Path) -> Path:
    """The file that Windows or macOS would open for this path, ignoring letter case and Unicode form."""
    if os.path.exists(path) or len(path.parts) > 100 or path.parent == path:
        return path
    folder = find_path(path.parent)
    matches = names_by_folded_case(folder).get(fold_case(path.name), [])
    return folder / matches[0] if len(matches) == 1 else path


def walk_folders(top: Path, errors: list[OSError]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `top` once, with its files' names, in sorted order. Unreadable ones go to `errors`.

    Hidden files and folders are left out, and so are run folders, whose previews are not training data.
    """
    visited: set[str] = set()
    for dirpath, subfolders, files in os.walk(top, onerror=errors.append, followlinks=True):
        real_path = os.path.realpath(dirpath)
        is_run_dir = Path(dirpath) != top and "run.lock" in files
        if real_path in visited or is_run_dir:  # symbolic links may form a loop
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(_HIDDEN_FOLDERS))
        yield Path(dirpath), sorted(name for name in files if name[0] != ".")


def suffix_of(name: str | Path) -> str:
    return os.path.splitext(name)[1].lower()


def is_media(path: Path) -> bool:
    """Judged by the suffix if it is a known one, and otherwise by the content. A folder may hold frames."""
    if suffix_of(path) in MEDIA_SUFFIXES:
        return True
    if suffix_of(path) in (*SIDECAR_SUFFIXES, *TABLE_SUFFIXES):
        return False
    return os.path.exists(path) and os.access(path, os.R_OK) and media_kind(path) is not None


def mentions(path: Path, pattern: str) -> bool:
    """Search the start of a file that cannot be parsed. Without its NULs, UTF-16 reads as ASCII."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return bool(re.search(pattern.encode(), file.read(1 << 16).replace(b"\0", b""), re.I))


def is_file_name(cell: Any) -> bool:
    return isinstance(cell, str) and suffix_of(cell.strip()) in MEDIA_SUFFIXES and not URL.match(cell)


def first_existing(folder: Path, names: dict[str, str], wanted: Iterable[str]) -> Path | None:
    """The first `wanted` file that the folder has. `names` maps its case-folded names to the real ones."""
    return next((folder / names[name] for name in wanted if name in names), None)


def text_files(folder: str | Path) -> dict[str, str]:
    """The folder's possible sidecars and lists, by their case-folded names."""
    names = os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
    return {fold_case(name): name for name in sorted(names) if suffix_of(name) in SIDECAR_SUFFIXES}
