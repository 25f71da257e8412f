"""CSV, JSON and Parquet tables as spreadsheets and data tools save them. Each row is read as a dict."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from data.formats.parsers import FENCE, open_text, read_text, shorten
from models.runtime.console import InputError, import_extra, list_some

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
MAX_TABLE_BYTES = 64 << 30
MAX_JSON_BYTES = 2 << 30  # a .json file is parsed whole; the other formats are streamed
MAX_LINE = 1 << 20
SEPARATORS = ",;\t|"


class NotAManifestError(InputError):
    """The file is not a table with a column of files, so it may be about something else."""


def column_name(text: object) -> str:
    """Normalise a header, so that 'File Name', 'file-name' and 'file_name' are one column."""
    return re.sub(r"[\s_-]+", "_", str(text).strip("\ufeff").strip().lower())


def iter_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with open_text(path, MAX_TABLE_BYTES, encoding) as file:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise InputError(f"{path} has a line longer than the limit of {MAX_LINE:,} characters")
            yield line


def csv_reader(lines: Iterable[str], separator: str) -> Any:
    """Strict, because an unclosed quote would swallow later rows. Spaces around quotes are allowed."""
    # The default limit would refuse a whole table for one long caption, whose row should just be skipped.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    padding = re.compile(rf'(?<!")((?:"")*") +(?={re.escape(separator)}|$)')
    lines = (padding.sub(r"\1", line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def find_header(path: Path, head: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line index and separator that give the most known columns. Titles above that line are skipped."""
    scores = {}
    for (number, line), separator in itertools.product(enumerate(head), SEPARATORS):
        cells = next(csv.reader([line[:100_000].strip()], delimiter=separator, skipinitialspace=True), [])
        names = {column_name(cell) for cell in cells} - {""}
        if recognised := names.intersection(known):
            scores[number, separator] = (len(recognised), len(names), -number)
    if not scores:
        first = next((line.strip() for line in head if line.strip()), None)
        found = f"its first line is {shorten(repr(first))}" if first else "it is empty"
        raise NotAManifestError(f"{path} needs a header such as path,text, but {found}")
    return max(scores, key=lambda key: scores[key])


def delimited_rows(path: Path, known: Collection[str], encoding: str | None) -> Iterator[dict[str, Any]]:
    lines = iter_lines(path, encoding)
    head = list(itertools.islice(lines, 100))
    start, separator = find_header(path, head, known)
    reader = csv_reader(itertools.chain(head[start:], lines), separator)
    row_line = start + 1  # where the row being read begins; a quoted cell may span several lines
    try:
        raw_header = next(reader)
        header = [column_name(cell) for cell in raw_header]
        if repeated := {name for name in header if name and name in known and header.count(name) > 1}:
            names = list_some(sorted(repeated))
            raise InputError(f"{path} has more than one column named {names}: rename or remove one")
        row_line += 1
        width = max(index + 1 for index, name in enumerate(header) if name)
        del header[width:]
        for cells in reader:
            line = start + reader.line_num
            if len(cells) > width and any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {width} column names. "
                    f"Put quotes around a caption that contains {separator!r}"
                )
            text = "".join(cells).strip(" \t-:")  # Markdown rules off its header
            is_fence = text.startswith("```") and FENCE.fullmatch(text)
            if text and not is_fence and cells != raw_header:  # concatenated files repeat their header
                yield dict(itertools.zip_longest(header, cells[:width], fillvalue=""))
            row_line = line + 1
    except csv.Error as error:
        advice = 'Close each quote, and write one inside a cell as ""'
        raise InputError(f"{path}, line {row_line}: {error}. {advice}") from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None


def document_rows(content: Any) -> list[Any]:
    """The rows of a JSON document: a list, that list under a key, or an object keyed by file name or id."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    lists = [value for value in content.values() if isinstance(value, list)]
    tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if not all("." in key for key in content):
        return list(content.values())
    return [
        {"path": name, **value} if isinstance(value, dict) else {"path": name, "text": value}
        for name, value in content.items()
    ]


def json_rows(path: Path, encoding: str | None) -> Iterator[Any]:
    """The rows of a file with one object on each line, or with one JSON document, whatever its suffix."""
    lines = (FENCE.sub("", line).strip() for line in iter_lines(path, encoding))
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line)
    head = [] if path.suffix.lower() == ".json" else list(itertools.islice(numbered, 1))
    if not any(line.startswith("{") and line.endswith("}") for _, line in head):
        text = FENCE.sub("", read_text(path, MAX_JSON_BYTES, encoding))
        is_jsonl = re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text)
        if not is_jsonl:
            yield from document_rows(parse_json(text, str(path)))
            return
    for number, line in itertools.chain(head, numbered):
        yield parse_json(line, f"{path}, line {number},")


def parquet_rows(path: Path, batch_size: int = 4096) -> Iterator[dict[str, Any]]:
    arrow = import_extra("pyarrow", "parquet", f"reading {path.name}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"reading {path.name}")
    try:
        for batch in parquet.ParquetFile(path).iter_batches(batch_size):
            yield from batch.to_pylist()
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {shorten(error, 200)}") from None


def read_table(path: Path, known: Collection[str], encoding: str | None) -> Iterator[dict[str, Any]]:
    """Yield a table's rows under normalised column names. The `known` names find a CSV file's header."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is a workbook: save its sheet as CSV")
    if suffix not in (".json", ".jsonl", ".ndjson", ".parquet"):
        yield from delimited_rows(path, known, encoding)
        return
    normalise = functools.cache(column_name)  # every row repeats the same keys
    rows = parquet_rows(path) if suffix == ".parquet" else json_rows(path, encoding)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            example = '[{"path": "a.mp4", "text": "..."}]'
            raise NotAManifestError(f"{path}, entry {number}: expected a list of objects such as {example}")
        yield {normalise(key): value for key, value in row.items()}
