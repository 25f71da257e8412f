"""Score an autoencoder's reconstructions with Open-Sora's test loss, PSNR, SSIM and LPIPS.

    python eval_vae.py                                         the patch autoencoder, on the built-in clips
    python eval_vae.py --vae runs/vae --data my_clips --out runs/eval
    torchrun --nproc_per_node 8 eval_vae.py --vae hpcai-tech/OpenSora-VAE-v1.2 --data test.csv --lpips lpips/

Every clip counts once, and the figures depend neither on the batch size nor on the number of ranks.
"""

import argparse
import json
import math
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data.buckets import single_size_buckets
from data.cli import flags
from data.cli.log import lock_run_dir
from data.cli.report import chart, charts, gallery, tiles, write_page
from data.clips import FirstWindows, Layout, Resize, Source, Stride
from data.formats.writer import clip_path, write_clip
from data.loader import Batch, to_video
from data.previews import clips_for_pca
from data.scan import scan
from models.metrics import LPIPS, VAELoss, load_lpips, psnr, reconstruction_previews, ssim, to_unit_range
from models.presets.vae import build_autoencoder, read_autoencoder
from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError, print0, progress_bar, short_errors
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    autocast,
    broadcast_object,
    choose_device,
    rendezvous,
    tune_backends,
)
from models.runtime.rng import BatchRNG
from models.runtime.weights import fingerprint
from models.vae.base import Autoencoder, check_size
from models.vae.patch import PatchConfig, fit_pca_autoencoder

DEFAULTS = {"size": (32, 32), "frames": 8, "frame_interval": 1}
RELEASED_DEFAULTS = {"size": (256, 256), "frames": 17}  # how Open-Sora scores its released VAE
OPEN_SORA_SCRIPT_DEFAULTS = {"size": (256, 256), "frames": 16, "frame_interval": 3}
GALLERY_CLIPS = 4  # the report shows this many of the best clips, and of the worst
Row = dict[str, Any]  # one clip's scores


def score_batch(
    vae: Autoencoder, batch: Batch, objective: VAELoss, lpips: LPIPS | None, args: argparse.Namespace
) -> tuple[list[Row], float]:
    """A row of scores for each clip, and the seconds that the autoencoder took."""
    device = next(vae.parameters()).device
    video = to_video(batch["video"], device)  # (B, 3, T, H, W) in [-1, 1]
    rng = BatchRNG(args.seed, "evaluate", 0, batch["key"].tolist(), device)  # keyed by each file's name
    start = time.perf_counter()
    with autocast(device, args.precision):
        reconstruction, moments = vae(video, rng)
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
        loss_terms = objective(video, reconstruction, moments, lpips)  # each (B)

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


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    # fmt: off
    add = parser.add_argument_group("run").add_argument
    add("--vae", "--ckpt-path",
        help="autoencoder: a file, folder, run or hub name (default: the patch one, fitted to the data)")
    add("--out", type=Path, default=Path("runs/eval"), help="folder for metrics.json and report.html")
    add("--seed", type=flags.count, default=0, help="seed of the noise that samples the posterior")

    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path,
        help="clips and stills to score: a folder or a manifest (default: the built-in moving shapes)")
    add("--data-path", type=Path,
        help="like --data, but with the defaults of Open-Sora's script: 16 frames of 256x256, every third")
    add("--root", type=Path, help="folder that a manifest's paths start from (default: the manifest's)")
    add("--caption-column", help="manifest column of captions, which go unused (default: found by its name)")
    add("--frame-folders", action="store_true", help="read each folder of numbered images as one clip")
    add("--size", type=flags.size,
        help="resolution in pixels, as N or HxW (default: the VAE's training size; 256 if released; else 32)")
    add("--frames", type=flags.length,
        help="frames from the start of each clip (default: the VAE's training length; 17 if released; else 8)")
    add("--frame-interval", type=flags.length, help="use every n-th frame of a clip (default: 1)")
    add("--fps", type=flags.rate, help="resample clips to this frame rate, in place of --frame-interval")
    add("--no-antialias", dest="antialias", action="store_false",
        help="shrink frames without antialiasing, as Open-Sora does")
    add("--workers", type=flags.count, default=0, help="data loader processes for each rank")

    add = parser.add_argument_group("loss").add_argument
    add("--kl-weight", type=flags.amount, default=1e-6, help="weight of the KL term, if the model has one")
    add("--lpips", type=Path, nargs="+",
        help="weights for the perceptual loss: the files of VGG16 and of the LPIPS heads, or their folder")
    add("--perceptual-weight", type=flags.amount, default=0.1, help="weight of the --lpips term")
    add("--reduction", choices=("clip", "frame"), default="clip",
        help="sum the pixel error over each whole clip, or over each frame")

    add = parser.add_argument_group("device").add_argument
    add("--batch-size", type=flags.positive, default=4, help="clips in a batch, on each rank")
    add("--device", choices=("cuda", "npu", "cpu"),
        help="device to run on (default: the first of these that is present)")
    add("--precision", choices=DTYPES, default="fp32", help="autocast dtype; sums are never below float32")
    # fmt: on
    args = parser.parse_args()
    if args.data and args.data_path:
        print0("--data is given, so --data-path only selects the defaults of Open-Sora's script")
    if args.fps and (args.frame_interval or 1) > 1:
        print0("--fps is given, so --frame-interval has no effect")
    return args


def apply_defaults(args: argparse.Namespace, ckpt: Checkpoint | None) -> None:
    """Every setting comes from its flag, else from how the checkpoint was trained, else from DEFAULTS."""
    defaults = DEFAULTS | (ckpt["config"].get("sampling", RELEASED_DEFAULTS) if ckpt else {})
    if args.data_path:
        defaults |= OPEN_SORA_SCRIPT_DEFAULTS
    flags.fill_defaults(args, {name: defaults[name] for name in DEFAULTS})
    args.data = args.data or args.data_path


def average_rows(rows: list[Row]) -> tuple[dict[str, float], dict[str, list[float]]]:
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
    args: argparse.Namespace, vae: Autoencoder, lpips: LPIPS | None, data_fingerprint: str
) -> dict[str, Any]:
    """Everything that the scores depend on, so that two results can be told to be comparable."""
    return flags.as_json(vars(args)) | {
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
    args: argparse.Namespace, vae: Autoencoder, windows: FirstWindows, rows: list[Row], title: str
) -> str:
    """Write these clips beside their reconstructions, and return the HTML that shows them."""
    device = next(vae.parameters()).device
    entries: list[dict[str, str]] = []
    for row in rows:
        shape = (len(row["mse_by_frame"]), args.size[0], args.size[1])
        if not (batch := windows[shape, [row["row"]]]):
            continue
        video = to_video(batch["video"], device)[0]
        with autocast(device, args.precision):
            [clip], [caption] = reconstruction_previews(vae, [video], args.seed, batch["key"].tolist())
        path = clip_path(args.out / "samples", f"{title.lower()}-{len(entries)}", len(clip))
        write_clip(path, clip, windows.dataset.fps)
        entries.append({"file": path.name, "caption": f"{caption}, {Path(row['path']).name}"})
    return f"<h2>{title} clips, beside their reconstructions</h2>{gallery('samples', entries)}"


def label(name: str) -> str:
    is_acronym = name in ("nll", "kl", "lpips", "psnr", "ssim", "mse")
    return name.upper() if is_acronym else name.replace("_", " ").capitalize()


@torch.no_grad()
def main(args: argparse.Namespace) -> None:
    # Device and process group. Ranks exchange only Python objects, so gloo serves on any device.
    device = choose_device(args.device)
    tune_backends(tf32=False, cudnn_benchmark=False)  # true float32, and the same kernels in every run
    args.device = device.type
    dist.init_process_group("gloo", timeout=timedelta(days=1), **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        lock_run_dir(args.out, training=False)
    ckpt = read_autoencoder(args.vae) if args.vae else None
    apply_defaults(args, ckpt)

    # Data. All of the user's files are scored. Of the built-in set, the clips that no run trains on are.
    source = Source(
        path=args.data,
        buckets=single_size_buckets(args.size, args.frames, args.batch_size),
        layout=Layout(args.root, args.frame_folders, args.caption_column),
        stride=Stride(args.frame_interval, args.fps),
        resize=Resize(args.antialias),
    )
    datasets = None
    if rank == 0:
        [datasets] = scan([source], None, args.out, thorough=False, hold_out=False)
    train_set, test_set = broadcast_object(datasets)
    windows = FirstWindows(test_set)

    # The model and the objective.
    if ckpt:
        vae = build_autoencoder(ckpt["config"]["vae"], ckpt["model"], args.vae)
    else:
        print0("without --vae, this scores the patch autoencoder, fitted by PCA to the data")
        fitted = fit_pca_autoencoder(PatchConfig(), clips_for_pca(train_set)) if rank == 0 else None
        vae = broadcast_object(fitted)
    check_size(args.size, vae.stride)
    vae.to(device).eval()
    if vae.kind == "wan" and args.precision != "fp32":
        print0(f"--precision {args.precision} does not apply to Wan's autoencoder, which is scored in fp32")
    lpips = load_lpips(args.lpips).to(device) if args.lpips else None
    if not lpips:
        print0("without --lpips, the loss leaves the perceptual term out")
    objective = VAELoss(args.kl_weight, args.perceptual_weight, args.reduction)

    # Each rank scores its shard of the clips, and rank 0 goes on with all the rows.
    local_rows: list[Row] = []
    local_seconds = 0.0
    start = time.perf_counter()
    with progress_bar("scoring", math.ceil(len(test_set.sizes) / world_size), unit="clip", delay=1) as bar:
        for batch in windows.batches(args.batch_size, args.workers, rank, world_size):
            rows, seconds = score_batch(vae, batch, objective, lpips, args)
            local_rows += rows
            local_seconds += seconds
            bar.update(len(rows))
    shards = all_gather_dict(rank, local_rows).values()
    model_seconds = max(all_gather_dict(rank, local_seconds).values())
    if rank != 0:
        return
    rows = sorted((row for shard in shards for row in shard), key=lambda row: row["row"])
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
        "seconds": time.perf_counter() - start,
    }
    protocol = describe_protocol(args, vae, lpips, test_set.fingerprint)
    results = protocol | summary | {"by_frame": by_frame, "per_clip": rows}
    (args.out / "metrics.json").write_text(json.dumps(results, indent=1))
    terms = ", ".join(f"{name} {means[name]:.6g}" for name in means if name not in ("loss", "psnr", "ssim"))
    perceptual = f", LPIPS (VGG) {means['lpips']:.4f}" if lpips else ""
    print0(f"test loss: {means['loss']:.6g} ({terms})")
    print0(f"PSNR {means['psnr']:.3f} dB, SSIM {means['ssim']:.4f}{perceptual}")

    # report.html.
    body = tiles({label(name): value for name, value in summary.items()})
    curves = (chart(label(name), list(enumerate(values, 1)), "frame") for name, values in by_frame.items())
    body += charts("By frame position", curves)
    worst_first = sorted(rows, key=lambda row: row["psnr"])
    body += reconstruction_gallery(args, vae, windows, worst_first[:GALLERY_CLIPS], "Worst")
    body += reconstruction_gallery(args, vae, windows, worst_first[::-1][:GALLERY_CLIPS], "Best")
    write_page(args.out, f"An evaluation of {args.vae or 'the fitted patch autoencoder'}", body, protocol)
    print0(f"{len(rows):,} clips, compressed {compression:.4g} times. Report: {args.out / 'report.html'}")


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(parse_args())
        dist.destroy_process_group()
