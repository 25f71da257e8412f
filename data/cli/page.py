"""The parts of our HTML pages. A page has no scripts, makes no outside requests, and does not grow with the run."""

import itertools
import math
import re
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from data.cli.parser import as_typed
from data.clips import segment_key
from data.formats.parsers import read_jsonl
from models.runtime.files import replace_text

MAX_POINTS = 300  # in a chart of up to three curves
MAX_ROWS = 200  # clips in a gallery, or skipped files
COLOURS = ("#3b82f6", "#f97316", "#10b981", "#e11d48", "#a855f7", "#ca8a04", "#06b6d4", "#78716c")
STYLE = """
:root { color-scheme: light dark; --faint: #8883; --card: #8881; --soft: light-dark(#5b6270, #a4abb8) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1, p, td, th, figcaption { overflow-wrap: anywhere } h1 { margin: 0 } h1 + p { margin-top: 0 }
h2 { margin: 2.2rem 0 .8rem; font-size: 1.15rem } p, figcaption, th, dt { color: var(--soft) }
figure, dl, dd { margin: 0 } figcaption, dt { font-size: 13px } dd { font-size: 1.5rem; font-weight: 600 }
dl, .charts, .clips { display: grid; gap: .8rem;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--w), 100%), 1fr)) }
dl { --w: 9.5rem } .charts { --w: 20rem } .clips { --w: 6.3rem } .wide { --w: 15rem }
dl div, .charts figure { background: var(--card); border-radius: 8px; padding: .7rem .9rem }
img { width: 100%; image-rendering: pixelated; border-radius: 6px; display: block; margin-bottom: .25rem }
.clips figure div { display: grid; grid-auto-flow: column; grid-auto-columns: 1fr; gap: 2px }
svg { width: 100% } svg text { font-size: 11px; fill: var(--soft) } svg line { stroke: var(--faint) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round } circle { fill: currentColor }
table { border-collapse: collapse; width: 100% }
td, th { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0; \
border-top: 1px solid var(--faint) }
th { font-weight: normal; width: 40% } .settings { columns: 20rem; column-gap: 2rem } \
tr { break-inside: avoid }
.settings th { width: 55% }
.legend span { display: inline-block; margin-right: .8rem; font-size: 13px; overflow-wrap: anywhere }
.grid { overflow-x: auto } .grid th { width: auto; min-width: 8rem } .grid td { min-width: 4rem }
.shot { margin-bottom: 1rem } .shot img { width: auto; max-width: 100% } .left-out img { opacity: .4 }
.across table { table-layout: fixed; min-width: 40rem }
.across td, .across th { padding: .3rem; font-size: 13px } .best { background: #10b98133 }
"""
Curve = list[tuple[float, float]]


def without_folders(value: object) -> str:
    """Text with each absolute path cut to its last name, because a report is shared."""
    return re.sub(r"""(?<![^\s='"(])/(?:(?:(?![':,] )[^/\n])*[^/\s]/)+""", "…/", str(value))


def format_number(value: float) -> str:
    """Three or four significant figures, with an SI prefix for large numbers."""
    for prefix, unit in {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6}.items():
        if unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.4g}{prefix}"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


def rescale(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.interp(values, (values.min(), values.max()), (low, high))


def smooth(curve: Curve, max_points: int) -> np.ndarray:
    """At most `max_points` means of neighbouring points, (N, 2)."""
    window = math.ceil(len(curve) / max_points)
    return np.array(
        [np.mean(curve[start : start + window], axis=0) for start in range(0, len(curve), window)]
    )


def chart(title: str, points: Curve | dict[str, Curve], axis: str = "step") -> str:
    """An SVG chart of one curve, or of named curves with a legend. A curve's colour follows its position.

    The y axis is logarithmic if the values span a decade, except for the learning rate.
    """
    named = points if isinstance(points, dict) else {"": points}
    colours = dict(zip(named, itertools.cycle(COLOURS)))
    curves = {name: curve for name, curve in named.items() if curve}
    if not curves:
        return ""
    max_points = MAX_POINTS // min(len(curves), 3)  # for each curve
    means = [smooth(curve, max_points) for curve in curves.values()]
    x, y = np.concatenate(means).T
    log_scale = y.min() > 0 and y.max() > 10 * y.min() and title != "Learning rate"

    left, right, top, bottom = 60, 352, 10, 160  # the plot area inside the 360 x 184 view box
    places = np.stack(
        [rescale(x, left, right), rescale(np.log(y) if log_scale else y, bottom, top)], axis=1
    )
    ends = np.cumsum([len(curve) for curve in means])
    lines = legend = caption = ""
    for name, line in zip(curves, np.split(places, ends[:-1]), strict=True):
        style = f'style="color: {colours[name]}"'
        corners = " ".join(f"{a:.1f},{b:.1f}" for a, b in line)
        lines += f'<g {style}><polyline points="{corners}"/>'
        lines += f'<circle cx="{line[-1, 0]:.1f}" cy="{line[-1, 1]:.1f}" r="3"/></g>'
        latest = f": {format_number(curves[name][-1][1])}"
        if name:
            legend += f"<span {style}>{escape(name)}{latest}</span>"
        else:
            caption = latest

    spacing = np.geomspace if log_scale else np.linspace
    ticks = spacing(y.min(), y.max(), 4 if np.ptp(y) else 1)
    tick_rows = (bottom, 110, 60, top)[-len(ticks) :]
    grid = "".join(
        f'<line x1="{left}" x2="{right}" y1="{row}" y2="{row}"/>'
        f'<text x="{left - 5}" y="{row + 4}" text-anchor="end">{format_number(tick)}</text>'
        for row, tick in zip(tick_rows, ticks, strict=True)
    )
    first = min(curve[0][0] for curve in curves.values())
    last = max(curve[-1][0] for curve in curves.values())
    return (
        f"<figure><figcaption>{escape(title)}{caption}</figcaption>"
        f'<svg viewBox="0 0 360 184" role="img" aria-label="{escape(title)}">{grid}{lines}'
        f'<text x="{left}" y="178">{axis} {first:,}</text>'
        f'<text x="{right}" y="178" text-anchor="end">{last:,}</text></svg>'
        f'<div class="legend">{legend}</div></figure>'
    )


def charts(heading: str, figures: Iterable[str]) -> str:
    drawn = "".join(figures)
    return f'<h2>{heading}</h2><div class="charts">{drawn}</div>' if drawn else ""


def tiles(figures: dict[str, float]) -> str:
    """The headline numbers at the top of the page."""
    cells = (f"<div><dt>{escape(name)}<dd>{format_number(value)}</div>" for name, value in figures.items())
    return f"<dl>{''.join(cells)}</dl>"


def table(rows: Iterable[Iterable[object]]) -> str:
    """Each row is a name and then its values."""
    cells = "".join("<tr><th>" + "<td>".join(escape(without_folders(cell)) for cell in row) for row in rows)
    return f"<table>{cells}</table>"


def gallery(folder: str, clips: list[dict[str, str]], wide: bool = False) -> str:
    """A clip has a "file", a "caption" and perhaps a "true" file, which is shown on its right."""
    figures = ""
    for clip in clips[:MAX_ROWS]:
        files = [clip[key] for key in ("file", "true") if key in clip]
        images = "".join(f'<img src="{quote(f"{folder}/{file}")}" alt="">' for file in files)
        caption = escape(clip["caption"][:300])
        figures += f"<figure><div>{images}</div><figcaption>{caption}</figcaption></figure>"
    has_pairs = any("true" in clip for clip in clips)
    classes = "clips wide" if wide or has_pairs or len(clips) <= 8 else "clips"
    return f'<div class="{classes}">{figures}</div>'


def skipped_files(out: Path) -> str:
    """The files that the scan rejected, and those that failed later, with the reasons."""
    rejected = read_jsonl(out / "data.jsonl", containing=b'"status": "skipped"')
    failed = (record for path in sorted(out.glob("problems/*")) for record in read_jsonl(path))
    records = itertools.islice(itertools.chain(rejected, failed), MAX_ROWS + 1)
    rows = [(record["path"] + segment_key(record), record["reason"]) for record in records]
    body = table(rows[:MAX_ROWS]) if rows else "<p>None.</p>"
    if len(rows) > MAX_ROWS:
        body += f"<p>These are the first {MAX_ROWS}; data.jsonl has all.</p>"
    return "<h2>Skipped files</h2>" + body


def page(title: str, summary: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{STYLE}</style>'
        f"<h1>{escape(title)}</h1><p>{escape(without_folders(summary))}</p>{body}"
    )


def write_page(out: Path, summary: str, body: str, settings: dict[str, Any]) -> None:
    rows = [(name, as_typed(value)) for name, value in settings.items() if value is not None]
    body += f'{skipped_files(out)}<h2>Settings</h2><div class="settings">{table(rows)}</div>'
    replace_text(out / "report.html", page(out.resolve().name, summary, body))
