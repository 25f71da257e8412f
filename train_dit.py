"""Train a text-to-video diffusion transformer (STDiT3).

    python train_dit.py --out runs/shapes                      the built-in clips, in minutes on a CPU
    python train_dit.py --data my_clips --out runs/mine        your own: a folder or a manifest
    torchrun --nproc_per_node 8 train_dit.py --preset base --data clips.csv --out runs/base

The same command again resumes the run. Flags without a default here take it from the preset.
"""

import argparse
import contextlib
import math
import os
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data import shapes
from data.buckets import read_buckets, single_size_buckets
from data.cache import Cache, fill_cache
from data.cli import flags
from data.cli.flags import OPEN_SORA_TRAINING_KEYS, parse_with_config
from data.cli.log import RunLog, lock_run_dir
from data.cli.sample_inputs import read_prompts
from data.clips import Source
from data.formats.manifest import Layout
from data.formats.media import Resize
from data.formats.probe import Stride
from data.loader import (
    Batch,
    clips_for_pca,
    describe_captions,
    load_batch,
    load_batches,
    preview_captions,
    preview_shape,
    to_video,
)
from data.mix import Mix, MixDataset, read_mix
from models.diffusion import parse_mask_ratios, sample_frame_masks
from models.layers import enable_grad_checkpointing
from models.lora import add_lora, base_weights
from models.presets.dit import (
    PRESETS,
    choose_autoencoder,
    choose_model_config,
    choose_objective,
    choose_text_encoder,
    load_text_encoder,
    read_dit,
)
from models.runtime.checkpoint import (
    EMA,
    check_same_model,
    check_task,
    find_resume,
    load_optimizer,
    read_checkpoint,
    read_state,
    resume_position,
    save_checkpoint,
)
from models.runtime.console import InputError, import_extra, print0, short_errors
from models.runtime.distributed import (
    DTYPES,
    StopSignal,
    all_gather_dict,
    autocast,
    broadcast_object,
    choose_device,
    default_precision,
    keep_freed_memory,
    mean_over_ranks,
    peak_memory_bytes,
    rendezvous,
    to_device,
)
from models.runtime.pretrained import read_weights
from models.runtime.rng import BatchRNG
from models.runtime.weights import build_with_weights
from models.stdit import STDiT3
from models.text_encoder import encode_text, pad_features
from models.text_to_video import Sampling, TextToVideo
from models.vae.base import check_size, describe_autoencoder, encode_video
from models.vae.patch import PatchConfig, fit_pca_autoencoder

TASK = "dit"
MAX_SKIPPED = (
    20  # steps in a row with a gradient that is not finite; fp16 may skip 16 while it finds its scale
)


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("run").add_argument
    add("--out", "--outputs", type=Path, default=Path("runs") / TASK, help="the run folder")
    add(
        "--preset",
        choices=PRESETS,
        help="model size and matching defaults (default: that of --init, or tiny)",
    )
    add("--init", help="starting weights, which bring their preset and encoders")
    add("--seed", type=flags.count, default=0, help="decides every random draw")
    add(
        "--dry-run",
        action="store_true",
        help="read and check every file, print the plan, and build no model",
    )
    add("--world-size", type=flags.number(int, 1, 65536), help="with --dry-run: the plan for so many ranks")

    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path, help="a folder or a manifest (default: the built-in set)")
    add("--val-data", type=Path, help="the same for validation (default: a few files held out)")
    add("--root", type=Path, help="what a manifest's paths are relative to (default: its own folder)")
    add("--caption-column", help="a table's column of captions, if its name does not tell")
    add("--frame-folders", action="store_true", help="read each folder of numbered pictures as one clip")
    add("--size", type=flags.size, help="N or HxW, in pixels")
    add("--frames", type=flags.length, help="frames in a sample")
    add("--buckets", type=Path, help="many sizes, lengths and batch sizes: JSON or an Open-Sora config")
    add("--frame-interval", type=flags.length, default=1, help="use every n-th frame")
    add("--fps", type=flags.rate, help="or pick frames by their times, at this rate")
    add("--no-antialias", dest="antialias", action="store_false", help="shrink clips as the original does")
    add(
        "--mix",
        type=Path,
        help="a JSON or YAML file that gives each rank one of several datasets; it can run code",
    )
    add("--cache", type=Path, help="a folder in which to encode everything once")
    add("--cache-windows", type=flags.positive, default=4, help="windows cached for each clip and bucket")
    add("--workers", type=flags.count, help="loader processes for each rank")

    add = parser.add_argument_group("model").add_argument
    add("--vae", help="a file, folder, run or hub name; patch is fitted to the data, and needs no download")
    add("--text-encoder", help="a T5's hub name or folder; words needs no download")
    add(
        "--objective",
        choices=("rflow", "iddpm"),
        help="rectified flow (the default), or Gaussian diffusion",
    )
    add(
        "--masks",
        help="how often frames are given, as in image_head=0.2,random=0.05; docs/sampling.md has the kinds",
    )
    add(
        "--lora-rank",
        type=flags.count,
        default=0,
        help="train only adapters of this rank on the weights of --init",
    )

    add = parser.add_argument_group("optimisation").add_argument
    add(
        "--steps",
        type=flags.positive,
        help="optimiser steps in all; a larger number continues a finished run",
    )
    add("--batch-size", type=flags.positive, help="samples for each data-parallel rank")
    add("--grad-accum", type=flags.positive, default=1, help="batches for each step")
    add("--lr", type=flags.amount, help="AdamW's highest learning rate")
    add("--warmup-steps", type=flags.count, help="the rate rises over these first steps")
    add(
        "--decay-steps",
        type=flags.count,
        help="and falls over these last ones; --steps makes the default 0",
    )
    add("--weight-decay", type=flags.amount, default=0.0, help="AdamW's")
    add(
        "--grad-clip",
        type=flags.amount,
        default=1.0,
        help="the largest gradient norm; 0 turns clipping off",
    )
    add(
        "--ema-decay", type=flags.fraction, default=0.99, help="of the averaged weights that model.pt holds"
    )

    add = parser.add_argument_group("device").add_argument
    add("--device", choices=("cuda", "npu", "cpu"), help="default: the first of these that is present")
    add("--precision", "--dtype", choices=DTYPES, help="default: bf16 where it is fast, else fp32")
    add(
        "--grad-checkpoint",
        action=argparse.BooleanOptionalAction,
        help="recompute activations to save memory",
    )
    add("--compile", action="store_true", help="torch.compile each block")
    add("--sp-size", type=flags.positive, default=1, help="ranks that split each batch's tokens among them")
    add(
        "--timeout",
        type=flags.rate,
        default=10.0,
        help="minutes that a rank waits for the others within a step",
    )

    add = parser.add_argument_group("output, in steps; 0 turns one off").add_argument
    add("--log-every", type=flags.count, default=10, help="a line in metrics.jsonl")
    add("--val-every", type=flags.count, default=500, help="the loss with fixed noise")
    add("--sample-every", type=flags.count, default=1500, help="previews")
    add(
        "--save-every",
        type=flags.count,
        default=500,
        help="a checkpoint and model.pt; the last step always saves",
    )
    add("--keep-every", type=flags.count, default=0, help="checkpoints that stay, besides the newest three")
    add(
        "--prompts", type=Path, help="a file of prompts for previews (default: some of the data's captions)"
    )
    add("--wandb", action="store_true", help="also log to Weights & Biases")
    add(
        "--profile",
        action="store_true",
        help="write trace.json, a trace of three of this launch's first steps",
    )

    add = parser.add_argument_group("Open-Sora's command line, which selects --preset xl").add_argument
    add("config", nargs="?", type=Path, help="its config file, which is read but never run")
    add("--data-path", type=Path, help="--data")
    add("--ckpt-path", help="--init")
    args = parse_with_config(parser, OPEN_SORA_TRAINING_KEYS)
    args.data, args.init = args.data_path or args.data, args.ckpt_path or args.init
    args.preset = args.preset or ("xl" if args.config or args.data_path or args.ckpt_path else None)
    if args.world_size and (not args.dry_run or int(os.environ.get("WORLD_SIZE", "1")) > 1):
        parser.error(
            "--world-size is for a --dry-run in one process; torchrun --nproc_per_node starts several ranks"
        )
    if args.buckets and parser.typed("--size", "--frames", "--batch-size"):
        print0(
            "--buckets sets sizes, lengths and batch sizes, so --size, --frames and --batch-size do not shape batches"
        )
    if args.mix and args.data:
        parser.error("--mix names its own data, so --data has no place beside it")
    return args


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """It rises, stays and falls. Steps count from 1."""
    rise = step / args.warmup_steps if args.warmup_steps else 1
    fall = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(rise, 1, fall)


def main(args: argparse.Namespace) -> None:
    # Device and process groups. Plain `python` is a world of one, so there is one code path.
    device = choose_device(args.device)
    keep_freed_memory()
    args.device, args.precision = device.type, args.precision or default_precision(device)
    backend, timeout = dist.get_default_backend_for_device(device), timedelta(minutes=args.timeout)
    dist.init_process_group(backend, timeout=timeout, **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # Ranks wait here, on the CPU, while one of them scans, samples or saves. A rank that dies is noticed at once.
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    if args.wandb:
        import_extra("wandb", "wandb", "--wandb")

    # Consecutive ranks form a sequence-parallel group: one data-parallel rank, with one batch and one noise.
    dp_rank, (dp_size, left_over) = (
        rank // args.sp_size,
        divmod(args.world_size or world_size, args.sp_size),
    )
    if left_over:
        raise InputError(
            f"--sp-size {args.sp_size} must divide the number of ranks, {args.world_size or world_size}"
        )
    sp_group = None
    if args.sp_size > 1 and not args.dry_run:  # every rank takes part in making every group
        members = [list(range(first, first + args.sp_size)) for first in range(0, world_size, args.sp_size)]
        sp_group = [dist.new_group(ranks, timeout) for ranks in members][dp_rank]

    # The run folder, the weights to start from, and the preset.
    if rank == 0:
        lock_run_dir(args.out)
    resume = broadcast_object(find_resume(args.out) if rank == 0 else None, patient)
    start = read_checkpoint(resume, "weight") if resume else None
    if args.init and not resume:
        start = read_dit(read_weights(args.init), args.init)
    if start:
        check_task(start, TASK, resume or args.init)
    args.preset = args.preset or (start["config"]["preset"] if start else "tiny")
    preset = PRESETS[args.preset]
    recipe = start["config"] if start else preset
    defaults = {"decay_steps": preset["flags"]["steps"] // 3} | preset["flags"]
    defaults |= {"decay_steps": 0} if args.steps else {}
    vars(args).update({flag: value for flag, value in defaults.items() if getattr(args, flag) is None})
    masks = parse_mask_ratios(args.masks or "")
    if args.lora_rank and not start:
        raise InputError("--lora-rank needs --init, the model to adapt")

    # Data.
    buckets = (
        read_buckets(args.buckets)
        if args.buckets
        else single_size_buckets(args.size, args.frames, args.batch_size)
    )
    layout = Layout(args.root, args.frame_folders, args.caption_column)
    source = Source(
        args.data, buckets, layout, Stride(args.frame_interval, args.fps), Resize(args.antialias)
    )
    mix = read_mix(args.mix, source) if args.mix else Mix([MixDataset(source)])
    share = mix.shares(dp_size)[dp_rank]
    part = mix.parts[share.dataset]
    if args.mix:
        print0(mix.table(dp_size, args.sp_size))
    reading, train_sets = mix.open(
        dp_rank, dp_size, args.grad_accum, args.seed, args.val_data, args.out, args.dry_run, patient
    )
    built_in = isinstance(reading.train, shapes.ShapesDataset)
    prompts = (
        read_prompts(args.prompts)
        if args.prompts
        else preview_captions(reading.train, 32 if built_in else 8)
    )
    preview_batch = min(bucket.batch_size for bucket in reading.train.buckets)
    text_encoder = choose_text_encoder(recipe, args.text_encoder)
    if rank == 0 and not part.target:
        print0(describe_captions(train_sets, text_encoder))
    if args.dry_run:
        return

    # The frozen encoders and the objective.
    vae = choose_autoencoder(args.vae, start, preset)
    if not vae:
        videos = (video for dataset in train_sets for video in clips_for_pca(dataset))
        vae = broadcast_object(fit_pca_autoencoder(PatchConfig(), videos) if rank == 0 else None, patient)
    for bucket in reading.train.buckets:
        check_size(min((size for _, size in bucket.sizes), key=min), vae.stride, exact=not bucket.min_area)
    load_text_encoder(text_encoder, args.precision, start, args.text_encoder)
    objective = choose_objective(args.objective, start, preset)

    # The model. The config is all that sample.py needs to build it again.
    settings = choose_model_config(start, preset, vae, text_encoder, objective)
    frames, height, width = preview_shape(reading.train)
    sampling = recipe["sampling"] | {"size": (height, width), "frames": frames, "fps": reading.train.fps}
    sampling |= {"built_in": built_in, "masks": bool(masks or sampling.get("masks"))}
    sampling |= {"steps": 100} if objective.kind == "iddpm" else {}
    vae_config, small_vae = describe_autoencoder(vae)
    config: dict[str, Any] = {
        "preset": args.preset,
        "model": asdict(settings),
        "objective": {"kind": objective.kind} | asdict(objective),
        "lora_rank": args.lora_rank,
        "vae": vae_config,
        "text": text_encoder.describe(),
        "sampling": sampling,
    }
    about = {"task": TASK, "config": config} | small_vae
    if start and resume:
        check_same_model(start["config"], config, args.out)
        if read_state(resume)["step"] >= args.steps:
            return print0(f"{args.out} has finished, at {resume.name}. A larger --steps continues it")
    torch.manual_seed(args.seed)
    weights = start and base_weights(start["model"])
    model = (
        build_with_weights(lambda: STDiT3(settings), weights, resume or args.init)
        if weights
        else STDiT3(settings)
    )
    if start and args.lora_rank:
        add_lora(model, model.blocks(), args.lora_rank, start["model"])
    del start, weights
    model.to(device)
    encoders = nn.ModuleList([vae, text_encoder]).requires_grad_(False).eval().to(device)
    for name in preset["frozen"]:
        model.get_submodule(name).requires_grad_(False)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            block.compile()  # in place, so that keys keep their names
    pipeline = TextToVideo(model, vae, text_encoder, objective)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    counts = [sum(parameter.numel() for parameter in group) for group in (model.parameters(), trained)]
    print0(
        f"preset {args.preset}: {counts[0]:,} parameters, {counts[1]:,} trained, on {device.type} in {args.precision}"
    )

    # With a cache, the encoders leave the device once it is full, and come back only for previews.
    if args.cache:
        cache = Cache(
            args.cache,
            args.cache_windows,
            vae_config["fingerprint"],
            text_encoder.cache_key(),
            args.precision,
        )
        with autocast(device, args.precision):
            reading = fill_cache(reading, cache, vae, text_encoder, args.workers, args.sp_size, patient)
        encoders.cpu()

    def loss_of(network: nn.Module, batch: Batch) -> Tensor:
        """Each sample's loss (B)."""
        order = batch["order"]
        draws = BatchRNG(order.seed, "loss", order.step, order.positions, device)
        with autocast(device, args.precision):
            if args.cache:
                moments, features = to_device(batch["moments"], device), batch["features"]
            else:
                moments = encode_video(vae, to_video(batch["video"], device), draws, sp_group)
                features = encode_text(text_encoder, batch["text"], device, sp_group)
            x = vae.sample(moments, draws)  # (B, C, T, H, W)
            y, y_mask = (to_device(tensor, device) for tensor in pad_features(features))
            fps = to_device(batch["fps"].float(), device)
            t, noise = objective.draw_times(draws, order.shape), draws.normal(*x.shape[1:])
            drop = draws.uniform() < (settings.class_dropout_prob if network.training else 0)
            x_mask = sample_frame_masks(masks, x.shape[2], draws)  # (B, T), false on frames that are given
            x_t = objective.add_noise(x, noise, t, x_mask)
            output = network(x_t, t, y, y_mask, fps, order.shape[1:], x_mask, drop, sp_group)
        return objective.loss(output, x, noise, t, x_mask)

    def work_of(batch: Batch) -> tuple[float, float, float]:
        """Its samples, tokens and FLOP. A backward pass counts as two forward ones, and nothing recomputed counts."""
        count, grid = len(batch["text"]), vae.latent_shape(*batch["order"].shape)[1:]
        length = min(max(map(text_encoder.count_tokens, batch["text"])), text_encoder.max_length)
        return count, count * math.prod(settings.tokens(grid)), count * 3.0 * settings.flops(grid, length)

    # DDP averages gradients over all ranks. ZeRO leaves each parameter's update, moments and EMA to one of them.
    optimizer = ZeroRedundancyOptimizer(
        trained, torch.optim.AdamW, parameters_as_bucket_view=True,
        lr=args.lr, weight_decay=args.weight_decay, fused=device.type != "npu" or None, **preset["adam"],
    )  # fmt: skip
    dist.barrier(patient)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    ema = EMA(model, optimizer.optim, args.ema_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    val_orders = reading.val_orders()
    # DDP regroups its buckets after its first backward, and with them the order of its sums. Spending that one here
    # makes the first step of a resumed run equal the same step of an uninterrupted one, bit for bit.
    loss_of(ddp, load_batch(reading.val, val_orders[0])).mean().backward()
    optimizer.zero_grad()

    # Resume.
    state: dict[str, Any] = {"flags": flags.as_json(vars(args)), "ranks": world_size}
    state["data"] = all_gather_dict(reading.stream, reading.describe(), patient)
    step, place = 0, (0, 0)
    if resume:
        saved = read_state(resume)
        step, place = saved["step"], resume_position(saved, state, reading.stream)
        load_optimizer(resume, optimizer.optim, ema)
        if saved["scaler"]:
            scaler.load_state_dict(saved["scaler"])

    loader = load_batches(
        reading.train, reading.orders(args.seed, step, place), args.workers, device, **part.loader
    )
    log = RunLog(args.out, step, args.steps, state["flags"], args.wandb, args.profile)
    signal, stop, skipped = StopSignal(), False, 0

    def due(every: int) -> bool:
        return every > 0 and (step % every == 0 or step == args.steps)

    while step < args.steps and not stop:
        step += 1
        began = time.perf_counter()
        batches = [next(loader) for _ in range(args.grad_accum)]
        data_seconds = time.perf_counter() - began

        mean_loss = torch.zeros((), device=device)
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else ddp.no_sync():
                loss = loss_of(ddp, batch).mean() / args.grad_accum
                scaler.scale(loss * share.weight).backward()
            mean_loss += loss.detach()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(trained, args.grad_clip or math.inf)

        # The step's one read from the device. All ranks get the same numbers, so they take the same branches.
        by_dataset = [
            mean_loss * (i == share.dataset) * dp_size / share.partitions for i in range(len(mix.parts))
        ]
        work = [
            torch.full_like(norm, dp_size * sum(counts))
            for counts in zip(*map(work_of, batches), strict=True)
        ]
        stopping = torch.full_like(norm, signal.received)
        numbers = torch.stack([mean_loss * share.weight, norm, stopping, *work, *by_dataset])
        dist.all_reduce(numbers)
        loss_value, grad_norm, stop, samples, tokens, flops, *dataset_losses = (
            numbers / world_size
        ).tolist()

        lr = learning_rate(step, args)
        skipped = 0 if math.isfinite(grad_norm) else skipped + 1
        if skipped:
            print0(f"step {step}: the gradient is not finite, so the step is skipped")
        else:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            ema.update(step)
        scaler.update()
        optimizer.zero_grad()
        seconds = time.perf_counter() - began
        record = {"step": step, "loss": loss_value, "grad_norm": grad_norm, "lr": lr}
        record |= {
            "step_seconds": seconds,
            "data_seconds": data_seconds,
            "samples_per_second": samples / seconds,
        }
        record |= {"tokens_per_second": tokens / seconds, "flops_per_second": flops / seconds}
        record |= {f"loss/{index}": value for index, value in enumerate(dataset_losses) if args.mix}
        log.advance(loss_value)

        if due(args.val_every) or due(args.sample_every):
            with ema.applied(), torch.no_grad():
                model.eval()  # the bare model: a forward through DDP would wait for the other ranks
                if due(args.val_every):
                    own = val_orders[reading.rank :: reading.ranks]
                    losses = [loss_of(model, load_batch(reading.val, order)).cpu() for order in own]
                    record["val_loss"] = mean_over_ranks(losses, patient)
                if due(args.sample_every) and rank == 0:
                    with autocast(device, args.precision):
                        encoders.to(device)
                        clips = pipeline.previews(prompts, args.seed, Sampling.of(sampling), preview_batch)
                        encoders.to("cpu" if args.cache else device)
                    log.previews(step, clips, prompts, sampling["fps"], shapes.score_text(clips, prompts))
                dist.barrier(patient)
                model.train()

        if due(args.log_every) or due(args.val_every) or skipped:
            log.write(
                record
                | {"peak_memory_gb": peak_memory_bytes(device) / 1e9}
                | ({"skipped": True} if skipped else {})
            )
        if skipped >= MAX_SKIPPED:
            raise InputError(
                f"{skipped} steps in a row had a gradient that is not finite. The checkpoints are as they were: "
                "try a lower --lr or another --precision"
            )
        saving = (
            ((due(args.save_every) or due(args.keep_every)) and not skipped) or step == args.steps or stop
        )
        if saving or due(args.sample_every):
            log.report()
        if saving:
            places = all_gather_dict(reading.stream, batches[-1]["order"].place, patient)
            state |= {"step": step, "places": places, "scaler": scaler.state_dict()}
            save_checkpoint(args.out, state, about, optimizer.optim, ema, args.keep_every, patient)

    log.close()
    print0(
        f"{'stopped' if step < args.steps else 'finished'} at step {step}, saved. Report: {args.out / 'report.html'}"
    )


if __name__ == "__main__":
    with short_errors(
        "Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or less --size or --frames"
    ):
        main(parse_args())
        dist.destroy_process_group()
