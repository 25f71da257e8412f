"""Score generated clips against true ones: two distances, each sample's nearest true window, and the loss.

    python eval_dit.py --ckpt runs/shapes                      a run on the built-in clips
    python eval_dit.py --ckpt runs/mine --data my_clips        generate for the data's captions
    python eval_dit.py --samples made --data my_clips --size 64 --frames 8 --frame-interval 2
    python eval_dit.py --ckpt runs/world --predict             continue held-out clips, and score each frame
    torchrun --nproc_per_node 8 eval_dit.py --ckpt runs/xl --data test.csv --features facebook/dinov2-small

The figures do not depend on the number of ranks. docs/evaluation.md says how to read them.
"""

import math
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.distributed as dist

from data.buckets import single_size_buckets
from data.cli import evaluation, flags
from data.cli.eval_outputs import RAW_FOLDER, nearest_gallery, open_clips, write_results
from data.cli.eval_predictions import score_predictions
from data.cli.evaluation import gather, shard
from data.cli.parser import Parser, flag, flag_name, merge_flags, setting
from data.footage import (
    Footage,
    Scores,
    StoredClip,
    best_matches,
    choose_rows,
    read_footage,
    read_sample,
    score_file,
)
from data.formats.writer import clip_name, clip_path, write_clip
from models.diffusion import FIXED_TIMESTEPS, fixed_timestep_objectives
from models.distances import DinoFeatures, Groups, PixelFeatures, energy_distance
from models.dit_config import DiTConfig, Sampling
from models.forks import import_network
from models.frames_to_video import FramesToVideo
from models.presets.dit import network_kind
from models.presets.generative import read_generative
from models.runtime import distributed
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.config import Layer, Positive, number, plain, without_none
from models.runtime.console import InputError, print0, progress_bar, require, short_errors
from models.runtime.rng import BatchRNG, make_generator
from models.text_encoder import batch_features
from models.text_to_video import TextToVideo
from models.vae.base import check_finite, check_size, to_video

MODEL_FLAGS = ("network", "vae", "text_encoder", "num_sample", "steps", "guidance", "seed", "precision")
MIN_SIDE = 8  # the coarsest pixel features are at a quarter of the size, and need two pixels


# fmt: off
@dataclass(frozen=True)
class Args(flags.LoadArgs, flags.ClipArgs):
    """eval_dit.py's own; the true clips' shape and how they are read default to the run's"""

    samples: Path | None = flag(None, "clips made by anything, in place of --ckpt: a folder or a manifest")
    predict: bool = flag(False, "score each clip's continuation against its own frames; see docs/world.md")
    horizon: flags.Length | None = flag(None, "frames that --predict scores (default: 12, if most clips have them)")
    num_sample: Annotated[int, number(int, 1, 10_000)] | None = flag(
        None, "clips to generate for each file's caption (default: enough for 64 in all, but from 2 to 8)")
    max_files: Positive = flag(128, "true files to use, drawn at random if there are more")
    windows: Annotated[int, number(int, 2)] = flag(
        128, "true windows for the distances and the loss, spread evenly over the files and within each")
    features: str = flag(
        "pixels", "what the distances compare: pixels, or a DINOv2's folder or hub name, as facebook/dinov2-small")
    batch_size: Positive = flag(4, "samples generated together on each rank")
    out: Path | None = flag(None, "folder for metrics.json, report.html and clips (default: runs/eval-dit/NAME)")
    rate_is_stated: bool = setting(False)  # by --fps or --frame-interval
# fmt: on


def fixed_losses(pipe: TextToVideo, footage: Footage, indices: list[int]) -> list[float]:
    """A file's mean loss at each of FIXED_TIMESTEPS, with no frame mask and no caption dropout."""
    device = pipe.device
    with distributed.moved_to(pipe.text_encoder, device):
        text_features = pipe.text_encoder([footage.caption])
    text, text_mask = batch_features(text_features, pipe.text_encoder.max_length, device)
    fps = torch.tensor([footage.fps], device=device)
    losses = []
    for index in indices:
        video = to_video(torch.from_numpy(footage.window(index)).permute(3, 0, 1, 2)[None], device)
        frames, height, width = video.shape[2:]
        rng = BatchRNG(0, "loss", footage.row, [index], device)
        latents = pipe.encode(video, rng)  # (1, C, T, H, W)
        noise = rng.normal(*latents.shape[1:])
        for timestep, objective in fixed_timestep_objectives(pipe.objective).items():
            t = objective.draw_times(rng, (frames, height, width))
            noisy = objective.add_noise(latents, noise, t, None)
            prediction = pipe.network_at(timestep)(noisy, t, text, text_mask, fps, (height, width))
            losses.append(objective.loss(prediction, latents, noise, t, None))
    means = torch.cat(losses).view(len(indices), -1).mean(0)
    check_finite(means, "the loss")
    return means.tolist()


def read_args(typed: Layer, start: Checkpoint | None) -> Args:
    """The fields' defaults < the model's own rate < how the run trained < the command line."""
    trained = flags.trained_shape(start, "size", "frames")
    if start:
        if network_kind(start["config"]) == "wan":  # Wan is told no rate, so it knows only its own
            trained |= flags.trained_shape(start, "fps")
        names = (*evaluation.LAYOUT_FLAGS, "frame_interval", "fps", "antialias")
        trained |= evaluation.trained_with(typed["ckpt"], typed.get("data"), names)
        if typed.get("data") and not {"frame_interval", "fps"} & (trained | typed).keys():
            print0("the model is not in a run: give --frame-interval or --fps if it trained with one")
        if not (typed.get("data") or start["config"].get("built_in", start["task"] == "mar")):
            print0("without --data, the true clips are the built-in shapes, which this model did not learn")
    stated = {"rate_is_stated": bool(typed.keys() & {"fps", "frame_interval"})}
    args = Args.of(merge_flags(Args, trained, typed, stated))
    require(min(args.size) >= MIN_SIDE, f"the distances need a --size of at least {MIN_SIDE}")
    return args


def load_pipeline(args: Args, start: Checkpoint, device: torch.device) -> TextToVideo | FramesToVideo:
    """The model, whose sampling settings are the flags'."""
    network, precision = import_network(args.network), str(args.precision)
    settings = without_none({name: getattr(args, name) for name in ("size", "frames", "steps", "guidance")})
    if start["task"] == "mar" and args.predict:
        require(not settings.keys() & {"steps", "guidance"}, "--steps and --guidance are not for MAR")
        return FramesToVideo.load(start, device, precision, network, args.vae, args.offload, **settings)
    check_task(start, "dit", args.ckpt)
    config = DiTConfig.of(start["config"])
    if args.predict:
        require(config.frame_masks, "--predict needs a model that takes frames: train it with --masks")
    else:
        require(config.takes_text_alone, "this model continues frames: give --predict")
    pipe = TextToVideo.load(start, device, precision, network, **args.load_options())
    sampling = pipe.config.sampling_with(settings | {"loop_syntax": False})
    return replace(pipe, config=replace(pipe.config, sampling=sampling))


def generate_samples(
    args: Args, pipe: TextToVideo, sampling: Sampling, captions: list[str], out: Path
) -> dict[int, StoredClip]:
    """This rank's samples. Ranks take whole batches, so even the rounding is that of a single process."""
    starts = shard(range(0, len(captions), args.batch_size))
    samples = {}
    with progress_bar("sampling", len(starts), unit="batch", delay=1) as bar:
        for start in starts:
            prompts = captions[start : start + args.batch_size]
            positions = range(start, start + len(prompts))
            clips = next(pipe.generate(prompts, positions, args.seed, sampling))
            for position, prompt, clip in zip(positions, prompts, clips, strict=True):
                path = clip_path(out / "samples", clip_name(position, prompt), args.frames)
                write_clip(path, clip, sampling.fps)
                samples[position] = StoredClip.store(out / RAW_FOLDER / str(position), clip, path, prompt)
            bar.update()
    return samples


def summarize(sample_groups: Groups, files: list[Scores], per_clip: list[Scores]) -> Scores:
    true_groups = [file["features"] for file in files]
    second_draw = [features for file in files for features in file["second_draw"]]
    summary: Scores = {}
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


def score_samples(args: Args, pipe: TextToVideo | None, device: torch.device) -> None:
    """Compare clips from text, or those of --samples, with every window of the true files."""
    with distributed.rank_zero_first():
        extract = PixelFeatures() if args.features == "pixels" else DinoFeatures(args.features, device)
    protocol: Scores = {"features": extract.name} | (pipe.fingerprints() if pipe else {})
    precision = str(args.precision)

    # Data.
    name = str(args.ckpt or args.samples)
    out, index = evaluation.open_folder(args, Path("runs/eval-dit"), name, list(protocol.values()))
    buckets = single_size_buckets(args.size, args.frames, args.batch_size)
    true_set, *sample_sets = open_clips(args, args.source(buckets, captions=bool(pipe)), out, index)
    shape = (args.frames, *args.size)
    rows = choose_rows(true_set, args.frames, "--data", args.max_files)
    protocol["data_fingerprint"] = true_set.fingerprint

    # Each rank makes or reads its shard of the samples, and then all ranks have them all.
    if pipe:
        num_sample = args.num_sample or min(max(2, math.ceil(64 / len(rows))), 8)
        sampling = replace(pipe.config.sampling, fps=true_set.fps)
        args = replace(args, num_sample=num_sample, steps=sampling.steps, guidance=sampling.guidance)
        captions = [true_set.caption(row) for row in rows for _ in range(num_sample)]
        protocol["sampling"] = plain(sampling)
        with distributed.autocast(device, precision):
            local_samples = generate_samples(args, pipe, sampling, captions, out)
    else:
        local_samples = {}
        for row in shard(choose_rows(sample_sets[0], args.frames, "--samples")):
            if sample := read_sample(sample_sets[0], row, shape, out / RAW_FOLDER / str(row)):
                local_samples[row] = sample
    samples = gather(local_samples)
    features = gather({key: extract(sample.frames()) for key, sample in local_samples.items()})

    # Each rank compares them with its shard of the true files. The second draw is as many true windows as
    # there are samples, each from a random place in a random file: it shows what a perfect model would score.
    rng = make_generator(0, "second draw")
    second_rows = rng.choice(rows, len(samples))
    second_places = rng.random(len(samples))
    local_files: dict[int, Scores] = {}
    with progress_bar("scoring", len(shard(rows)), unit="file", delay=1) as bar:
        for row in shard(rows):
            if footage := read_footage(true_set, row, shape):
                indices = footage.spread_indices(math.ceil(args.windows / len(rows)))
                second_draw = footage.indices_at(second_places[second_rows == row])
                local_files[row] = score_file(footage, samples, extract, indices, second_draw)
                if pipe:
                    with distributed.autocast(device, precision):
                        local_files[row]["losses"] = fixed_losses(pipe, footage, indices)
            bar.update()
    files = gather(local_files)
    if dist.get_rank() != 0:
        return

    # Rank 0 goes on with all the scores.
    per_clip = best_matches(samples, files)
    if not per_clip:
        raise InputError(f"no file of {args.data if samples else args.samples} could be read")
    groups = [features]
    if args.num_sample:  # the samples for one file are a group
        starts = [rows.index(file["row"]) * args.num_sample for file in files]
        groups = [features[start : start + args.num_sample] for start in starts]
    summary = summarize(groups, files, per_clip)
    pairs = nearest_gallery(out, true_set, samples, per_clip)
    write_results(out, evaluation.describe(args) | protocol, summary, per_clip, files, pairs)


@torch.no_grad()
def main(typed: Layer) -> None:
    args = Args.of(typed)
    if bool(args.ckpt) == bool(args.samples):
        raise InputError("give either --ckpt, a model to sample, or --samples, a folder of clips")
    if args.samples and typed.keys() & MODEL_FLAGS:
        raise InputError(f"these flags need --ckpt: {', '.join(map(flag_name, MODEL_FLAGS))}")
    unused = ("num_sample", "windows", "features") if args.predict else ("horizon",)
    for name in typed.keys() & unused:
        raise InputError(f"{flag_name(name)} has no meaning with{'' if args.predict else 'out'} --predict")
    require(not {"fps", "frame_interval"} <= typed.keys(), "give either --fps or --frame-interval")

    # Device and process group. Ranks exchange only Python objects, so gloo serves on any device.
    device = distributed.choose_device(args.device)
    precision = args.precision or distributed.default_precision(device)
    distributed.tune_backends(tf32=False, cudnn_benchmark=False)  # true float32, and repeatable
    dist.init_process_group("gloo", timeout=timedelta(days=1), **distributed.rendezvous())

    start = read_generative(args.ckpt, args.expert, args.base) if args.ckpt else None
    if args.ckpt and args.predict:
        typed = evaluation.validated_on(args.ckpt) | typed
    args = read_args(typed | {"device": device.type, "precision": precision}, start)
    pipe = load_pipeline(args, start, device) if start else None
    del start
    if isinstance(pipe, TextToVideo):
        check_size(args.size, pipe.vae.stride, exact=args.predict or "size" in typed)
        height, width = (side - side % pipe.vae.stride for side in args.size)  # as samples are decoded
        args = replace(args, size=(height, width))
    if args.predict or isinstance(pipe, FramesToVideo):
        score_predictions(args, pipe)
    else:
        score_samples(args, pipe, device)


if __name__ == "__main__":
    with short_errors("Try --offload, or a smaller --batch-size, --size or --frames"):
        main(Parser(__doc__, Args).typed())
        dist.destroy_process_group()
