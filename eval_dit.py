"""Score generated clips against true ones: two distances, each sample's nearest true window, and the loss.

    python eval_dit.py --ckpt runs/shapes                      a run on the built-in clips
    python eval_dit.py --ckpt runs/mine --data my_clips        generate for the data's captions
    python eval_dit.py --samples made --data my_clips --size 64 --frames 8 --frame-interval 2
    torchrun --nproc_per_node 8 eval_dit.py --ckpt runs/xl --data test.csv --features facebook/dinov2-small

The figures do not depend on the number of ranks. docs/evaluation.md says how to read them.
"""

import argparse
import math
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data.buckets import single_size_buckets
from data.cli import flags
from data.cli.eval_outputs import nearest_gallery, remove_earlier_clips, write_results
from data.cli.log import lock_run_dir
from data.clips import Layout, Resize, Source, Stride
from data.footage import (
    Dataset,
    Footage,
    Row,
    Sample,
    best_matches,
    choose_rows,
    read_footage,
    read_sample,
    score_file,
    training_windows,
)
from data.formats.writer import clip_name, clip_path, write_clip
from data.loader import to_video
from data.scan import scan
from data.shapes import ShapesDataset
from models.diffusion import FIXED_TIMESTEPS, at_timestep
from models.metrics import DinoFeatures, Groups, PixelFeatures, energy_distance
from models.presets.dit import build_text_to_video, load_dit, shape_grid
from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError, print0, progress_bar, short_errors
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    autocast,
    broadcast_object,
    choose_device,
    default_precision,
    moved_to,
    rank_zero_first,
    rendezvous,
    tune_backends,
)
from models.runtime.rng import BatchRNG, make_generator
from models.runtime.weights import fingerprint
from models.text_encoder import batch_features
from models.text_to_video import Sampling, TextToVideo
from models.vae.base import check_finite, check_size

DEFAULTS = {"size": (32, 32), "frames": 8, "frame_interval": 1, "fps": None, "antialias": True}
MODEL_FLAGS = ("--vae", "--text-encoder", "--num-sample", "--steps", "--guidance", "--seed", "--precision")
MIN_SIDE = 8  # the coarsest pixel features are at a quarter of the size, and need two pixels


def fixed_losses(pipeline: TextToVideo, footage: Footage, indices: list[int]) -> list[float]:
    """A file's mean loss at each of FIXED_TIMESTEPS, with no frame mask and no caption dropout."""
    device = next(pipeline.model.parameters()).device
    with moved_to(pipeline.text_encoder, device):
        text_features = pipeline.text_encoder([footage.caption])
    text, text_mask = batch_features(text_features, pipeline.text_encoder.max_length, device)
    fps = torch.tensor([footage.fps], device=device)
    losses = []
    for index in indices:
        video = to_video(torch.from_numpy(footage.window(index)).permute(3, 0, 1, 2)[None], device)
        frames, height, width = video.shape[2:]
        rng = BatchRNG(0, "loss", footage.row, [index], device)
        latents = pipeline.encode(video, rng)  # (1, C, T, H, W)
        noise = rng.normal(*latents.shape[1:])
        for timestep in FIXED_TIMESTEPS:
            objective = at_timestep(pipeline.objective, timestep)
            t = objective.draw_times(rng, (frames, height, width))
            noisy = objective.add_noise(latents, noise, t, None)
            prediction = pipeline.model(noisy, t, text, text_mask, fps, (height, width))
            losses.append(objective.loss(prediction, latents, noise, t, None))
    means = torch.cat(losses).view(len(indices), -1).mean(0)
    check_finite(means, "the loss")
    return means.tolist()


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    # fmt: off
    add = parser.add_argument_group("samples").add_argument
    add("--ckpt", help="model to sample: a run folder, a checkpoint in it, a model.pt or released weights")
    add("--samples", type=Path, help="clips made by anything, in place of --ckpt: a folder or a manifest")
    add("--vae", help="autoencoder: a file, folder, run or hub name (default: the checkpoint's)")
    add("--text-encoder", help="text encoder: a T5's hub name or folder, or words (default: the checkpoint's)")
    add("--num-sample", type=flags.number(int, 1, 10_000),
        help="clips to generate for each file's caption (default: enough for 64 in all, but from 2 to 8)")
    add("--steps", type=flags.number(int, 1, 10_000), help="denoising steps (default: the checkpoint's)")
    add("--guidance", type=flags.amount, help="classifier-free guidance scale (default: the checkpoint's)")
    add("--seed", type=flags.count, default=0, help="seed of the samples' noise; true clips always use 0")

    add = parser.add_argument_group("true clips").add_argument
    add("--data", type=Path, help="true clips: a folder or a manifest (default: the built-in moving shapes)")
    add("--root", type=Path, help="folder that a manifest's paths start from (default: the manifest's)")
    add("--caption-column", help="manifest column that holds the captions (default: found by its name)")
    add("--frame-folders", action="store_true", help="read each folder of numbered images as one clip")
    add("--size", type=flags.size, help="resolution in pixels, as N or HxW (default: the run's, else 32)")
    add("--frames", type=flags.length, help="frames in each window and sample (default: the run's, else 8)")
    add("--frame-interval", type=flags.length,
        help="use every n-th frame of a true clip (default: the run's, else 1)")
    add("--fps", type=flags.rate,
        help="resample true clips to this frame rate, in place of --frame-interval (default: the run's)")
    add("--antialias", action=argparse.BooleanOptionalAction,
        help="shrink frames with antialiasing, which Open-Sora does not (default: the run's, else on)")
    add("--max-files", type=flags.positive, default=128, help="files to use, drawn at random if there are more")
    add("--windows", type=flags.number(int, 2), default=128,
        help="true windows for the distances and the loss, spread evenly over the files and within each")

    add = parser.add_argument_group("run").add_argument
    add("--out", type=Path, default=Path("runs/eval-dit"), help="folder for metrics.json, report.html and clips")
    add("--features", default="pixels",
        help="what the distances compare: pixels, or a DINOv2's folder or hub name, as facebook/dinov2-small")
    add("--batch-size", type=flags.positive, default=4, help="samples generated together on each rank")
    add("--device", choices=("cuda", "npu", "cpu"),
        help="device to run on (default: the first of these that is present)")
    add("--precision", choices=DTYPES,
        help="the model's autocast dtype (default: bf16 on a GPU that has it, else fp32)")
    # fmt: on
    args = parser.parse_args()
    if bool(args.ckpt) == bool(args.samples):
        parser.error("give either --ckpt, a model to sample, or --samples, a folder of clips")
    if args.samples and parser.typed(*MODEL_FLAGS):
        parser.error(f"these flags need --ckpt: {', '.join(MODEL_FLAGS)}")
    if args.fps and args.frame_interval:
        parser.error("give either --fps or --frame-interval")
    return args


def apply_defaults(args: argparse.Namespace, ckpt: Checkpoint | None) -> None:
    """Every setting comes from its flag, else from how the run trained, else from DEFAULTS."""
    defaults = dict(DEFAULTS)
    if ckpt:
        sampling = ckpt["config"]["sampling"]
        defaults |= {name: sampling[name] for name in ("size", "frames", "steps", "guidance")}
        defaults |= (trained := training_windows(args.ckpt))
        if args.data and not (trained or args.frame_interval or args.fps):
            print0(f"{args.ckpt} is not in a run: give --frame-interval or --fps if it trained with one")
        if not (args.data or sampling.get("built_in")):
            print0("without --data, the true clips are the built-in shapes, which this model did not learn")
    if args.frame_interval or args.fps:  # either replaces both
        defaults |= {"frame_interval": 1, "fps": None}
    flags.fill_defaults(args, defaults)
    args.size = tuple(args.size)
    if min(args.size) < MIN_SIDE:
        raise InputError(f"the distances need a --size of at least {MIN_SIDE}")


def build_data(args: argparse.Namespace) -> list[Dataset]:
    """The true clips and then, with --samples, those files, which are read frame for frame."""
    buckets = single_size_buckets(args.size, args.frames, args.batch_size)
    layout = Layout(args.root, args.frame_folders, args.caption_column)
    stride = Stride(args.frame_interval, args.fps)
    sources = [Source(args.data, buckets, layout, stride, Resize(args.antialias))]
    if args.samples:
        sources.append(Source(args.samples, buckets, Layout(frame_folders=args.frame_folders)))
    datasets = [dataset for _, dataset in scan(sources, None, args.out, thorough=False, hold_out=False)]
    if not args.data:  # clips that no run trains on
        datasets[0] = ShapesDataset("val", args.max_files, buckets)
    return datasets


def shard(items: range | list[int]) -> list[int]:
    return list(items[dist.get_rank() :: dist.get_world_size()])


def gather(local: dict[int, Any]) -> list[Any]:
    """The values of all ranks, in the order of their keys."""
    shards = all_gather_dict(dist.get_rank(), local).values()
    merged = {key: value for entries in shards for key, value in entries.items()}
    return [merged[key] for key in sorted(merged)]


def generate_samples(
    args: argparse.Namespace, pipeline: TextToVideo, sampling: Sampling, captions: list[str]
) -> dict[int, Sample]:
    """This rank's samples. Ranks take whole batches, so even the rounding is that of a single process."""
    starts = shard(range(0, len(captions), args.batch_size))
    samples = {}
    with progress_bar("sampling", len(starts), unit="batch", delay=1) as bar:
        for start in starts:
            prompts = captions[start : start + args.batch_size]
            positions = range(start, start + len(prompts))
            clips = next(pipeline.generate(prompts, positions, args.seed, sampling))
            for position, prompt, clip in zip(positions, prompts, clips, strict=True):
                path = clip_path(args.out / "samples", clip_name(position, prompt), args.frames)
                write_clip(path, clip, sampling.fps)
                samples[position] = Sample(path, clip, prompt)
            bar.update()
    return samples


def summarize(sample_groups: Groups, files: list[Row], per_clip: list[Row]) -> Row:
    true_groups = [file["features"] for file in files]
    second_draw = [features for file in files for features in file["second_draw"]]
    summary: Row = {}
    for kind in ("frame", "motion"):
        summary[f"{kind}_distance"] = energy_distance(sample_groups, true_groups, kind)
        summary[f"true_{kind}_distance"] = energy_distance([second_draw], true_groups, kind)
    for name in ("psnr", "motion_cosine", "psnr_above_control"):
        summary[name] = np.mean([match[name] for match in per_clip])
    summary["control_psnr"] = np.mean([file["control_psnr"] for file in files])
    if "losses" in files[0]:
        losses = np.mean([file["losses"] for file in files], axis=0)
        summary |= {f"val_loss_t{t}": loss for t, loss in zip(FIXED_TIMESTEPS, losses, strict=True)}
        summary["val_loss_fixed"] = losses.mean()
    return summary | {"clips": len(per_clip), "true_windows": sum(map(len, true_groups))}


@torch.no_grad()
def main(args: argparse.Namespace) -> None:
    # Device and process group. Ranks exchange only Python objects, so gloo serves on any device.
    device = choose_device(args.device)
    tune_backends(tf32=False, cudnn_benchmark=False)  # true float32, and the same kernels in every run
    args.device = device.type
    args.precision = args.precision or default_precision(device)
    dist.init_process_group("gloo", timeout=timedelta(days=1), **rendezvous())
    rank = dist.get_rank()
    if rank == 0:
        lock_run_dir(args.out, training=False)

    # The feature extractor and the model.
    pipeline = None
    with rank_zero_first():
        extract = PixelFeatures() if args.features == "pixels" else DinoFeatures(args.features, device)
        ckpt = load_dit(args.ckpt) if args.ckpt else None
        apply_defaults(args, ckpt)
        if ckpt:
            shape_grid(ckpt["config"]).check_frames(args.frames)
            encoders = {"vae": args.vae, "text_encoder": args.text_encoder}
            pipeline = build_text_to_video(ckpt, args.ckpt, device, args.precision, **encoders)
            check_size(args.size, pipeline.vae.stride)

    # Data.
    shape = (args.frames, *args.size)
    datasets = None
    if rank == 0:
        datasets = build_data(args)
        remove_earlier_clips(args.out, inputs=[args.data, args.samples])
    true_set, *sample_sets = broadcast_object(datasets)
    rows = choose_rows(true_set, args.frames, "--data", args.max_files)
    protocol: Row = {"data_fingerprint": true_set.fingerprint, "features": extract.name}

    # Each rank makes or reads its shard of the samples, and then all ranks have them all.
    if ckpt and pipeline:
        args.num_sample = args.num_sample or min(max(2, math.ceil(64 / len(rows))), 8)
        captions = [true_set.caption(row) for row in rows for _ in range(args.num_sample)]
        settings = {name: getattr(args, name) for name in ("size", "frames", "steps", "guidance")}
        sampling = Sampling.of(ckpt["config"]["sampling"] | settings)
        sampling = replace(sampling, fps=true_set.fps, loop_syntax=False)
        protocol |= {"fingerprint": fingerprint(ckpt.pop("model")), "sampling": asdict(sampling)}
        with autocast(device, args.precision):
            local_samples = generate_samples(args, pipeline, sampling, captions)
    else:
        local_samples = {}
        for row in shard(choose_rows(sample_sets[0], args.frames, "--samples")):
            if sample := read_sample(sample_sets[0], row, shape):
                local_samples[row] = sample
    samples = gather(local_samples)
    features = gather({key: extract(sample.frames) for key, sample in local_samples.items()})

    # Each rank compares them with its shard of the true files. The second draw is as many true windows as
    # there are samples, each from a random place in a random file: it shows what a perfect model would score.
    rng = make_generator(0, "second draw")
    second_rows = rng.choice(rows, len(samples))
    second_places = rng.random(len(samples))
    local_files: dict[int, Row] = {}
    with progress_bar("scoring", len(shard(rows)), unit="file", delay=1) as bar:
        for row in shard(rows):
            if footage := read_footage(true_set, row, shape):
                indices = footage.spread_indices(math.ceil(args.windows / len(rows)))
                second_draw = footage.indices_at(second_places[second_rows == row])
                local_files[row] = score_file(footage, samples, extract, indices, second_draw)
                if pipeline:
                    with autocast(device, args.precision):
                        local_files[row]["losses"] = fixed_losses(pipeline, footage, indices)
            bar.update()
    files = gather(local_files)
    if rank != 0:
        return

    # Rank 0 goes on with all the scores.
    per_clip = best_matches(samples, files)
    if not per_clip:
        raise InputError(f"no file of {args.data if samples else args.samples} could be read")
    group_size = args.num_sample or len(samples)  # the samples for one file are a group
    groups = [features[start : start + group_size] for start in range(0, len(samples), group_size)]
    summary = summarize(groups, files, per_clip)
    pairs = nearest_gallery(args.out, true_set, samples, per_clip)
    write_results(args.out, flags.as_json(vars(args)) | protocol, summary, per_clip, files, pairs)


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(parse_args())
        dist.destroy_process_group()
