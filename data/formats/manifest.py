"""Listing a dataset's files and captions.

The files come from a manifest (a CSV, JSON or Parquet table), from two lists paired by line, from a walk
through a folder, or from tar shards. A file's caption is its cell in a caption column, else its sidecar's text.
"""

import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from data.formats.actions import LEROBOT_INFO, ActionFile, lerobot_episodes
from data.formats.images import numbered_frames
from data.formats.media import IMAGE_SIGNATURE, MEDIA_SUFFIXES, VIDEO_SIGNATURE, media_kind
from data.formats.parsers import (
    FENCE,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    EncodingError,
    NotAManifestError,
    column_name,
    iter_lines,
    parquet_rows,
    parse_json,
    parse_settings,
    read_table,
    read_text,
    shorten,
)
from data.formats.probe import UnreadableError
from data.formats.tars import Member, is_pattern, matching_shards, read_samples
from data.formats.videos import VIDEO_SUFFIXES
from models.runtime.console import InputError, MissingExtraError, list_some, print0

PATH_COLUMNS = tuple(
    "path file_name video image video_path image_path file_path filepath filename file media_path".split()
)
CAPTION_COLUMNS = ("text", "caption", "prompt", "cap", "captions", "description")
SIZE_COLUMNS = ("num_frames", "height", "width", "fps")
# Open-Sora's and other data tools write these columns, which never hold captions.
OTHER_COLUMNS = set(
    "aspect_ratio resolution aes flow match text_len cmotion id relpath duration index".split()
)
# Open-Sora-Plan's columns for a part of a file. Each holds pairs of a start and an end.
SEGMENT_COLUMNS = {"cut": ("first frame", "end frame"), "crop": ("x0", "x1", "y0", "y1")}
KNOWN_COLUMNS = {*PATH_COLUMNS, *CAPTION_COLUMNS, *SIZE_COLUMNS, *SEGMENT_COLUMNS, *OTHER_COLUMNS, ""}
# The names of tables that count below the top folder too. See `find_manifest` for their ranks.
NAME_RANKS = {"captions.json": 0, "videos2caption.json": 3} | {
    f"metadata{suffix}": 3 for suffix in TABLE_SUFFIXES
}
FILE_LISTS = ("videos.txt", "video.txt", "images.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
SIDECAR_SUFFIXES = (".txt", ".caption")
ARCHIVE_SUFFIXES = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar")
PACKED = "packed: unpack it as docs/data.md shows, or decompress it if it is a tar shard"
BESIDE_FILES = (
    "packed: a shard among loose files is read only if the data is a pattern, such as 'FOLDER/*.tar'"
)
HEAD_ROWS = 100  # a table's columns are judged by its first rows
CHECKED_ROWS = 10_000  # if so many files have no caption, the dataset is taken to have none
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.I)
MEDIA_NAME = rf"\.({'|'.join(suffix[1:] for suffix in sorted(MEDIA_SUFFIXES))})\b"
_NOT_WORDS = re.compile(r"\b(true|false|none|null|nan)\b|\de[-+]?\d", re.I)
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*["]"""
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
    actions: ActionFile | None = None  # of a LeRobot episode
    member: Member | None = None  # of a shard, which `path` only names
    uses_sidecar: bool = False  # its caption is that of a file beside it, or would be if there were one


@dataclass(frozen=True)
class Layout:
    root: Path | None = None  # what a manifest's paths are relative to, if not its own folder
    frame_folders: bool = False  # read each folder of numbered images as one clip
    caption_column: str | None = None  # None: any of CAPTION_COLUMNS. "": no column
    encoding: str | None = None  # of the text files that are not UTF-8, -16 or -32
    captions: bool = True  # False for a model that takes no text, which no fault in a caption stops
    camera: str | None = None  # of a LeRobot dataset

    @property
    def caption_columns(self) -> tuple[str, ...]:
        if self.caption_column is None:
            return CAPTION_COLUMNS
        return (column_name(self.caption_column),) if self.caption_column else ()


# Paths.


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


# Tables and lists.


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list):  # FastVideo and diffusion-pipe list a clip's captions
        return as_text(value[0]) if value else ""
    if isinstance(value, dict) and "path" in value:  # Hugging Face's {"bytes": None, "path": ...}
        return as_text(value["path"])
    is_missing = value is None or value != value  # only NaN differs from itself
    return "" if is_missing else str(value).strip()


def as_caption(cell: Any) -> str:
    """A cell's text, or the first of its list. A CSV file holds a list as Python, NumPy or JSON prints it."""
    text = as_text(cell)
    if not text.startswith(("[", "{")):
        return text
    if re.match(rf"[\[\s]*\{{\s*({_QUOTED})\s*:", text):
        raise InputError(f"its caption has several fields, {shorten(text)}: put one of them in the column")
    if listed := re.fullmatch(rf"\[\s*(?:({_QUOTED})(?:[\s,]|{_QUOTED})*)?\]", text):
        return as_text(parse_settings(listed[1], ())) if listed[1] else ""
    return text


def as_number(text: str, whole: bool) -> float | None:
    """Parse a size or frame rate. None means that it is unclear, and must be probed from the file."""
    if whole and re.search(r"[.,][0-9]{3}", text):  # 24.000 may mean 24 or 24000
        return None
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < 2**31 else None


@functools.lru_cache(maxsize=1 << 16)
def stated_sizes(*cells: str) -> tuple[float | None, ...]:
    return tuple(as_number(cell, column != "fps") for column, cell in zip(SIZE_COLUMNS, cells, strict=True))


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


def make_row(name: str, base: str, caption: str, cells: dict[str, Any] | None = None) -> Row:
    """The row of a listed file. `base` is the folder that its name is relative to."""
    if _URL.match(name):
        return Row(name, name, caption, problem="URLs are not read: download the file, and list its path")
    if "\\" in name and not os.path.exists(os.path.join(base, name)):
        name = name.replace("\\", "/")
    path = os.path.normpath(name if name.startswith("/") else f"{base}/{name}")
    if cells is None:
        return Row(name, path, caption)
    stated = stated_sizes(*map(str, map(cells.get, SIZE_COLUMNS)))
    try:
        cut = parse_ranges("cut", cells["cut"]) if "cut" in cells else ()
        crop = parse_ranges("crop", cells["crop"]) if "crop" in cells else ()
    except InputError as error:
        return Row(name, path, caption, stated, str(error), cells)
    return Row(name, path, caption, stated, "" if name else "its row names no file", cells, cut, crop)


def is_file_name(cell: Any) -> bool:
    return isinstance(cell, str) and suffix_of(cell.strip()) in MEDIA_SUFFIXES and not _URL.match(cell)


def find_path_columns(path: Path, head: list[dict[str, Any]]) -> tuple[str, ...]:
    """The usual names if the table has one of them, else the one column that holds names of media files."""
    columns = dict.fromkeys(column for cells in head for column in cells)
    if not head or any(column in columns for column in PATH_COLUMNS):
        return PATH_COLUMNS
    found = {column for cells in head for column, cell in cells.items() if is_file_name(cell)}
    if len(found) != 1 or any(map(is_file_name, columns)):  # then its header is really a row
        raise NotAManifestError(
            f"{path} needs a header that names one column of files `path` (URLs are not read), "
            f"but has {list_some(map(shorten, columns), 12) or 'no column'}"
        )
    return tuple(found)


def holds_media(cell: Any) -> bool:
    if isinstance(cell, (dict, list)):
        return any(map(holds_media, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, bytes) and bool(IMAGE_SIGNATURE.match(cell) or VIDEO_SIGNATURE.match(cell))


def table_cells(path: Path, layout: Layout) -> Iterator[dict[str, Any]]:
    if suffix_of(path) == ".parquet":
        # Look at one row first, because a batch of packed videos may fill the memory.
        first = next(parquet_rows(path, batch_size=1), {})
        names = (as_text(cell) for column, cell in first.items() if column_name(column) in PATH_COLUMNS)
        base = layout.root or path.parent
        # If the row's file exists, its bytes are only a thumbnail.
        if holds_media(first) and not any(os.path.isfile(base / name) for name in names):
            raise NotAManifestError(f"{path} is {PACKED}")
    return read_table(path, {*KNOWN_COLUMNS, *layout.caption_columns}, layout.encoding)


def first_cell(cells: dict[str, Any], columns: tuple[str, ...], read: Callable[[Any], str]) -> str:
    for column in columns:
        if column in cells and (text := read(cells[column])):
            return text
    return ""


def table_rows(path: Path, layout: Layout) -> Iterator[Row]:
    base = os.path.abspath(layout.root or path.parent)
    is_fastvideo = path.name == "videos2caption.json"  # its paths leave out the folder videos/
    table = table_cells(path, layout)
    head = list(itertools.islice(table, HEAD_ROWS))
    path_columns = find_path_columns(path, head)
    caption_columns = layout.caption_columns
    for cells in itertools.chain(head, table):
        name = first_cell(cells, path_columns, as_text)
        if is_fastvideo and os.path.isfile(f"{base}/videos/{name}"):
            name = f"videos/{name}"
        try:
            caption = first_cell(cells, caption_columns, as_caption)
        except InputError as error:
            if layout.captions:
                raise InputError(f"{path}, row of {shorten(name)}: {error}") from None
            caption = ""
        if name or caption:
            yield make_row(name, base, caption, cells)


def column_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.columns or ()))


def first_existing(folder: Path, names: dict[str, str], wanted: Iterable[str]) -> Path | None:
    """The first `wanted` file that the folder has. `names` maps its case-folded names to the real ones."""
    return next((folder / names[name] for name in wanted if name in names), None)


def text_files(folder: str | Path) -> dict[str, str]:
    """The folder's possible sidecars and lists, by their case-folded names."""
    names = os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
    return {fold_case(name): name for name in sorted(names) if suffix_of(name) in SIDECAR_SUFFIXES}


def list_rows(files: Path, layout: Layout) -> Iterator[Row]:
    """Pair a list of files with its list of captions. Blank lines are dropped if the lists then match."""
    names = [FENCE.sub("", line).strip().strip('"') for line in iter_lines(files, layout.encoding)]
    texts = [""] * len(names)
    if captions := first_existing(files.parent, text_files(files.parent), CAPTION_LISTS):
        try:
            texts = [FENCE.sub("", line).strip() for line in iter_lines(captions, layout.encoding)]
        except EncodingError:
            if layout.captions:
                raise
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
    return (make_row(name, base, text) for name, text in zip(names, texts, strict=False) if name)


def listed_rows(path: Path, layout: Layout) -> Iterator[Row]:
    return list_rows(path, layout) if fold_case(path.name) in FILE_LISTS else table_rows(path, layout)


# Folders.


def manifest_head(path: Path, layout: Layout) -> list[Row]:
    """A table's first rows if it names media files, else []. A broken one that does is an error."""
    try:
        head = list(itertools.islice(table_rows(path, layout), HEAD_ROWS))
    except (NotAManifestError, OSError):
        return []
    except InputError as error:
        if isinstance(error, MissingExtraError) or mentions(path, MEDIA_NAME):
            raise
        return []
    names_media = any(_URL.match(row.name) or is_media(Path(row.path)) for row in head if row.name)
    return head if names_media else []


def find_manifest(folder: Path, files: list[str], layout: Layout, is_top: bool) -> Path | None:
    """The table or list that a folder is read by. Below the top folder, only the usual names count."""
    names = {fold_case(name): name for name in files}
    # One with a caption column wins. Then come metadata.*, any other table, two lists, and captions.json.
    ranks: dict[Path, tuple[bool, int]] = {}
    for folded, name in names.items():
        is_candidate = folded in NAME_RANKS or (is_top and folded.endswith(TABLE_SUFFIXES))
        if is_candidate and (head := manifest_head(folder / name, layout)):
            has_captions = not set(column_names(head)).isdisjoint(CAPTION_COLUMNS + layout.caption_columns)
            ranks[folder / name] = (has_captions, NAME_RANKS.get(folded, 2))
    file_list = first_existing(folder, names, FILE_LISTS)
    if file_list and first_existing(folder, names, CAPTION_LISTS):
        ranks[file_list] = (True, 1)
    best_rank = max(ranks.values(), default=None)
    best = [path for path, rank in ranks.items() if rank == best_rank]
    if len(best) > 1:
        found = list_some(path.name for path in best)
        raise InputError(f"{folder} has several manifests ({found}): give one of them as the data")
    return best[0] if best else None


def folder_rows(top: Path, layout: Layout) -> Iterator[Row]:
    """Walk a folder tree in sorted order. A folder's manifest also governs all folders below it.

    A captions.json only adds to the walk: it does not set the order, and leaves no file out.
    """
    listed: dict[Path, set[str]] = {}  # for each folder with a manifest, the case-folded paths in it
    described: dict[str, dict[object, Row]] = {}  # the rows of captions.json, by folded path and segment
    possible_frame_folders = []
    archives = []
    walk_errors: list[OSError] = []

    def file_row(path: Path) -> Row:
        return Row(path.relative_to(top).as_posix(), str(path), "")

    for folder, files in walk_folders(top, walk_errors):
        manifest_dir = next((parent for parent in folder.parents if parent in listed), None)
        manifest = None if manifest_dir else find_manifest(folder, files, layout, is_top=folder == top)
        if manifest and fold_case(manifest.name) == "captions.json":
            for row in table_rows(manifest, replace(layout, root=None)):
                described.setdefault(fold_case(row.path), {})[row.cut, row.crop] = row
        elif manifest:
            manifest_dir = folder
            listed[folder] = set()
            for row in listed_rows(manifest, layout):
                listed[folder].add(fold_case(row.path))
                yield row._replace(name=os.path.normpath(folder.relative_to(top) / row.name))
        media = [name for name in files if is_media(folder / name)]
        if manifest_dir:
            for name in media:
                # A manifest may list the file itself, or its folder as a clip of frames.
                if listed[manifest_dir].isdisjoint((fold_case(str(folder / name)), fold_case(str(folder)))):
                    yield file_row(folder / name)._replace(problem="the folder's manifest does not list it")
            continue

        archives += [folder / name for name in files if suffix_of(name) in ARCHIVE_SUFFIXES]
        clips = [folder / name for name in media]
        frames = numbered_frames(media)
        if len(frames) > 1 and (layout.frame_folders or fold_case(str(folder)) in described):
            clips = [folder, *(folder / name for name in sorted(set(media) - set(frames)))]
        elif len(frames) > 1 and not first_existing(folder, text_files(folder), sidecar_names(frames[0])):
            possible_frame_folders.append(folder)
        for row in map(file_row, clips):
            for entry in described.pop(fold_case(row.path), {(): row}).values():
                yield entry._replace(name=row.name, path=row.path)
    for segments in described.values():
        for row in segments.values():  # outside the folder, or missing
            yield row if os.path.exists(row.path) else row._replace(problem=row.problem or "no such file")
    for error in walk_errors:
        yield Row(error.filename, error.filename, "", problem=f"cannot be read: {error.strerror}")
    for path in archives:
        yield file_row(path)._replace(problem=BESIDE_FILES if suffix_of(path) == ".tar" else PACKED)
    if possible_frame_folders:
        examples = list_some(possible_frame_folders, 3)
        print0(f"read as stills, but --frame-folders would read each as one clip: {examples}")


def lerobot_rows(root: Path, layout: Layout) -> Iterator[Row]:
    for video, cut, tasks, actions in lerobot_episodes(root, layout.camera):
        columns = {"id": f"episode_{actions.episode:06}"}
        yield Row(columns["id"], str(video), as_text(tasks), columns=columns, cut=cut, actions=actions)


# Shards.


def find_shards(path: Path) -> list[Path]:
    """The shards of a pattern, a tar file or a folder. One that has been unpacked in place is read as a folder."""
    if is_pattern(path):
        return matching_shards(path)
    shards = [path] if suffix_of(path) == ".tar" and path.is_file() else []
    loose = 0
    for folder, files in walk_folders(path, []):
        shards += [folder / name for name in files if suffix_of(name) == ".tar"]
        loose += sum(suffix_of(name) in MEDIA_SUFFIXES for name in files)
        if loose > len(shards) + CHECKED_ROWS:
            break
    return shards if len(shards) > loose else []


def sample_row(members: dict[str, Member], layout: Layout) -> Row:
    """Its file is its video, else its picture. Names with a second dot, such as a.depth.mp4, come last."""
    ranks = {
        member: ("." not in extension, suffix_of(member.name) in VIDEO_SUFFIXES)
        for extension, member in members.items()
        if suffix_of(member.name) in MEDIA_SUFFIXES
    }
    best = [member for member, rank in ranks.items() if rank == max(ranks.values())]
    file = (best or list(members.values()))[0]
    row = Row(file.name, str(file), "", member=file)
    if len(best) != 1:
        names = list_some(members, 8)
        return row._replace(problem=f"not one clip or still: the members of its sample end in {names}")
    if "json" in members:
        try:
            content = parse_json(read_text(members["json"], encoding=layout.encoding), "its .json")
            fields = content if isinstance(content, dict) else {"text": content}
            cells = {column_name(key): cell for key, cell in fields.items()}
            caption = first_cell(cells, layout.caption_columns, as_caption)
        except InputError as error:
            return row._replace(problem=f"its metadata cannot be read: {error}")
        row = make_row(file.suffix, "", caption, cells)._replace(name=row.name, path=row.path, member=file)
    # The .json of a downloader often has a whole video's description, so the .txt outranks a column found by name.
    texts = {fold_case(os.path.basename(member.name)): member for member in members.values()}
    texts |= {"": members["txt"]} if "txt" in members else {}
    sidecars = [texts[name] for name in (*sidecar_names(os.path.basename(file.name)), "") if name in texts]
    if sidecars and not (layout.caption_column and row.caption):
        own = with_caption(row, sidecars[0], layout)
        return own._replace(caption=own.caption or row.caption)
    return row


def shard_rows(layout: Layout, top: str, shard: Path) -> list[Row]:
    """A row for each sample, named by its shard's path from `top`. A bad shard is one skipped row."""
    name = os.path.relpath(shard, top)
    try:
        rows = [sample_row(members, layout) for members in read_samples(shard)]
    except UnreadableError as error:
        return [Row(name, str(shard), "", problem=error.reason)]
    return [row._replace(name=f"{name}/{row.name}") for row in rows]


# Captions.


def sidecar_names(name: str, is_folder: bool = False) -> list[str]:
    """For a.mp4: a.txt, a.mp4.txt, a.caption and a.mp4.caption, case-folded."""
    stems = [name] if is_folder else [os.path.splitext(name)[0], name]
    return [fold_case(stem) + suffix for suffix in SIDECAR_SUFFIXES for stem in stems]


def with_sidecars(rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """Give each row without a caption that of its sidecar. A frame folder's may also be inside it."""
    find_folder = functools.cache(lambda parent: find_path(Path(parent)))
    texts_in = functools.cache(text_files)  # so that each folder is listed once
    for row in rows:
        if not (row.caption or row.problem or row.member):
            row = row._replace(uses_sidecar=True)
            parent, name = os.path.split(row.path)
            is_folder = suffix_of(name) not in MEDIA_SUFFIXES and os.path.isdir(row.path)
            folder = find_folder(parent)
            sidecar = first_existing(folder, texts_in(folder), sidecar_names(name, is_folder))
            if is_folder and not sidecar:
                sidecar = first_existing(Path(row.path), text_files(row.path), CAPTION_LISTS)
            if sidecar:
                row = with_caption(row, sidecar, layout)
        yield row


def with_caption(row: Row, sidecar: Path | Member, layout: Layout) -> Row:
    try:
        return row._replace(caption=read_text(sidecar, encoding=layout.encoding).strip())
    except EncodingError:
        if layout.captions:
            raise
        return row
    except (InputError, OSError) as error:
        return row._replace(problem=f"its caption cannot be read: {error}")


def text_columns(table: list[dict[str, Any]]) -> list[str]:
    """The columns that could hold captions, because they have words."""
    found = set()
    for column, cell in itertools.chain.from_iterable(cells.items() for cells in table):
        text = as_text(cell)
        has_words = any(map(str.isalpha, _NOT_WORDS.sub("", text)))
        if has_words and not is_file_name(text) and not _URL.match(text):
            found.add(column)
    return sorted(found - (KNOWN_COLUMNS - set(CAPTION_COLUMNS)))


def may_hold_captions(path: Path, stems: set[str], layout: Layout) -> bool:
    """Whether a file looks like captions for the media files whose case-folded stems are given."""
    is_named_so = bool(re.search("caption|prompt", path.name, re.I))
    if suffix_of(path) in SIDECAR_SUFFIXES:
        if is_named_so or fold_case(path.stem) in stems:
            return mentions(path, r"[a-z\xc0-\xee]")  # a letter, but not a byte order mark
        return mentions(path, MEDIA_NAME + r"[^\w\r\n]+[a-z]+ [a-z]")  # as in a.mp4|a red kite
    if suffix_of(path) not in TABLE_SUFFIXES:
        return suffix_of(path) in WORKBOOK_SUFFIXES
    try:
        head = list(itertools.islice(table_cells(path, layout), HEAD_ROWS))
    except (InputError, OSError):
        return is_named_so or mentions(path, MEDIA_NAME + '|"(caption|prompt|text)')
    names_files = any(is_file_name(cell) for cells in head for cell in cells.values())
    return any(names_files or is_named_so or column in CAPTION_COLUMNS for column in text_columns(head))


def check_captions(path: Path, rows: list[Row], layout: Layout) -> None:
    """Stop if the data seems to have captions, and none of these rows got one."""
    table = [row.columns for row in rows if row.columns]
    columns = column_names(rows)
    if layout.caption_column and table and layout.caption_columns[0] not in columns:
        choices = list_some(map(shorten, columns), 12)
        raise InputError(
            f"{path}: --caption-column {shorten(layout.caption_column)} is not one of {choices}"
        )
    if not rows or layout.caption_column == "" or any(row.caption for row in rows):
        return
    otherwise = "To train without captions, give --caption-column ''"
    if choices := list_some(map(shorten, text_columns(table)), 12):
        raise InputError(
            f"{path}: no file has a caption. Name their column with --caption-column: {choices}. {otherwise}"
        )
    stems = {fold_case(Path(row.path).stem) for row in rows}
    for folder, files in walk_folders(path, []):
        if unused := next(
            (name for name in files if may_hold_captions(folder / name, stems, layout)), None
        ):
            raise InputError(
                f"{path}: no file has a caption, but {folder / unused} may hold some. Put each in a .txt file "
                f"beside its clip, or give a CSV file with the header path,text as the data. {otherwise}"
            )


def read_manifest(
    path: Path, layout: Layout = Layout(), map_shards: Callable[..., Any] = map
) -> Iterator[Row]:
    """The rows of a folder, shards, a LeRobot dataset, a table, a list of files or a single clip."""
    path = Path(os.path.abspath(path))
    if not (path.exists() or is_pattern(path)):
        raise InputError(
            f"{path}: no such file or folder. Give a folder of clips, or a manifest such as a CSV"
        )
    if layout.root and not layout.root.is_dir():
        raise InputError(f"--root {layout.root}: no such folder")
    if (path / LEROBOT_INFO).is_file():
        return lerobot_rows(path, layout)
    rows: Iterator[Row]
    if shards := find_shards(path):
        top = os.path.commonpath([shard.parent for shard in shards])
        rows = itertools.chain.from_iterable(map_shards(functools.partial(shard_rows, layout, top), shards))
    elif path.is_dir():
        rows = folder_rows(path, layout)
    elif is_media(path):
        rows = iter([Row(path.name, str(path), "")])
    elif suffix_of(path) in ARCHIVE_SUFFIXES:
        raise InputError(f"{path} is {PACKED}")
    else:
        rows = listed_rows(path, layout)
    rows = with_sidecars(rows, layout)
    head = list(itertools.islice(rows, CHECKED_ROWS))
    if layout.captions:
        check_captions(path, [row for row in head if not row.problem], layout)
    # Other tools' columns for segments, such as start_time or bbox, differ in their units and order.
    if others := sorted(set(column_names(head)) - {*KNOWN_COLUMNS, *layout.caption_columns}):
        names = list_some(map(shorten, others), 12)
        print0(f"{path}: other columns: {names}. Only the columns cut and crop select a part of a file")
    return itertools.chain(head, rows)
