"""Train a pose-guided diffusion UNet (PIDM): given a photo and a target pose, draw that person in that pose.

    python train_pose.py --out runs/pose                       the built-in figures, on a CPU
    python train_pose.py --data my_people --out runs/mine      your own photos: a folder for each person
    torchrun --nproc_per_node 8 train_pose.py --preset base --data deepfashion --out runs/base

The same command, or --resume RUN, continues the run. In the source, `compute_loss` is the task and `main` is the
loop, which docs/training-step.md explains.
"""

import argparse
import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data.cli import flags, saved_flags
from data.cli.examples import write_example_pair
from data.cli.log import EpochTimes, RunLog, open_run_dir
from data.cli.plan import describe_plan
from data.cli.sample_inputs import pose_frame
from data.keypoints import PoseMap
from data.loader import Batch, Dataset, DataShard, load_batch, to_video
from data.people import scan_people
from data.previews import single_batches
from models.layers import compile_for_fixed_sizes, describe_parameters, enable_grad_checkpointing
from models.metrics import SSIM_WINDOW, psnr, ssim, to_unit_range
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.presets.pose import PRESETS, configure, read_pose
from models.runtime.checkpoint import (
    Checkpoint,
    check_resumable,
    has_finished,
    load_training_state,
    read_resumed,
    save_checkpoint,
)
from models.runtime.console import DivergedError, import_extra, print0, short_errors, warn_on_failure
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
    to_device,
    tune_backends,
)
from models.runtime.ema import EMA
from models.runtime.pretrained import read_weights
from models.runtime.rng import BatchRNG, seed_dropout
from models.runtime.stopping import StopSignal, check_weights
from models.runtime.weights import build_with_weights
from models.vae.base import to_frames

TASK = "pose"
SOURCE_DROPOUT = 0.1  # the share of samples that train without a source photo, for classifier-free guidance
SCORED_PAIRS = 16  # validation pairs that are sampled for PSNR and SSIM
PREVIEW_PAIRS = 8
MAX_SKIPPED = 20  # steps in a row with a gradient that is not finite; fp16 may skip 16 to find its scale
Config = dict[str, Any]


def compute_loss(
    model: nn.Module, batch: Batch, objective: PoseDiffusion, channels_last: bool, device: torch.device
) -> Tensor:
    """The diffusion loss of each pair of photos, (B), in pixel space. The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["order"]  # the BatchSpec: which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, device)
    source, target, pose = both_directions(batch, device, channels_last)  # 2 B images each

    t = rng.integers(1000, 2).flatten()  # (2 B) DDPM timesteps, from 0 (nearly clean) to 999 (pure noise)
    noise = rng.normal(2, *target.shape[1:]).flatten(0, 1)
    # For classifier-free guidance, some sources are replaced with zeros. The pose is always given.
    keep_source = rng.uniform(2).view(-1, 1, 1, 1) >= (SOURCE_DROPOUT if model.training else 0)

    noisy = objective.process.add_noise(target, noise, t)
    prediction = model(noisy, pose, t, source * keep_source)  # the noise or v, and a learned variance
    mse, variational_bound = objective.losses(prediction, target, noisy, noise, t)
    return (mse + variational_bound).view(-1, 2).mean(1)


def both_directions(
    batch: Batch, device: torch.device, channels_last: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The sources, targets and targets' pose maps, (2 B, C, H, W). Each photo of a pair is the source once."""
    photos = to_video(batch["photos"], device)  # (B, 2, 3, H, W) in [-1, 1]
    poses = to_device(batch["poses"], device) / 255  # (B, 2, 20, H, W) in [0, 1]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    pairs = photos, photos.flip(1), poses.flip(1)
    source, target, pose = (x.flatten(0, 1).contiguous(memory_format=layout) for x in pairs)
    return source, target, pose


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
        help="change the preset's settings, as in model.dropout=0.1; --dry-run lists them (default: none)")
    add("--init", help="weights to start a new run from: a file, folder, run or hub name")
    add("--seed", type=flags.count, default=0, help="seed of every random draw; validation always uses 0")
    add("--dry-run", action="store_true", help="check the data and the model and print the plan, but do not train")

    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path,
        help="training photos: DeepFashion's root, or a folder with a subfolder for each person "
             "(default: the built-in figures)")
    add("--val-data", type=Path,
        help="validation photos, laid out like --data (default: test_pairs.txt, or a few people held out)")
    add("--pose-frame", type=pose_frame,
        help="image size that the keypoints refer to: HxW or deepfashion "
             "(default: the file's canvas, else deepfashion for its pose/ files, else their photo's)")
    add("--size", type=flags.size,
        help="training resolution in pixels, as N or HxW (default: the checkpoint's, else the preset's; tiny: 32x32)")
    add("--workers", type=flags.workers, help="data loader processes for each rank")

    add = parser.add_argument_group("model").add_argument
    add("--prediction", choices=("noise", "v"),
        help="what the UNet predicts (default: the checkpoint's, else the preset's; tiny: v)")
    add("--no-attention", action="store_true", help="leave out all attention but the middle block's")

    add = parser.add_argument_group("optimisation").add_argument
    add("--steps", type=flags.positive,
        help="optimiser steps in all; a larger number continues a finished run, at the full --lr")
    add("--epochs", type=flags.positive,
        help="passes over the pairs, in place of --steps (default: 300 for base, 100 for npu, else none)")
    add("--batch-size", type=flags.positive, help="pairs in a batch on each rank; each is used both ways")
    add("--grad-accum", type=flags.positive, default=1, help="batches accumulated in each optimiser step")
    add("--lr", type=flags.amount, help="peak learning rate of AdamW")
    add("--warmup-steps", type=flags.count, help="first steps over which the learning rate rises linearly")
    add("--decay-steps", type=flags.count,
        help="final steps over which the learning rate falls linearly to 0 "
             "(default: 0 if --steps or --epochs is given, else the preset's; tiny: a third of the run)")
    add("--weight-decay", type=flags.amount, default=0.0, help="weight decay of AdamW")
    add("--grad-clip", type=flags.amount, default=1.0, help="largest gradient norm; 0 turns clipping off")
    add("--ema-decay", type=flags.fraction,
        help="decay of the EMA weights in model.pt; early steps use step / (step + 9) if that is lower")

    add = parser.add_argument_group("device").add_argument
    add("--device", choices=("cuda", "npu", "cpu"),
        help="device to train on (default: the first of these that is present)")
    add("--precision", choices=DTYPES,
        help="autocast dtype; weights stay in float32 (default: bf16 on a GPU that has it, else fp32)")
    add("--grad-checkpoint", action=argparse.BooleanOptionalAction,
        help="save memory by recomputing activations in the backward pass")
    add("--compile", "--compiled", action=argparse.BooleanOptionalAction, default=False,
        help="torch.compile each block of the network; --compiled also selects --preset npu")
    add("--timeout", type=flags.rate, default=10.0, help="minutes that a rank waits for others in a step")
    add("--channels-last", action=argparse.BooleanOptionalAction,
        help="give the UNet its images in the channels-last memory format")

    add = parser.add_argument_group("output (an interval of 0 means never)").add_argument
    add("--log-every", type=flags.count, default=10, help="steps between lines of metrics.jsonl")
    add("--val-every", type=flags.count, default=1000, help="steps between validations")
    add("--sample-every", type=flags.count, default=1000, help="steps between previews")
    add("--save-every", type=flags.count, default=500,
        help="steps between checkpoints; the last step is always saved")
    add("--keep-every", type=flags.count, default=0,
        help="steps between checkpoints that are kept for good; the newest three are always kept too")
    add("--wandb", action=argparse.BooleanOptionalAction, default=False,
        help="also log to Weights & Biases")
    add("--profile", action="store_true", help="write a profiler trace of three early steps to trace.json")

    title = "PIDM's NPU script: these flags, like --compiled, select --preset npu"
    add = parser.add_argument_group(title).add_argument
    add("--data_path", type=Path, help="that script's name for --data")
    add("--bs", type=flags.positive, help="images in a batch on each rank, which is twice --batch-size")
    add("--height", type=int, choices=(64, 256, 512, 1024),
        help="image height, with a width of 3/4 of it; 64 also moves attention to levels 1 to 3")
    # fmt: on

    args = parser.parse_args()
    if args.bs and args.bs % 2:
        parser.error(f"--bs {args.bs} counts images, two for each pair, so it must be even")
    alternatives = {"--data": "--data_path", "--batch-size": "--bs", "--size": "--height"}
    for flag, alternative in alternatives.items():
        if parser.typed(flag) and parser.typed(alternative):
            parser.error(f"give either {flag} or {alternative}")
    if parser.typed(*alternatives.values(), "--compiled"):
        args.preset = args.preset or "npu"
        args.data = args.data or args.data_path
        args.batch_size = args.bs // 2 if args.bs else args.batch_size
        args.size = (args.height, args.height * 3 // 4) if args.height else args.size
    saved_flags.restore(parser, args)
    if args.wandb:
        import_extra("wandb", "wandb", "--wandb")
    return args


def read_init_ckpt(args: argparse.Namespace, resume_dir: Path | None) -> Checkpoint | None:
    """The weights to start from: those of the run being resumed, else those of --init, else None."""
    if resume_dir:
        return read_resumed(resume_dir, TASK)
    return read_pose(read_weights(args.init), args.init) if args.init else None


def apply_preset(args: argparse.Namespace, init_ckpt: Checkpoint | None) -> tuple[Config, Config]:
    """Fill in the flags that were left unset. Returns the preset, and the config to base the model on.

    What describes the model comes from a flag or --set, else from the checkpoint, else from the preset.
    Training settings, such as --lr, never come from the checkpoint. The presets are in models/presets/.
    """
    args.preset = args.preset or (init_ckpt["config"]["preset"] if init_ckpt else "tiny")
    preset = flags.find_preset(PRESETS, args.preset, init_ckpt)
    preset = configure(preset, init_ckpt, args.set, show=args.dry_run)
    base_config = init_ckpt["config"] if init_ckpt else preset
    defaults = preset["flags"] | {"prediction": base_config["prediction"]}
    defaults["size"] = base_config["sampling"].get("size", defaults["size"])
    flags.fill_from_preset(args, defaults)
    if args.channels_last and args.device == "npu":
        print0("--channels-last is ignored, because an NPU has no such layout")
        args.channels_last = False
    return preset, base_config


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """Linear warm-up from 4 %, as in PIDM, a constant rate and linear decay. Steps count from 1."""
    warmup = 0.04 + 0.96 * (step - 1) / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def build_data(args: argparse.Namespace, pose_map: PoseMap, cpu_group: dist.ProcessGroup) -> DataShard:
    """This rank's shard of the data. A sample is a pair of photos of one person, with their pose maps."""
    datasets = None
    if dist.get_rank() == 0:
        datasets = scan_people(
            args.data, args.val_data, args.size, args.batch_size, pose_map, args.out,
            thorough=args.dry_run, pose_frame=args.pose_frame,
        )  # fmt: skip
    train_set, val_set = broadcast_object(datasets, cpu_group)
    print0(describe_plan(train_set, val_set, args.seed, dist.get_world_size(), args.grad_accum))
    return DataShard(train_set, val_set, dist.get_rank(), dist.get_world_size(), args.grad_accum)


def build_model_config(
    args: argparse.Namespace, base_config: Config, init_ckpt: Checkpoint | None
) -> PoseConfig:
    model_config = PoseConfig(**base_config["model"])
    if args.no_attention:
        return replace(model_config, attention_levels=())
    if not init_ckpt and args.preset == "npu" and args.height == 64:
        # The NPU script attends at the resolutions 32, 16 and 8, which at this height are these levels.
        return replace(model_config, attention_levels=(1, 2, 3))
    return model_config


def build_metadata(
    args: argparse.Namespace, model_config: PoseConfig, pose_map: PoseMap, sampling: PoseSampling
) -> Checkpoint:
    """What model.pt holds besides the weights: all that sample.py needs to build the model and use it."""
    config = {
        "preset": args.preset,
        "model": asdict(model_config),
        "prediction": args.prediction,
        "pose_map": asdict(pose_map),
        "sampling": asdict(sampling) | {"size": args.size},
    }
    return {"task": TASK, "config": config}


def build_model(
    args: argparse.Namespace,
    model_config: PoseConfig,
    init_ckpt: Checkpoint | None,
    resume_dir: Path | None,
) -> PoseUNet:
    torch.manual_seed(args.seed)
    if init_ckpt:
        weights = init_ckpt["model"]
        model = build_with_weights(lambda: PoseUNet(model_config), weights, resume_dir or args.init)
    else:
        model = PoseUNet(model_config)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            compile_for_fixed_sizes(block)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {args.device} in {args.precision}")
    return model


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


def sample_pair(
    args: argparse.Namespace, model: PoseUNet, sampling: PoseSampling, batch: Batch
) -> list[Tensor]:
    """One pair's source, target pose, generated image and true target, each as a clip (1, 3, 1, H, W)."""
    device = next(model.parameters()).device
    source, target, pose = (x[:1] for x in both_directions(batch, device, args.channels_last))
    rng = BatchRNG(args.seed, "sample", 0, batch["order"].positions, device)
    generated = PoseDiffusion(args.prediction).sample(model, source, pose, sampling, rng)
    skeleton = pose[:, :3] * 2 - 1  # the first 3 of a pose map's 20 channels are an RGB drawing
    return [image[:, :, None] for image in (source, skeleton, generated, target)]


def score_samples(
    args: argparse.Namespace,
    model: PoseUNet,
    sampling: PoseSampling,
    val_set: Dataset,
    cpu_group: dist.ProcessGroup,
) -> dict[str, float]:
    """PSNR and SSIM of generated images against the true targets. The ranks divide the pairs among them."""
    metrics = {"val_psnr": psnr, "val_ssim": ssim} if min(args.size) >= SSIM_WINDOW else {"val_psnr": psnr}
    scores: dict[str, list[Tensor]] = {name: [] for name in metrics}
    batches = single_batches(val_set, SCORED_PAIRS)
    with warn_on_failure("scoring samples"):
        for batch in itertools.islice(batches, dist.get_rank(), None, dist.get_world_size()):
            _, _, generated, target = sample_pair(args, model, sampling, batch)
            for name, metric in metrics.items():
                scores[name].append(metric(to_unit_range(generated), to_unit_range(target))[0])
    return {name: mean_over_ranks(values, cpu_group) for name, values in scores.items()}


@warn_on_failure("the preview")
def preview(
    args: argparse.Namespace,
    model: PoseUNet,
    sampling: PoseSampling,
    val_set: Dataset,
    log: RunLog,
    step: int,
) -> None:
    """Generate the targets of a few validation pairs, for the report."""
    rows = []
    for batch in single_batches(val_set, PREVIEW_PAIRS):
        side_by_side = torch.cat(sample_pair(args, model, sampling, batch), dim=4)
        rows.append(to_frames(side_by_side)[0])
    log.previews(step, rows, ["source, pose, result, truth"] * len(rows), fps=1)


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
    pose_map = PoseMap(**base_config["pose_map"])
    data = build_data(args, pose_map, cpu_group)
    batches_per_step = world_size * args.grad_accum
    batches_per_epoch = len(data.train.sizes) // args.batch_size  # `sizes` has one row for each pair
    args.steps = args.steps or args.epochs * data.steps_per_epoch(args.seed, cpu_group)

    # The model and the objective.
    model_config = build_model_config(args, base_config, init_ckpt)
    sampling = PoseSampling(**{key: x for key, x in base_config["sampling"].items() if key != "size"})
    metadata = build_metadata(args, model_config, pose_map, sampling)
    if resume_dir:
        check_resumable(resume_dir, metadata)
        if has_finished(resume_dir, args.steps):
            return
    model = build_model(args, model_config, init_ckpt, resume_dir).to(device)
    del init_ckpt
    if args.dry_run:
        return
    objective = PoseDiffusion(args.prediction)
    loss_fn = partial(compute_loss, objective=objective, channels_last=args.channels_last, device=device)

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
    global_batch_size = args.batch_size * args.grad_accum * world_size  # in pairs
    epoch_times = EpochTimes()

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
        epoch_times.add(metrics)
        epoch, batches_done = batches[-1]["order"].place
        if batches_done + batches_per_step > batches_per_epoch or step == args.steps:
            print0(epoch_times.end(epoch))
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
            state |= {"step": step, "scaler": scaler.state_dict()}
            state["places"] = all_gather_dict(data.stream, batches[-1]["order"].place, cpu_group)
            save_checkpoint(args.out, state, metadata, optimizer.optim, ema, args.keep_every, cpu_group)

        # Evaluate the EMA weights. All ranks swap them in, and use the model without its DDP wrapper.
        if due(args.val_every):
            with ema.eval_mode(), autocast(device, args.precision):
                log.write({"step": step, "val_loss": validate(args, model, data, loss_fn, cpu_group)})
                log.write({"step": step} | score_samples(args, model, sampling, data.val, cpu_group))
        if due(args.sample_every):
            with ema.eval_mode(), autocast(device, args.precision):
                if rank == 0:
                    preview(args, model, sampling, data.val, log, step)
                dist.barrier(cpu_group)
        if saving or due(args.sample_every):
            log.report()

    log.close()
    stop_signal.raise_if_failed(step, args.steps)
    print0(
        log.summary(step, "sample", "--ckpt", args.out, *write_example_pair(args.out, data.val, args.size))
    )


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or smaller images"):
        main(parse_args())
        dist.destroy_process_group()
