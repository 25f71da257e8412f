"""Train a masked autoregressive video model with a diffusion head (UVA's): from a first frame, predict a clip.

    python train_mar.py --out runs/mar                         the built-in clips, on a CPU
    python train_mar.py --data my_clips --out runs/mine        your own: a folder or a manifest
    torchrun --nproc_per_node 8 train_mar.py --preset base --vae kl16.ckpt --data gifs --out runs/base

The same command again resumes the run. Flags without a default here take it from the preset.
"""

import argparse
import contextlib
import math
import time
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data.buckets import single_size_buckets
from data.cache import Cache, fill_cache
from data.cli import flags
from data.cli.log import RunLog, lock_run_dir
from data.clips import Source
from data.formats.manifest import Layout
from data.formats.media import Resize
from data.formats.probe import Stride
from data.loader import (
    Batch,
    DataShard,
    clips_for_pca,
    describe_plan,
    load_batch,
    load_batches,
    preview_videos,
    to_video,
)
from data.scan import scan
from models.layers import enable_grad_checkpointing
from models.mar import MAR, FramesToVideo, MARConfig, num_masked_tokens, patch_size, patchify, token_indices
from models.presets import mar as uva
from models.presets.mar import PRESETS, choose_autoencoder, image_stage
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
from models.runtime.rng import BatchRNG, make_generator, seed_dropout
from models.runtime.weights import fingerprint
from models.vae.base import check_size, describe_autoencoder
from models.vae.patch import PatchConfig, fit_pca_autoencoder

TASK = "mar"
ORIGINAL_FLAGS = (
    "--data-root --vae-ckpt --pretrain-mar --vis-every --num-iter --log_wandb --name --checkpoint-dir "
    "--checkpoint-every --max-samples"
).split()
MAX_SKIPPED = (
    20  # steps in a row with a gradient that is not finite; fp16 may skip 16 while it finds its scale
)


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("run").add_argument
    add("--out", type=Path, default=Path("runs") / TASK, help="the run folder")
    add(
        "--preset",
        choices=PRESETS,
        help="model size and matching defaults (default: that of --init, or tiny)",
    )
    add("--init", "--pretrain-mar", help="starting weights, which bring their preset and autoencoder")
    add("--seed", type=flags.count, default=0, help="decides every random draw")
    add(
        "--dry-run",
        action="store_true",
        help="read and check every file, print the plan, and build no model",
    )

    add = parser.add_argument_group("data").add_argument
    add("--data", "--data-root", type=Path, help="a folder or a manifest (default: the built-in set)")
    add("--val-data", type=Path, help="the same for validation (default: a few files held out)")
    add("--root", type=Path, help="what a manifest's paths are relative to (default: its own folder)")
    add("--caption-column", help="a table's column of captions, if its name does not tell")
    add("--frame-folders", action="store_true", help="read each folder of numbered pictures as one clip")
    add("--size", type=flags.size, help="N or HxW, in pixels")
    add("--frames", type=flags.length, help="frames to predict")
    add("--window", choices=("random", "first"), help="which frames of a longer clip")
    add("--stretch", action=argparse.BooleanOptionalAction, help="stretch to the size, and do not crop")
    add("--max-files", "--max-samples", type=flags.positive, help="use only the first files")
    add("--frame-interval", type=flags.length, default=1, help="use every n-th frame")
    add("--fps", type=flags.rate, help="or pick frames by their times, at this rate")
    add("--no-antialias", dest="antialias", action="store_false", help="shrink clips as the original does")
    add("--cache", type=Path, help="a folder in which to encode everything once")
    add("--cache-windows", type=flags.positive, default=4, help="windows cached for each clip and bucket")
    add("--workers", type=flags.count, help="loader processes for each rank")

    add = parser.add_argument_group("model").add_argument
    add("--vae", help="a file, folder, run or hub name; patch is fitted to the data, and needs no download")
    add(
        "--condition",
        choices=("first", "preceding"),
        help="what is given: the first frame, or as many frames before",
    )
    add("--noise-draws", type=flags.number(int, 1, 64), help="for each hidden token in each step")
    add(
        "--num-heads",
        type=flags.positive,
        help="of --init, if it is the original's and not of a released size",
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
    add("--weight-decay", type=flags.amount, help="AdamW's")
    add("--grad-clip", type=flags.amount, help="the largest gradient norm; 0 turns clipping off")
    add("--ema-decay", type=flags.fraction, help="of the averaged weights that model.pt holds")

    add = parser.add_argument_group("device").add_argument
    add("--device", choices=("cuda", "npu", "cpu"), help="default: the first of these that is present")
    add("--precision", choices=DTYPES, help="default: bf16 where it is fast, else fp32")
    add(
        "--grad-checkpoint",
        action=argparse.BooleanOptionalAction,
        help="recompute activations to save memory",
    )
    add("--compile", action="store_true", help="torch.compile each block")
    add(
        "--timeout",
        type=flags.rate,
        default=10.0,
        help="minutes that a rank waits for the others within a step",
    )

    add = parser.add_argument_group("output, in steps; 0 turns one off").add_argument
    add("--log-every", type=flags.count, default=10, help="a line in metrics.jsonl")
    add("--val-every", type=flags.count, default=500, help="the loss with fixed noise")
    add("--sample-every", "--vis-every", type=flags.count, help="previews")
    add(
        "--save-every",
        "--checkpoint-every",
        type=flags.count,
        help="a checkpoint and model.pt; the last step saves",
    )
    add("--keep-every", type=flags.count, default=0, help="checkpoints that stay, besides the newest three")
    add("--iterations", "--num-iter", type=flags.positive, help="in which a preview's tokens are revealed")
    add("--wandb", "--log_wandb", action="store_true", help="also log to Weights & Biases")
    add(
        "--profile",
        action="store_true",
        help="write trace.json, a trace of three of this launch's first steps",
    )

    add = parser.add_argument_group(
        "the GIF script's flags, which like its spellings above select base"
    ).add_argument
    add("--vae-ckpt", help="--vae, unless --init holds a whole one")
    add("--checkpoint-dir", type=Path, help="with --name, the run folder DIR/NAME (default: checkpoints)")
    add("--name", help="likewise (default: simple_uva_rtx_dist)")
    args = parser.parse_args()
    if parser.typed(*ORIGINAL_FLAGS):
        args.preset, args.condition = args.preset or "base", args.condition or "first"
    if (args.checkpoint_dir or args.name) and parser.typed("--out"):
        parser.error("give either --out, or --checkpoint-dir and --name")
    if parser.typed(*ORIGINAL_FLAGS) and not parser.typed("--out"):
        args.out = (args.checkpoint_dir or Path("checkpoints")) / (args.name or "simple_uva_rtx_dist")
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

    # The run folder, the weights to start from, and the preset.
    if rank == 0:
        lock_run_dir(args.out)
    resume = broadcast_object(find_resume(args.out) if rank == 0 else None, patient)
    start = read_checkpoint(resume, "weight") if resume else None
    if args.init and not resume:
        start = uva.read_mar(read_weights(args.init), args.init, args.num_heads)
    if start:
        check_task(start, TASK, resume or args.init)
    args.preset = args.preset or (start["config"]["preset"] if start else "tiny")
    preset = PRESETS[args.preset]
    recipe = start["config"] if start else preset
    defaults = {"decay_steps": preset["flags"]["steps"] // 3} | preset["flags"]
    defaults |= {"decay_steps": 0} if args.steps else {}
    defaults |= {"condition": recipe.get("condition", "first")}
    inherited = recipe["sampling"].keys() & {"size", "frames", "iterations", "stretch"}
    defaults |= {flag: recipe["sampling"][flag] for flag in inherited}
    vars(args).update({flag: value for flag, value in defaults.items() if getattr(args, flag) is None})

    # Data. A short clip repeats its last frame.
    preceding = args.condition == "preceding"
    buckets = single_size_buckets(args.size, args.frames * (1 + preceding), args.batch_size, pad=True)
    layout = Layout(args.root, args.frame_folders, args.caption_column)
    stride, resize = Stride(args.frame_interval, args.fps), Resize(args.antialias, args.stretch)
    source = Source(args.data, buckets, layout, stride, resize, args.window == "first", args.max_files)
    found = scan([source], args.val_data, args.out, thorough=args.dry_run)[0] if rank == 0 else None
    train_set, val_set = broadcast_object(found, patient)
    reading = DataShard(train_set, val_set, rank, world_size, args.grad_accum)
    print0(describe_plan(train_set, val_set, args.seed, world_size, args.grad_accum))
    if args.dry_run:
        return

    # The frozen autoencoder.
    loaded = choose_autoencoder(args.vae, start, args.vae_ckpt or preset["vae"])
    if not loaded:
        videos = clips_for_pca(reading.train)
        loaded = broadcast_object(
            fit_pca_autoencoder(PatchConfig(deviation=0.25), videos) if rank == 0 else None, patient
        )
    vae = image_stage(loaded)
    check_size(args.size, vae.stride)

    # The model. Its position tables fix the size and length. The config is all that sample.py needs to build it again.
    settings = MARConfig(**recipe["model"])
    if not start or start.get("partial"):
        channels, frames, rows, columns = vae.latent_shape(args.frames, *args.size)
        settings = replace(settings, num_frames=frames, positions=rows * columns)
        settings = settings if start else replace(settings, token_width=channels)
    if args.frames != settings.num_frames:
        raise InputError(f"--frames {args.frames}: these weights predict {settings.num_frames} frames")
    patch = patch_size(settings, vae, args.size, recipe["sampling"].get("size"))
    sampling = recipe["sampling"] | {"size": args.size, "frames": args.frames, "fps": reading.train.fps}
    sampling |= {"iterations": args.iterations, "stretch": args.stretch}
    vae_config, small_vae = describe_autoencoder(loaded)
    config: dict[str, Any] = {
        "preset": args.preset,
        "model": asdict(settings),
        "condition": args.condition,
        "vae": vae_config,
        "sampling": sampling,
    }
    about = {"task": TASK, "config": config} | small_vae
    if start and resume:
        check_same_model(start["config"], config, args.out)
        if read_state(resume)["step"] >= args.steps:
            return print0(f"{args.out} has finished, at {resume.name}. A larger --steps continues it")
    torch.manual_seed(args.seed)
    model = uva.build_mar(settings, start, resume or args.init) if start else MAR(settings)
    del start
    model.to(device)
    vae.requires_grad_(False).eval().to(device)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            block.compile()  # in place, so that keys keep their names
    pipeline = FramesToVideo(model, vae, sampling["respacing"], args.iterations, sampling["temperature"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    counts = [sum(parameter.numel() for parameter in group) for group in (model.parameters(), trained)]
    print0(
        f"preset {args.preset}: {counts[0]:,} parameters, {counts[1]:,} trained, on {device.type} in {args.precision}"
    )

    # With a cache, the autoencoder leaves the device once it is full, and comes back only for previews.
    if args.cache:
        cache = Cache(args.cache, args.cache_windows, fingerprint(vae.state_dict()), None, args.precision)
        with autocast(device, args.precision):
            reading = fill_cache(reading, cache, vae, None, args.workers, 1, patient)
        vae.cpu()

    def loss_of(network: nn.Module, batch: Batch) -> Tensor:
        """Each sample's loss (B)."""
        order = batch["order"]
        draws = BatchRNG(order.seed, "loss", order.step, order.positions, device)
        with autocast(device, args.precision):
            if args.cache:
                moments = to_device(batch["moments"], device)
            else:
                moments = vae.encode(to_video(batch["video"], device), draws)
            tokens = patchify(vae.sample(moments, draws), patch)  # (B, T or 2 T, S, K)
            cond, tokens = (
                tokens.chunk(2, dim=1) if preceding else (tokens[:, :1].expand_as(tokens), tokens)
            )
            # One ratio for the whole step. Each clip hides its own places, and each hidden token gets R noise draws.
            (B, _, _, K), R, (rows, places) = tokens.shape, args.noise_draws, settings.mask_shape
            count = num_masked_tokens(
                places, **preset["mask_ratio"], u=make_generator(order.seed, "ratio", order.step).random()
            )
            hidden = to_device(token_indices(draws.permutations(places)[:, :count], rows, places), device)
            t = draws.integers(1000, R, rows * count).transpose(0, 1).flatten(1)
            noise = draws.normal(R, rows * count, K).transpose(0, 1).flatten(1, 2)
            return network(tokens, cond, hidden, t, noise).view(B, -1).mean(1)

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

    loader = load_batches(reading.train, reading.orders(args.seed, step, place), args.workers, device)
    log = RunLog(args.out, step, args.steps, state["flags"], args.wandb, args.profile)
    signal, stop, skipped = StopSignal(), False, 0
    samples = args.batch_size * args.grad_accum * world_size

    def due(every: int) -> bool:
        return every > 0 and (step % every == 0 or step == args.steps)

    while step < args.steps and not stop:
        step += 1
        began = time.perf_counter()
        batches = [next(loader) for _ in range(args.grad_accum)]
        data_seconds = time.perf_counter() - began

        seed_dropout(args.seed, step, rank, device)
        mean_loss = torch.zeros((), device=device)
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else ddp.no_sync():
                loss = loss_of(ddp, batch).mean() / args.grad_accum
                scaler.scale(loss).backward()
            mean_loss += loss.detach()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(trained, args.grad_clip or math.inf)

        # The step's one read from the device. All ranks get the same numbers, so they take the same branches.
        stopping = torch.full_like(norm, signal.received)
        numbers = torch.stack([mean_loss, norm, stopping])
        dist.all_reduce(numbers)
        loss_value, grad_norm, stop = (numbers / world_size).tolist()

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
                        vae.to(device)
                        shown = preview_videos(val_set, preset["previews"], device)
                        clips = pipeline.previews(shown, args.seed, preceding)
                        vae.to("cpu" if args.cache else device)
                    log.previews(step, clips, ["given, predicted, true"] * len(clips), sampling["fps"])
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
