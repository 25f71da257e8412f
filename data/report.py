"""report.html: one page with no scripts and no outside requests, whose size does not grow with the run."""

import itertools
import json
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

MAX_POINTS, MAX_PREVIEWS, MAX_ROWS = 300, 8, 200
STYLE = """
:root { color-scheme: light dark; --faint: #8884; --soft: light-dark(#5b6270, #a4abb8) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1, td, figcaption { overflow-wrap: anywhere } h1 { margin-bottom: 0 } h2 { margin-top: 2.2rem }
p, figcaption, th { color: var(--soft) } figure { margin: 0 } figcaption { font-size: 13px }
.charts, .clips { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(var(--w), 100%), 1fr)) }
.charts { --w: 20rem } .clips { --w: 6.5rem } .wide { --w: 15rem }
img { width: 100%; image-rendering: pixelated; border-radius: 4px; display: block }
svg { width: 100% } svg text { font-size: 11px; fill: var(--soft) } svg line { stroke: var(--faint) }
polyline { fill: none; stroke: #3b82f6; stroke-width: 1.8; stroke-linejoin: round } circle { fill: #3b82f6 }
table { border-collapse: collapse; width: 100% } summary { cursor: pointer; margin: .6rem 0 }
td, th { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0; border-top: 1px solid var(--faint) }
th { font-weight: normal; width: 40%; overflow-wrap: anywhere }
"""


def read_lines(path: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """The records of one of our .jsonl files, without a last line that a kill cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"}\n") and containing in line)


def scaled(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.interp(values, (values.min(), values.max()), (low, high))


def chart(title: str, points: list[tuple[float, float]], axis: str = "step") -> str:
    """A line through at most MAX_POINTS means of neighbouring points, on a log scale if they span a decade."""
    if not points:
        return ""
    each = -(-len(points) // MAX_POINTS)
    x, y = np.array([np.mean(points[start : start + each], axis=0) for start in range(0, len(points), each)]).T
    log = y.min() > 0 and y.max() > 10 * y.min()
    height = np.log(y) if log else y
    across, up = scaled(x, 60, 352), scaled(height, 160, 10)
    levels = (np.geomspace if log else np.linspace)(y.min(), y.max(), 4 if np.ptp(y) else 1)
    grid = "".join(
        f'<line x1="60" x2="352" y1="{row}" y2="{row}"/><text x="55" y="{row + 4}" text-anchor="end">{level:.3g}</text>'
        for row, level in zip((160, 110, 60, 10)[-len(levels) :], levels, strict=True)
    )
    line = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True))
    return (
        f"<figure><figcaption>{escape(title)}: {points[-1][1]:.4g}</figcaption>"
        f'<svg viewBox="0 0 360 184" role="img" aria-label="{escape(title)}">{grid}<polyline points="{line}"/>'
        f'<circle cx="{across[-1]:.1f}" cy="{up[-1]:.1f}" r="3"/><text x="60" y="178">{axis} {points[0][0]:,}</text>'
        f'<text x="352" y="178" text-anchor="end">{points[-1][0]:,}</text></svg></figure>'
    )


def table(rows: Iterable[tuple[object, object]]) -> str:
    cells = "".join(f"<tr><th>{escape(str(name))}<td>{escape(str(value))}" for name, value in rows)
    return f"<table>{cells}</table>"


def gallery(folder: str, clips: list[dict[str, str]]) -> str:
    figures = "".join(
        f'<figure><img src="{quote(folder + "/" + clip["file"])}" alt="">'
        f"<figcaption>{escape(clip['caption'][:300])}</figcaption></figure>"
        for clip in clips[:MAX_ROWS]
    )
    return f'<div class="clips{" wide" * (len(clips) <= 8)}">{figures}</div>'


def skipped_files(out: Path) -> str:
    lines = itertools.chain(
        read_lines(out / "data.jsonl", b'"status": "skipped"'),
        (line for path in sorted(out.glob("problems/*")) for line in read_lines(path)),
    )
    rows = [(line["path"], line["reason"]) for line in itertools.islice(lines, MAX_ROWS + 1)]
    more = f"<p>These are the first {MAX_ROWS}; data.jsonl has all.</p>" * (len(rows) > MAX_ROWS)
    return "<h2>Skipped files</h2>" + (table(rows[:MAX_ROWS]) + more if rows else "<p>None.</p>")


def write_page(out: Path, summary: str, body: str, settings: dict[str, Any]) -> None:
    title = escape(out.resolve().name)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1><p>{escape(summary)}</p>{body}{skipped_files(out)}"
        f"<h2>Settings</h2>{table((name, value) for name, value in settings.items() if value is not None)}</html>"
    )
    partial = out / "report.partial"
    partial.write_text(page, encoding="utf-8", errors="replace")
    partial.replace(out / "report.html")


def write_report(out: Path, settings: dict[str, Any]) -> None:
    """A training run's page, from the files in its folder."""
    curves: dict[str, list[tuple[float, float]]] = {"loss": [], "val_loss": []}
    step = 0
    for record in read_lines(out / "metrics.jsonl"):
        step = record.pop("step")
        for name, value in record.items():
            if isinstance(value, float):
                curves.setdefault(name, []).append((step, value))
    charts = [chart(name, points) for name, points in curves.items() if points]

    indexes = [line for path in out.glob("samples/step-*/index.jsonl") for line in read_lines(path)]
    indexes.sort(key=lambda index: -index["step"])
    spread = np.unique(np.linspace(0, len(indexes) - 1, min(len(indexes), MAX_PREVIEWS)).round().astype(int))
    previews = "".join(
        f"<details{' open' * (index is indexes[0])}><summary>Step {index['step']:,}"
        f"{': ' * bool(index['note'])}{escape(index['note'])}</summary>"
        f"{gallery('samples/step-' + str(index['step']), index['clips'])}</details>"
        for index in (indexes[i] for i in spread)
    )
    body = (
        "<h2>Previews</h2>" * bool(previews) + previews + f'<h2>Curves</h2><div class="charts">{"".join(charts)}</div>'
    )
    write_page(out, f"Step {step:,} of {settings['steps']:,}", body, settings)
