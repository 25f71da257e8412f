"""Train a text-to-video diffusion transformer (STDiT3).

    python train_dit.py --out runs/shapes                      the built-in clips, in five minutes on a CPU
    python train_dit.py --data my_clips --out runs/mine        your own: a folder or a manifest
    torchrun --nproc_per_node 8 train_dit.py --preset base --data clips.csv --out runs/base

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

from data import flags, shapes
from data.bucket_file import read_buckets
from data.buckets import one_size
from data.cache import Cache, fill_cache
from data.clips import Source
from data.loader import Batch, Dataset, fitting_clips, load_batch, load_batches, to_video
from data.manifest import Layout
from data.media import Resize
from data.open_sora_config import TRAINING, parse_with_config
from data.plan import describe_batch, describe_captions, describe_plan, preview_captions, preview_shape
from data.probe import Stride
from data.run import RunLog, claim
from data.sampler import fixed_orders, orders
from data.scan import scan
from data.text_files import read_prompts
from models import open_sora
from models.autoencoder import check_size
from models.checkpoint import find_resume, load_optimizer, read_checkpoint, read_state, save_checkpoint
from models.devices import DTYPES, autocast, choose_device, default_precision, send
from models.draws import Draws
from models.ema import EMA
from models.frame_masks import draw_masks, parse_masks
from models.iddpm import make_objective
from models.layers import recompute
from models.lora import add_lora, base_weights
from models.messages import InputError, require, say, short_errors
from models.patch_vae import PatchConfig, fitted
from models.ranks import StopSignal, from_rank_zero, rendezvous
from models.resume import check_same_model, check_task, resume_place
from models.stdit import STDiT3, STDiTConfig
from models.text import check_text_encoder, pad_features, text_encoder_of
from models.text_to_video import Sampling, TextToVideo
from models.vae_files import autoencoder_of, describe_autoencoder, load_autoencoder
from models.weights import build

TASK = "dit"
MAX_SKIPPED = 20  # steps in a row with a gradient that is not finite; fp16 may skip 16 while it finds its scale

# fmt: off
TINY: dict[str, Any] = dict(
    model=dict(hidden_size=64, depth=2, num_heads=4, patch_size=(1, 1, 1), caption_channels=64, pred_sigma=False,
               frame_embedding=True),
    vae=dict(source="patch"), text=dict(source="words", normalize=True),
    rflow=dict(use_timestep_transform=False, shift=4.0), iddpm=dict(guided_channels=None, schedule="cosine"),
    sampling=dict(steps=20, guidance=2.0), adam=dict(betas=(0.9, 0.99), eps=1e-8),
    frozen=["fps_embedder"],  # with few clips, the frame rate would give a clip away and the caption go unread
    flags=dict(size=(32, 32), frames=8, steps=4500, batch_size=8, lr=2e-3, warmup_steps=100, workers=0),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | dict(hidden_size=384, depth=6, num_heads=6, patch_size=(1, 2, 2), caption_channels=512),
    sampling=dict(steps=30, guidance=4.0), frozen=[],
    flags=dict(size=(128, 128), frames=16, steps=50_000, batch_size=16, lr=3e-4, warmup_steps=1000, workers=4),
)
BASE = SMALL | dict(
    model=SMALL["model"] | dict(hidden_size=768, depth=12, num_heads=12, caption_channels=768),
    flags=SMALL["flags"] | dict(size=(256, 256), steps=200_000, batch_size=4, lr=2e-4),
)
XL: dict[str, Any] = dict(  # Open-Sora 1.2's last stage
    model={}, vae=dict(source=open_sora.VAE), text=dict(source=open_sora.TEXT_ENCODER, normalize=False),
    rflow={}, iddpm={}, sampling=dict(steps=30, guidance=7.0), adam=dict(betas=(0.9, 0.999), eps=1e-15),
    frozen=["y_embedder"],
    flags=dict(size=(256, 256), frames=51, steps=30_000, batch_size=1, lr=1e-4, warmup_steps=1000, workers=8,
               decay_steps=0, grad_checkpoint=True,
               masks="random=0.01,interpolate=0.002,quarter_random=0.002,quarter_head=0.002,quarter_tail=0.002,"
                     "quarter_head_tail=0.002,image_head=0.22,image_tail=0.005,image_head_tail=0.005"),
)
PRESETS = {"tiny": TINY, "small": SMALL, "base": BASE, "xl": XL}
# fmt: on


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("run").add_argument
    add("--out", "--outputs", type=Path, default=Path("runs") / TASK, help="the run folder")
    add("--preset", choices=PRESETS, help="model size and matching defaults (default: that of --init, or tiny)")
    add("--init", help="starting weights, which bring their preset and encoders")
    add("--seed", type=flags.count, default=0, help="decides every random draw")
    add("--dry-run", action="store_true", help="read and check every file, print the plan, and build no model")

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
    add("--cache", type=Path, help="a folder in which to encode everything once")
    add("--cache-windows", type=flags.positive, default=4, help="windows cached for each clip and bucket")
    add("--workers", type=flags.count, help="loader processes for each rank")

    add = parser.add_argument_group("model").add_argument
    add("--vae", help="a file, folder, run or hub name; patch is fitted to the data, and needs no download")
    add("--text-encoder", help="a T5's hub name or folder; words needs no download")
    add("--objective", choices=("rflow", "iddpm"), help="rectified flow (the default), or Gaussian diffusion")
    add("--masks", help="how often frames are given, as in image_head=0.2,random=0.05; docs/sampling.md has the kinds")
    add("--lora-rank", type=flags.count, default=0, help="train only adapters of this rank on the weights of --init")

    add = parser.add_argument_group("optimisation").add_argument
    add("--steps", type=flags.positive, help="optimiser steps in all; a larger number continues a finished run")
    add("--batch-size", type=flags.positive, help="samples for each data-parallel rank")
    add("--grad-accum", type=flags.positive, default=1, help="batches for each step")
    add("--lr", type=flags.amount, help="AdamW's highest learning rate")
    add("--warmup-steps", type=flags.count, help="the rate rises over these first steps")
    add("--decay-steps", type=flags.count, help="and falls over these last ones (default: a third, or 0 with --steps)")
    add("--weight-decay", type=flags.amount, default=0.0, help="AdamW's")
    add("--grad-clip", type=flags.amount, default=1.0, help="the largest gradient norm; 0 turns clipping off")
    add("--ema-decay", type=flags.fraction, default=0.99, help="of the averaged weights that model.pt holds")

    add = parser.add_argument_group("device").add_argument
    add("--device", choices=("cuda", "npu", "cpu"), help="default: the first of these that is present")
    add("--precision", "--dtype", choices=DTYPES, help="default: bf16 where it is fast, else fp32")
    add("--grad-checkpoint", action=argparse.BooleanOptionalAction, help="recompute activations to save memory")
    add("--compile", action="store_true", help="torch.compile each block")
    add("--timeout", type=flags.rate, default=10.0, help="minutes that a rank waits for the others within a step")

    add = parser.add_argument_group("output, in steps; 0 turns one off").add_argument
    add("--log-every", type=flags.count, default=10, help="a line in metrics.jsonl")
    add("--val-every", type=flags.count, default=500, help="the loss with fixed noise")
    add("--sample-every", type=flags.count, default=1500, help="previews")
    add("--save-every", type=flags.count, default=500, help="a checkpoint and model.pt; the last step always saves")
    add("--keep-every", type=flags.count, default=0, help="checkpoints that stay, besides the newest three")
    add("--prompts", type=Path, help="a file of prompts for previews (default: some of the data's captions)")
    add("--wandb", action="store_true", help="also log to Weights & Biases")

    add = parser.add_argument_group("Open-Sora's command line, which selects --preset xl").add_argument
    add("config", nargs="?", type=Path, help="its config file, which is read but never run")
    add("--data-path", type=Path, help="--data")
    add("--ckpt-path", help="--init")
    args = parse_with_config(parser, TRAINING)
    args.data, args.init = args.data_path or args.data, args.ckpt_path or args.init
    args.preset = args.preset or ("xl" if args.config or args.data_path or args.ckpt_path else None)
    return args


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """It rises, stays and falls. Steps count from 1."""
    rise = step / args.warmup_steps if args.warmup_steps else 1
    fall = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(rise, 1, fall)


def main(args: argparse.Namespace) -> None:
    # Device and process groups. Plain `python` is a world of one, so there is one code path.
    device = choose_device(args.device)
    args.device, args.precision = device.type, args.precision or default_precision(device)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=timedelta(minutes=args.timeout), **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # Ranks wait here, on the CPU, while one of them scans, samples or saves. A rank that dies is noticed at once.
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    if args.wandb:
        require("wandb", "wandb", "--wandb")

    if args.config:
        say(f"config {args.config}")

    # The run folder, the weights to start from, and the preset.
    if rank == 0:
        claim(args.out)
    resume = from_rank_zero(find_resume(args.out) if rank == 0 else None, patient)
    start = read_checkpoint(resume, "weight") if resume else open_sora.read_dit(args.init) if args.init else None
    if start:
        check_task(start, TASK, resume or args.init)
    args.preset = args.preset or (start["config"]["preset"] if start else "tiny")
    preset = PRESETS[args.preset]
    recipe = start["config"] if start else preset  # weights bring their sizes and encoders, whatever the preset
    defaults = {"decay_steps": 0 if args.steps else preset["flags"]["steps"] // 3} | preset["flags"]
    vars(args).update({flag: value for flag, value in defaults.items() if getattr(args, flag) is None})
    masks = parse_masks(args.masks or "")
    if args.lora_rank and not start:
        raise InputError("--lora-rank needs --init, the model to adapt")

    # Data.
    buckets = read_buckets(args.buckets) if args.buckets else one_size(args.size, args.frames, args.batch_size)
    layout = Layout(args.root, args.frame_folders, args.caption_column)
    source = Source(args.data, buckets, layout, Stride(args.frame_interval, args.fps), Resize(args.antialias))
    [(train_set, val_set)] = from_rank_zero(
        scan([source], args.val_data, args.out, args.dry_run) if rank == 0 else None, patient
    )
    global_batch = describe_batch(train_set, world_size * args.grad_accum)
    say(describe_plan(train_set, val_set, args.seed, world_size, args.grad_accum))
    prompts = read_prompts(args.prompts) if args.prompts else preview_captions(train_set, 8 if args.data else 32)
    text_encoder = text_encoder_of(recipe, args.text_encoder)
    say(describe_captions(train_set, text_encoder) if rank == 0 else "")
    if args.dry_run:
        return

    # The frozen encoders.
    vae_name = args.vae or recipe["vae"].get("source")
    if start:
        vae = autoencoder_of(start, None if args.vae == "patch" and "vae" in start else args.vae)
    elif vae_name == "patch":
        vae = from_rank_zero(fitted(PatchConfig(), fitting_clips(train_set)) if rank == 0 else None, patient)
    else:
        vae = load_autoencoder(vae_name)
    for size in [size for bucket in buckets for _, size in bucket.sizes]:
        check_size(size, vae.stride, exact=not args.buckets)
    text_encoder.load(args.precision)

    # The objective and the model. The config is all that sample.py needs to build them again.
    kind = args.objective or recipe.get("objective", {"kind": "rflow"})["kind"]
    inherited = start and recipe["objective"]["kind"] == kind
    objective = make_objective(**recipe["objective"] if inherited else {"kind": kind} | preset[kind])
    settings = STDiTConfig(**recipe["model"])
    if not start:
        variance = settings.pred_sigma or kind == "iddpm"
        settings = replace(settings, in_channels=vae.channels, caption_channels=text_encoder.width, pred_sigma=variance)
    else:
        check_text_encoder(text_encoder, recipe, args.text_encoder)
    if kind == "iddpm" and not settings.pred_sigma:
        raise InputError(
            "--objective iddpm needs a model that predicts a variance, and these weights' objective did not"
        )
    frames, height, width = preview_shape(train_set)
    sampling = recipe["sampling"] | {"size": (height, width), "frames": frames, "fps": train_set.fps}
    sampling |= {"steps": 100} if kind == "iddpm" else {}
    sampling |= {"built_in": not args.data, "masks": bool(masks or sampling.get("masks"))}
    vae_config, small_vae = describe_autoencoder(vae, vae_name)
    config: dict[str, Any] = {
        "preset": args.preset,
        "model": asdict(settings),
        "objective": {"kind": kind} | asdict(objective),
        "lora_rank": args.lora_rank,
        "vae": vae_config,
        "text": text_encoder.describe(),
        "sampling": sampling,
    }
    about = {"task": TASK, "config": config} | small_vae
    if start and resume:
        check_same_model(start["config"], config, args.out)
        if read_state(resume)["step"] >= args.steps:
            return say(f"{args.out} has finished, at {resume.name}. A larger --steps continues it")
    torch.manual_seed(args.seed)
    model = build(lambda: STDiT3(settings), base_weights(start["model"]), args.init) if start else STDiT3(settings)
    if start and args.lora_rank:
        add_lora(model, model.blocks(), args.lora_rank, start["model"])
    del start
    model.to(device)
    encoders = nn.ModuleList([vae, text_encoder]).requires_grad_(False).eval().to(device)
    for name in preset["frozen"]:
        model.get_submodule(name).requires_grad_(False)
    for block in model.blocks():
        if args.grad_checkpoint:
            recompute(block)
        if args.compile:
            block.compile()  # in place, so that keys keep their names
    pipeline = TextToVideo(model, vae, text_encoder, objective)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    counts = [sum(parameter.numel() for parameter in group) for group in (model.parameters(), trained)]
    say(f"preset {args.preset}: {counts[0]:,} parameters, {counts[1]:,} trained, on {device.type} in {args.precision}")

    # With a cache, the encoders leave the device once it is full, and come back only for previews.
    train: Dataset = train_set
    val: Dataset = val_set
    if args.cache:
        keys = (
            vae_config["fingerprint"],
            f"{text_encoder.fingerprint} {text_encoder.max_length} {text_encoder.normalize}",
        )
        cache = Cache(args.cache, args.cache_windows, *keys, args.precision)
        with autocast(device, args.precision):
            train, val = fill_cache([train_set, val_set], cache, vae, text_encoder, args.workers, patient)
        encoders.cpu()

    def loss_of(network: nn.Module, batch: Batch) -> Tensor:
        """Each sample's loss (B)."""
        order = batch["order"]
        draws = Draws(order.seed, "loss", order.step, order.positions, device)
        with autocast(device, args.precision):
            if args.cache:
                moments, features = send(batch["moments"], device), batch["features"]
            else:
                moments, features = vae.encode(to_video(batch["video"], device), draws), text_encoder(batch["text"])
            x = vae.sample(moments, draws)  # (B, C, T, H, W)
            y, y_mask = (send(part, device) for part in pad_features(features))
            fps = send(batch["fps"].float(), device)
            t, noise = objective.draw_times(draws, order.shape), draws.normal(*x.shape[1:])
            drop = draws.uniform() < (settings.class_dropout_prob if network.training else 0)
            x_mask = draw_masks(masks, x.shape[2], draws)  # (B, T), false on frames that are given
            output = network(objective.add_noise(x, noise, t, x_mask), t, y, y_mask, fps, order.shape[1:], x_mask, drop)
        return objective.loss(output, x, noise, t, x_mask)

    # DDP averages gradients over all ranks. ZeRO leaves each parameter's update, moments and EMA to one of them.
    optimizer = ZeroRedundancyOptimizer(
        trained, torch.optim.AdamW, parameters_as_bucket_view=True,
        lr=args.lr, weight_decay=args.weight_decay, fused=device.type in ("cuda", "cpu"), **preset["adam"],
    )  # fmt: skip
    dist.barrier(patient)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    ema = EMA(model, optimizer.optim, args.ema_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    val_orders = fixed_orders(val_set.sizes, buckets, 64)
    # DDP regroups its buckets after its first backward, and with them the order of its sums. Spending that one here
    # makes the first step of a resumed run equal the same step of an uninterrupted one, bit for bit.
    loss_of(ddp, load_batch(val, val_orders[0])).mean().backward()
    optimizer.zero_grad()

    # Resume.
    state: dict[str, Any] = {"flags": flags.as_json(vars(args)), "ranks": world_size, "global_batch": global_batch}
    state["data"] = train_set.fingerprint
    step, place = 0, (0, 0)
    if resume:
        saved = read_state(resume)
        step, place = saved["step"], resume_place(saved, state)
        load_optimizer(resume, optimizer.optim, ema)
        if saved["scaler"]:
            scaler.load_state_dict(saved["scaler"])

    stream = orders(train_set.sizes, buckets, args.seed, rank, world_size, args.grad_accum, step, place)
    loader = load_batches(train, stream, args.workers, device)
    log = RunLog(args.out, step, args.steps, state["flags"], args.wandb)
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
                scaler.scale(loss).backward()
            mean_loss += loss.detach()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(trained, args.grad_clip or math.inf)

        # The step's one read from the device. All ranks get the same three numbers, so they take the same branches.
        numbers = torch.stack([mean_loss, norm, torch.full_like(norm, signal.received)]) / world_size
        dist.all_reduce(numbers)
        loss_value, grad_norm, stop = numbers.tolist()

        lr = learning_rate(step, args)
        skipped = 0 if math.isfinite(grad_norm) else skipped + 1
        if skipped:
            say(f"step {step}: the gradient is not finite, so the step is skipped")
        else:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            ema.update(step)
        scaler.update()
        optimizer.zero_grad()
        record = {"step": step, "loss": loss_value, "grad_norm": grad_norm, "lr": lr}
        record |= {"step_seconds": time.perf_counter() - began, "data_seconds": data_seconds}
        log.advance(loss_value)

        if due(args.val_every) or due(args.sample_every):
            with ema.applied(), torch.no_grad():
                model.eval()  # the bare model: a forward through DDP would wait for the other ranks
                if due(args.val_every):
                    losses = [loss_of(model, load_batch(val, order)).sum() for order in val_orders[rank::world_size]]
                    total = sum(losses, torch.zeros((), device=device)).cpu()
                    dist.all_reduce(total, group=patient)
                    record["val_loss"] = total.item() / val_orders[-1].positions.stop
                if due(args.sample_every) and rank == 0:
                    with autocast(device, args.precision):
                        encoders.to(device)
                        clips = pipeline.previews(prompts, args.seed, Sampling.of(sampling), args.batch_size)
                        encoders.to("cpu" if args.cache else device)
                    log.previews(
                        step, clips, prompts, train_set.fps, "" if args.data else shapes.verdict(clips, prompts)
                    )
                dist.barrier(patient)
                model.train()

        if due(args.log_every) or due(args.val_every) or skipped:
            log.write(record | {"skipped": True} if skipped else record)
        if skipped >= MAX_SKIPPED:
            raise InputError(
                f"{skipped} steps in a row had a gradient that is not finite. The checkpoints are as they were: "
                "try a lower --lr or another --precision"
            )
        saving = (due(args.save_every) and not skipped) or step == args.steps or stop
        if saving or due(args.sample_every):
            log.report()
        if saving:
            state |= {"step": step, "place": batches[-1]["order"].place, "scaler": scaler.state_dict()}
            save_checkpoint(args.out, state, about, optimizer.optim, ema, args.keep_every, patient)

    log.close()
    say(f"{'stopped' if step < args.steps else 'finished'} at step {step}, saved. Report: {args.out / 'report.html'}")


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or less --size or --frames"):
        main(parse_args())
        dist.destroy_process_group()
