"""report.html: a run's loss curves, throughput, previews, skipped files and settings.

As a command, this module draws several runs on one page: python -m data.cli.report RUN RUN --out page.html
"""

import itertools
import json
import re
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from data.cli.page import Curve, chart, charts, gallery, page, table, tiles, without_folders, write_page
from data.cli.parser import Parser, as_typed, flag_name
from data.formats.parsers import read_jsonl
from data.formats.writer import numbered
from models.runtime.checkpoint import list_checkpoints, newest_state
from models.runtime.config import flattened, plain
from models.runtime.console import InputError, print0, short_errors
from models.runtime.files import replace_text

MAX_PREVIEWS = 12  # steps whose previews are shown
MAX_PROMPTS = 8  # that are shown across those steps
LEARNING_TITLES = {
    "loss": "Training loss", "val_loss": "Validation loss", "val_psnr": "Validation PSNR, dB",
    "val_ssim": "Validation SSIM", "grad_norm": "Gradient norm", "lr": "Learning rate",
    "val_loss_fixed": "Validation loss at fixed timesteps",
}  # fmt: skip
SPEED_TITLES = {
    "samples_per_second": "Samples a second", "tokens_per_second": "Tokens a second",
    "flops_per_second": "FLOP a second", "step_seconds": "Seconds a step",
    "data_seconds": "Seconds waiting for data", "peak_memory_gb": "Peak memory, GB",
}  # fmt: skip


def _checkpoints_section(
    out: Path, previews: dict[int, Any], losses: dict[int, float], held_out: bool
) -> str:
    """A column for each of some evenly spaced steps, with its loss and adapter, and a row for each prompt."""
    saved = list_checkpoints(out)
    steps = sorted({*previews, *saved})
    if len(steps) < 2:
        return ""
    usable = [step for step in losses if step in saved or step == 0]
    best = min(usable, key=losses.__getitem__) if held_out and usable else None
    positions = np.linspace(0, len(steps) - 1, MAX_PREVIEWS).round().astype(int)
    steps = sorted({steps[position] for position in positions} | ({best} if best is not None else set()))

    def row(cells: dict[int, str], title: str = "") -> str:
        heading = f'<tr><th colspan="{len(steps)}">{escape(title[:300])}' if title else ""
        tags = {step: '<td class="best">' if step == best else "<td>" for step in steps}
        return heading + "<tr>" + "".join(tag + cells.get(step, "") for step, tag in tags.items())

    heads = {}
    for step in steps:
        adapters = [file.relative_to(out).as_posix() for file in out.glob(f"checkpoints/step-{step}/lora*")]
        lines = [f"<strong>{f'Step {step:,}' if step else 'Base'}</strong>"]
        lines += [f"loss {losses[step]:.4g}"] if step in losses else []
        lines += [escape(previews[step]["note"])] if step in previews and previews[step]["note"] else []
        heads[step] = "<br>".join(lines + [f'<a href="{quote(file)}">adapter</a>' for file in adapters])
    prompts: dict[tuple[int, str], dict[int, str]] = {}
    for step in sorted(previews.keys() & steps):
        for position, clip in enumerate(previews[step]["clips"][:MAX_PROMPTS]):
            file = quote(f"samples/step-{step}/{clip['file']}")
            cells = prompts.setdefault((position, clip["caption"]), {})
            cells[step] = f'<a href="{file}"><img src="{file}" alt=""></a>'
    body = row(heads) + "".join(row(cells, caption) for (_, caption), cells in prompts.items())
    name = f"checkpoints/step-{best}" if best else "the base, before any training"
    verdict = "" if best is None else f"<p>The lowest held-out loss is that of <mark>{name}</mark>.</p>"
    return f'<h2>Checkpoints</h2>{verdict}<div class="grid across"><table>{body}</table></div>'


def _previews_section(previews: dict[int, Any]) -> str:
    """All of the newest previews."""
    if not previews:
        return ""
    index = previews[max(previews)]
    text = f"Step {index['step']:,}" + (f": {escape(index['note'])}." if index["note"] else ".")
    if any("true" in clip for clip in index["clips"]):
        text += " Each sample is on the left, and its true counterpart is on the right."
    return f"<h2>Previews</h2><p>{text}</p>" + gallery(f"samples/step-{index['step']}", index["clips"])


def _validation_mark(out: Path) -> str:
    """What to add to a validation score's title, if the newest checkpoint's data had no held-out files."""
    state = newest_state(out)
    datasets = state["data"].values() if state else []
    val_is_train = [dataset.get("val_is_train") for dataset in datasets]
    if not any(val_is_train):
        return ""
    return " (on training files)" if all(val_is_train) else " (partly on training files)"


def read_curves(out: Path) -> tuple[dict[str, Curve], int]:
    """Every number that a run has logged, by name, and its last step."""
    curves: dict[str, Curve] = {}
    step = 0
    for record in read_jsonl(out / "metrics.jsonl"):
        step = record.pop("step")
        for name, value in record.items():
            if isinstance(value, float):
                curves.setdefault(name, []).append((step, value))
    return curves, step


def write_report(out: Path, settings: dict[str, Any]) -> None:
    """Write a training run's page from the files in its directory."""
    curves, step = read_curves(out)
    timesteps = [name for name in curves if re.fullmatch(r"val_loss_t\d+", name)]
    by_timestep = {name.replace("val_loss_t", "t = "): curves.pop(name) for name in timesteps}

    mark = _validation_mark(out)
    titles = {
        name: title + mark if name.startswith("val") else title for name, title in LEARNING_TITLES.items()
    }

    # The headline has the latest validation scores, and the median speed and memory of the last records.
    validation = [name for name in titles if name.startswith("val") and name in curves]
    headline = {titles[name]: curves[name][-1][1] for name in validation}
    for name in ("samples_per_second", "tokens_per_second", "peak_memory_gb"):
        if name in curves:
            headline[SPEED_TITLES[name]] = float(np.median([value for _, value in curves[name][-100:]]))

    learning = [name for name in {**titles, **curves} if name in curves and name not in SPEED_TITLES]
    indexes = (index for path in out.glob("samples/step-*/index.jsonl") for index in read_jsonl(path))
    previews = {index["step"]: index for index in indexes}
    losses = {int(at): loss for at, loss in curves.get("val_loss_fixed") or curves.get("val_loss", [])}
    body = tiles(headline) + _checkpoints_section(out, previews, losses, held_out=not mark)
    body += _previews_section(previews)
    figures = [chart(titles.get(name, name), curves[name]) for name in learning]
    body += charts("Learning", [*figures, chart("Validation loss by timestep" + mark, by_timestep)])
    body += charts("Speed", (chart(title, curves.get(name, [])) for name, title in SPEED_TITLES.items()))
    write_page(out, f"Step {step:,} of {settings['steps']:,}", body, settings)


def read_settings(out: Path) -> dict[str, Any]:
    """The flags of a run's newest checkpoint, and the settings of its model."""
    state = newest_state(out)
    if not state:
        return {}
    flags = state["flags"] | state["machine"]
    settings = {flag_name(name): as_typed(value) for name, value in flags.items() if name != "out"}
    return settings | flattened(plain(state["config"])) | {"ranks": state["ranks"]}


def _differences(heading: str, columns: dict[str, dict[str, Any]]) -> str:
    """A table of the values that are not the same in all columns."""
    rows: list[list[object]] = [["", *columns]]
    for name in dict.fromkeys(itertools.chain(*columns.values())):
        values = [column.get(name) for column in columns.values()]
        cells = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in values]
        if len(set(map(str, values))) > 1:
            rows.append([name, *cells])
    return f'<h2>{heading}</h2><div class="grid">{table(rows)}</div>' if columns else ""


def read_scores(out: Path) -> dict[str, Any]:
    """The single values in an evaluation's metrics.json, which are its protocol and its scores."""
    results = flattened(json.loads((out / "metrics.json").read_bytes()))
    return {name: value for name, value in results.items() if not isinstance(value, list)}


def compare_runs(folders: list[Path]) -> str:
    """A page with the curves of these runs and the settings in which they differ, and so for evaluations."""
    named: dict[str, Path] = {}
    for folder in folders:
        named[next(name for name in numbered(without_folders(folder)) if name not in named)] = folder
    scores = {name: read_scores(out) for name, out in named.items() if (out / "metrics.json").exists()}
    curves = {name: read_curves(out)[0] for name, out in named.items() if name not in scores}
    for name in (name for name, logged in curves.items() if not logged):
        raise InputError(f"{named[name]} has logged nothing: expected the folder of a run or an evaluation")

    def compare(name: str, title: str) -> str:
        return chart(title, {run: logged.get(name, []) for run, logged in curves.items()})

    names = dict.fromkeys(itertools.chain(LEARNING_TITLES, *curves.values()))
    titles = {
        name: LEARNING_TITLES.get(name, name.replace("val_loss_t", "Validation loss at t = "))
        for name in names
        if name not in SPEED_TITLES
    }
    body = charts("Learning", (compare(name, title) for name, title in titles.items()))
    body += charts("Speed", (compare(name, title) for name, title in SPEED_TITLES.items()))

    settings = {name: saved for name in curves if (saved := read_settings(named[name]))}
    body = _differences("Evaluations", scores) + body + _differences("Where they differ", settings)
    if len(settings) < len(curves):
        body += "<p>A run that has not saved a checkpoint is left out of this table.</p>"
    return page("Runs compared", ", ".join(named), body)


def main() -> None:
    parser = Parser("Draw the curves of several runs on one page, with the settings in which they differ.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="runs and evaluations (required)")
    parser.add_argument(
        "--out", type=Path, default=Path("runs.html"), help="the page to write (default: runs.html)"
    )
    args = parser.parse_args()
    if args.out.suffix != ".html":
        parser.error(f"--out {args.out} must end in .html")
    replace_text(args.out, compare_runs(args.runs))
    print0(f"Report: {args.out}")


if __name__ == "__main__":
    with short_errors("Give fewer runs"):
        main()
