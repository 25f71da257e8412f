"""A dataset's rows, and how a table's cells or two lists paired by line become them."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from data.formats.actions import ActionFile
from data.formats.media import IMAGE_SIGNATURE, VIDEO_SIGNATURE
from data.formats.parsers import FENCE, EncodingError, parse_settings, shorten
from data.formats.paths import URL, first_existing, fold_case, is_file_name, suffix_of, text_files
from data.formats.tables import NotAManifestError, column_name, iter_lines, parquet_rows, read_table
from data.formats.tars import Member
from models.runtime.console import InputError, list_some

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
FILE_LISTS = ("videos.txt", "video.txt", "images.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
PACKED = "packed: unpack it as docs/data.md shows, or decompress it if it is a tar shard"
HEAD_ROWS = 100  # a table's columns are judged by its first rows
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*["]"""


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
    if URL.match(name):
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
