"""Listing a dataset's files and captions.

They come from a manifest (a CSV, JSON or Parquet table), from two lists paired by line, or from a folder of
clips or frame folders, whose captions are in sidecar .txt files.
"""

import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from data.formats.images import numbered_frames
from data.formats.media import (
    IMAGE_SIGNATURE,
    MEDIA_SUFFIXES,
    VIDEO_SIGNATURE,
    describe_archive,
    media_kind,
)
from data.formats.parsers import (
    TABLE_SUFFIXES,
    NoHeaderError,
    column_name,
    iter_lines,
    parquet_rows,
    read_table,
    read_text,
    shorten,
)
from models.runtime.console import InputError, list_some, print0

PATH_COLUMNS = tuple(
    "path file_name video image video_path image_path file_path filepath filename file".split()
)
CAPTION_COLUMNS = ("text", "caption", "prompt", "cap", "captions", "description")
SIZE_COLUMNS = ("num_frames", "height", "width", "fps")
# Open-Sora's and other data tools write these columns, which never hold captions.
OTHER_COLUMNS = set(
    "aspect_ratio resolution aes flow match text_len cmotion id relpath duration index".split()
)
KNOWN_COLUMNS = {*PATH_COLUMNS, *CAPTION_COLUMNS, *SIZE_COLUMNS, *OTHER_COLUMNS, ""}
# Open-Sora-Plan's columns for a part of a file. Each holds pairs of a start and an end.
SEGMENT_COLUMNS = {"cut": ("first frame", "end frame"), "crop": ("x0", "x1", "y0", "y1")}
# Other tools' segment columns vary in their units and order, so they are reported as unused.
SEGMENT_WORD = re.compile(
    r"(clip|frame|time)?(start|begin|end|stop|from|to|offset|range|span|segment|stamp|trim|cut|crop|b?box)"
    r"(s|ms|secs?|seconds|time|frame|idx|index)?|roi|frameidx|left|top|x|y|[xy]m(in|ax)|xywh|xyxy"
)
MANIFESTS = {"videos2caption.json", *(f"metadata{suffix}" for suffix in TABLE_SUFFIXES)}
FILE_LISTS = ("videos.txt", "video.txt", "images.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
_HIDDEN_FOLDERS = (".", "__MACOSX", "@eaDir")  # name prefixes; macOS and Synology keep metadata in these


class Row(NamedTuple):
    """One file of a dataset, or a part of one."""

    name: str  # as the manifest or folder has it, so that it stays the same when the dataset moves
    path: str  # absolute
    caption: str
    stated: tuple[float | None, ...] = (None, None, None, None)  # the manifest's frames, height, width, fps
    problem: str = ""  # why the file cannot be used
    columns: dict[str, Any] | None = None  # all cells of the manifest's row
    cut: tuple[int, ...] = ()  # [first frame, end frame), if the row is a segment of its file
    crop: tuple[int, ...] = ()  # x0, x1, y0, y1, if it is a box


@dataclass(frozen=True)
class Layout:
    root: Path | None = None  # what a manifest's paths are relative to, if not its own folder
    frame_folders: bool = False  # read each folder of numbered images as one clip
    caption_column: str | None = None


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


def as_text(value: Any) -> str:
    if isinstance(value, list):  # FastVideo and diffusion-pipe list a clip's captions
        return as_text(value[0]) if value else ""
    if isinstance(value, dict) and "path" in value:  # Hugging Face's {"bytes": None, "path": ...}
        return as_text(value["path"])
    is_missing = value is None or value != value  # only NaN differs from itself
    return "" if is_missing else str(value).strip()


@functools.lru_cache(maxsize=4096)
def as_number(text: str, whole: bool) -> float | None:
    """Parse a size or frame rate. None means that it is unclear, and must be probed from the file."""
    if whole and re.fullmatch(r"\s*[0-9]{1,3}[.,'\s][0-9]{3}\s*", text):  # a thousands separator
        if text.strip().endswith((".000", ",000")):  # 24.000 may mean 24 or 24000
            return None
        text = re.sub(r"\D", "", text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < 2**31 else None


def resolve(name: str, base: str) -> tuple[str, str]:
    """Return the name with forward slashes, and its absolute path."""
    if "\\" in name and not os.path.exists(os.path.join(base, name)):
        name = name.replace("\\", "/")
    return name, os.path.normpath(name if name.startswith("/") else f"{base}/{name}")


def is_segment_column(name: str) -> bool:
    """Whether a name such as start_time or bbox says that a row means only a part of its file."""
    words = re.findall("[a-z]+", name)
    if any(word in CAPTION_COLUMNS for word in words):
        return False
    return any(SEGMENT_WORD.fullmatch(word) for word in [*words, "".join(words)])


def parse_ranges(column: str, cell: Any) -> tuple[int, ...]:
    """The numbers of a `cut` or `crop` cell, which is a list or its text. An empty cell gives ()."""
    words = re.findall(r"[^\s,;'\"()\[\]]+", str(cell))
    if all(word.lower() in ("none", "null", "nan") for word in words):
        return ()
    names = SEGMENT_COLUMNS[column]
    if len(words) == len(names) and all(re.fullmatch(r"[0-9]{1,9}(\.0*)?", word) for word in words):
        numbers = tuple(int(float(word)) for word in words)
        if all(start < end for start, end in zip(numbers[::2], numbers[1::2], strict=True)):
            return numbers
    raise InputError(
        f"its {column} is not valid: {shorten(cell)} should be [{', '.join(names)}] in whole numbers, "
        "with each end after its start"
    )


def with_segment(row: Row, cells: dict[str, Any]) -> Row:
    try:
        ranges = {
            column: parse_ranges(column, cells[column]) for column in SEGMENT_COLUMNS if column in cells
        }
    except InputError as error:
        return row._replace(problem=str(error))
    return row._replace(cut=ranges.get("cut", ()), crop=ranges.get("crop", ())) if ranges else row


def find_columns(path: Path, names: Collection[str], chosen: str | None) -> tuple[list[str], str | None]:
    """The path columns and the caption column. `chosen` is the value of --caption-column."""
    wanted = [column_name(chosen)] if chosen else CAPTION_COLUMNS
    captions = [name for name in wanted if name in names]
    if not captions:
        # A lone unknown column will do.
        captions = [name for name in names if name not in KNOWN_COLUMNS and not is_segment_column(name)]
        if chosen or len(captions) > 1:
            choices = list_some(map(shorten, names), 12)
            raise InputError(f"{path}: name the column of captions with --caption-column, one of {choices}")
    path_columns = [name for name in PATH_COLUMNS if name in names]
    return path_columns, captions[0] if captions else None


def describe_columns(names: Collection[str], caption_column: str | None) -> Iterator[str]:
    yield (
        f"captions are in the column '{shorten(caption_column)}'"
        if caption_column
        else "no column of captions"
    )
    unused = [
        name for name in names if name not in (*SEGMENT_COLUMNS, caption_column) and is_segment_column(name)
    ]
    if unused:
        yield (
            f"no file is cut or cropped by {list_some(map(shorten, unused), 8)}. "
            "For that, give the columns cut [first frame, end frame] and crop [x0, x1, y0, y1]"
        )


def table_rows(path: Path, layout: Layout) -> Iterator[Row]:
    base = os.path.abspath(layout.root or path.parent)
    is_fastvideo = path.name == "videos2caption.json"  # its paths leave out the folder videos/
    header = None
    caption_column: str | None = None
    announced = set()
    for cells in read_table(path, PATH_COLUMNS, {*KNOWN_COLUMNS, *SEGMENT_COLUMNS}):
        if caption_column in CAPTION_COLUMNS and cells.keys().isdisjoint(CAPTION_COLUMNS):
            cells[caption_column] = None  # so that no other key stands in for a caption that is left out
        if cells.keys() != header:  # the objects of a JSON file may have different keys
            header = cells.keys()
            path_columns, caption_column = find_columns(path, header, layout.caption_column)
            for remark in describe_columns(header, caption_column):
                if remark not in announced:
                    announced.add(remark)
                    print0(f"{path}: {remark}")
        caption = as_text(cells[caption_column]) if caption_column else ""
        names = (as_text(cells[column]) for column in path_columns)
        name = next(filter(None, names), "")
        if is_fastvideo and os.path.isfile(f"{base}/videos/{name}"):
            name = f"videos/{name}"
        if name or caption:
            stated = tuple(as_number(str(cells.get(column)), column != "fps") for column in SIZE_COLUMNS)
            problem = "" if name else "its row names no file"
            yield with_segment(Row(*resolve(name, base), caption, stated, problem, columns=cells), cells)


def paired_list_rows(files: Path, captions: Path | None, layout: Layout) -> Iterator[Row]:
    """Pair a list of files with a list of captions. Blank lines are dropped if the lists then match."""
    names = [line.strip().strip('"') for line in iter_lines(files)]
    texts = [line.strip() for line in iter_lines(captions)] if captions else [""] * len(names)
    num_files = sum(map(bool, names))
    num_captions = sum(map(bool, texts))
    if num_files == num_captions:
        names = [name for name in names if name]
        texts = [text for text in texts if text]
    while names and not names[-1]:
        names.pop()
    caption_without_file = any(text and not name for name, text in itertools.zip_longest(names, texts))
    if len(texts) < len(names) or caption_without_file:
        raise InputError(
            f"{files} lists {num_files} files, but {captions} has {num_captions} captions: "
            "they are paired line by line"
        )
    base = os.path.abspath(layout.root or files.parent)
    return (Row(*resolve(name, base), text) for name, text in zip(names, texts, strict=False) if name)


def first_existing(folder: Path, names: dict[str, str], wanted: tuple[str, ...]) -> Path | None:
    """The first `wanted` file that the folder has. `names` maps its case-folded names to the real ones."""
    return next((folder / names[name] for name in wanted if name in names), None)


def holds_media(cell: Any) -> bool:
    if isinstance(cell, (dict, list)):
        return any(map(holds_media, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, bytes) and bool(IMAGE_SIGNATURE.match(cell) or VIDEO_SIGNATURE.match(cell))


def describe_packed(path: Path, layout: Layout) -> str:
    """How to unpack an archive, or a Parquet table that holds its files. It is "" for any other file."""
    if path.suffix.lower() != ".parquet":
        return describe_archive(path.name)
    cells = {column_name(name): cell for name, cell in next(parquet_rows(path, batch_size=1), {}).items()}
    packed = [name for name, cell in cells.items() if holds_media(cell)]
    names = (as_text(cells[column]) for column in PATH_COLUMNS if column in cells)
    base = layout.root or path.parent
    if not packed or any(os.path.isfile(base / name) for name in names):  # the bytes may be thumbnails
        return ""
    return (
        f"packed, with the files' bytes in its column '{shorten(packed[0])}': unpack it by writing each row's "
        "bytes to a file and its caption to a .txt file of the same name, as docs/data.md shows"
    )


def refuse_packed(path: Path, layout: Layout) -> None:
    if advice := describe_packed(path, layout):
        raise InputError(f"{path} is {advice}")


def is_manifest(path: Path) -> bool:
    try:
        return next(read_table(path, PATH_COLUMNS, KNOWN_COLUMNS), None) is not None
    except NoHeaderError as error:
        print0(f"not used as a manifest: {error}")
        return False


def folder_manifest_rows(
    folder: Path, names: dict[str, str], layout: Layout, top: bool
) -> Iterator[Row] | None:
    """The rows of a folder's manifest, if it has one. In the `top` folder, a table of any name counts."""
    tables = [folder / name for folded, name in names.items() if folded in MANIFESTS]
    if top and not tables:
        suffixes = (".csv", ".tsv", ".jsonl", ".parquet")
        tables = [folder / name for folded, name in names.items() if folded.endswith(suffixes)]
    tables = [table for table in tables if not describe_packed(table, layout)]
    tables = [table for table in tables if table.name == "videos2caption.json" or is_manifest(table)]
    if len(tables) > 1:
        found = list_some(table.name for table in tables)
        raise InputError(f"{folder} has several manifests ({found}): give one of them as the data")
    if tables:
        return table_rows(tables[0], layout)
    files = first_existing(folder, names, FILE_LISTS)
    captions = first_existing(folder, names, CAPTION_LISTS)
    return paired_list_rows(files, captions, layout) if files and captions else None


def with_sidecar(path: Path, top: Path, sidecar: Path | None, caption: str = "") -> Row:
    """A file's row, with the caption from its sidecar text file, or `caption` if it has none."""
    name = path.relative_to(top).as_posix()
    try:
        return Row(name, str(path), read_text(sidecar).strip() if sidecar else caption)
    except (InputError, OSError) as error:
        return Row(name, str(path), "", problem=f"its caption cannot be read: {error}")


def _loose_file_rows(
    folder: Path, top: Path, media: list[str], names: dict[str, str], caption_column: str | None
) -> Iterator[Row]:
    """Without a manifest, the caption of a.mp4 is in a.txt, a.mp4.txt or the folder's captions.json."""
    listed: dict[str, dict[object, Row]] = {}  # for each case-folded path, its rows by their segment
    if table := first_existing(folder, names, ("captions.json",)):
        for row in table_rows(table, Layout(caption_column=caption_column)):
            listed.setdefault(fold_case(row.path), {})[row.cut, row.crop] = row
    for name in media:
        path = folder / name
        sidecar = first_existing(folder, names, (fold_case(path.stem + ".txt"), fold_case(name + ".txt")))
        for entry in listed.get(fold_case(str(path)), {}).values() or [Row(name, str(path), "")]:
            row = with_sidecar(path, top, sidecar, caption=entry.caption)
            yield row._replace(problem=row.problem or entry.problem, cut=entry.cut, crop=entry.crop)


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


def folder_rows(top: Path, layout: Layout) -> Iterator[Row]:
    """Walk a folder tree in sorted order. A folder's manifest also governs all folders below it."""
    listed: dict[Path, set[str]] = {}  # for each folder with a manifest, the case-folded paths in it
    possible_frame_folders = []
    walk_errors: list[OSError] = []
    has_media = False
    possibly_packed = []
    for folder, files in walk_folders(top, walk_errors):
        names = {fold_case(name): name for name in files}

        manifest_dir = next((parent for parent in folder.parents if parent in listed), None)
        if not manifest_dir and (rows := folder_manifest_rows(folder, names, layout, top=folder == top)):
            manifest_dir = folder
            listed[folder] = set()
            for row in rows:
                listed[folder].add(fold_case(row.path))
                yield row._replace(name=os.path.normpath(folder.relative_to(top) / row.name))
        media = [name for name in files if is_media(folder / name)]
        if manifest_dir:
            for name in media:
                # A manifest may list the file itself, or its folder as a clip of frames.
                if listed[manifest_dir].isdisjoint((fold_case(str(folder / name)), fold_case(str(folder)))):
                    row = with_sidecar(folder / name, top, sidecar=None)
                    yield row._replace(problem="the folder's manifest does not list it")
            continue

        has_media = has_media or bool(media)
        possibly_packed += [
            folder / name for name in files if describe_archive(name) or name.endswith(".parquet")
        ]
        frames = numbered_frames(media)
        if len(frames) > 1 and layout.frame_folders:
            beside = find_path(folder.with_name(folder.name + ".txt"))
            sidecar = beside if beside.is_file() else first_existing(folder, names, CAPTION_LISTS)
            yield with_sidecar(folder, top, sidecar)
            media = sorted(set(media) - set(frames))
        elif len(frames) > 1 and fold_case(Path(frames[0]).stem + ".txt") not in names:
            possible_frame_folders.append(folder)
        yield from _loose_file_rows(folder, top, media, names, layout.caption_column)
    for error in walk_errors:
        yield Row(error.filename, error.filename, "", problem=f"cannot be read: {error.strerror}")
    if not listed and not has_media:
        for path in possibly_packed:
            refuse_packed(path, layout)
    elif archives := [path for path in possibly_packed if describe_archive(path.name)]:
        print0(f"packed as archives, and not read: {list_some(archives, 3)}")
    if possible_frame_folders:
        examples = list_some(possible_frame_folders, 3)
        print0(f"read as stills, but --frame-folders would read each as one clip: {examples}")


def is_media(path: Path) -> bool:
    """Judged by the suffix if it is a known one, and otherwise by the file's content."""
    suffix = path.suffix.lower()
    if suffix in MEDIA_SUFFIXES:
        return True
    if suffix in (".txt", *TABLE_SUFFIXES):
        return False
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
    refuse_packed(path, layout)
    if fold_case(path.name) in FILE_LISTS:
        names = {fold_case(name): name for name in os.listdir(path.parent)}
        return paired_list_rows(path, first_existing(path.parent, names, CAPTION_LISTS), layout)
    if is_media(path):
        candidates = map(find_path, (path.with_suffix(".txt"), path.with_name(path.name + ".txt")))
        sidecar = next(filter(Path.is_file, candidates), None)
        return iter([with_sidecar(path, path.parent, sidecar)])
    return table_rows(path, layout)
