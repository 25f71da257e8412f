"""report.html: a run's loss curves, throughput, previews, skipped files and settings.

The page has no scripts, makes no outside requests, and does not grow with the length of the run.
"""

import itertools
import math
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from data.formats.parsers import read_jsonl
from models.runtime.checkpoint import readable_states

MAX_POINTS = 300  # in one chart
MAX_PREVIEWS = 8  # steps whose previews are shown
MAX_ROWS = 200  # clips in a gallery, or skipped files
TITLES = {
    "loss": "Training loss", "val_loss": "Validation loss", "val_psnr": "Validation PSNR, dB",
    "val_ssim": "Validation SSIM", "grad_norm": "Gradient norm", "lr": "Learning rate",
}  # fmt: skip
SPEED_TITLES = {
    "samples_per_second": "Samples a second", "tokens_per_second": "Tokens a second",
    "flops_per_second": "FLOP a second", "step_seconds": "Seconds a step",
    "data_seconds": "Seconds waiting for data", "peak_memory_gb": "Peak memory, GB",
}  # fmt: skip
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
svg { width: 100% } svg text { font-size: 11px; fill: var(--soft) } svg line { stroke: var(--faint) }
polyline { fill: none; stroke: #3b82f6; stroke-width: 1.8; stroke-linejoin: round } circle { fill: #3b82f6 }
table { border-collapse: collapse; width: 100% } summary { cursor: pointer; margin: .6rem 0 }
td, th { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0; \
border-top: 1px solid var(--faint) }
th { font-weight: normal; width: 40% } .settings { columns: 20rem; column-gap: 2rem } \
tr { break-inside: avoid }
.settings th { width: 55% }
"""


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


def chart(title: str, points: list[tuple[float, float]], axis: str = "step") -> str:
    """An SVG line through at most MAX_POINTS means of neighbouring points.

    The y axis is logarithmic if the values span a decade, except for the learning rate.
    """
    if not points:
        return ""
    window = math.ceil(len(points) / MAX_POINTS)
    means = [np.mean(points[start : start + window], axis=0) for start in range(0, len(points), window)]
    x, y = np.array(means).T
    log_scale = y.min() > 0 and y.max() > 10 * y.min() and title != TITLES["lr"]

    left, right, top, bottom = 60, 352, 10, 160  # the plot area inside the 360 x 184 view box
    svg_x = rescale(x, left, right)
    svg_y = rescale(np.log(y) if log_scale else y, bottom, top)
    line = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(svg_x, svg_y, strict=True))

    spacing = np.geomspace if log_scale else np.linspace
    ticks = spacing(y.min(), y.max(), 4 if np.ptp(y) else 1)
    tick_rows = (bottom, 110, 60, top)[-len(ticks) :]
    grid = "".join(
        f'<line x1="{left}" x2="{right}" y1="{row}" y2="{row}"/>'
        f'<text x="{left - 5}" y="{row + 4}" text-anchor="end">{format_number(tick)}</text>'
        for row, tick in zip(tick_rows, ticks, strict=True)
    )
    return (
        f"<figure><figcaption>{escape(title)}: {format_number(points[-1][1])}</figcaption>"
        f'<svg viewBox="0 0 360 184" role="img" aria-label="{escape(title)}">{grid}'
        f'<polyline points="{line}"/><circle cx="{svg_x[-1]:.1f}" cy="{svg_y[-1]:.1f}" r="3"/>'
        f'<text x="{left}" y="178">{axis} {points[0][0]:,}</text>'
        f'<text x="{right}" y="178" text-anchor="end">{points[-1][0]:,}</text></svg></figure>'
    )


def charts(heading: str, figures: Iterable[str]) -> str:
    drawn = "".join(figures)
    return f'<h2>{heading}</h2><div class="charts">{drawn}</div>' if drawn else ""


def tiles(figures: dict[str, float]) -> str:
    """The headline numbers at the top of the page."""
    cells = (f"<div><dt>{escape(name)}<dd>{format_number(value)}</div>" for name, value in figures.items())
    return f"<dl>{''.join(cells)}</dl>"


def table(rows: Iterable[tuple[object, object]]) -> str:
    cells = "".join(f"<tr><th>{escape(str(name))}<td>{escape(str(value))}" for name, value in rows)
    return f"<table>{cells}</table>"


def gallery(folder: str, clips: list[dict[str, str]]) -> str:
    figures = "".join(
        f'<figure><img src="{quote(folder + "/" + clip["file"])}" alt="">'
        f"<figcaption>{escape(clip['caption'][:300])}</figcaption></figure>"
        for clip in clips[:MAX_ROWS]
    )
    classes = "clips wide" if len(clips) <= 8 else "clips"
    return f'<div class="{classes}">{figures}</div>'


def skipped_files(out: Path) -> str:
    """The files that the scan rejected, and those that failed later, with the reasons."""
    rejected = read_jsonl(out / "data.jsonl", containing=b'"status": "skipped"')
    failed = (record for path in sorted(out.glob("problems/*")) for record in read_jsonl(path))
    records = itertools.islice(itertools.chain(rejected, failed), MAX_ROWS + 1)
    rows = [(record["path"], record["reason"]) for record in records]
    body = table(rows[:MAX_ROWS]) if rows else "<p>None.</p>"
    if len(rows) > MAX_ROWS:
        body += f"<p>These are the first {MAX_ROWS}; data.jsonl has all.</p>"
    return "<h2>Skipped files</h2>" + body


def write_page(out: Path, summary: str, body: str, settings: dict[str, Any]) -> None:
    title = escape(out.resolve().name)
    rows = [(name, value) for name, value in settings.items() if value is not None]
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1><p>{escape(summary)}</p>{body}{skipped_files(out)}"
        f'<h2>Settings</h2><div class="settings">{table(rows)}</div></html>'
    )
    partial = out / "report.partial"
    partial.write_text(page, encoding="utf-8", errors="replace")
    partial.replace(out / "report.html")


def _previews_section(out: Path) -> str:
    """The previews of at most MAX_PREVIEWS evenly spaced steps. The newest comes first, and is unfolded."""
    indexes = [index for path in out.glob("samples/step-*/index.jsonl") for index in read_jsonl(path)]
    if not indexes:
        return ""
    indexes.sort(key=lambda index: -index["step"])
    positions = np.linspace(0, len(indexes) - 1, min(len(indexes), MAX_PREVIEWS))
    section = "<h2>Previews</h2>"
    for position in np.unique(positions.round().astype(int)):
        index = indexes[position]
        tag = "<details open>" if position == 0 else "<details>"
        note = f": {escape(index['note'])}" if index["note"] else ""
        clips = gallery(f"samples/step-{index['step']}", index["clips"])
        section += f"{tag}<summary>Step {index['step']:,}{note}</summary>{clips}</details>"
    return section


def _validation_mark(out: Path) -> str:
    """What to add to a validation score's title, if the newest checkpoint's data had no held-out files."""
    states = readable_states(out)
    datasets = states[max(states)]["data"].values() if states else []
    val_is_train = [dataset.get("val_is_train") for dataset in datasets]
    if not any(val_is_train):
        return ""
    return " (on training files)" if all(val_is_train) else " (partly on training files)"


def write_report(out: Path, settings: dict[str, Any]) -> None:
    """Write a training run's page from the files in its directory."""
    curves: dict[str, list[tuple[float, float]]] = {}
    step = 0
    for record in read_jsonl(out / "metrics.jsonl"):
        step = record.pop("step")
        for name, value in record.items():
            if isinstance(value, float):
                curves.setdefault(name, []).append((step, value))

    mark = _validation_mark(out)
    titles = TITLES | {name: title + mark for name, title in TITLES.items() if name.startswith("val")}

    # The headline has the latest validation scores, and the median speed and memory of the last records.
    validation = [name for name in TITLES if name.startswith("val") and name in curves]
    headline = {titles[name]: curves[name][-1][1] for name in validation}
    for name in ("samples_per_second", "tokens_per_second", "peak_memory_gb"):
        if name in curves:
            headline[SPEED_TITLES[name]] = float(np.median([value for _, value in curves[name][-100:]]))

    learning = [name for name in {**TITLES, **curves} if name in curves and name not in SPEED_TITLES]
    body = tiles(headline) + _previews_section(out)
    body += charts("Learning", (chart(titles.get(name, name), curves[name]) for name in learning))
    body += charts("Speed", (chart(title, curves.get(name, [])) for name, title in SPEED_TITLES.items()))
    write_page(out, f"Step {step:,} of {settings['steps']:,}", body, settings)
