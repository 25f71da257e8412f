"""Text files as editors save them: their encodings, our own JSONL logs, and JSON or Python configs."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from data.formats.tars import File
from models.runtime.console import InputError

MAX_CAPTION = 20_000  # characters
MAX_SETTINGS_BYTES = 1 << 20
MAX_PROMPTS_BYTES = 64 << 20
FENCE = re.compile(r"(?m)^```\w*[ \t]*$")  # Markdown's, around data that was copied from a page or a chat


class EncodingError(InputError):
    """A file's bytes are not text in a known encoding. Unlike a damaged clip, this stops a run."""


def shorten(value: object, limit: int = 80) -> str:
    """A user's input as a message quotes it: on one line, and without its middle if it is long."""
    text = str(value)
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-limit // 2 :]}"
    return text.replace("\n", " ")


def is_text(path: File, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding) as file:
            return all("\0" not in chunk for chunk in iter(lambda: file.read(1 << 20), ""))
    except UnicodeError:
        return False


def open_text(path: File, limit: int, encoding: str | None) -> contextlib.AbstractContextManager[TextIO]:
    """Open a file of at most `limit` bytes as UTF-8, -16 or -32 or, if it is none of them, in `encoding`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes for a file of its kind")
    with path.open("rb") as file:
        unicode = json.detect_encoding(file.read(4))
    for candidate in filter(None, (unicode, encoding)):
        if is_text(path, candidate):
            return path.open(encoding=candidate)
    raise EncodingError(
        f"{path} is not {f'{encoding} or ' if encoding else ''}UTF-8 text, or has a NUL character: "
        "save it as UTF-8, or name its encoding with --encoding, such as cp1252 or gbk"
    )


def read_text(path: File, limit: int = MAX_SETTINGS_BYTES, encoding: str | None = None) -> str:
    with open_text(path, limit, encoding) as file:
        return file.read()


def read_settings_text(path: Path) -> str:
    """The text of a bucket, mix or config file, to which --encoding does not apply."""
    try:
        return read_text(path)
    except EncodingError:
        raise InputError(f"{path} is not UTF-8 text, or has a NUL character: save it as UTF-8") from None


def read_jsonl(path: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """Our own log's records whose lines contain these bytes. A line cut short by a kill is skipped."""
    if not path.exists():
        return
    wanted = containing.decode()
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                if wanted in line and line.rstrip().endswith("}"):
                    with contextlib.suppress(json.JSONDecodeError):  # cut after an inner brace
                        yield json.loads(line)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def unique_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Like dict(pairs), but a repeated key is an error."""
    content = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"{shorten(repr(key))} is there twice")
        content[key] = value
    return content


def parse_literal(node: ast.expr) -> Any:
    """Like ast.literal_eval, but also accepts dict(a=1), null, true and false. Nothing is executed."""
    if isinstance(node, ast.Dict):
        pairs = []
        for key, value in zip(node.keys, node.values, strict=True):
            # The key of {**other} is None. As a Starred node it is refused like any other expression.
            pairs.append((parse_literal(key or ast.Starred(value)), parse_literal(value)))
        return unique_dict(pairs)
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "dict" and not node.args:
        return {keyword.arg: parse_literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, (ast.List, ast.Tuple)):
        return [parse_literal(element) for element in node.elts]
    if isinstance(node, ast.Name) and node.id in ("null", "true", "false"):
        return json.loads(node.id)
    try:
        return ast.literal_eval(node)
    except ValueError:
        message = f"line {node.lineno} is not a plain value, and the file is read but never run"
        raise InputError(message) from None


def parse_settings(text: str, names: tuple[str, ...], list_others: bool = False) -> Any:
    """Parse JSON, a dict with comments and trailing commas, or the variables `names` of a Python config.

    With `list_others`, a Python config's other variables are there too, with the value `...`.
    """
    try:
        return json.loads(text, object_pairs_hook=unique_dict)
    except json.JSONDecodeError as json_error:
        if text.lstrip()[:1] in "{/":  # perhaps JSON with // comments
            text = re.sub(r"(?m)(^|\s)//.*$", "", text).strip()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(text).body
        except SyntaxError as error:
            message = f"neither JSON ({json_error}) nor Python (line {error.lineno}: {error.msg})"
            raise InputError(message) from None
    if len(body) == 1 and isinstance(body[0], ast.Expr):
        return parse_literal(body[0].value)

    config: dict[str, Any] = {}
    for statement in body:
        targets = [node for node in ast.walk(statement) if _is_written(node)]
        changed = {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
        if list_others:
            config |= dict.fromkeys(sorted(changed - set(names)), ...)
        for name in changed & set(names):
            # Only `name = literal` is understood, not `name[key] = ...`, `name += ...` or a loop.
            is_plain_name = isinstance(targets[0], ast.Name)
            if not isinstance(statement, (ast.Assign, ast.AnnAssign)) or not is_plain_name:
                message = f"line {statement.lineno} computes {name}, but the file is read and never run"
                raise InputError(message)
            config[name] = parse_literal(statement.value or ast.Constant(None))
    return config


def _is_written(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))


def read_settings(path: Path, names: tuple[str, ...], list_others: bool = False) -> Any:
    text = read_settings_text(path)
    try:
        return parse_settings(text, names, list_others)
    except (ValueError, TypeError, RecursionError, MemoryError) as error:  # deep nesting gives the last two
        raise InputError(f"{path}: {str(error) or 'nested too deeply'}") from None
