"""report.html: one page with no scripts and no outside requests, whose size does not grow with the run."""

import itertools
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from data.formats.parsers import read_jsonl

MAX_POINTS, MAX_PREVIEWS, MAX_ROWS = 300, 8, 200
TITLES = {
    "loss": "Training loss", "val_loss": "Validation loss", "val_psnr": "Validation PSNR, dB",
    "val_ssim": "Validation SSIM", "grad_norm": "Gradient norm", "lr": "Learning rate",
}  # fmt: skip
SPEED_TITLES = {
    "samples_per_second": "Samples a second", "tokens_per_second": "Tokens a second",
    "flops_per_second": "FLOP a second", "step_seconds": "Seconds a step", "data_seconds": "Seconds waiting for data",
    "peak_memory_gb": "Peak memory, GB",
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
td, th { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0; border-top: 1px solid var(--faint) }
th { font-weight: normal; width: 40% } .settings { columns: 20rem; column-gap: 2rem } tr { break-inside: avoid }
.settings th { width: 55% }
"""


def format_number(value: float) -> str:
    """Three or four figures, and a prefix for large numbers."""
    for prefix, unit in {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6}.items():
        if unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.4g}{prefix}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.{4 if abs(value) >= 1 else 3}g}"


def rescale(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.interp(values, (values.min(), values.max()), (low, high))


def chart(title: str, points: list[tuple[float, float]], axis: str = "step") -> str:
    """A line through at most MAX_POINTS means of neighbouring points, on a log scale if they span a decade."""
    if not points:
        return ""
    each = -(-len(points) // MAX_POINTS)
    x, y = np.array(
        [np.mean(points[start : start + each], axis=0) for start in range(0, len(points), each)]
    ).T
    log = y.min() > 0 and y.max() > 10 * y.min() and title != TITLES["lr"]
    height = np.log(y) if log else y
    across, up = rescale(x, 60, 352), rescale(height, 160, 10)
    levels = (np.geomspace if log else np.linspace)(y.min(), y.max(), 4 if np.ptp(y) else 1)
    grid = "".join(
        f'<line x1="60" x2="352" y1="{row}" y2="{row}"/><text x="55" y="{row + 4}" text-anchor="end">{label}</text>'
        for row, label in zip((160, 110, 60, 10)[-len(levels) :], map(format_number, levels), strict=True)
    )
    line = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True))
    return (
        f"<figure><figcaption>{escape(title)}: {format_number(points[-1][1])}</figcaption>"
        f'<svg viewBox="0 0 360 184" role="img" aria-label="{escape(title)}">{grid}<polyline points="{line}"/>'
        f'<circle cx="{across[-1]:.1f}" cy="{up[-1]:.1f}" r="3"/><text x="60" y="178">{axis} {points[0][0]:,}</text>'
        f'<text x="352" y="178" text-anchor="end">{points[-1][0]:,}</text></svg></figure>'
    )


def charts(heading: str, figures: Iterable[str]) -> str:
    drawn = "".join(figures)
    return f'<h2>{heading}</h2><div class="charts">{drawn}</div>' if drawn else ""


def tiles(figures: dict[str, float]) -> str:
    cells = "".join(
        f"<div><dt>{escape(name)}<dd>{format_number(value)}</div>" for name, value in figures.items()
    )
    return f"<dl>{cells}</dl>"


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
        read_jsonl(out / "data.jsonl", b'"status": "skipped"'),
        (line for path in sorted(out.glob("problems/*")) for line in read_jsonl(path)),
    )
    rows = [(line["path"], line["reason"]) for line in itertools.islice(lines, MAX_ROWS + 1)]
    more = f"<p>These are the first {MAX_ROWS}; data.jsonl has all.</p>" * (len(rows) > MAX_ROWS)
    return "<h2>Skipped files</h2>" + (table(rows[:MAX_ROWS]) + more if rows else "<p>None.</p>")


def write_page(out: Path, summary: str, body: str, settings: dict[str, Any]) -> None:
    title = escape(out.resolve().name)
    given = [(name, value) for name, value in settings.items() if value is not None]
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{STYLE}</style>'
        f"<h1>{title}</h1><p>{escape(summary)}</p>{body}{skipped_files(out)}"
        f'<h2>Settings</h2><div class="settings">{table(given)}</div></html>'
    )
    partial = out / "report.partial"
    partial.write_text(page, encoding="utf-8", errors="replace")
    partial.replace(out / "report.html")


def write_report(out: Path, settings: dict[str, Any]) -> None:
    """A training run's page, from the files in its folder."""
    curves: dict[str, list[tuple[float, float]]] = {}
    step = 0
    for record in read_jsonl(out / "metrics.jsonl"):
        step = record.pop("step")
        for name, value in record.items():
            if isinstance(value, float):
                curves.setdefault(name, []).append((step, value))
    headline = {
        TITLES[name]: curves[name][-1][1] for name in TITLES if name.startswith("val") and name in curves
    }
    for name in ("samples_per_second", "tokens_per_second", "peak_memory_gb"):
        if name in curves:
            headline[SPEED_TITLES[name]] = float(np.median([value for _, value in curves[name][-100:]]))

    indexes = [line for path in out.glob("samples/step-*/index.jsonl") for line in read_jsonl(path)]
    indexes.sort(key=lambda index: -index["step"])
    spread = np.unique(
        np.linspace(0, len(indexes) - 1, min(len(indexes), MAX_PREVIEWS)).round().astype(int)
    )
    previews = "".join(
        f"<details{' open' * (index is indexes[0])}><summary>Step {index['step']:,}"
        f"{': ' * bool(index['note'])}{escape(index['note'])}</summary>"
        f"{gallery('samples/step-' + str(index['step']), index['clips'])}</details>"
        for index in (indexes[i] for i in spread)
    )
    learning = [name for name in {**TITLES, **curves} if name in curves and name not in SPEED_TITLES]
    body = tiles(headline) + "<h2>Previews</h2>" * bool(previews) + previews
    body += charts("Learning", (chart(TITLES.get(name, name), curves[name]) for name in learning))
    body += charts("Speed", (chart(title, curves.get(name, [])) for name, title in SPEED_TITLES.items()))
    write_page(out, f"Step {step:,} of {settings['steps']:,}", body, settings)
