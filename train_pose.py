"""Train a pose-guided diffusion model (PIDM's): from a photo and a target pose, draw that person in that pose.

    python train_pose.py --out runs/pose                       the built-in figures, on a CPU
    python train_pose.py --data my_people --out runs/mine      your own: a folder of photos for each person
    torchrun --nproc_per_node 8 train_pose.py --preset base --data deepfashion --out runs/base

The same command again resumes the run. Flags without a default here take it from the preset.
"""

import argparse
import contextlib
import itertools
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

from data.cli import flags
from data.cli.log import EpochTimes, RunLog, lock_run_dir
from data.keypoints import PoseMap
from data.loader import Batch, DataShard, describe_plan, load_batch, load_batches, single_batches, to_video
from data.people import scan_people
from models.layers import compile_for_fixed_sizes, enable_grad_checkpointing
from models.metrics import SSIM_WINDOW, psnr, ssim, to_unit_range
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.presets.pose import PRESETS, read_pose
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
from models.runtime.rng import BatchRNG, seed_dropout
from models.runtime.weights import build_with_weights
from models.vae.base import to_frames

TASK = "pose"
SOURCE_DROPOUT = 0.1  # the share of samples that learn without a source, which guidance needs
SCORED_PAIRS, SHOWN_PAIRS = 16, 8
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
    add("--init", help="starting weights, which bring their preset")
    add("--seed", type=flags.count, default=0, help="decides every random draw")
    add(
        "--dry-run",
        action="store_true",
        help="read and check every file, print the plan, and build no model",
    )

    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=Path,
        help="DeepFashion's root, or a folder of people's folders (default: the built-in set)",
    )
    add(
        "--val-data",
        type=Path,
        help="the same for validation (default: test_pairs.txt, or a few people held out)",
    )
    add("--size", type=flags.size, help="N or HxW, in pixels")
    add("--workers", type=flags.count, help="loader processes for each rank")

    add = parser.add_argument_group("model").add_argument
    add("--prediction", choices=("noise", "v"), help="what the network predicts")
    add("--no-attention", action="store_true", help="keep only the middle block's")

    add = parser.add_argument_group("optimisation").add_argument
    add(
        "--steps",
        type=flags.positive,
        help="optimiser steps in all; a larger number continues a finished run",
    )
    add("--epochs", type=flags.positive, help="or passes over the pairs")
    add(
        "--batch-size",
        type=flags.positive,
        help="pairs for each data-parallel rank; each is used both ways",
    )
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
    add("--ema-decay", type=flags.fraction, help="of the averaged weights that model.pt holds")

    add = parser.add_argument_group("device").add_argument
    add("--device", choices=("cuda", "npu", "cpu"), help="default: the first of these that is present")
    add("--precision", choices=DTYPES, help="default: bf16 where it is fast, else fp32")
    add(
        "--grad-checkpoint",
        action=argparse.BooleanOptionalAction,
        help="recompute activations to save memory",
    )
    add("--compile", "--compiled", action="store_true", help="torch.compile each block")
    add(
        "--channels-last", action=argparse.BooleanOptionalAction, help="keep pictures in that memory layout"
    )
    add(
        "--timeout",
        type=flags.rate,
        default=10.0,
        help="minutes that a rank waits for the others within a step",
    )

    add = parser.add_argument_group("output, in steps; 0 turns one off").add_argument
    add("--log-every", type=flags.count, default=10, help="a line in metrics.jsonl")
    add("--val-every", type=flags.count, default=1000, help="the loss with fixed noise, PSNR and SSIM")
    add("--sample-every", type=flags.count, default=1000, help="previews")
    add(
        "--save-every",
        type=flags.count,
        default=500,
        help="a checkpoint and model.pt; the last step always saves",
    )
    add("--keep-every", type=flags.count, default=0, help="checkpoints that stay, besides the newest three")
    add("--wandb", action="store_true", help="also log to Weights & Biases")
    add(
        "--profile",
        action="store_true",
        help="write trace.json, a trace of three of this launch's first steps",
    )

    add = parser.add_argument_group(
        "the NPU script's flags, which like --compiled select --preset npu"
    ).add_argument
    add("--data_path", type=Path, help="--data")
    add("--bs", type=flags.positive, help="images for each rank, two for each pair")
    add("--height", type=int, choices=(64, 256, 512, 1024), help="the width is 3/4 of it")
    args = parser.parse_args()
    if (args.bs or 0) % 2:
        parser.error(f"--bs {args.bs} counts images, two for each pair, so it must be even")
    alternatives = {
        "--data": "--data_path",
        "--batch-size": "--bs",
        "--size": "--height",
        "--steps": "--epochs",
    }
    for ours, theirs in alternatives.items():
        if parser.typed(ours) and parser.typed(theirs):
            parser.error(f"give either {ours} or {theirs}")
    if parser.typed("--data_path", "--bs", "--height", "--compiled"):
        args.preset, args.data = args.preset or "npu", args.data or args.data_path
        args.batch_size = args.bs // 2 if args.bs else args.batch_size
        args.size = (args.height, args.height * 3 // 4) if args.height else args.size
    return args


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """It rises, stays and falls. Steps count from 1."""
    rise = 0.04 + 0.96 * (step - 1) / args.warmup_steps if args.warmup_steps else 1  # from 4 %, as in PIDM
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
        start = read_pose(read_weights(args.init), args.init)
    if start:
        check_task(start, TASK, resume or args.init)
    args.preset = args.preset or (start["config"]["preset"] if start else "tiny")
    preset = PRESETS[args.preset]
    recipe = start["config"] if start else preset
    defaults = {"decay_steps": preset["flags"].get("steps", 0) // 3} | preset["flags"]
    defaults |= {"decay_steps": 0, "steps": None, "epochs": None} if args.steps or args.epochs else {}
    defaults |= {
        "prediction": recipe["prediction"],
        "size": recipe["sampling"].get("size", defaults["size"]),
    }
    vars(args).update({flag: value for flag, value in defaults.items() if getattr(args, flag) is None})

    # Data.
    pose_map = PoseMap(**recipe["pose_map"])
    wanted = (args.data, args.val_data, args.size, args.batch_size, pose_map)
    found = scan_people(*wanted, args.out, thorough=args.dry_run) if rank == 0 else None
    train_set, val_set = broadcast_object(found, patient)
    reading = DataShard(train_set, val_set, rank, world_size, args.grad_accum)
    print0(describe_plan(train_set, val_set, args.seed, world_size, args.grad_accum))
    per_step, per_epoch = (
        world_size * args.grad_accum,
        len(train_set.sizes) // args.batch_size,
    )  # in batches
    args.steps = args.steps or args.epochs * max(1, per_epoch // per_step)
    if args.dry_run:
        return

    # The model. The config is all that sample.py needs to build it again.
    settings = PoseConfig(**recipe["model"])
    if not start and args.preset == "npu" and args.height == 64:
        settings = replace(
            settings, attention_levels=(1, 2, 3)
        )  # where that script's resolutions 32, 16 and 8 lie
    if args.no_attention:
        settings = replace(settings, attention_levels=())
    objective = PoseDiffusion(args.prediction)
    sampling = PoseSampling(**{key: value for key, value in recipe["sampling"].items() if key != "size"})
    config: dict[str, Any] = {
        "preset": args.preset,
        "model": asdict(settings),
        "prediction": args.prediction,
        "pose_map": asdict(pose_map),
        "sampling": asdict(sampling) | {"size": args.size},
    }
    about = {"task": TASK, "config": config}
    if start and resume:
        check_same_model(start["config"], config, args.out)
        if read_state(resume)["step"] >= args.steps:
            return print0(f"{args.out} has finished, at {resume.name}. A larger --steps continues it")
    torch.manual_seed(args.seed)
    model = (
        build_with_weights(lambda: PoseUNet(settings), start["model"], resume or args.init)
        if start
        else PoseUNet(settings)
    )
    del start
    model.to(device)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            compile_for_fixed_sizes(block)  # in place, so that keys keep their names
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    counts = [sum(parameter.numel() for parameter in group) for group in (model.parameters(), trained)]
    print0(
        f"preset {args.preset}: {counts[0]:,} parameters, {counts[1]:,} trained, on {device.type} in {args.precision}"
    )

    def tensors_of(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Sources, targets and the targets' poses, (2 B, ...): each pair one way and then the other."""
        layout = torch.channels_last if args.channels_last else torch.contiguous_format
        photos, poses = (
            to_video(batch["photos"], device),
            to_device(batch["poses"], device) / 255,
        )  # (B, 2, C, H, W)
        both_ways = (photos, photos.flip(1), poses.flip(1))
        source, target, pose = (x.flatten(0, 1).contiguous(memory_format=layout) for x in both_ways)
        return source, target, pose

    def loss_of(network: nn.Module, batch: Batch) -> Tensor:
        """Each pair's loss (B)."""
        order = batch["order"]
        draws = BatchRNG(order.seed, "loss", order.step, order.positions, device)
        source, x, pose = tensors_of(batch)
        t = draws.integers(1000, 2).flatten()
        noise = draws.normal(2, *x.shape[1:]).flatten(0, 1)
        keep = draws.uniform(2).view(-1, 1, 1, 1) >= (SOURCE_DROPOUT if network.training else 0)
        x_t = objective.process.add_noise(x, noise, t)
        with autocast(device, args.precision):
            output = network(x_t, pose, t, source * keep)
        mse, vb = objective.losses(output, x, x_t, noise, t)
        return (mse + vb).view(-1, 2).mean(1)

    def draw_pair(batch: Batch) -> list[Tensor]:
        """A validation pair's source, pose, result and truth, each as a clip of one frame (1, 3, 1, H, W)."""
        source, truth, pose = (x[:1] for x in tensors_of(batch))
        draws = BatchRNG(args.seed, "sample", 0, batch["order"].positions, device)
        with autocast(device, args.precision):
            result = objective.sample(model, source, pose, sampling, draws)
        return [x[:, :, None] for x in (source, pose[:, :3] * 2 - 1, result, truth)]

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
    epoch_times = EpochTimes()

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
        epoch_times.add(record)
        epoch, consumed = batches[-1]["order"].place
        if consumed + per_step > per_epoch or step == args.steps:
            print0(epoch_times.end(epoch))

        if due(args.val_every) or due(args.sample_every):
            with ema.applied(), torch.no_grad():
                model.eval()  # the bare model: a forward through DDP would wait for the other ranks
                if due(args.val_every):
                    own = val_orders[reading.rank :: reading.ranks]
                    losses = [loss_of(model, load_batch(reading.val, order)).cpu() for order in own]
                    record["val_loss"] = mean_over_ranks(losses, patient)
                    pairs = itertools.islice(single_batches(val_set, SCORED_PAIRS), rank, None, world_size)
                    drawn = [[to_unit_range(x) for x in draw_pair(batch)[2:]] for batch in pairs]
                    for metric in [psnr, ssim] if min(args.size) >= SSIM_WINDOW else [psnr]:
                        scores = [metric(result, truth)[0] for result, truth in drawn]
                        record[f"val_{metric.__name__}"] = mean_over_ranks(scores, patient)
                if due(args.sample_every) and rank == 0:
                    shown = map(draw_pair, single_batches(val_set, SHOWN_PAIRS))
                    rows = [to_frames(torch.cat(pictures, dim=4))[0] for pictures in shown]
                    log.previews(step, rows, ["source, pose, result, truth"] * len(rows), fps=1)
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
        "Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or a smaller --size"
    ):
        main(parse_args())
        dist.destroy_process_group()
