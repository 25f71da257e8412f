"""Score an autoencoder's reconstructions with Open-Sora's test loss, PSNR, SSIM and LPIPS.

    python eval_vae.py                                         the patch autoencoder, on the built-in clips
    python eval_vae.py --vae runs/vae --data my_clips
    torchrun --nproc_per_node 8 eval_vae.py --vae hpcai-tech/OpenSora-VAE-v1.2 --data test.csv --lpips lpips/

Every clip counts once, and the figures depend neither on the batch size nor on the number of ranks.
"""

import json
import math
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from data.buckets import single_size_buckets
from data.cli import evaluation, flags
from data.cli.page import chart, charts, gallery, tiles, write_page
from data.cli.parser import Parser, flag, merge_flags
from data.formats.writer import clip_path, write_clip
from data.loader import Batch, FirstWindows
from data.previews import clips_for_pca
from data.scan import scan
from models.metrics import LPIPS, VAELoss, psnr, reconstruction_previews, ssim, to_unit_range
from models.presets.vae import PRESETS, read_autoencoder
from models.reconstruction import AutoencoderConfig, Reconstruction
from models.runtime import distributed
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import Count, Layer, Name, Positive, plain
from models.runtime.console import InputError, print0, progress_bar, short_errors
from models.runtime.files import replace_text
from models.runtime.rng import BatchRNG
from models.runtime.weights import fingerprint
from models.vae.base import Autoencoder, to_video

OPEN_SORA_SCRIPT_DEFAULTS = {"size": (256, 256), "frames": 16, "frame_interval": 3}
GALLERY_CLIPS = 4  # the report shows this many of the best clips, and of the worst
Scores = dict[str, Any]  # one clip's scores


# fmt: off
@dataclass(frozen=True)
class Args(flags.ClipArgs, flags.VAELossArgs, flags.DeviceArgs):
    """eval_vae.py's own; --size and --frames default to the VAE's training shape, or 256 and 17 if released"""

    vae: Name | None = flag(
        None, "autoencoder: a file, folder, run or hub name (default: the patch one, fitted to the data)",
        "--ckpt-path")
    out: Path | None = flag(None, "folder for metrics.json and report.html (default: runs/eval/NAME)")
    seed: Count = flag(0, "seed of the noise that samples the posterior")
    data_path: Path | None = flag(
        None, "like --data, but with the defaults of Open-Sora's script: 16 frames of 256x256, every third")
    reduction: Literal["clip", "frame"] = flag("clip", "sum the pixel error over each whole clip, or over each frame")
    batch_size: Positive = flag(4, "clips in a batch, on each rank")
    workers: flags.Workers = flag(0, "data loader processes for each rank")
    precision: Literal["fp32", "bf16", "fp16"] = flag("fp32", "autocast dtype; sums are never below float32")
# fmt: on


def score_batch(pipe: Reconstruction, batch: Batch, args: Args) -> tuple[list[Scores], float]:
    """A row of scores for each clip, and the seconds that the autoencoder took."""
    device = pipe.device
    video = to_video(batch["video"], device)  # (B, 3, T, H, W) in [-1, 1]
    rng = BatchRNG(args.seed, "evaluate", 0, batch["key"].tolist(), device)  # keyed by each file's name
    start = time.perf_counter()
    with distributed.autocast(device, args.precision):
        reconstruction, moments = pipe.model(video, rng)
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
        loss_terms = pipe.objective(video, reconstruction, moments, pipe.lpips)  # each (B)

    true = to_unit_range(video, keep_on_gpu=True)
    decoded = to_unit_range(reconstruction, keep_on_gpu=True)
    mse = (true - decoded).square().mean((1, 3, 4))
    by_frame = {"psnr": psnr(true, decoded), "ssim": ssim(true, decoded), "mse": mse}  # each (B, T)
    columns = loss_terms | {name: values.mean(1) for name, values in by_frame.items()}
    columns |= {f"{name}_by_frame": values for name, values in by_frame.items()}
    lists = {name: values.tolist() for name, values in columns.items()}
    rows = []
    for index, path in enumerate(batch["path"]):
        scores = {name: values[index] for name, values in lists.items()}
        rows.append({"row": batch["row"][index].item(), "path": path} | scores)
    return rows, seconds


def read_args(typed: Layer, start: Checkpoint | None) -> Args:
    """The fields' defaults < how the autoencoder trained < Open-Sora's script < the command line."""
    data = typed.get("data") or typed.get("data_path")
    trained = {}
    if start:
        trained = plain(AutoencoderConfig.of(start["config"]).sampling)
        trained |= evaluation.trained_with(typed["vae"], data, evaluation.LAYOUT_FLAGS)
    open_sora = OPEN_SORA_SCRIPT_DEFAULTS if typed.get("data_path") else {}
    if typed.get("data") and open_sora:
        print0("--data is given, so --data-path only selects the defaults of Open-Sora's script")
    return Args.of(merge_flags(Args, trained, open_sora, typed, {"data": data}))


def average_rows(rows: list[Scores]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Each score's mean over all clips, and its mean at each frame position, which leaves stills out."""
    names = [name for name, value in rows[0].items() if isinstance(value, float) and name != "mse"]
    means = {name: math.fsum(row[name] for row in rows) / len(rows) for name in names}
    frames = max(len(row["mse_by_frame"]) for row in rows)
    full_length = [row for row in rows if len(row["mse_by_frame"]) == frames]
    by_frame = {
        name: np.mean([row[f"{name}_by_frame"] for row in full_length], axis=0).tolist()
        for name in ("psnr", "ssim", "mse")
    }
    return means, by_frame


def describe_protocol(
    args: Args, vae: Autoencoder, lpips: LPIPS | None, data_fingerprint: str
) -> dict[str, Any]:
    """Everything that the scores depend on, so that two results can be told to be comparable."""
    return evaluation.describe(args) | {
        "autoencoder": {
            "kind": vae.kind,
            "fingerprint": fingerprint(vae.state_dict()),
            **asdict(vae.config),
        },
        "data_fingerprint": data_fingerprint,
        "window": "the first frames, resized to cover the size and cropped in the middle",
        "posterior": "sampled, with noise keyed by the file's name" if vae.has_posterior else "none",
        "perceptual": f"LPIPS (VGG), weights {fingerprint(lpips.state_dict())}" if lpips else "left out",
        "metrics": "for each frame, on RGB in [0, 1], clamped but not rounded; "
        "then the mean of each clip's mean",
    }


def reconstruction_gallery(
    args: Args, vae: Autoencoder, windows: FirstWindows, rows: list[Scores], title: str, out: Path
) -> str:
    """Write these clips beside their reconstructions, and return the HTML that shows them."""
    device = next(vae.parameters()).device
    entries: list[dict[str, str]] = []
    for row in rows:
        shape = (len(row["mse_by_frame"]), args.size[0], args.size[1])
        if not (batch := windows[shape, [row["row"]]]):
            continue
        video = to_video(batch["video"], device)[0]
        with distributed.autocast(device, args.precision):
            [clip], [caption] = reconstruction_previews(vae, [video], args.seed, batch["key"].tolist())
        path = clip_path(out / "samples", f"{title.lower()}-{len(entries)}", len(clip))
        write_clip(path, clip, windows.dataset.fps)
        entries.append({"file": path.name, "caption": f"{caption}, {Path(row['path']).name}"})
    return f"<h2>{title} clips, beside their reconstructions</h2>{gallery('samples', entries)}"


def label(name: str) -> str:
    is_acronym = name in ("nll", "kl", "lpips", "psnr", "ssim", "mse")
    return name.upper() if is_acronym else name.replace("_", " ").capitalize()


@torch.no_grad()
def main(typed: Layer) -> None:
    # Device and process group. Ranks exchange only Python objects, so gloo serves on any device.
    device = distributed.choose_device(typed.get("device"))
    distributed.tune_backends(tf32=False, cudnn_benchmark=False)  # true float32, and repeatable
    dist.init_process_group("gloo", timeout=timedelta(days=1), **distributed.rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    with distributed.rank_zero_first():
        start = read_autoencoder(typed["vae"]) if typed.get("vae") else None
    args = read_args(typed | {"device": device.type}, start)

    # Data. All of the user's files are scored. Of the built-in set, the clips that no run trains on are.
    weights = [fingerprint(start["model"]) if start else None]
    out, index = evaluation.open_folder(args, Path("runs/eval"), args.vae or "patch", weights)
    source = args.source(single_size_buckets(args.size, args.frames, args.batch_size), captions=False)
    [(train_set, test_set)] = distributed.on_rank_zero(
        lambda: scan([source], None, index, thorough=False, hold_out=False)
    )
    windows = FirstWindows(test_set)

    # The pipeline: the autoencoder, the objective and its LPIPS network.
    if not start:
        print0("without --vae, this scores the patch autoencoder, fitted by PCA to the data")
    base = start["config"] if start else {"preset": "tiny"} | PRESETS["tiny"]["config"]
    config = AutoencoderConfig.of(base | {"sampling": {"size": args.size}})
    objective = VAELoss(args.kl_weight, args.perceptual_weight, args.reduction)
    pipe = Reconstruction.build(config, start, objective, args.lpips, videos=clips_for_pca(train_set))
    pipe.to(device)
    vae, lpips = pipe.model.eval(), pipe.lpips
    if vae.kind.startswith("wan") and args.precision != "fp32":
        print0(f"--precision {args.precision} does not apply to Wan's autoencoder, which is scored in fp32")

    # Each rank scores its shard of the clips, and rank 0 goes on with all the rows.
    local_rows: list[Scores] = []
    local_seconds = 0.0
    began = time.perf_counter()
    with progress_bar("scoring", math.ceil(len(test_set.sizes) / world_size), unit="clip", delay=1) as bar:
        for batch in windows.batches(args.batch_size, args.workers, rank, world_size):
            rows, seconds = score_batch(pipe, batch, args)
            local_rows += rows
            local_seconds += seconds
            bar.update(len(rows))
    rows = evaluation.gather({row["row"]: row for row in local_rows})
    model_seconds = max(distributed.all_gather_dict(rank, local_seconds).values())
    if rank != 0:
        return
    if not rows:
        raise InputError(f"no file of {args.data} could be read")
    if broken := [row["path"] for row in rows if not math.isfinite(row["loss"])]:
        raise InputError(
            f"the result for {broken[0]} is not finite: check the weights, or try --precision fp32"
        )

    # metrics.json.
    means, by_frame = average_rows(rows)
    shape = (len(by_frame["mse"]), args.size[0], args.size[1])
    compression = 3 * math.prod(shape) / math.prod(vae.latent_shape(*shape))
    summary = means | {
        "clips": len(rows),
        "failed_clips": len(test_set.sizes) - len(rows),
        "compression_ratio": compression,
        "frames_per_second": sum(len(row["mse_by_frame"]) for row in rows) / model_seconds,
        "seconds": time.perf_counter() - began,
    }
    protocol = describe_protocol(args, vae, lpips, test_set.fingerprint)
    results = protocol | summary | {"by_frame": by_frame, "per_clip": rows}
    replace_text(out / "metrics.json", json.dumps(results, indent=1))
    terms = ", ".join(f"{name} {means[name]:.6g}" for name in means if name not in ("loss", "psnr", "ssim"))
    perceptual = f", LPIPS (VGG) {means['lpips']:.4f}" if lpips else ""
    print0(f"test loss: {means['loss']:.6g} ({terms})")
    print0(f"PSNR {means['psnr']:.3f} dB, SSIM {means['ssim']:.4f}{perceptual}")

    # report.html.
    body = tiles({label(name): value for name, value in summary.items()})
    curves = (chart(label(name), list(enumerate(values, 1)), "frame") for name, values in by_frame.items())
    body += charts("By frame position", curves)
    worst_first = sorted(rows, key=lambda row: row["psnr"])
    body += reconstruction_gallery(args, vae, windows, worst_first[:GALLERY_CLIPS], "Worst", out)
    body += reconstruction_gallery(args, vae, windows, worst_first[::-1][:GALLERY_CLIPS], "Best", out)
    write_page(out, f"An evaluation of {args.vae or 'the fitted patch autoencoder'}", body, protocol)
    print0(f"{len(rows):,} clips, compressed {compression:.4g} times. Report: {out / 'report.html'}")


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(Parser(__doc__, Args).typed())
        dist.destroy_process_group()
