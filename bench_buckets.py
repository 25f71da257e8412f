"""Find a batch size for each bucket, so that all steps take the same time and no rank waits for another.

    python bench_buckets.py buckets.json -o found.json --step-time 0.2                     on a CPU
    torchrun --nproc_per_node 8 bench_buckets.py buckets.json -o found.json --preset xl

Run it on your training's devices, with the same model and device flags, and then `train_dit.py --buckets found.json`.
It needs no data. The same command again continues an interrupted search.
"""

import argparse
import contextlib
import gc
import json
import math
import statistics
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data.buckets import Shape
from data.cli import flags
from data.cli.bucket_search import (
    Trial,
    add_trial,
    best_throughput_size,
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
from models.diffusion import parse_mask_ratios, sample_frame_masks
from models.layers import enable_grad_checkpointing
from models.lora import add_lora
from models.presets.dit import (
    PRESETS,
    choose_autoencoder,
    choose_model_config,
    choose_objective,
    choose_text_encoder,
    load_text_encoder,
    read_dit,
)
from models.runtime.checkpoint import EMA
from models.runtime.console import InputError, is_out_of_memory, pluralize, print0, short_errors
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    autocast,
    broadcast_object,
    choose_device,
    default_precision,
    keep_freed_memory,
    peak_memory_bytes,
    rendezvous,
    to_device,
)
from models.runtime.pretrained import read_weights
from models.runtime.rng import BatchRNG
from models.runtime.weights import build_with_weights
from models.sequence_parallel import FakeProcessGroup, Group
from models.stdit import STDiT3
from models.text_encoder import encode_text, pad_features
from models.vae.base import Autoencoder, check_size, encode_video
from models.vae.patch import PatchAutoencoder, PatchConfig


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("search").add_argument
    add(
        "config",
        type=Path,
        help="a bucket file or an Open-Sora config; a batch size may be a range, [low, end]",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("found-buckets.json"),
        help="the bucket file to write: .json or .py",
    )
    add(
        "--step-time",
        "--base-step-time",
        type=flags.amount,
        help="seconds (default: those of the base bucket)",
    )
    add(
        "--base-resolution",
        help="of the bucket that gets its highest throughput (default: 240p, 128, or the largest)",
    )
    add("--base-frames", type=flags.length, help="likewise")
    add(
        "--batch-size-start", type=flags.positive, default=1, help="the lowest size, unless it does not fit"
    )
    add("--batch-size-end", type=flags.positive, default=256, help="one above the highest")
    add(
        "--batch-size-step",
        type=flags.positive,
        help="the original's; no effect, as bisection reaches every size",
    )
    add(
        "--guesses",
        action="store_true",
        help="entries are Open-Sora 1.2's [guess, spread], even if none is above 1",
    )
    add("--warmup-steps", type=flags.count, default=1, help="steps of a trial that are not timed")
    add("--active-steps", type=flags.positive, default=3, help="steps of a trial whose median is its time")
    add(
        "--memory-margin",
        type=flags.number(float, 0, 0.9),
        default=0.1,
        help="the share of memory to leave free",
    )
    add(
        "--caption-tokens",
        type=flags.positive,
        help="a usual caption's length (default: 120 for T5, 8 for words)",
    )
    add("--data-path", "--data", help="the original's; no effect, as batches are made up")

    add = parser.add_argument_group("as in train_dit.py").add_argument
    add(
        "--preset",
        choices=PRESETS,
        help="default: that of --init; xl for the original's command line; or tiny",
    )
    add("--init", "--ckpt-path", help="starting weights, which bring their preset and encoders")
    add("--seed", type=flags.count, default=0, help="decides every random draw")
    add("--cache", nargs="?", const="yes", help="leave the encoders out of the step; nothing is written")
    add("--vae", help="a file, folder, run or hub name, or patch")
    add("--text-encoder", help="a T5's hub name or folder, or words")
    add(
        "--objective",
        choices=("rflow", "iddpm"),
        help="rectified flow (the default), or Gaussian diffusion",
    )
    add("--masks", help="how often frames are given, as in image_head=0.2,random=0.05")
    add("--lora-rank", type=flags.count, default=0, help="train only adapters of this rank")
    add("--grad-accum", type=flags.positive, default=1, help="batches for each step")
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
    args = parser.parse_args()
    if not args.init and (args.config.suffix == ".py" or parser.typed("--data-path")):
        args.preset = args.preset or "xl"
    if (
        args.output.resolve() == args.config.resolve()
        or not args.output.parent.is_dir()
        or args.output.is_dir()
    ):
        parser.error(
            f"-o {args.output} must be a file in a folder that exists, and not the one that is read"
        )
    return args


def made_up_batch(
    shape: Shape, batch_size: int, tokens: int, seed: int, cached: tuple[Autoencoder, int] | None
) -> Batch:
    """As the loader would give it. With a cache, it needs the autoencoder and the width of the text features."""
    order = BatchSpec([0] * batch_size, shape, seed, 1, range(batch_size), (0, 0))
    batch: Batch = {
        "order": order,
        "fps": torch.full((batch_size,), 24.0),
        "text": ["the " * tokens] * batch_size,
    }
    if not cached:
        return batch | {"video": torch.randint(256, (batch_size, 3, *shape), dtype=torch.uint8)}
    vae, width = cached
    moments = torch.randn(batch_size, *vae.moments_shape(*shape))
    return batch | {"moments": moments, "features": [torch.randn(tokens, width)] * batch_size}


def main(args: argparse.Namespace) -> None:
    # Device and process groups. Plain `python` is a world of one, so there is one code path.
    device = choose_device(args.device)
    keep_freed_memory()
    args.device, args.precision = device.type, args.precision or default_precision(device)
    backend, timeout = dist.get_default_backend_for_device(device), timedelta(minutes=args.timeout)
    dist.init_process_group(backend, timeout=timeout, **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    if world_size % args.sp_size:
        raise InputError(f"--sp-size {args.sp_size} must divide the number of ranks, {world_size}")
    sp_group = rehearsal = None
    if args.sp_size > 1:  # every rank takes part in making every group
        members = [list(range(first, first + args.sp_size)) for first in range(0, world_size, args.sp_size)]
        sp_group = [dist.new_group(ranks, timeout) for ranks in members][rank // args.sp_size]
        rehearsal = FakeProcessGroup(args.sp_size, rank % args.sp_size)

    # The buckets, the weights to start from, and the preset.
    entries = read_entries(args.config, args.batch_size_start, args.batch_size_end, args.guesses)
    base = choose_base(entries, args.base_resolution, args.base_frames)
    start = read_dit(read_weights(args.init), args.init) if args.init else None
    args.preset = args.preset or (start["config"]["preset"] if start else "tiny")
    preset = PRESETS[args.preset]
    vars(args).update(
        {flag: value for flag, value in preset["flags"].items() if getattr(args, flag, 0) is None}
    )
    masks = parse_mask_ratios(args.masks or "")

    # The frozen encoders, the objective and the model.
    vae = choose_autoencoder(args.vae, start, preset) or PatchAutoencoder(PatchConfig())
    for entry in entries:
        check_size(entry.shape[1:], vae.stride, exact=False)
    text_encoder = choose_text_encoder(start["config"] if start else preset, args.text_encoder)
    load_text_encoder(text_encoder, args.precision, start, args.text_encoder)
    usual_tokens = min(
        args.caption_tokens or (8 if text_encoder.source == "words" else 120), text_encoder.max_length
    )
    objective = choose_objective(args.objective, start, preset)
    settings = choose_model_config(start, preset, vae, text_encoder, objective)
    torch.manual_seed(args.seed)
    model = (
        build_with_weights(lambda: STDiT3(settings), start["model"], args.init)
        if start
        else STDiT3(settings)
    )
    if args.lora_rank:
        add_lora(model, model.blocks(), args.lora_rank, {})
    del start
    model.to(device)
    nn.ModuleList([vae, text_encoder]).requires_grad_(False).eval().to("cpu" if args.cache else device)
    for name in preset["frozen"]:
        model.get_submodule(name).requires_grad_(False)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            block.compile()  # in place, so that keys keep their names
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    counts = [sum(parameter.numel() for parameter in group) for group in (model.parameters(), trained)]
    print0(
        f"preset {args.preset}: {counts[0]:,} parameters, {counts[1]:,} trained, on {device.type} in {args.precision}"
    )

    def loss_of(network: nn.Module, batch: Batch, sp_group: Group | None) -> Tensor:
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

    # DDP averages gradients over all ranks. ZeRO leaves each parameter's update, moments and EMA to one of them.
    optimizer = ZeroRedundancyOptimizer(
        trained, torch.optim.AdamW, parameters_as_bucket_view=True,
        lr=0.0, fused=device.type != "npu" or None, **preset["adam"],
    )  # fmt: skip
    dist.barrier(patient)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    ema = EMA(model, optimizer.optim, 0.99)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    batch_of = partial(
        made_up_batch, seed=args.seed, cached=(vae, text_encoder.width) if args.cache else None
    )

    def step_seconds(batch: Batch) -> float:
        """One whole step of train_dit.py, on all ranks."""
        dist.barrier(patient)
        began = time.perf_counter()
        for index in range(args.grad_accum):
            with contextlib.nullcontext() if index == args.grad_accum - 1 else ddp.no_sync():
                loss = loss_of(ddp, batch, sp_group).mean() / args.grad_accum
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        numbers = torch.stack([loss.detach(), nn.utils.clip_grad_norm_(trained, 1.0)])
        dist.all_reduce(numbers)
        numbers.tolist()
        optimizer.step()
        ema.update(1)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # so a probe's gradients go into DDP's buckets too
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - began

    def fits(shape: Shape, batch_size: int) -> bool:
        """With the longest captions. Nothing here communicates, so a rank that fails leaves no other waiting."""
        try:
            with memory_margin(device, args.memory_margin):
                loss_of(
                    model, batch_of(shape, batch_size, text_encoder.max_length), rehearsal
                ).mean().backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    # Two small steps allocate the moments and DDP's final buckets, which every probe must then live with.
    for _ in range(2):
        step_seconds(batch_of((1, vae.stride, vae.stride), 1, usual_tokens))
    journal = args.output.with_name(args.output.name + ".trials")
    conditions = json.dumps([flags.as_json(vars(args)), world_size])
    trials = broadcast_object(read_trials(journal, conditions) if rank == 0 else None, patient)

    def trial(shape: Shape, batch_size: int) -> Trial | None:
        """All ranks get the same answer: it fits if it does on each, and takes as long as on the slowest."""
        if (shape, batch_size) not in trials:
            fitted_here = fits(shape, batch_size)
            gc.collect()  # a failed pass leaves its activations in reference cycles
            optimizer.zero_grad(set_to_none=False)
            result = None
            if all(all_gather_dict(rank, fitted_here, patient).values()):
                batch = batch_of(shape, batch_size, usual_tokens)
                peak_memory_bytes(device)  # forget the probe's peak
                times = [step_seconds(batch) for _ in range(args.warmup_steps + args.active_steps)]
                own = statistics.median(times[args.warmup_steps :]), peak_memory_bytes(device)
                result = Trial(*map(max, zip(*all_gather_dict(rank, own, patient).values(), strict=True)))
            trials[shape, batch_size] = result
            print0(f"  batch {batch_size}: " + (f"{result.seconds:.3f} s" if result else "out of memory"))
            if rank == 0:
                add_trial(journal, conditions, shape, batch_size, result)
        return trials[shape, batch_size]

    # The base bucket comes first, and sets the time for the others unless that is given.
    target, before, after = args.step_time or math.inf, [], []
    table = [
        f"{'resolution':>10} {'frames':>6} {'batch':>6} {'seconds':>8} {'samples/s':>10} {'peak GB':>8}"
    ]
    for entry in sorted(entries, key=lambda entry: entry is not base):
        if not entry.sizes:
            continue
        print0(f"{entry.resolution}, {pluralize(entry.frames, 'frame')}")
        found, stated = (
            search_batch_sizes(partial(trial, entry.shape), *entry.sizes, target),
            entry.batch_size or 0,
        )
        entry.batch_size = (
            None
            if not found
            else nearest_time_size(found, target)
            if target < math.inf
            else best_throughput_size(found)
        )
        row = f"{entry.resolution:>10} {entry.frames:>6} "
        if entry.batch_size:
            seconds, peak = found[entry.batch_size]
            target = seconds if target == math.inf else target
            row += f"{entry.batch_size:>6} {seconds:>8.3f} {entry.batch_size / seconds:>10.2f} {peak / 1e9:>8.2f}"
            closest = min(found, key=lambda size: abs(size - stated))  # the file's own size, by proportion
            before.append(found[closest].seconds * (stated or closest) / closest)
            after.append(seconds)
        table.append(row if found else f"{row}   does not fit even at batch 1, and is turned off")
        if rank == 0:
            write_entries(args.output, entries, args.config)

    print0("\n".join(table))
    if rank == 0:
        journal.unlink(missing_ok=True)
    if not after:
        raise InputError("no bucket fits. Try --grad-checkpoint, --sp-size, --cache, or smaller buckets")
    print0(
        f"idle share: about {idle_fraction(before):.0%} before, {idle_fraction(after):.0%} after. Wrote {args.output}"
    )


if __name__ == "__main__":
    with short_errors("Raise --memory-margin or, if no trial had begun, try --cache or a smaller --preset"):
        main(parse_args())
        dist.destroy_process_group()
