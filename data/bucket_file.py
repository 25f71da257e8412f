"""Bucket files, {resolution: {frames: [probability, batch size]}}, as JSON or in an Open-Sora config."""

import ast
import json
import math
import re
import warnings
from pathlib import Path
from typing import Any

from data.buckets import Bucket
from data.flags import MAX_FRAMES, MAX_SIDE
from data.resolutions import FRAME_NAMES, RESOLUTIONS, aspect_table
from data.text_files import read_text
from models.messages import InputError

MAX_BATCH, MAX_BUCKETS = 65536, 1000
EXAMPLE = '{"240p": {"51": [1.0, 8]}}'
Table = dict[str, dict[int, Any]]  # the entries as written, under checked names


def no_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    content = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"{key!r} is there twice")
        content[key] = value
    return content


def literal(node: ast.expr) -> Any:
    """Like ast.literal_eval, with dict(a=1) too, and JSON's three words. Nothing is executed."""
    if isinstance(node, ast.Dict):
        return no_repeats(
            [(literal(k or ast.Starred(v)), literal(v)) for k, v in zip(node.keys, node.values, strict=True)]
        )
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "dict" and not node.args:
        return {keyword.arg: literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, (ast.List, ast.Tuple)):
        return [literal(element) for element in node.elts]
    if isinstance(node, ast.Name) and node.id in ("null", "true", "false"):
        return json.loads(node.id)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise InputError(f"line {node.lineno} is not a plain value, and the file is read but never run") from None


def parse_settings(text: str, names: tuple[str, ...]) -> Any:
    """JSON; or a dict as Python writes it, with comments and last commas; or these names of a Python config."""
    try:
        return json.loads(text, object_pairs_hook=no_repeats)
    except json.JSONDecodeError as error:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(
                    re.sub(r"(?m)(^|\s)//.*$", "", text).strip() if text.lstrip()[:1] in "{/" else text
                ).body
        except SyntaxError as second:
            raise InputError(f"neither JSON ({error}) nor Python (line {second.lineno}: {second.msg})") from None
    if len(body) == 1 and isinstance(body[0], ast.Expr):
        return literal(body[0].value)
    settings = {}
    for statement in body:
        stored = [n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), (ast.Store, ast.Del))]
        for name in {n.id for target in stored for n in ast.walk(target) if isinstance(n, ast.Name)} & set(names):
            if not isinstance(statement, (ast.Assign, ast.AnnAssign)) or not isinstance(stored[0], ast.Name):
                raise InputError(f"line {statement.lineno} computes {name}, but the file is read and never run")
            settings[name] = literal(statement.value or ast.Constant(None))
    return settings


def read_settings(path: Path, names: tuple[str, ...]) -> Any:
    text = read_text(path)
    try:
        return parse_settings(text, names)
    except (ValueError, TypeError, RecursionError, MemoryError) as error:  # the last two: nested beyond reason
        raise InputError(f"{path}: {error or 'nested too deeply'}") from None


def resolution_name(key: object) -> str:
    name = re.sub(r"\s", "", str(key).lower().replace("×", "x"))
    exact = re.fullmatch(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,4})", name)
    if name in RESOLUTIONS or (exact and max(map(int, exact.groups())) <= MAX_SIDE):
        return name
    raise InputError(f"{key!r} is not a resolution: use HxW up to {MAX_SIDE:,} a side, or {', '.join(RESOLUTIONS)}")


def frame_count(key: object) -> int:
    name = str(key).strip().lower()
    frames = FRAME_NAMES.get(name) or (int(name) if re.fullmatch("[0-9]{1,9}", name) else 0)
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(
            f"{key!r} is not a number of frames from 1 to {MAX_FRAMES:,}, nor one of {', '.join(FRAME_NAMES)}"
        )
    return frames


def to_table(content: Any) -> Table:
    content = content.get("bucket_config", content) if isinstance(content, dict) else None
    if not content or not isinstance(content, dict) or not all(isinstance(v, dict) for v in content.values()):
        raise InputError(f"expected a bucket_config such as {EXAMPLE}")
    if sum(map(len, content.values())) > MAX_BUCKETS:
        raise InputError(f"more than the limit of {MAX_BUCKETS:,} buckets")
    return no_repeats(
        [
            (resolution_name(key), no_repeats([(frame_count(frames), entry) for frames, entry in entries.items()]))
            for key, entries in content.items()
        ]
    )


def to_bucket(name: str, frames: int, entry: Any) -> Bucket:
    match entry:
        case [[keep, take], batch]:
            pass
        case [keep, batch]:
            take = 1
        case _:
            keep = take = batch = -1
    chances_fit = all(type(p) in (int, float) and 0 <= p <= 1 for p in (keep, take))
    batch_fits = batch is None or (type(batch) in (int, float) and bool(keep) <= batch <= MAX_BATCH and batch % 1 == 0)
    if not (chances_fit and batch_fits):
        raise InputError(
            f"{name}, {frames} frames: {str(entry)[:60]} is not [probability from 0 to 1, batch size from 1 to "
            f"{MAX_BATCH:,} or null]. bench_buckets.py turns ranges into batch sizes"
        )
    area, sizes = aspect_table(name)
    lengths = (1, 1) if frames == 1 else (frames, math.inf)
    return Bucket(name, frames, int(batch or 1), sizes, lengths, 0.8 * area, float(keep if batch else 0), float(take))


def to_buckets(table: Table) -> list[Bucket]:
    """From the largest resolution to the smallest, and within each from long to short."""
    names = sorted(table, key=lambda name: -aspect_table(name)[0])
    buckets = [to_bucket(name, n, table[name][n]) for name in names for n in sorted(table[name], reverse=True)]
    if not any(bucket.keep * bucket.take for bucket in buckets):
        raise InputError("no bucket has both a probability above 0 and a batch size")
    return buckets


def read_buckets(path: Path) -> list[Bucket]:
    content = read_settings(path, ("bucket_config",))
    try:
        return to_buckets(to_table(content))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
