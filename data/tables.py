"""Rows of CSV, TSV, JSON, JSONL and Parquet files as dicts, however they were saved."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from data.text_files import open_text, read_text
from models.messages import InputError, require, some

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_TABLE_BYTES = 64 << 30
MAX_JSON_BYTES = 2 << 30  # a .json file is parsed whole; the other formats are streamed
MAX_LINE = 1 << 20
SEPARATORS = ",;\t|"


class NoHeaderError(InputError):
    """The table is about something else."""


def column_name(text: object) -> str:
    """'File Name', 'file-name' and 'file_name' are one column."""
    return re.sub(r"[\s_-]+", "_", str(text).strip("\ufeff").strip().lower())


def lines_of(path: Path) -> Iterator[str]:
    with open_text(path, MAX_TABLE_BYTES) as file:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise InputError(f"{path} has a line longer than the limit of {MAX_LINE:,} characters")
            yield line


def split(lines: Iterable[str], separator: str) -> Any:
    """A strict reader, for a quote left open would swallow the rows after it. Spaces around quotes are forgiven."""
    padding = re.compile(rf'(?<!")((?:"")*") +(?={re.escape(separator)}|$)')
    lines = (padding.sub(r"\1", line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def find_header(path: Path, head: list[str], required: Collection[str], known: Collection[str]) -> tuple[int, str]:
    """The line and separator that give the most known columns. Titles and notes above that line do not count."""
    scores = {}
    for (number, line), separator in itertools.product(enumerate(head), SEPARATORS):
        cells = next(csv.reader([line[:100_000].strip()], delimiter=separator, skipinitialspace=True), [])
        names = {column_name(cell) for cell in cells} - {""}
        if names.intersection(required):
            scores[number, separator] = (len(names.intersection(known)), len(names), -number)
    if not scores:
        first = next((line.strip()[:100] for line in head if line.strip()), None)
        found = f"its first line is {first!r}" if first else "it is empty"
        raise NoHeaderError(f"{path} needs a header that names a column of files ({some(required, 4)}), but {found}")
    return max(scores, key=lambda key: scores[key])


def delimited_rows(path: Path, required: Collection[str], known: Collection[str]) -> Iterator[dict[str, Any]]:
    lines = lines_of(path)
    head = list(itertools.islice(lines, 100))
    start, separator = find_header(path, head, required, known)
    reader, line = split(itertools.chain(head[start:], lines), separator), start + 1
    try:
        cells = next(reader)
        header = [column_name(cell) for cell in cells]
        if twice := {name for name in header if name and name in known and header.count(name) > 1}:
            raise InputError(f"{path} has more than one column named {some(sorted(twice))}: rename or remove one")
        line += 1
        title, width = cells, max(index + 1 for index, name in enumerate(header) if name)
        del header[width:]
        for cells in reader:
            if len(cells) > width and any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{path}, line {start + reader.line_num}: {len(cells)} cells under {width} column names. "
                    f"Put quotes around a caption that contains {separator!r}"
                )
            if cells != title:  # files that were joined repeat their header
                yield dict(zip(header, cells + [""] * (width - len(cells)), strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f'{path}, line {line}: {error}. Close each quote, and write one inside a cell as ""') from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None


def json_rows(path: Path) -> Iterator[Any]:
    """One object a line, a list of objects, that list under one key, or {file name: caption}."""
    first = next((line.strip() for line in lines_of(path) if line.strip()), "") if path.suffix != ".json" else ""
    if not (first.startswith("{") and first.endswith("}")):
        text = read_text(path, MAX_JSON_BYTES)
        if not re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text):
            content = parse_json(text, str(path))
            if isinstance(content, dict):
                lists = [v for v in content.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
                by_name = [{"path": k, **(v if isinstance(v, dict) else {"text": v})} for k, v in content.items()]
                content = lists[0] if len(lists) == 1 else by_name if all("." in k for k in content) else [content]
            yield from content if isinstance(content, list) else [content]
            return
    for number, line in enumerate(lines_of(path), 1):
        if line.strip():
            yield parse_json(line, f"{path}, line {number},")


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    arrow, parquet = (require(name, "parquet", f"reading {path.name}") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        for batch in parquet.ParquetFile(path).iter_batches(4096):
            yield from batch.to_pylist()
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def read_table(path: Path, required: Collection[str], known: Collection[str]) -> Iterator[dict[str, Any]]:
    """Rows under normalised column names. A header must have one of the `required` names."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook: save its sheet as CSV")
    if suffix not in (".json", ".jsonl", ".ndjson", ".parquet"):
        yield from delimited_rows(path, required, known)
        return
    names: dict[str, str] = {}
    for number, row in enumerate(parquet_rows(path) if suffix == ".parquet" else json_rows(path), 1):
        if not isinstance(row, dict):
            raise NoHeaderError(
                f'{path}, entry {number}: expected an object such as {{"path": "a.mp4", "text": "..."}}'
            )
        row = {names.get(key) or names.setdefault(key, column_name(key)): value for key, value in row.items()}
        if number == 1 and not row.keys() & required:
            raise NoHeaderError(f"{path} needs a column of files ({some(required, 4)}), but has {some(row) or 'none'}")
        yield row
