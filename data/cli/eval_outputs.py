"""The files of eval_dit.py: the clips that it opens, and metrics.json and report.html with the lines it prints."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from data.cli.page import Curve, chart, charts, gallery, table, tiles, write_page
from data.clips import Source
from data.dataset import Dataset, Index
from data.footage import Scores, StoredClip
from data.formats.rows import Layout
from data.formats.writer import clip_path, write_clip
from data.scan import scan
from data.shapes import ShapesDataset, SteeredShapes
from models.diffusion import FIXED_TIMESTEPS
from models.runtime.console import InputError, at_exit, list_some, pluralize, print0
from models.runtime.distributed import on_rank_zero
from models.runtime.files import replace_text

RAW_FOLDER = ".frames"  # holds the samples without loss, until they are scored
MAX_PAIRS = 32  # the report shows at most this many samples, evenly spaced
LABELS = {
    "frame_distance": "Frame distance", "true_frame_distance": "True frame distance",
    "motion_distance": "Motion distance", "true_motion_distance": "True motion distance",
    "psnr": "PSNR, dB", "control_psnr": "Control PSNR, dB", "psnr_above_control": "Above control, dB",
    "motion_cosine": "Motion cosine", "val_loss_fixed": "Fixed-timestep loss", "clips": "Samples",
}  # fmt: skip
METHODS = {
    "distance": "the energy distance, unbiased, with equal weight on each true file",
    "window": "resized to cover the size and cropped in the middle; of --samples, the first frames",
    "nearest": "by squared error, in the files with the sample's caption; for --samples, in all files",
    "metrics": "PSNR of the whole clip in 8-bit RGB; the cosine of the two clips less their mean frames",
    "control": "each file's mean frame, repeated, against its nearest window",
}


def open_clips(args: Any, source: Source, out: Path, index: Index) -> list[Dataset]:
    """The true clips and then, with --samples, those files, which are read frame for frame. Every rank calls this."""
    sources = [source]
    if args.samples:
        layout = Layout(frame_folders=args.frame_folders, encoding=args.encoding, captions=False)
        sources.append(Source(args.samples, source.buckets, layout))
    splits = on_rank_zero(lambda: scan(sources, None, index, thorough=False, hold_out=False))
    datasets = [dataset for _, dataset in splits]
    if not args.data:  # clips that no run trains on
        datasets[0] = (SteeredShapes if source.actions else ShapesDataset)(
            "val", args.max_files, source.buckets
        )
    if args.samples and args.data and not args.rate_is_stated:
        true_fps, own_fps = (dataset.fps for dataset in datasets)
        if args.frames > 1 and not math.isclose(true_fps, own_fps, rel_tol=0.05):
            raise InputError(
                f"--samples play at {own_fps:.4g} frames a second, and --data at {true_fps:.4g}: give "
                f"--fps {own_fps:.4g} or the model's --frame-interval, which is 1 to pair frames one for one"
            )
    on_rank_zero(lambda: remove_earlier_clips(out, inputs=[args.data, args.samples]))
    return datasets


def remove_earlier_clips(out: Path, inputs: list[Path | None]) -> None:
    """An earlier evaluation's clips would pass for this one's. They must not be this one's inputs."""
    for path in filter(None, inputs):
        if path.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{path} is in --out {out}, whose clips are replaced: give another --out")
    for folder in ("samples", "nearest", RAW_FOLDER):
        shutil.rmtree(out / folder, ignore_errors=True)
    at_exit.callback(shutil.rmtree, out / RAW_FOLDER, ignore_errors=True)


def scores_by_file(per_clip: list[Scores], files: list[Scores]) -> list[Scores]:
    """Each true file's control, and the mean scores of the samples whose nearest window it holds."""
    per_file = []
    for file in files:
        matches = [match for match in per_clip if match["row"] == file["row"]]
        row = {name: file[name] for name in ("row", "path", "caption", "control_psnr")}
        row["clips"] = len(matches)
        for name in ("psnr", "motion_cosine"):
            row[name] = np.mean([match[name] for match in matches]) if matches else None
        per_file.append(row)
    return per_file


def print_summary(summary: Scores) -> None:
    if summary["frame_distance"] is None:
        print0("the distances need at least two samples and two true windows")
    for kind in ("frame", "motion"):
        distance = summary[f"{kind}_distance"]
        floor = summary[f"true_{kind}_distance"]
        if distance is not None:
            second_draw = "" if floor is None else f" (a second draw of true clips: {floor:.4f})"
            print0(f"{kind} distance {distance:.4f}{second_draw}")
    print0(
        "nearest true window: PSNR {psnr:.2f} dB, which is {psnr_above_control:+.2f} dB against the "
        "mean-frame control; motion cosine {motion_cosine:.3f}".format(**summary)
    )
    if "val_loss_fixed" in summary:
        by_timestep = ", ".join(f"{summary[f'val_loss_t{t}']:.4g} at {t}" for t in FIXED_TIMESTEPS)
        print0(f"loss at fixed timesteps {summary['val_loss_fixed']:.4g} ({by_timestep})")


def files_table(per_file: list[Scores]) -> str:
    rows: list[list[object]] = [["File", "Samples", "PSNR, dB", "Control, dB", "Motion cosine"]]
    for file in per_file:
        if file["clips"]:
            scores = [f"{file[name]:.2f}" for name in ("psnr", "control_psnr", "motion_cosine")]
            rows.append([Path(file["path"]).name, file["clips"], *scores])
    return f'<h2>By the file of the nearest window</h2><div class="grid">{table(rows)}</div>'


def nearest_gallery(out: Path, dataset: Dataset, samples: list[StoredClip], per_clip: list[Scores]) -> str:
    """Write samples beside their nearest windows, and return the HTML that shows them."""
    entries = []
    for match in per_clip[:: math.ceil(len(per_clip) / MAX_PAIRS)]:
        clip = samples[match["index"]].frames()
        frames, height, width, _ = clip.shape
        video = dataset.window(match["row"], (frames, height, width), match["start"])["video"]
        path = clip_path(out / "nearest", f"{match['index']:04}", frames)
        write_clip(path, np.concatenate([clip, video.permute(1, 2, 3, 0).numpy()], axis=2), dataset.fps)
        scores = f"{match['psnr']:.1f} dB, motion {match['motion_cosine']:.2f}"
        window = f"{Path(match['nearest']).name} from frame {match['first_frame']}"
        entries.append(
            {"file": path.name, "caption": f"{scores}. {Path(match['sample']).name} beside {window}"}
        )
    heading = "<h2>Samples, each with its nearest true window on the right</h2>"
    return heading + gallery("nearest", entries, wide=True)


def write_results(
    out: Path, protocol: Scores, summary: Scores, per_clip: list[Scores], files: list[Scores], pairs: str
) -> None:
    """`pairs` is the HTML from `nearest_gallery`."""
    protocol = protocol | METHODS
    per_file = scores_by_file(per_clip, files)
    results = protocol | summary | {"per_clip": per_clip, "per_file": per_file}
    replace_text(out / "metrics.json", json.dumps(results, indent=1))
    print_summary(summary)
    if weak := [file["path"] for file in per_file if file["clips"] and file["psnr"] < file["control_psnr"]]:
        print0(f"below their control: {list_some(Path(path).name for path in weak)}")

    body = tiles({label: summary[name] for name, label in LABELS.items() if summary.get(name) is not None})
    body += pairs + files_table(per_file)
    if "val_loss_fixed" in summary:
        losses: Curve = [(t, summary[f"val_loss_t{t}"]) for t in FIXED_TIMESTEPS]
        body += charts(
            "Loss at fixed timesteps", [chart("Loss", {f"at {FIXED_TIMESTEPS[-1]}": losses}, "timestep")]
        )
    write_page(out, f"An evaluation of {protocol['ckpt'] or protocol['samples']}", body, protocol)
    print0(f"{pluralize(summary['clips'], 'sample')}. Report: {out / 'report.html'}")
