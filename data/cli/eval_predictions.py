"""eval_dit.py --predict: each clip's predicted frames against its own true ones, for each step ahead."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data.buckets import single_size_buckets
from data.cli import evaluation
from data.cli.eval_outputs import open_clips
from data.cli.page import chart, charts, gallery, table, write_page
from data.clips import ClipDataset, segment_key
from data.dataset import Batch, Dataset
from data.episodes import HORIZON, predict, true_frames
from data.footage import Scores
from data.formats.parsers import read_jsonl
from data.formats.writer import clip_name, clip_path, write_clip
from data.hold_out import FrameRanges
from data.loader import FirstWindows
from models.frames_to_video import FramesToVideo
from models.metrics import ssim
from models.rollout import segment_frames
from models.runtime.checkpoint import run_folder
from models.runtime.config import Shape
from models.runtime.console import InputError, list_some, pluralize, print0, progress_bar, require
from models.runtime.distributed import autocast
from models.runtime.files import replace_text
from models.runtime.rng import make_generator
from models.runtime.weights import fingerprint
from models.text_to_video import TextToVideo

SHORT_HORIZON = 3
MAX_SHOWN = 16
ERROR_ADVICE = "A gain below twice its standard error (±) may be chance. Score ten clips or more."
LABELS = {"model": "model", "control": "faded first frame", "other_actions": "other episodes' actions"}


def unseen_rows(dataset: ClipDataset, run: Path) -> list[int] | None:
    """The rows that a run did not train on, or None without its data.jsonl. A moved file is known by its name."""
    trained, moved = FrameRanges(), set()
    for record in read_jsonl(run / "data.jsonl"):
        if (record["status"], record["split"]) == ("used", "train"):
            trained.add(record)
            if not Path(record["path"]).exists():
                moved.add(Path(record["path"]).name + segment_key(record))
    records = map(dataset.record, range(len(dataset.sizes)))
    seen = [
        trained.overlaps(record) or Path(record["path"]).name + segment_key(record) in moved
        for record in records
    ]
    return np.flatnonzero(~np.array(seen)).tolist() if trained.cuts else None


def choose_episodes(
    dataset: Dataset, given: int, horizon: int | None, max_files: int, model: str | None
) -> tuple[list[int], int, bool]:
    """The rows to score, their length, and whether the model's run is known to have held them out."""
    unseen = unseen_rows(dataset, run_folder(model)) if model and isinstance(dataset, ClipDataset) else None
    if unseen:  # stills that the run skipped are no episodes
        unseen = [row for row in unseen if dataset.sizes[row, 0] > given]
    if unseen == []:
        print0(
            "the run trained on all these clips, so their scores are not of new episodes: give other --data"
        )
    rows = np.array(unseen or range(len(dataset.sizes)))
    lengths = dataset.sizes[rows, 0]
    frames = given + (horizon or int(np.clip(np.median(lengths) - given, 1, HORIZON)))
    require(lengths.max() >= frames, f"no clip gives {frames} frames: lower --horizon")
    rows = np.sort(make_generator(0, "files").permutation(rows[lengths >= frames])[:max_files])
    print0(
        f"scoring {len(rows):,} of {pluralize(len(lengths), 'held-out clip' if unseen else 'clip')}, at {frames} frames"
    )
    return rows.tolist(), frames, bool(unseen) or dataset.built_in


def names_of(dataset: Dataset, rows: Iterable[int]) -> list[str]:
    """Each row's id, as LeRobot's episodes have, else its file's stem, after its folder's name if that repeats."""
    fields = [dataset.row(row) for row in rows]
    names = [str(each["columns"].get("id") or Path(each["path"]).stem) for each in fields]
    if len(set(names)) == len(names):
        return names
    return [f"{Path(each['path']).parent.name}-{name}" for each, name in zip(fields, names, strict=True)]


def read_namesakes(samples: Dataset, names: list[str], shape: Shape) -> Batch:
    """The sample of each name, which may have sample.py's number in front."""
    rows: dict[str, list[int]] = {}
    for row in range(len(samples.sizes)):
        [name] = names_of(samples, [row])
        rows.setdefault(name if name in names else f"0000{name.lstrip('0123456789')}", []).append(row)
    found = [rows.get(name) or rows.get(clip_name(0, name), []) for name in names]
    unpaired = [
        name for name, own in zip(names, found, strict=True) if len(own) != 1 or names.count(name) > 1
    ]
    require(not unpaired, f"--samples needs one file named after each true clip: see {list_some(unpaired)}")
    short = [name for name, [row] in zip(names, found, strict=True) if samples.sizes[row, 0] < shape[0]]
    require(not short, f"--samples: {list_some(short)} has under {shape[0]} frames: lower --horizon")
    batch = FirstWindows(samples)[shape, [row for [row] in found]] or {"row": []}
    require(len(batch["row"]) == len(names), "--samples has files that cannot be read")
    return batch


def score(clips: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """The mean squared error and the SSIM of each frame of (B, T, H, W, 3) from 0 to 255: (B, 2, T)."""
    scores = []
    for clip, truth in zip(clips, truths, strict=True):
        a, b = (torch.from_numpy(frames / 255).permute(3, 0, 1, 2)[None] for frames in (clip, truth))
        scores.append(torch.cat([(a - b).square().mean((1, 3, 4)), ssim(a, b)]))
    return torch.stack(scores).numpy()


def score_control(last_given: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """The last given frame, faded towards the other clips' mean frame by the best amount for each step."""
    total = truths.mean(1).sum(0)

    def direction(frame: np.ndarray, truth: np.ndarray) -> np.ndarray:
        others = len(truths) - 1  # a clip's own mean frame would give its future away
        return (total - truth.mean(0)) / others - frame if others else np.zeros(frame.shape)

    along = np.zeros(truths.shape[1])
    length = 1e-9
    for frame, truth in zip(last_given, truths, strict=True):
        along += ((truth - frame.astype(float)) * direction(frame, truth)).sum((1, 2, 3))
        length += np.square(direction(frame, truth)).sum()
    amounts = (along / length).clip(0, 1)[:, None, None, None]  # least squares
    scores = []
    for frame, truth in zip(last_given, truths, strict=True):
        scores.append(score((frame + amounts * direction(frame, truth))[None], truth[None]))
    return np.concatenate(scores)


def decibels(mse: np.ndarray) -> Any:
    return -10 * np.log10(np.maximum(mse, 1e-10))


def gain_and_error(mse: np.ndarray, other_mse: np.ndarray) -> tuple[float, float | None]:
    """The PSNR by which the first beats the other, from each clip's errors, and its jackknife standard error."""
    gain = decibels(mse.mean()) - decibels(other_mse.mean())
    if len(mse) < 2:
        return gain, None
    without_each = decibels(mse.sum() - mse) - decibels(other_mse.sum() - other_mse)
    return gain, np.sqrt((len(mse) - 1) * without_each.var())


def write_predictions(
    out: Path,
    protocol: Scores,
    names: list[str],
    truths: np.ndarray,
    predictions: dict[str, np.ndarray],
    fps: float,
) -> None:
    """All clips are uint8 (N, T, H, W, 3), and begin with protocol["given_frames"] that are not scored."""
    given = protocol["given_frames"]
    scores = {kind: score(clips[:, given:], truths[:, given:]) for kind, clips in predictions.items()}
    scores["control"] = score_control(truths[:, given - 1], truths[:, given:])
    horizon = truths.shape[1] - given
    spans = sorted({min(SHORT_HORIZON, horizon), horizon})
    results: Scores = protocol | {"clips": len(names)}
    rows = [["PSNR, dB", *(f"over {pluralize(span, 'frame')}" for span in spans)]]
    for kind, (mse, similarity) in {kind: values.mean(0) for kind, values in scores.items()}.items():
        over = {span: decibels(mse[:span].mean()) for span in spans}
        results[kind] = {"psnr": decibels(mse).tolist(), "ssim": similarity.tolist(), "psnr_over": over}
        rows.append([LABELS[kind], *(f"{value:.2f}" for value in over.values())])
    results["standard_error"] = {}
    for kind in sorted(scores.keys() - {"model"}):
        gains, errors = {}, {}
        for span in spans:
            clip_errors = (scores[name][:, 0, :span].mean(1) for name in ("model", kind))
            gains[span], errors[span] = gain_and_error(*clip_errors)
        results[f"psnr_above_{kind}"] = gains
        results["standard_error"][kind] = errors
        cells = [
            f"{gains[span]:+.2f}" + (f" ± {errors[span]:.2f}" if len(names) > 1 else "") for span in spans
        ]
        rows.append([f"model above {LABELS[kind]}", *cells])
    clip_psnrs = decibels(scores["model"][:, 0].mean(1))
    results["per_clip"] = [
        {"name": name, "psnr": psnr} for name, psnr in zip(names, clip_psnrs, strict=True)
    ]
    replace_text(out / "metrics.json", json.dumps(results, indent=1))

    entries = []
    for index, name in enumerate(names[:MAX_SHOWN]):
        path = clip_path(out / "samples", clip_name(index, name), truths.shape[1])
        write_clip(path, np.concatenate([predictions["model"][index], truths[index]], axis=2), fps)
        entries.append({"file": path.name, "caption": f"{name}: {clip_psnrs[index]:.1f} dB"})
    figures = (
        chart(title, {LABELS[kind]: list(enumerate(results[kind][key], 1)) for kind in scores}, "step")
        for key, title in (("psnr", "PSNR, dB"), ("ssim", "SSIM"))
    )
    advice = ERROR_ADVICE if len(names) > 1 else "One clip gives no standard error, and no other actions."
    body = f'<div class="grid">{table(rows)}</div><p>{advice}</p>{charts("By steps ahead", figures)}'
    body += f"<h2>Predicted, with the true clip on the right</h2>{gallery('samples', entries, wide=True)}"
    write_page(out, f"Predictions of {protocol['ckpt'] or protocol['samples']}", body, protocol)
    for label, *cells in rows:
        print0(f"{label:36}" + "".join(f"{cell:>16}" for cell in cells))
    print0(f"{advice}\n{pluralize(len(names), 'clip')}. Report: {out / 'report.html'}")


def predict_all(pipe: TextToVideo | FramesToVideo, clips: Batch, args: Any) -> np.ndarray:
    """Ranks take whole batches, so even the rounding is that of a single process."""
    local = {}
    starts = evaluation.shard(range(0, len(clips["text"]), args.batch_size))
    with progress_bar("predicting", len(starts), unit="batch", delay=1) as bar:
        for start in starts:
            batch = {key: values[start : start + args.batch_size] for key, values in clips.items()}
            positions = range(start, start + len(batch["text"]))
            with autocast(pipe.device, args.precision):
                local[start] = predict(pipe, batch, positions, args.seed)
            bar.update()
    return np.concatenate(evaluation.gather(local))


def score_predictions(args: Any, pipe: TextToVideo | FramesToVideo | None) -> None:
    """For a model of train_dit.py or train_mar.py, or without one for --samples. Every rank calls this."""
    given, new = segment_frames(pipe) if pipe else (1, 1)
    source = args.source(single_size_buckets(args.size, given + new, 1), isinstance(pipe, TextToVideo))
    protocol: Scores = {"fingerprint": None}
    if isinstance(pipe, TextToVideo):
        source = replace(source, actions=bool(pipe.config.actions))
        protocol = pipe.fingerprints()
    elif pipe:
        source = replace(source, resize=replace(source.resize, stretch=pipe.config.sampling.stretch))
        protocol["fingerprint"] = fingerprint(pipe.model.state_dict())

    # The start of each clip that the run has not trained on.
    name = str(args.ckpt or args.samples)
    out, index = evaluation.open_folder(args, Path("runs/eval-dit"), name, list(protocol.values()))
    true_set, *sample_sets = open_clips(args, source, out, index)
    rows, frames, is_held_out = choose_episodes(true_set, given, args.horizon, args.max_files, args.ckpt)
    shape: Shape = (frames, args.size[0], args.size[1])
    clips = FirstWindows(true_set)[shape, rows]
    if not clips:
        raise InputError(f"no file of {args.data} could be read")
    names = names_of(true_set, clips["row"].tolist())

    if pipe:
        predictions = {"model": predict_all(pipe, clips, args)}
        if source.actions and len(names) > 1:  # each episode gets those of the one before
            actions = [clips["actions"][-1], *clips["actions"][:-1]]
            swapped = clips | {"actions": actions, "frames": clips["frames"].roll(1, 0)}
            predictions["other_actions"] = predict_all(pipe, swapped, args)
    else:
        predictions = {"model": true_frames(read_namesakes(sample_sets[0], names, shape))}
    if dist.get_rank() == 0:
        protocol |= {"given_frames": given, "horizon": frames - given, "held_out": is_held_out}
        protocol = evaluation.describe(args) | protocol
        write_predictions(out, protocol, names, true_frames(clips), predictions, true_set.fps)
