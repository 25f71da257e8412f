"""Text files as editors and spreadsheets save them."""

import ast
import codecs
import csv
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from models.runtime.console import InputError, import_extra, list_some

MAX_CAPTION = 20_000  # characters
MAX_SETTINGS_BYTES = 1 << 20
MAX_PROMPTS_BYTES = 64 << 20
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def find_encoding(path: Path) -> str:
    """UTF-8, -16 or -32, or else Windows-1252 if the text looks Western. Other code pages cannot be told apart."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
        encoding = next(
            (name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), "utf-8-sig"
        )
        if encoding == "utf-8-sig" and head.count(0) > len(head) // 8:  # UTF-16 without its mark
            encoding = "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
        for candidate in [encoding, "cp1252"] if encoding == "utf-8-sig" else [encoding]:
            file.seek(0)
            try:
                chunks = codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), candidate)
                if all(
                    "\0" not in text and (candidate != "cp1252" or looks_western(text)) for text in chunks
                ):
                    return candidate
            except UnicodeError:
                continue
    raise InputError(f"{path} is not text in an encoding that can be recognised: save it as UTF-8")


def looks_western(text: str) -> bool:
    """Western text has accents here and there. Other scripts, and UTF-8 with a stray byte, decode to runs of them."""
    high = text.encode("cp1252").translate(bytes(byte >= 128 for byte in range(256)))
    return b"\1\1\1" not in high and not any(f"Ã{c}" in text for c in "©¨¤¶¼±§¡³")


def open_text(path: Path, limit: int) -> TextIO:
    """Every kind of line ending reads as a newline."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes for a file of its kind")
    return path.open(encoding=find_encoding(path))


def read_text(path: Path, limit: int = MAX_SETTINGS_BYTES) -> str:
    with open_text(path, limit) as file:
        return file.read()


# Our own .jsonl files.


def read_jsonl(path: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """The records whose lines hold these bytes, without a last line that a kill cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"}\n") and containing in line)


def unique_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    content = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"{key!r} is there twice")
        content[key] = value
    return content


def parse_literal(node: ast.expr) -> Any:
    """Like ast.literal_eval, with dict(a=1) too, and JSON's three words. Nothing is executed."""
    if isinstance(node, ast.Dict):
        return unique_dict(
            [
                (parse_literal(k or ast.Starred(v)), parse_literal(v))
                for k, v in zip(node.keys, node.values, strict=True)
            ]
        )
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "dict" and not node.args:
        return {keyword.arg: parse_literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, (ast.List, ast.Tuple)):
        return [parse_literal(element) for element in node.elts]
    if isinstance(node, ast.Name) and node.id in ("null", "true", "false"):
        return json.loads(node.id)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise InputError(
            f"line {node.lineno} is not a plain value, and the file is read but never run"
        ) from None


def parse_settings(text: str, names: tuple[str, ...]) -> Any:
    """JSON; or a dict as Python writes it, with comments and last commas; or these names of a Python config."""
    try:
        return json.loads(text, object_pairs_hook=unique_dict)
    except json.JSONDecodeError as error:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(
                    re.sub(r"(?m)(^|\s)//.*$", "", text).strip() if text.lstrip()[:1] in "{/" else text
                ).body
        except SyntaxError as second:
            raise InputError(
                f"neither JSON ({error}) nor Python (line {second.lineno}: {second.msg})"
            ) from None
    if len(body) == 1 and isinstance(body[0], ast.Expr):
        return parse_literal(body[0].value)
    settings = {}
    for statement in body:
        stored = [
            n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), (ast.Store, ast.Del))
        ]
        for name in {n.id for target in stored for n in ast.walk(target) if isinstance(n, ast.Name)} & set(
            names
        ):
            if not isinstance(statement, (ast.Assign, ast.AnnAssign)) or not isinstance(
                stored[0], ast.Name
            ):
                raise InputError(
                    f"line {statement.lineno} computes {name}, but the file is read and never run"
                )
            settings[name] = parse_literal(statement.value or ast.Constant(None))
    return settings


def read_settings(path: Path, names: tuple[str, ...]) -> Any:
    text = read_text(path)
    try:
        return parse_settings(text, names)
    except (
        ValueError,
        TypeError,
        RecursionError,
        MemoryError,
    ) as error:  # the last two: nested beyond reason
        raise InputError(f"{path}: {error or 'nested too deeply'}") from None


# Rows of CSV, TSV, JSON, JSONL and Parquet files as dicts, however they were saved.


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


def iter_lines(path: Path) -> Iterator[str]:
    with open_text(path, MAX_TABLE_BYTES) as file:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise InputError(f"{path} has a line longer than the limit of {MAX_LINE:,} characters")
            yield line


def csv_reader(lines: Iterable[str], separator: str) -> Any:
    """A strict reader, for a quote left open would swallow the rows after it. Spaces around quotes are forgiven."""
    padding = re.compile(rf'(?<!")((?:"")*") +(?={re.escape(separator)}|$)')
    lines = (padding.sub(r"\1", line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def find_header(
    path: Path, head: list[str], required: Collection[str], known: Collection[str]
) -> tuple[int, str]:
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
        raise NoHeaderError(
            f"{path} needs a header that names a column of files ({list_some(required, 4)}), but {found}"
        )
    return max(scores, key=lambda key: scores[key])


def delimited_rows(
    path: Path, required: Collection[str], known: Collection[str]
) -> Iterator[dict[str, Any]]:
    lines = iter_lines(path)
    head = list(itertools.islice(lines, 100))
    start, separator = find_header(path, head, required, known)
    reader, line = csv_reader(itertools.chain(head[start:], lines), separator), start + 1
    try:
        cells = next(reader)
        header = [column_name(cell) for cell in cells]
        if twice := {name for name in header if name and name in known and header.count(name) > 1}:
            raise InputError(
                f"{path} has more than one column named {list_some(sorted(twice))}: rename or remove one"
            )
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
        raise InputError(
            f'{path}, line {line}: {error}. Close each quote, and write one inside a cell as ""'
        ) from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None


def json_rows(path: Path) -> Iterator[Any]:
    """One object a line, a list of objects, that list under one key, or {file name: caption}."""
    first = (
        next((line.strip() for line in iter_lines(path) if line.strip()), "")
        if path.suffix != ".json"
        else ""
    )
    if not (first.startswith("{") and first.endswith("}")):
        text = read_text(path, MAX_JSON_BYTES)
        if not re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text):
            content = parse_json(text, str(path))
            if isinstance(content, dict):
                lists = [
                    v for v in content.values() if isinstance(v, list) and v and isinstance(v[0], dict)
                ]
                by_name = [
                    {"path": k, **(v if isinstance(v, dict) else {"text": v})} for k, v in content.items()
                ]
                content = (
                    lists[0]
                    if len(lists) == 1
                    else by_name
                    if all("." in k for k in content)
                    else [content]
                )
            yield from content if isinstance(content, list) else [content]
            return
    for number, line in enumerate(iter_lines(path), 1):
        if line.strip():
            yield parse_json(line, f"{path}, line {number},")


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    arrow, parquet = (
        import_extra(name, "parquet", f"reading {path.name}") for name in ("pyarrow", "pyarrow.parquet")
    )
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
        row = {
            names.get(key) or names.setdefault(key, column_name(key)): value for key, value in row.items()
        }
        if number == 1 and not row.keys() & required:
            raise NoHeaderError(
                f"{path} needs a column of files ({list_some(required, 4)}), but has {list_some(row) or 'none'}"
            )
        yield row
