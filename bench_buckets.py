"""Find a batch size for each bucket, so that all steps take the same time and no rank waits for another.

    python bench_buckets.py buckets.json -o found.json --step-time 0.2                     on a CPU
    torchrun --nproc_per_node 8 bench_buckets.py buckets.json -o found.json --preset xl

Run it on the devices that you will train on, with the same model and device flags, and then run
`train_dit.py --buckets found.json`. It times train_dit.py's step on made-up batches, so it needs no data.
Running the same command again continues an interrupted search.
"""

import argparse
import contextlib
import gc
import json
import math
import os
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data.buckets import Shape
from data.cli import flags, open_sora
from data.cli.bucket_search import (
    Entry,
    Trial,
    add_trial,
    best_throughput_size,
    check_replaceable,
    choose_base,
    idle_fraction,
    memory_margin,
    nearest_time_size,
    read_entries,
    read_trials,
    search_batch_sizes,
    write_entries,
)
from data.loader import Batch, BatchSpec, to_video
from models.diffusion import Objective, parse_mask_ratios, sample_frame_masks
from models.layers import compile_block, describe_parameters, enable_grad_checkpointing
from models.lora import add_lora
from models.presets.dit import (
    PRESETS,
    ModelConfig,
    build_dit,
    choose_autoencoder,
    choose_model_config,
    choose_objective,
    choose_text_encoder,
    configure,
    fit_autoencoder,
    fit_to_size,
    load_dit,
    load_text_encoder,
    new_network,
)
from models.runtime.checkpoint import Checkpoint
from models.runtime.console import (
    InputError,
    is_out_of_memory,
    pluralize,
    print0,
    short_errors,
)
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    all_reduce_mean,
    autocast,
    broadcast_object,
    cast_frozen,
    choose_device,
    default_precision,
    peak_memory_bytes,
    rank_zero_first,
    rendezvous,
    to_device,
    tune_backends,
)
from models.runtime.ema import EMA
from models.runtime.muon import MuonAdamW, parameter_groups
from models.runtime.rng import BatchRNG
from models.sequence_parallel import FakeProcessGroup
from models.text_encoder import TextEncoder, batch_features, encode_text
from models.text_to_video import Network
from models.vae.base import Autoencoder, check_size, encode_video


def compute_loss(
    model: nn.Module,
    batch: Batch,
    vae: Autoencoder,
    text_encoder: TextEncoder,
    objective: Objective,
    caption_dropout: float,
    mask_ratios: dict[str, float],
    sp_group: dist.ProcessGroup | None,
    device: torch.device,
) -> Tensor:
    """The diffusion loss of each sample in the batch, (B). The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["order"]  # the BatchSpec: which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, device)

    if "video" in batch:
        video = to_video(batch["video"], device)  # (B, 3, frames, height, width) in [-1, 1]
        moments = encode_video(vae, video, rng, sp_group)  # the latents, or their mean and log-variance
        text_features = encode_text(text_encoder, batch["text"], device, sp_group)
    else:  # --cache has run both encoders already
        moments = to_device(batch["moments"], device)
        text_features = batch["features"]
    latents = vae.sample(moments, rng)  # (B, C, T, H, W)
    text, text_mask = batch_features(text_features, text_encoder.max_length, device)  # (B, L, D), (B, L)
    fps = to_device(batch["fps"].float(), device)  # (B)

    # `objective` is RectifiedFlow (logit-normal t) or IDDPM (uniform t), from models/diffusion.py.
    t = objective.draw_times(rng, spec.shape)  # (B) timesteps, from 0 (clean) to 1000 (pure noise)
    noise = rng.normal(*latents.shape[1:])
    # For classifier-free guidance, the null caption replaces some captions: 10 % by default, in STDiTConfig.
    drop_caption = rng.uniform() < (caption_dropout if model.training else 0)  # (B)
    # With --masks, some frames stay clean as conditioning. x_mask is true on the frames to generate.
    x_mask = sample_frame_masks(mask_ratios, latents.shape[2], rng)  # (B, T) or None

    noisy = objective.add_noise(latents, noise, t, x_mask)
    _, height, width = spec.shape  # in pixels
    prediction = model(noisy, t, text, text_mask, fps, (height, width), x_mask, drop_caption, sp_group)
    return objective.loss(prediction, latents, noise, t, x_mask)  # rectified flow: MSE to latents - noise


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    # fmt: off
    add = parser.add_argument_group("search").add_argument
    add("config", type=Path,
        help="bucket file or Open-Sora config, in which a batch size may be a range [low, end] (required)")
    add("-o", "--output", type=Path, default=Path("found-buckets.json"),
        help="bucket file to write or replace, as .json or .py")
    add("--step-time", "--base-step-time", type=flags.amount,
        help="seconds that a step should take (default: the time of the base bucket at its best throughput)")
    add("--base-resolution",
        help="resolution of the base bucket (default: 240p if it has 128 frames, else the largest bucket's)")
    add("--base-frames", type=flags.length,
        help="frames of the base bucket (default: 128 if 240p has them, else the largest bucket's)")
    add("--batch-size-start", type=flags.positive, default=1,
        help="smallest batch size to try, unless it does not fit or the file gives a range")
    add("--batch-size-end", type=flags.positive, default=256,
        help="try only batch sizes below this one, unless the file gives a range")
    add("--batch-size-step", type=flags.positive,
        help="Open-Sora's search stride, which has no effect because bisection reaches every size")
    add("--guesses", action="store_true",
        help="read the file's entries as Open-Sora 1.2's [guess, spread], even if no guess is above 1")
    add("--warmup-steps", type=flags.count, default=1, help="untimed steps at the start of each trial")
    add("--active-steps", type=flags.positive, default=3, help="timed steps in a trial; their median counts")
    add("--memory-margin", type=flags.number(float, 0, 0.9), default=0.1,
        help="fraction of the device's memory to leave free")
    add("--caption-tokens", type=flags.positive,
        help="length of a typical caption in tokens (default: 120 for T5, 8 for words)")
    add("--data-path", "--data",
        help="a dataset, which is not read; as in Open-Sora, --data-path makes xl the default --preset")

    add = parser.add_argument_group("model and device, as you will give them to train_dit.py").add_argument
    add("--preset", choices=PRESETS,
        help="model size (default: that of --init; xl with a .py config or --data-path; else tiny)")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE",
        help="change the preset's settings, as in model.depth=3 (default: none)")
    add("--init", "--ckpt-path", help="weights to start from: a file, folder, run or hub name")
    add("--seed", type=flags.count, default=0, help="seed of every random draw")
    add("--cache", nargs="?", const="yes",
        help="time steps without the encoders, as with a cache; nothing is written (default: off)")
    add("--vae",
        help="autoencoder: a file, folder, run or hub name, patch (fitted to the data by PCA) or pixel (none) "
             "(default: the checkpoint's, else the preset's; tiny: patch)")
    add("--text-encoder",
        help="text encoder: a T5's hub name or folder, or words "
             "(default: the checkpoint's, else words, but T5-XXL for xl and UMT5 for wan)")
    add("--objective", choices=("rflow", "iddpm"),
        help="rectified flow, or DDPM with a learned variance (default: the checkpoint's, else rflow)")
    add("--masks",
        help="how often each kind of conditioning frames is left clean, as in image_head=0.2,random=0.05 "
             "(default: Open-Sora's ratios for xl, else none)")
    add("--lora-rank", type=flags.count, default=0,
        help="train LoRA adapters of this rank; 0 trains all weights")
    add("--grad-accum", type=flags.positive, default=1, help="batches accumulated in each optimiser step")
    add("--device", choices=("cuda", "npu", "cpu"),
        help="device to train on (default: the first of these that is present)")
    add("--precision", "--dtype", choices=DTYPES,
        help="autocast dtype; weights stay in float32 (default: bf16 on a GPU that has it, else fp32)")
    add("--grad-checkpoint", action=argparse.BooleanOptionalAction,
        help="save memory by recomputing activations in the backward pass (default: on for xl and wan)")
    add("--compile", action="store_true", help="torch.compile each block of the network")
    add("--timeout", type=flags.rate, default=10.0, help="minutes that a rank waits for others in a step")
    add("--sp-size", type=flags.positive, default=1,
        help="sequence parallelism: the number of ranks that split each clip's tokens among them")
    # fmt: on

    args = open_sora.parse_with_config(parser, open_sora.SEARCH)
    if not args.init and (args.config.suffix == ".py" or parser.typed("--data-path")):
        args.preset = args.preset or "xl"
    if (
        args.output.resolve() == args.config.resolve()
        or args.output.is_dir()
        or not args.output.parent.is_dir()
    ):
        parser.error(
            f"-o {args.output} must be a file in a folder that exists, and not the one that is read"
        )
    check_replaceable(args.output)
    if (world_size := int(os.environ.get("WORLD_SIZE", "1"))) % args.sp_size:
        parser.error(f"--sp-size {args.sp_size} must divide the number of ranks, {world_size}")
    return args


def apply_preset(args: argparse.Namespace, init_ckpt: Checkpoint | None) -> dict[str, Any]:
    """Fill in the flags that were left unset. Returns the preset, with --set applied."""
    args.preset = args.preset or (init_ckpt["config"]["preset"] if init_ckpt else "tiny")
    preset = flags.find_preset(PRESETS, args.preset, init_ckpt)
    flags.fill_defaults(args, preset["flags"])
    return configure(preset, init_ckpt, args.set, args.objective, args.text_encoder)


def build_model(
    args: argparse.Namespace,
    model_config: ModelConfig,
    init_ckpt: Checkpoint | None,
    frozen_modules: list[str],
) -> Network:
    torch.manual_seed(args.seed)
    model = build_dit(model_config, init_ckpt, args.init) if init_ckpt else new_network(model_config)
    if args.lora_rank:
        add_lora(model, model.blocks(), args.lora_rank, {})
    for name in frozen_modules:  # the preset's: tiny freezes the fps embedder, and xl the caption embedder
        model.get_submodule(name).requires_grad_(False)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            compile_block(block, dynamic=True)  # buckets and captions vary in size
    cast_frozen(model, args.precision, args.device)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {args.device} in {args.precision}")
    return model


def made_up_batch(
    shape: Shape, batch_size: int, tokens: int, seed: int, cached: tuple[Autoencoder, int] | None
) -> Batch:
    """A random batch. With --cache, `cached` is the VAE and the width of the text features."""
    spec = BatchSpec([0] * batch_size, shape, seed, step=1, positions=range(batch_size), place=(0, 0))
    batch: Batch = {
        "order": spec,
        "fps": torch.full((batch_size,), 24.0),
        "text": ["the " * tokens] * batch_size,
    }
    if not cached:
        return batch | {"video": torch.randint(256, (batch_size, 3, *shape), dtype=torch.uint8)}
    vae, text_width = cached
    moments = torch.randn(batch_size, *vae.moments_shape(*shape))
    return batch | {"moments": moments, "features": [torch.randn(tokens, text_width)] * batch_size}


def search_buckets(
    args: argparse.Namespace, entries: list[Entry], base: Entry, trial: Callable[[Shape, int], Trial | None]
) -> list[tuple[Entry, int | None, dict[int, Trial]]]:
    """Set each entry's batch size. Returns each searched entry, its batch size before, and its trials."""
    target_seconds = args.step_time or math.inf
    results = []
    # The base bucket comes first. Without --step-time, its best throughput sets the time for the others.
    for entry in sorted(entries, key=lambda entry: entry is not base):
        if not entry.sizes:
            continue
        print0(f"{entry.resolution}, {pluralize(entry.frames, 'frame')}")
        trials = search_batch_sizes(partial(trial, entry.shape), *entry.sizes, target_seconds)
        results.append((entry, entry.batch_size, trials))
        if not trials:
            entry.batch_size = None
        elif target_seconds == math.inf:
            entry.batch_size = best_throughput_size(trials)
            target_seconds = trials[entry.batch_size].seconds
        else:
            entry.batch_size = nearest_time_size(trials, target_seconds)
        if dist.get_rank() == 0:
            write_entries(args.output, entries, args.config)
    return results


def print_results(results: list[tuple[Entry, int | None, dict[int, Trial]]], output: Path) -> None:
    """A row for each bucket, and the share of time that ranks wait for each other, before and after."""
    print0(f"{'resolution':>10} {'frames':>6} {'batch':>6} {'seconds':>8} {'samples/s':>10} {'peak GB':>8}")
    seconds_before, seconds_after = [], []
    for entry, old_size, trials in results:
        bucket = f"{entry.resolution:>10} {entry.frames:>6}"
        if not (size := entry.batch_size):
            print0(f"{bucket}    does not fit even at batch 1, and is turned off")
            continue
        seconds, peak_bytes = trials[size]
        print0(f"{bucket} {size:>6} {seconds:>8.3f} {size / seconds:>10.2f} {peak_bytes / 1e9:>8.2f}")
        # The old batch size may not have been tried, so its time is scaled from the nearest one that was.
        nearest = min(trials, key=lambda tried: abs(tried - (old_size or 0)))
        seconds_before.append(trials[nearest].seconds * (old_size or nearest) / nearest)
        seconds_after.append(seconds)
    if not seconds_after:
        raise InputError("no bucket fits. Try --grad-checkpoint, --sp-size, --cache, or smaller buckets")
    before, after = idle_fraction(seconds_before), idle_fraction(seconds_after)
    print0(f"idle share: about {before:.0%} before, {after:.0%} after. Wrote {output}")


def main(args: argparse.Namespace) -> None:
    # Device and process groups. Plain `python` is a world of one rank, so there is one code path.
    device = choose_device(args.device)
    tune_backends(tf32=True, cudnn_benchmark=False)
    args.device = device.type
    args.precision = args.precision or default_precision(device)
    timeout = timedelta(minutes=args.timeout)
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timeout, **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # for long waits on rank 0
    sp_group = None  # sequence parallelism: consecutive ranks split the tokens of one batch among them
    fake_sp_group: Any = None  # gives the same shapes, but never communicates
    if args.sp_size > 1:
        sp_group, _ = dist.new_subgroups(args.sp_size, timeout=timeout)
        fake_sp_group = FakeProcessGroup(args.sp_size, rank % args.sp_size)

    # The buckets, the weights to start from, and the preset.
    entries = read_entries(args.config, args.batch_size_start, args.batch_size_end, args.guesses)
    base = choose_base(entries, args.base_resolution, args.base_frames)
    with rank_zero_first(cpu_group):
        init_ckpt = load_dit(args.init) if args.init else None
    preset = apply_preset(args, init_ckpt)
    mask_ratios = parse_mask_ratios(args.masks or "")

    # The frozen VAE and text encoder, the objective and the model.
    text_encoder = choose_text_encoder(init_ckpt["config"] if init_ckpt else preset, args.text_encoder)
    with rank_zero_first(cpu_group):
        load_text_encoder(text_encoder, args.precision, init_ckpt, args.text_encoder)
        vae = choose_autoencoder(args.vae, init_ckpt, preset)
    vae = vae or fit_autoencoder(args.vae, preset, videos=None)
    for entry in entries:
        check_size(entry.shape[1:], vae.stride, exact=False)
        if entry.sizes:  # a bucket that is turned off may have any length
            vae.latent_frames(entry.frames)  # refuses a length that this autoencoder cannot take
    preset = fit_to_size(preset, vae, min(min(entry.shape[1:]) for entry in entries))
    objective = choose_objective(args.objective, init_ckpt, preset)
    model_config = choose_model_config(init_ckpt, preset, vae, text_encoder, objective)
    model = build_model(args, model_config, init_ckpt, preset["frozen"]).to(device)
    del init_ckpt
    encoders = nn.ModuleList([vae, text_encoder]).requires_grad_(False).eval()
    cast_frozen(vae, vae.working_precision(args.precision), args.device)
    encoders.to("cpu" if args.cache else device)
    loss_fn = partial(
        compute_loss, vae=vae, text_encoder=text_encoder, objective=objective, mask_ratios=mask_ratios,
        caption_dropout=model_config.class_dropout_prob, device=device,
    )  # fmt: skip
    make_batch = partial(
        made_up_batch, seed=args.seed, cached=(vae, text_encoder.width) if args.cache else None
    )
    caption_tokens = args.caption_tokens or (8 if text_encoder.source == "words" else 120)
    caption_tokens = min(caption_tokens, text_encoder.max_length)

    # DDP averages gradients over all ranks. ZeRO shards the AdamW moments, and the EMA is sharded with them.
    params = [param for param in model.parameters() if param.requires_grad]
    groups = parameter_groups(model, preset["muon"])  # all for AdamW, unless the preset gives Muon a rate
    optimizer = ZeroRedundancyOptimizer(
        groups, MuonAdamW, lr=0.0, **preset["adam"],
        parameters_as_bucket_view=True, fused=None if device.type == "npu" else True,
    )  # fmt: skip
    dist.barrier(cpu_group)  # ranks finish loading at different times, and DDP has the short timeout
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    ddp.broadcast_buffers = False  # they are constant, and ranks would wait for each other in every pass
    ema = EMA(model, optimizer.optim, 0.99)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")

    def time_step(batch: Batch) -> float:
        """The seconds of one whole step of train_dit.py, on all ranks."""
        dist.barrier(cpu_group)
        step_start = time.perf_counter()
        for index in range(args.grad_accum):
            with contextlib.nullcontext() if index == args.grad_accum - 1 else ddp.no_sync():
                with autocast(device, args.precision):
                    loss = loss_fn(ddp, batch, sp_group=sp_group).mean() / args.grad_accum
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        local = {"loss": loss.detach(), "grad_norm": nn.utils.clip_grad_norm_(params, 1.0)}
        if math.isfinite(all_reduce_mean(local, device)["grad_norm"]):
            optimizer.step()
            ema.update(1)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # so that `fits` too puts its gradients into DDP's buckets
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - step_start

    def fits(shape: Shape, batch_size: int) -> bool:
        """Try the longest captions. Nothing communicates here, so a rank that fails leaves none waiting."""
        try:
            with memory_margin(device, args.memory_margin):
                batch = make_batch(shape, batch_size, text_encoder.max_length)
                with autocast(device, args.precision):
                    loss = loss_fn(model, batch, sp_group=fake_sp_group).mean()
                loss.backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def measure(shape: Shape, batch_size: int) -> Trial | None:
        """The step time and peak memory of the worst rank, or None if any rank runs out of memory."""
        local_fits = fits(shape, batch_size)
        gc.collect()  # a failed pass leaves its activations in reference cycles
        optimizer.zero_grad(set_to_none=False)
        if not all(all_gather_dict(rank, local_fits, cpu_group).values()):
            return None
        batch = make_batch(shape, batch_size, caption_tokens)
        peak_memory_bytes(device)  # resets the peak
        times = [time_step(batch) for _ in range(args.warmup_steps + args.active_steps)]
        local = Trial(statistics.median(times[args.warmup_steps :]), peak_memory_bytes(device))
        seconds, peaks = zip(*all_gather_dict(rank, local, cpu_group).values(), strict=True)
        return Trial(max(seconds), max(peaks))

    # Two small steps allocate AdamW's moments and DDP's final buckets, which every trial must have room for.
    for _ in range(2):
        time_step(make_batch((1, vae.stride, vae.stride), 1, caption_tokens))
        optimizer.step()  # on zero gradients, in case fp16's loss scale made the step skip it

    # Each trial is written to a journal, from which an interrupted search continues.
    journal = args.output.with_name(args.output.name + ".trials")
    conditions = json.dumps([flags.as_json(vars(args)), world_size])
    trials = broadcast_object(read_trials(journal, conditions) if rank == 0 else None, cpu_group)

    def trial(shape: Shape, batch_size: int) -> Trial | None:
        if (shape, batch_size) not in trials:
            result = trials[shape, batch_size] = measure(shape, batch_size)
            print0(f"  batch {batch_size}: " + (f"{result.seconds:.3f} s" if result else "out of memory"))
            if rank == 0:
                add_trial(journal, conditions, shape, batch_size, result)
        return trials[shape, batch_size]

    results = search_buckets(args, entries, base, trial)
    if rank == 0:
        journal.unlink(missing_ok=True)
    print_results(results, args.output)


if __name__ == "__main__":
    with short_errors("Raise --memory-margin or, if no trial had begun, try --cache or a smaller --preset"):
        main(parse_args())
        dist.destroy_process_group()
