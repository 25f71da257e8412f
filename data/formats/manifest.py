"""Which files a folder or manifest holds, and their captions: a table, two lists, sidecars or frame folders."""

import functools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from data.formats.images import numbered_frames
from data.formats.media import MEDIA_SUFFIXES, media_kind
from data.formats.parsers import (
    TABLE_SUFFIXES,
    NoHeaderError,
    column_name,
    iter_lines,
    read_table,
    read_text,
)
from models.runtime.console import InputError, list_some, print0

PATH_COLUMNS = (
    "path",
    "file_name",
    "video",
    "image",
    "video_path",
    "image_path",
    "file_path",
    "filepath",
    "filename",
    "file",
)
CAPTION_COLUMNS = ("text", "caption", "prompt", "cap", "captions", "description")
SIZE_COLUMNS = ("num_frames", "height", "width", "fps")
# Written by Open-Sora's and other data tools, and never captions.
OTHER_COLUMNS = set(
    "aspect_ratio resolution aes flow match text_len cmotion id relpath duration index".split()
)
KNOWN_COLUMNS = {*PATH_COLUMNS, *CAPTION_COLUMNS, *SIZE_COLUMNS, *OTHER_COLUMNS, ""}
MANIFESTS = {"videos2caption.json", *(f"metadata{suffix}" for suffix in TABLE_SUFFIXES)}
FILE_LISTS = ("videos.txt", "video.txt", "images.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")


class Row(NamedTuple):
    name: str  # as the manifest or folder has it, so that it stays the same when the set moves
    path: str
    caption: str
    stated: tuple[float | None, ...] = (None, None, None, None)  # frames, height, width, fps
    problem: str = ""
    columns: dict[str, Any] | None = None


@dataclass(frozen=True)
class Layout:
    root: Path | None = None  # what a manifest's paths are relative to, if not its own folder
    frame_folders: bool = False
    caption_column: str | None = None


def fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@functools.lru_cache(maxsize=64)
def names_by_folded_case(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else []:
        names.setdefault(fold_case(name), []).append(name)
    return names


def find_path(path: Path) -> Path:
    """The file that Windows or macOS would open under this name: they overlook letter case and Unicode form."""
    if os.path.exists(path) or len(path.parts) > 100 or path.parent == path:
        return path
    folder = find_path(path.parent)
    matches = names_by_folded_case(folder).get(fold_case(path.name), [])
    return folder / matches[0] if len(matches) == 1 else path


def as_text(value: Any) -> str:
    if isinstance(value, list):  # FastVideo and diffusion-pipe list a clip's captions
        return as_text(value[0]) if value else ""
    return "" if value is None or value != value else str(value).strip()


@functools.lru_cache(maxsize=4096)
def as_number(text: str, whole: bool) -> float | None:
    """None for what is not plainly a size, such as 24.000, which may be thousands. The file then gives it."""
    if whole and re.fullmatch(r"\s*[0-9]{1,3}[.,'\s][0-9]{3}\s*", text):
        text = "" if text.strip().endswith((".000", ",000")) else re.sub(r"\D", "", text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < 2**31 else None


def resolve(name: str, base: str) -> tuple[str, str]:
    """A name with forward slashes, and its absolute path."""
    if "\\" in name and not os.path.exists(os.path.join(base, name)):
        name = name.replace("\\", "/")
    return name, os.path.normpath(name if name.startswith("/") else f"{base}/{name}")


def find_columns(path: Path, names: Collection[str], chosen: str | None) -> tuple[list[str], str | None]:
    """The columns of files, and the column of captions."""
    captions = [name for name in ([column_name(chosen)] if chosen else CAPTION_COLUMNS) if name in names]
    others = [name for name in names if name not in KNOWN_COLUMNS]
    if not captions and (chosen or len(others) > 1):
        raise InputError(
            f"{path}: name the column of captions with --caption-column, one of {list_some(names, 12)}"
        )
    return [name for name in PATH_COLUMNS if name in names], next(iter(captions + others), None)


def table_rows(path: Path, layout: Layout) -> Iterator[Row]:
    base, names, announced = os.path.abspath(layout.root or path.parent), None, set()
    bare_names = path.name == "videos2caption.json"  # FastVideo leaves out the folder videos/
    for cells in read_table(path, PATH_COLUMNS, KNOWN_COLUMNS):
        if cells.keys() != names:  # the objects of a JSON file may differ
            names = cells.keys()
            files, column = find_columns(path, names, layout.caption_column)
            if column not in announced:
                announced.add(column)
                print0(
                    f"{path}: "
                    + (f"captions are in the column '{column}'" if column else "no column of captions")
                )
        name, caption = "", as_text(cells[column]) if column else ""
        for file in files:
            name = name or as_text(cells[file])
        if bare_names and os.path.isfile(f"{base}/videos/{name}"):
            name = f"videos/{name}"
        if name or caption:
            stated = [as_number(str(cells.get(size)), size != "fps") for size in SIZE_COLUMNS]
            yield Row(
                *resolve(name, base), caption, tuple(stated), "" if name else "its row names no file", cells
            )


def paired_list_rows(files: Path, captions: Path | None, layout: Layout) -> Iterator[Row]:
    """Paired by line. Blank lines are left out if only that makes the lists match."""
    names = [line.strip().strip('"') for line in iter_lines(files)]
    texts = [line.strip() for line in iter_lines(captions)] if captions else [""] * len(names)
    if sum(map(bool, names)) == sum(map(bool, texts)):
        names, texts = list(filter(None, names)), list(filter(None, texts))
    while names and not names[-1]:
        names.pop()
    if (
        len(texts) < len(names)
        or any(texts[len(names) :])
        or any(t and not n for n, t in zip(names, texts, strict=False))
    ):
        raise InputError(
            f"{files} lists {sum(map(bool, names))} files, but {captions} has {sum(map(bool, texts))} captions: "
            "they are paired line by line"
        )
    base = os.path.abspath(layout.root or files.parent)
    return (Row(*resolve(name, base), text) for name, text in zip(names, texts, strict=False) if name)


def first_existing(folder: Path, names: dict[str, str], wanted: tuple[str, ...]) -> Path | None:
    return next((folder / names[name] for name in wanted if name in names), None)


def is_manifest(path: Path) -> bool:
    try:
        return next(read_table(path, PATH_COLUMNS, KNOWN_COLUMNS), None) is not None
    except NoHeaderError as error:
        print0(f"not used as a manifest: {error}")
        return False


def folder_manifest_rows(
    folder: Path, names: dict[str, str], layout: Layout, top: bool
) -> Iterator[Row] | None:
    """The rows of a folder's own manifest, if it has one. In the top folder, a table of any name counts."""
    tables = [folder / name for key, name in names.items() if key in MANIFESTS]
    if top and not tables:
        tables = [
            folder / name
            for key, name in names.items()
            if key.endswith((".csv", ".tsv", ".jsonl", ".parquet"))
        ]
    tables = [table for table in tables if table.name == "videos2caption.json" or is_manifest(table)]
    if len(tables) > 1:
        raise InputError(
            f"{folder} has several manifests ({list_some(t.name for t in tables)}): give one of them as the data"
        )
    files, captions = (
        first_existing(folder, names, FILE_LISTS),
        first_existing(folder, names, CAPTION_LISTS),
    )
    return (
        table_rows(tables[0], layout)
        if tables
        else paired_list_rows(files, captions, layout)
        if files and captions
        else None
    )


def with_sidecar(path: Path, top: Path, sidecar: Path | None, caption: str = "") -> Row:
    name = path.relative_to(top).as_posix()
    try:
        return Row(name, str(path), read_text(sidecar).strip() if sidecar else caption)
    except (InputError, OSError) as error:
        return Row(name, str(path), "", problem=f"its caption cannot be read: {error}")


def folder_rows(top: Path, layout: Layout) -> Iterator[Row]:
    visited: set[str] = set()
    listed: dict[Path, set[str]] = {}  # the folders that have a manifest, and the files that it names
    sequences, unreadable = [], list[OSError]()
    for parent, children, files in os.walk(top, onerror=unreadable.append, followlinks=True):
        folder, real = Path(parent), os.path.realpath(parent)
        if real in visited or (
            folder != top and "run.lock" in files
        ):  # a loop of links, or a run's own previews
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX", "@eaDir")))
        files = sorted(name for name in files if name[0] != ".")
        names = {fold_case(name): name for name in files}

        owner = next((above for above in folder.parents if above in listed), None)
        if not owner and (rows := folder_manifest_rows(folder, names, layout, folder == top)):
            owner, listed[folder] = folder, set()
            for row in rows:
                listed[folder].add(fold_case(row.path))
                yield row._replace(name=os.path.normpath(folder.relative_to(top) / row.name))
        media = [name for name in files if is_media(folder / name)]
        if owner:
            for path in (folder / name for name in media):
                if listed[owner].isdisjoint((fold_case(str(path)), fold_case(parent))):
                    yield with_sidecar(path, top, None)._replace(
                        problem="the folder's manifest does not list it"
                    )
            continue

        frames = numbered_frames(media)
        if len(frames) > 1 and layout.frame_folders:
            beside = find_path(folder.with_name(folder.name + ".txt"))
            yield with_sidecar(
                folder, top, beside if beside.is_file() else first_existing(folder, names, CAPTION_LISTS)
            )
            media = sorted(set(media) - set(frames))
        elif len(frames) > 1 and fold_case(Path(frames[0]).stem + ".txt") not in names:
            sequences.append(folder)
        keyed = first_existing(folder, names, ("captions.json",))
        captions = (
            {fold_case(row.path): row.caption for row in table_rows(keyed, Layout())} if keyed else {}
        )
        for name in media:
            sidecar = first_existing(
                folder, names, (fold_case(Path(name).stem + ".txt"), fold_case(name + ".txt"))
            )
            yield with_sidecar(folder / name, top, sidecar, captions.get(fold_case(str(folder / name)), ""))
    for error in unreadable:
        yield Row(error.filename, error.filename, "", problem=f"cannot be read: {error.strerror}")
    if sequences:
        print0(
            f"read as stills, but --frame-folders would read each as one clip: {list_some(sequences, 3)}"
        )


def is_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in MEDIA_SUFFIXES or suffix in (".txt", *TABLE_SUFFIXES):
        return suffix in MEDIA_SUFFIXES
    return os.access(path, os.R_OK) and media_kind(path) is not None


def read_manifest(path: Path, layout: Layout = Layout()) -> Iterator[Row]:
    """The rows of a folder, a table, a list of files or a single clip."""
    path = Path(os.path.abspath(path))
    if not path.exists():
        raise InputError(
            f"{path}: no such file or folder. Give a folder of clips, or a manifest such as a CSV"
        )
    if layout.root and not layout.root.is_dir():
        raise InputError(f"--root {layout.root}: no such folder")
    if path.is_dir():
        return folder_rows(path, layout)
    if fold_case(path.name) in FILE_LISTS:
        names = {fold_case(name): name for name in os.listdir(path.parent)}
        return paired_list_rows(path, first_existing(path.parent, names, CAPTION_LISTS), layout)
    if is_media(path):
        sidecar = find_path(path.with_suffix(".txt"))
        return iter([with_sidecar(path, path.parent, sidecar if sidecar.is_file() else None)])
    return table_rows(path, layout)
