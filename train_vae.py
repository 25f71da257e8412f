"""Train a small autoencoder, or fine-tune a released image or video VAE.

    python train_vae.py --out runs/vae                         the built-in clips, in minutes on a CPU
    python train_vae.py --data my_clips --out runs/mine        your own clips: a folder or a manifest
    torchrun --nproc_per_node 8 train_vae.py --init stabilityai/sd-vae-ft-ema --lpips lpips/ --data clips.csv

The same command, or --resume RUN, continues the run, and the run's folder is a --vae for the other scripts.
In the source, `compute_loss` is the task and `main` is the loop, which docs/training-step.md explains.
"""

import argparse
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data.buckets import single_size_buckets
from data.cli import flags, saved_flags
from data.cli.examples import data_flags
from data.cli.log import RunLog, open_run_dir
from data.cli.plan import describe_plan
from data.clips import AugmentedDataset, Layout, Resize, Source, Stride
from data.loader import Batch, Dataset, DataShard, load_batch, to_video
from data.previews import clips_for_pca, preview_videos
from data.scan import scan
from models.layers import compile_for_fixed_sizes, describe_parameters, enable_grad_checkpointing
from models.metrics import LPIPS, VAELoss, load_lpips, reconstruction_previews
from models.presets.vae import PRESETS, build_autoencoder, configure, original_keys, read_autoencoder
from models.runtime.checkpoint import (
    Checkpoint,
    check_resumable,
    has_finished,
    load_training_state,
    read_resumed,
    save_checkpoint,
)
from models.runtime.console import (
    DivergedError,
    InputError,
    import_extra,
    print0,
    short_errors,
    warn_on_failure,
)
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    all_reduce_mean,
    autocast,
    broadcast_object,
    choose_device,
    default_precision,
    mean_over_ranks,
    peak_memory_bytes,
    rank_zero_first,
    rendezvous,
    tune_backends,
)
from models.runtime.ema import EMA
from models.runtime.rng import BatchRNG, seed_dropout
from models.runtime.stopping import StopSignal, check_weights
from models.vae.base import Autoencoder, check_size
from models.vae.patch import PatchAutoencoder, PatchConfig, fit_pca_autoencoder
from models.vae.tile import TileAutoencoder, TileConfig

TASK = "vae"
MAX_SKIPPED = 20  # steps in a row with a gradient that is not finite; fp16 may skip 16 to find its scale
Config = dict[str, Any]


def compute_loss(
    model: nn.Module,
    batch: Batch,
    objective: VAELoss,
    lpips: LPIPS | None,
    latent_noise: float,
    straighten: bool,
    device: torch.device,
) -> Tensor:
    """Each clip's loss, (B): the pixel error, plus LPIPS and KL if used. The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["order"]  # the BatchSpec: which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, device)

    video = to_video(batch["video"], device)  # (B, 3, T, H, W) in [-1, 1]
    # Encode, sample the posterior and decode. `moments` is its mean and log-variance, or None without one.
    reconstruction, moments = model(video, rng, latent_noise, straighten)
    terms = objective(video, reconstruction, moments, lpips)
    # The mean pixel error + perceptual_weight * LPIPS + kl_weight * the clip's KL / (3 H W).
    return terms["loss"] / objective.elements(video)


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__, tiny_defaults=PRESETS["tiny"]["flags"])
    # fmt: off
    add = parser.add_argument_group("run").add_argument
    add("--out", type=Path, default=Path("runs") / TASK, help="folder for checkpoints, logs and previews")
    add("--resume", type=Path, metavar="RUN", help="run folder to continue, with its saved flags as defaults")
    add("--flags-from", type=Path, metavar="RUN", help="run whose flags and settings are a new run's defaults")
    add("--preset", choices=PRESETS,
        help="flag defaults and, without --init, the model size (default: the checkpoint's, else tiny)")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE",
        help="change the preset's settings, as in model.width=96; --dry-run lists them (default: none)")
    add("--init", help="weights to start a new run from: a file, folder, run or hub name")
    add("--seed", type=flags.count, default=0, help="seed of every random draw; validation always uses 0")
    add("--dry-run", action="store_true", help="check the data and the model and print the plan, but do not train")

    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path,
        help="training clips and stills: a folder or a manifest (default: the built-in moving shapes)")
    add("--val-data", type=Path,
        help="validation clips: a folder or a manifest (default: a few files held out of --data)")
    add("--root", type=Path, help="folder that a manifest's paths start from (default: the manifest's)")
    add("--caption-column", help="manifest column of captions, which go unused (default: found by its name)")
    add("--frame-folders", action="store_true", help="read each folder of numbered images as one clip")
    add("--size", type=flags.size, help="training resolution in pixels, as N or HxW")
    add("--frames", type=flags.length, help="frames in each training sample")
    add("--frame-interval", type=flags.length, default=1, help="use every n-th frame of a clip")
    add("--fps", type=flags.rate, help="resample clips to this frame rate, in place of --frame-interval")
    add("--no-antialias", dest="antialias", action="store_false",
        help="shrink frames without antialiasing, as Open-Sora does")
    add("--augment", action=argparse.BooleanOptionalAction,
        help="train on random crops, flips and colour shuffles (default: on if --data is given)")
    add("--workers", type=flags.workers, help="data loader processes for each rank")

    add = parser.add_argument_group("loss").add_argument
    add("--pixel-loss", choices=("l1", "l2"), help="absolute error, as in Open-Sora, or squared error")
    add("--kl-weight", type=flags.amount, default=1e-6, help="weight of the KL term, if the model has one")
    add("--lpips", type=Path, nargs="+",
        help="weights for the perceptual loss: the files of VGG16 and of the LPIPS heads, or their folder")
    add("--perceptual-weight", type=flags.amount, default=0.1, help="weight of the --lpips term")
    add("--latent-noise", type=flags.fraction,
        help="noise added to the latents before decoding, as a fraction of their RMS")
    add("--straighten", action=argparse.BooleanOptionalAction,
        help="replace each inner latent frame with its neighbours' mean, to make steady motion linear")

    add = parser.add_argument_group("optimisation").add_argument
    add("--steps", type=flags.positive,
        help="optimiser steps in all; a larger number continues a finished run, at the full --lr")
    add("--epochs", type=flags.positive, help="passes over the data, in place of --steps")
    add("--batch-size", type=flags.positive, help="samples in a batch, on each data-parallel rank")
    add("--grad-accum", type=flags.positive, default=1, help="batches accumulated in each optimiser step")
    add("--lr", type=flags.amount, help="peak learning rate of AdamW")
    add("--warmup-steps", type=flags.count, help="first steps over which the learning rate rises linearly")
    add("--decay-steps", type=flags.count,
        help="final steps over which the learning rate falls linearly to 0 "
             "(default: 0 if --steps or --epochs is given, else the preset's; tiny: a third of the run)")
    add("--weight-decay", type=flags.amount, default=0.0, help="weight decay of AdamW")
    add("--grad-clip", type=flags.amount, default=1.0, help="largest gradient norm; 0 turns clipping off")
    add("--ema-decay", type=flags.fraction, default=0.99,
        help="decay of the EMA weights in model.pt; early steps use step / (step + 9) if that is lower")

    add = parser.add_argument_group("device").add_argument
    add("--device", choices=("cuda", "npu", "cpu"),
        help="device to train on (default: the first of these that is present)")
    add("--precision", choices=DTYPES,
        help="autocast dtype; weights stay in float32 (default: bf16 on a GPU that has it, else fp32)")
    add("--grad-checkpoint", action=argparse.BooleanOptionalAction,
        help="save memory by recomputing activations in the backward pass")
    add("--compile", action=argparse.BooleanOptionalAction, default=False,
        help="torch.compile each block of the network")
    add("--timeout", type=flags.rate, default=10.0, help="minutes that a rank waits for others in a step")

    add = parser.add_argument_group("output (an interval of 0 means never)").add_argument
    add("--log-every", type=flags.count, default=10, help="steps between lines of metrics.jsonl")
    add("--val-every", type=flags.count, default=500, help="steps between validations")
    add("--sample-every", type=flags.count, default=1500, help="steps between previews")
    add("--save-every", type=flags.count, default=500,
        help="steps between checkpoints; the last step is always saved")
    add("--keep-every", type=flags.count, default=0,
        help="steps between checkpoints that are kept for good; the newest three are always kept too")
    add("--wandb", action=argparse.BooleanOptionalAction, default=False,
        help="also log to Weights & Biases")
    add("--profile", action="store_true", help="write a profiler trace of three early steps to trace.json")
    # fmt: on

    args = parser.parse_args()
    saved_flags.restore(parser, args)
    if args.fps and args.frame_interval > 1:
        print0("--fps is given, so --frame-interval has no effect")
    if args.wandb:
        import_extra("wandb", "wandb", "--wandb")
    return args


def read_init_ckpt(args: argparse.Namespace, resume_dir: Path | None) -> Checkpoint | None:
    """The weights to start from: those of the run being resumed, else those of --init, else None."""
    if resume_dir:
        return read_resumed(resume_dir, TASK)
    return read_autoencoder(args.init) if args.init else None


def apply_preset(args: argparse.Namespace, init_ckpt: Checkpoint | None) -> tuple[Config, Config]:
    """Fill in the flags that were left unset. Returns the preset, and the config to base the model on.

    What describes the model comes from a flag or --set, else from the checkpoint, else from the preset.
    Training settings, such as --lr, never come from the checkpoint. The presets are in models/presets/.
    """
    args.preset = args.preset or (init_ckpt["config"]["preset"] if init_ckpt else "tiny")
    preset = flags.find_preset(PRESETS, args.preset, init_ckpt)
    preset = configure(preset, init_ckpt, args.set, show=args.dry_run)
    base_config = init_ckpt["config"] if init_ckpt else preset
    flags.fill_from_preset(args, preset["flags"])
    flags.note_new_size(init_ckpt, args.size)
    return preset, base_config


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """Linear warm-up, then a constant rate, then linear decay. Steps count from 1."""
    warmup = step / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def build_data(args: argparse.Namespace, cpu_group: dist.ProcessGroup) -> DataShard:
    """This rank's shard of the data."""
    source = Source(
        path=args.data,
        buckets=single_size_buckets(args.size, args.frames, args.batch_size),
        layout=Layout(args.root, args.frame_folders, args.caption_column),
        stride=Stride(args.frame_interval, args.fps),
        resize=Resize(args.antialias),
    )
    datasets = None
    if dist.get_rank() == 0:
        [datasets] = scan([source], args.val_data, args.out, thorough=args.dry_run)
    train_set, val_set = broadcast_object(datasets, cpu_group)
    print0(describe_plan(train_set, val_set, args.seed, dist.get_world_size(), args.grad_accum))
    data = DataShard(train_set, val_set, dist.get_rank(), dist.get_world_size(), args.grad_accum)
    if args.augment or (args.augment is None and args.data):
        data.train = AugmentedDataset(data.train)
    return data


def build_model(
    args: argparse.Namespace,
    preset: Config,
    init_ckpt: Checkpoint | None,
    resume_dir: Path | None,
    train_set: Dataset,
    cpu_group: dist.ProcessGroup,
) -> Autoencoder:
    torch.manual_seed(args.seed)
    if init_ckpt:
        model = build_autoencoder(init_ckpt["config"]["vae"], init_ckpt["model"], resume_dir or args.init)
    elif preset["kind"] == "tile":
        model = TileAutoencoder(TileConfig(**preset["model"]))
    elif preset["kind"] == "patch":  # it starts from a PCA of the training clips, which rank 0 computes
        videos = clips_for_pca(train_set)
        fitted = (
            fit_pca_autoencoder(PatchConfig(**preset["model"]), videos) if dist.get_rank() == 0 else None
        )
        model = broadcast_object(fitted, cpu_group)
    else:
        raise InputError(f"--preset {args.preset} needs --init, the autoencoder to start from")
    check_size(args.size, model.stride)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            compile_for_fixed_sizes(block)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {args.device} in {args.precision}")
    return model


def build_metadata(
    args: argparse.Namespace, model: Autoencoder, init_ckpt: Checkpoint | None
) -> Checkpoint:
    """What model.pt holds besides the weights. A fine-tuned VAE is saved under its original's keys."""
    config = {
        "preset": args.preset,
        "vae": {"kind": model.kind, "settings": asdict(model.config)},
        "sampling": {"size": args.size, "frames": args.frames},
    }
    return {
        "task": TASK,
        "config": config,
        "original_keys": original_keys(init_ckpt) if init_ckpt else None,
    }


def validate(
    args: argparse.Namespace,
    model: nn.Module,
    data: DataShard,
    loss_fn: Callable[..., Tensor],
    cpu_group: dist.ProcessGroup,
) -> float:
    """The mean of `compute_loss` on about 64 validation samples, with the same random draws every time."""
    local_specs = data.val_specs()[data.rank :: data.ranks]
    batches = data.val_batches(local_specs, args.workers, next(model.parameters()).device)
    losses = [torch.tensor([math.nan])]  # what a rank that fails contributes
    with warn_on_failure("validation"):
        losses = [loss_fn(model, batch).cpu() for batch in batches]
    return mean_over_ranks(losses, cpu_group)


@warn_on_failure("the preview")
def preview(model: Autoencoder, data: DataShard, log: RunLog, step: int) -> None:
    """Reconstruct a few validation clips, for the report."""
    videos = preview_videos(data.val, 8, next(model.parameters()).device)
    clips, captions = reconstruction_previews(model, videos)
    log.previews(step, clips, captions, data.train.fps, note="each clip beside its reconstruction")


def update_latent_scale(model: Autoencoder, ema: EMA, data: DataShard, device: torch.device) -> Any:
    """The factor that normalises the latents for a diffusion model, as one number or one for each channel.

    The patch autoencoder's latents drift as it trains, so its factor is measured again and set in place,
    with the EMA weights on the validation clips. A released VAE keeps its own factor, on which released
    diffusion models rely. All ranks must call this.
    """
    if isinstance(model, PatchAutoencoder):
        videos = (to_video(load_batch(data.val, spec)["video"], device) for spec in data.val_specs())
        with ema.applied(), warn_on_failure("measuring the latent scale"):
            model.rescale(videos)
    return torch.as_tensor(model.scale).squeeze().tolist()


def main(args: argparse.Namespace) -> None:
    # Device and process groups. Plain `python` is a world of one rank, so there is one code path.
    device = choose_device(args.device)
    tune_backends(tf32=True, cudnn_benchmark=True)
    args.device = device.type
    args.precision = args.precision or default_precision(device)
    timeout = timedelta(minutes=args.timeout)
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timeout, **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # for long waits on rank 0

    # A run folder that has a checkpoint is resumed.
    resume_dir = open_run_dir(args.out, cpu_group)
    with rank_zero_first(cpu_group):
        init_ckpt = read_init_ckpt(args, resume_dir)
    preset, base_config = apply_preset(args, init_ckpt)

    # Data.
    data = build_data(args, cpu_group)
    args.steps = args.steps or args.epochs * data.steps_per_epoch(args.seed, cpu_group)

    # The model and the objective.
    model = build_model(args, preset, init_ckpt, resume_dir, data.train, cpu_group).to(device)
    metadata = build_metadata(args, model, init_ckpt)
    del init_ckpt
    if resume_dir:
        check_resumable(resume_dir, metadata)
        if has_finished(resume_dir, args.steps):
            return
    lpips = load_lpips(args.lpips).to(device) if args.lpips else None
    if not lpips:
        print0("without --lpips, the loss leaves the perceptual term out")
    if args.dry_run:
        return
    squared = args.pixel_loss == "l2"
    objective = VAELoss(args.kl_weight, args.perceptual_weight, reduction="frame", squared=squared)
    loss_fn = partial(
        compute_loss, objective=objective, lpips=lpips,
        latent_noise=args.latent_noise, straighten=args.straighten, device=device,
    )  # fmt: skip

    # DDP averages gradients over all ranks. ZeRO shards the AdamW moments, and the EMA is sharded with them.
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = ZeroRedundancyOptimizer(
        params, torch.optim.AdamW, lr=args.lr, weight_decay=args.weight_decay, **preset["adam"],
        parameters_as_bucket_view=True, fused=None if device.type == "npu" else True,
    )  # fmt: skip
    dist.barrier(cpu_group)  # ranks finish loading at different times, and DDP has the short timeout
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    ddp.broadcast_buffers = False  # they are constant, and ranks would wait for each other in every pass
    ema = EMA(model, optimizer.optim, args.ema_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    # DDP reorders its sums after the first backward pass. A throwaway pass keeps a resume bit-exact.
    trial_batch = load_batch(data.val, data.val_specs()[0])
    with autocast(device, args.precision):
        throwaway_loss = loss_fn(ddp, trial_batch).mean()
    throwaway_loss.backward()
    optimizer.zero_grad(set_to_none=False)  # new gradients would be allocated beside DDP's buckets

    # A checkpoint is `state` (its state.json), plus the weights, the EMA and AdamW's state.
    state: dict[str, Any] = {"flags": flags.as_json(vars(args)), "ranks": world_size}
    state["data"] = all_gather_dict(data.stream, data.describe(), cpu_group)  # stream: the dataset's index
    step, cursor = 0, (0, 0)  # the cursor is (epoch, batches consumed): the last batch's `place`
    if resume_dir:
        step, cursor = load_training_state(resume_dir, state, data.stream, optimizer.optim, ema, scaler)
    loader = data.train_batches(args.seed, step, cursor, args.workers, device)
    log = RunLog(args.out, step, args.steps, state["flags"], args.wandb, args.profile)
    stop_signal = StopSignal()
    step_batches = stop_signal.watch(loader, args.grad_accum)
    stop, skipped = False, 0  # `skipped` counts the latest steps in a row that were skipped
    global_batch_size = args.batch_size * args.grad_accum * world_size

    def due(every: int) -> bool:
        return every > 0 and (step % every == 0 or step == args.steps)

    while step < args.steps and not stop:
        step += 1
        step_start = time.perf_counter()
        batches = next(step_batches)
        data_seconds = time.perf_counter() - step_start

        # Forward and backward. DDP all-reduces the gradients during the last backward pass only.
        seed_dropout(args.seed, step, rank, device)  # for dropout, or any other use of torch's generator
        local_loss = torch.zeros((), device=device)
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else ddp.no_sync():
                with autocast(device, args.precision):
                    loss = loss_fn(ddp, batch).mean() / args.grad_accum
                scaler.scale(loss).backward()
            local_loss += loss.detach()
        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(params, args.grad_clip or math.inf)

        # All-reduce the loss, gradient norm and stop flag together, so each step has one GPU-to-CPU sync.
        local = {"loss": local_loss, "grad_norm": grad_norm, "stop": stop_signal.received}
        metrics = {"step": step, "lr": learning_rate(step, args)} | all_reduce_mean(local, device)
        stop = metrics.pop("stop") > 0

        # In place of scaler.step: at any precision, all ranks skip a step whose gradient is not finite.
        skipped = 0 if math.isfinite(metrics["grad_norm"]) else skipped + 1
        if skipped:
            print0(f"step {step}: the gradient is not finite, so the step is skipped")
            metrics["skipped"] = True
        else:
            for group in optimizer.param_groups:
                group["lr"] = metrics["lr"]
            optimizer.step()
            ema.update(step)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        metrics |= {"step_seconds": time.perf_counter() - step_start, "data_seconds": data_seconds}
        log.advance(metrics["loss"], batches[-1]["order"].epoch)
        if due(args.log_every) or due(args.val_every) or skipped:
            metrics["samples_per_second"] = global_batch_size / metrics["step_seconds"]
            log.write(metrics | {"peak_memory_gb": peak_memory_bytes(device) / 1e9})
        if skipped >= MAX_SKIPPED:
            raise DivergedError(skipped)

        # Save before validation and previews, and only weights that still give a finite loss.
        save_is_due = (due(args.save_every) or due(args.keep_every)) and not skipped
        if saving := save_is_due or stop or step == args.steps:
            with torch.no_grad(), autocast(device, args.precision):
                check_weights(loss_fn(model, trial_batch), skipped, scaler, cpu_group)
            metadata["config"]["latent_scale"] = update_latent_scale(model, ema, data, device)
            state |= {"step": step, "scaler": scaler.state_dict()}
            state["places"] = all_gather_dict(data.stream, batches[-1]["order"].place, cpu_group)
            save_checkpoint(args.out, state, metadata, optimizer.optim, ema, args.keep_every, cpu_group)

        # Evaluate the EMA weights. All ranks swap them in, and use the model without its DDP wrapper.
        if due(args.val_every):
            with ema.eval_mode(), autocast(device, args.precision):
                log.write({"step": step, "val_loss": validate(args, model, data, loss_fn, cpu_group)})
        if due(args.sample_every):
            with ema.eval_mode(), autocast(device, args.precision):
                if rank == 0:
                    preview(model, data, log, step)
                dist.barrier(cpu_group)
        if saving or due(args.sample_every):
            log.report()

    log.close()
    stop_signal.raise_if_failed(step, args.steps)
    print0(log.summary(step, "eval_vae", "--vae", args.out, *data_flags(args)))


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or smaller clips"):
        main(parse_args())
        dist.destroy_process_group()
