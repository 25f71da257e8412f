"""Score an autoencoder: Open-Sora's test loss, PSNR, SSIM and LPIPS.

    python eval_vae.py                                         the fitted patch autoencoder on the built-in clips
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
from data.clips import FirstWindows, Source
from data.formats.manifest import Layout
from data.formats.media import Resize
from data.formats.probe import Stride
from data.formats.writer import clip_path, write_clip
from data.loader import clips_for_pca, to_video
from data.scan import scan
from models.metrics import VAELoss, load_lpips, psnr, reconstruction_previews, ssim, to_unit_range
from models.presets.vae import build_autoencoder, read_autoencoder
from models.runtime.console import InputError, print0, progress_bar, short_errors
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    autocast,
    broadcast_object,
    choose_device,
    rendezvous,
)
from models.runtime.rng import BatchRNG
from models.runtime.weights import fingerprint
from models.vae.base import check_size
from models.vae.patch import PatchConfig, fit_pca_autoencoder

SHOWN = 4  # of the best clips, and of the worst
DEFAULTS = {"size": (32, 32), "frames": 8, "frame_interval": 1}
RELEASED = {"size": (256, 256), "frames": 17}  # how Open-Sora scores its autoencoder
ORIGINAL = {
    "size": (256, 256),
    "frames": 16,
    "frame_interval": 3,
}  # its evaluation script, which --data-path selects
LABELS = {name: name.upper() for name in ("nll", "kl", "lpips", "psnr", "ssim")}


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("run").add_argument
    add(
        "--vae",
        "--ckpt-path",
        help="a file, folder, run or hub name (default: a patch one, fitted to the data)",
    )
    add("--out", type=Path, default=Path("runs/eval"), help="the folder for metrics.json and report.html")
    add("--seed", type=flags.count, default=0, help="decides the posterior's noise")

    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path, help="a folder or a manifest (default: the built-in set)")
    add(
        "--data-path",
        type=Path,
        help="the same, with the original's 16 frames of 256x256 at an interval of 3",
    )
    add("--root", type=Path, help="what a manifest's paths are relative to (default: its own folder)")
    add("--caption-column", help="a table's column of captions, if its name does not tell")
    add("--frame-folders", action="store_true", help="read each folder of numbered pictures as one clip")
    add(
        "--size",
        type=flags.size,
        help="N or HxW (default: as the --vae was trained; 256 if released; else 32)",
    )
    add("--frames", type=flags.length, help="the first frames of each clip (default: likewise; 17; 8)")
    add("--frame-interval", type=flags.length, help="use every n-th frame (default: 1)")
    add("--fps", type=flags.rate, help="or pick frames by their times, at this rate")
    add("--no-antialias", dest="antialias", action="store_false", help="shrink clips as the original does")
    add("--workers", type=flags.count, default=0, help="loader processes for each rank")

    add = parser.add_argument_group("loss").add_argument
    add("--kl-weight", type=flags.amount, default=1e-6, help="of the posterior's KL, if there is one")
    add(
        "--lpips",
        type=Path,
        nargs="+",
        help="VGG16's weights and the LPIPS heads: two files, or their folder",
    )
    add("--perceptual-weight", type=flags.amount, default=0.1, help="of LPIPS, if --lpips is given")
    add("--reduction", choices=("clip", "frame"), default="clip", help="what the error is summed over")

    add = parser.add_argument_group("device").add_argument
    add("--batch-size", type=flags.positive, default=4, help="clips at a time on each rank")
    add("--device", choices=("cuda", "npu", "cpu"), help="default: the first of these that is present")
    add("--precision", choices=DTYPES, default="fp32", help="of the networks; sums are never below float32")
    return parser.parse_args()


@torch.no_grad()
def main(args: argparse.Namespace) -> None:
    # Device and process group. Ranks meet only to share the plan and the rows, so gloo serves on any device.
    device = choose_device(args.device)
    dist.init_process_group("gloo", timeout=timedelta(days=1), **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        lock_run_dir(args.out, training=False)
    saved = read_autoencoder(args.vae) if args.vae else None
    trained = saved["config"].get("sampling", RELEASED) if saved else {}
    defaults = DEFAULTS | trained | (ORIGINAL if args.data_path else {})
    vars(args).update({flag: defaults[flag] for flag in DEFAULTS if getattr(args, flag) is None})
    args.data, args.device = args.data or args.data_path, device.type

    # Data. Nothing is held out; the built-in set is scored on clips that no run trains on.
    buckets = single_size_buckets(args.size, args.frames, args.batch_size)
    layout = Layout(args.root, args.frame_folders, args.caption_column)
    source = Source(
        args.data, buckets, layout, Stride(args.frame_interval, args.fps), Resize(args.antialias)
    )
    found = scan([source], None, args.out, thorough=False, hold_out=False)[0] if rank == 0 else None
    train_set, dataset = broadcast_object(found)
    windows = FirstWindows(dataset)

    # The model and its loss.
    if saved:
        vae = build_autoencoder(saved["config"]["vae"], saved["model"], args.vae)
    else:
        print0("without --vae, this scores the patch autoencoder, fitted by PCA to the data")
        vae = broadcast_object(
            fit_pca_autoencoder(PatchConfig(), clips_for_pca(train_set)) if rank == 0 else None
        )
    check_size(args.size, vae.stride)
    vae.to(device).eval()
    lpips = load_lpips(args.lpips).to(device) if args.lpips else None
    if not lpips:
        print0("without --lpips, the loss leaves the perceptual term out")
    objective = VAELoss(args.kl_weight, args.perceptual_weight, args.reduction)

    # A row for each clip of this rank's share.
    rows: list[dict[str, Any]] = []
    began, model_seconds = time.perf_counter(), 0.0
    with progress_bar("scoring", math.ceil(len(dataset.sizes) / world_size), unit="clip", delay=1) as bar:
        for batch in windows.batches(args.batch_size, args.workers, rank, world_size):
            video, started = to_video(batch["video"], device), time.perf_counter()
            with autocast(device, args.precision):
                reconstruction, moments = vae(
                    video, BatchRNG(args.seed, "evaluate", 0, batch["key"].tolist(), device)
                )
                a, b = to_unit_range(video), to_unit_range(reconstruction)  # this waits for the device
                model_seconds += time.perf_counter() - started
                parts = objective(video, reconstruction, moments, lpips)
            by_frame = {"psnr": psnr(a, b), "ssim": ssim(a, b), "mse": (a - b).square().mean((1, 3, 4))}
            columns = parts | {name: values.mean(1) for name, values in by_frame.items()}
            columns |= {f"{name}_by_frame": values for name, values in by_frame.items()}
            listed = {"row": batch["row"].tolist(), "path": batch["path"]} | {
                k: v.tolist() for k, v in columns.items()
            }
            rows += [
                dict(zip(listed, values, strict=True)) for values in zip(*listed.values(), strict=True)
            ]
            bar.update(len(video))

    shares = all_gather_dict(rank, (rows, model_seconds)).values()
    if rank:
        return
    rows = sorted((row for share, _ in shares for row in share), key=lambda row: row["row"])
    if not rows:
        raise InputError(f"no file of {args.data} could be read")
    if broken := [row["path"] for row in rows if not math.isfinite(row["loss"])]:
        raise InputError(
            f"the result for {broken[0]} is not finite: check the weights, or try --precision fp32"
        )

    # Means over clips. Stills count like clips, but are left out of the error by frame position.
    frames = max(len(row["mse_by_frame"]) for row in rows)
    scores = [name for name, value in rows[0].items() if isinstance(value, float) and name != "mse"]
    means = {name: math.fsum(row[name] for row in rows) / len(rows) for name in scores}
    by_position = {
        name: np.mean([v for row in rows if len(v := row[f"{name}_by_frame"]) == frames], axis=0).tolist()
        for name in ("psnr", "ssim", "mse")
    }
    summary = means | {
        "clips": len(rows),
        "failed_clips": len(dataset.sizes) - len(rows),
        "compression_ratio": 3
        * frames
        * math.prod(args.size)
        / math.prod(vae.latent_shape(frames, *args.size)),
        "frames_per_second": sum(len(row["mse_by_frame"]) for row in rows)
        / max(seconds for _, seconds in shares),
        "seconds": time.perf_counter() - began,
    }
    protocol = flags.as_json(vars(args)) | {
        "autoencoder": {
            "kind": vae.kind,
            "fingerprint": fingerprint(vae.state_dict()),
            **asdict(vae.config),
        },
        "data_fingerprint": dataset.fingerprint,
        "window": "the first frames, resized to cover the size and cropped in the middle",
        "posterior": "sampled, with noise keyed by the file's name" if vae.has_posterior else "none",
        "perceptual": f"LPIPS (VGG), weights {fingerprint(lpips.state_dict())}" if lpips else "left out",
        "metrics": "for each frame, on RGB in [0, 1], clamped but not rounded; then the mean of each clip's mean",
    }
    results = protocol | summary | {"by_frame": by_position, "per_clip": rows}
    (args.out / "metrics.json").write_text(json.dumps(results, indent=1))
    terms = ", ".join(f"{name} {means[name]:.6g}" for name in means if name not in ("loss", "psnr", "ssim"))
    print0(f"test loss: {means['loss']:.6g} ({terms})")
    perceptual = f", LPIPS (VGG) {means['lpips']:.4f}" if lpips else ""
    print0(f"PSNR {means['psnr']:.3f} dB, SSIM {means['ssim']:.4f}{perceptual}")
    print0(
        f"{len(rows):,} clips, compressed {summary['compression_ratio']:.4g} times. Report: {args.out / 'report.html'}"
    )

    # The report.
    body = tiles(
        {LABELS.get(name, name.replace("_", " ").capitalize()): value for name, value in summary.items()}
    )
    curves = (
        chart(name.upper(), list(enumerate(values, 1)), "frame") for name, values in by_position.items()
    )
    body += charts("By frame position", curves)
    ranked, (height, width) = sorted(rows, key=lambda row: row["psnr"]), args.size
    for title, chosen in {"Worst": ranked[:SHOWN], "Best": ranked[::-1][:SHOWN]}.items():
        shown: list[dict[str, str]] = []
        for batch in filter(
            None, (windows[(len(row["mse_by_frame"]), height, width), [row["row"]]] for row in chosen)
        ):
            video = to_video(batch["video"], device)[0]
            with autocast(device, args.precision):
                [clip], [caption] = reconstruction_previews(vae, [video], args.seed, batch["key"].tolist())
            path = clip_path(args.out / "samples", f"{title.lower()}-{len(shown)}", len(clip))
            write_clip(path, clip, dataset.fps)
            shown.append({"file": path.name, "caption": f"{caption}, {Path(batch['path'][0]).name}"})
        body += f"<h2>{title} clips, beside their reconstructions</h2>{gallery('samples', shown)}"
    write_page(args.out, f"An evaluation of {args.vae or 'the fitted patch autoencoder'}", body, protocol)


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(parse_args())
        dist.destroy_process_group()
