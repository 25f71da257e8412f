"""A row's caption is its cell in a caption column, else its sidecar's text. Captions never go unused unnoticed."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from data.formats.media import MEDIA_SUFFIXES
from data.formats.parsers import EncodingError, read_text, shorten
from data.formats.paths import (
    MEDIA_NAME,
    SIDECAR_SUFFIXES,
    URL,
    find_path,
    first_existing,
    fold_case,
    is_file_name,
    mentions,
    suffix_of,
    text_files,
    walk_folders,
)
from data.formats.rows import (
    CAPTION_COLUMNS,
    CAPTION_LISTS,
    HEAD_ROWS,
    KNOWN_COLUMNS,
    Layout,
    Row,
    as_text,
    column_names,
    table_cells,
)
from data.formats.tables import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from data.formats.tars import Member
from models.runtime.console import InputError, list_some

_NOT_WORDS = re.compile(r"\b(true|false|none|null|nan)\b|\de[-+]?\d", re.I)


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
        if has_words and not is_file_name(text) and not URL.match(text):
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
