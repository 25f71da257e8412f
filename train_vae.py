"""Train a small autoencoder, or fine-tune a released image or video VAE.

    python train_vae.py --out runs/vae                         the built-in clips, in minutes on a CPU
    python train_vae.py --data my_clips --out runs/mine        your own clips: a folder or a manifest
    torchrun --nproc_per_node 8 train_vae.py --init stabilityai/sd-vae-ft-ema --lpips lpips/ --data clips.csv

The same command, or --resume RUN, continues the run, and the run's folder is a --vae for the other scripts.
In the source, `compute_loss` is the task and `main` is the set-up and the loop; see docs/training-step.md.
"""

import contextlib
import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data import previews
from data.buckets import single_size_buckets
from data.cli import examples, flags, sources
from data.cli.launch import Launch, read_launch
from data.cli.parser import flag
from data.cli.run import Run
from data.clips import AugmentedDataset
from data.loader import Batch, DataShard, load_batch
from models.layers import describe_parameters, tune_blocks
from models.metrics import VAELoss, reconstruction_previews
from models.presets import find_preset
from models.presets.vae import PRESETS, read_autoencoder
from models.reconstruction import AutoencoderConfig, Reconstruction
from models.runtime import distributed
from models.runtime.config import Fraction
from models.runtime.console import print0, short_errors, warn_on_failure
from models.runtime.ema import EMA
from models.runtime.rng import BatchRNG, seed_dropout
from models.vae.base import to_video
from models.vae.patch import PatchAutoencoder


# fmt: off
@dataclass(frozen=True)
class Args(flags.VAELossArgs, flags.ClipArgs, flags.TrainArgs):
    """train_vae.py's own"""

    task = "vae"
    augment: bool | None = flag(
        None, "train on random crops, flips and colour shuffles (default: on if --data is given)")
    pixel_loss: Literal["l1", "l2"] = flag("l1", "absolute error, as in Open-Sora, or squared error")
    latent_noise: Fraction = flag(0.0, "noise added to the latents before decoding, as a fraction of their RMS")
    straighten: bool = flag(
        False, "replace each inner latent frame with its neighbours' mean, to make steady motion linear")
# fmt: on


def compute_loss(model: nn.Module, batch: Batch, pipe: Reconstruction, args: Args) -> Tensor:
    """Each clip's loss, (B): the pixel error, plus LPIPS and KL if used. The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["spec"]  # which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, pipe.device)
    video = to_video(batch["video"], pipe.device)  # (B, 3, T, H, W) in [-1, 1]

    # Encode, sample the posterior and decode. `moments` is its mean and log-variance, or None without one.
    reconstruction, moments = model(video, rng, args.latent_noise, args.straighten)
    terms = pipe.objective(video, reconstruction, moments, pipe.lpips)  # VAELoss, from models/metrics.py
    # The mean pixel error + perceptual_weight * LPIPS + kl_weight * the clip's KL / (3 H W).
    return terms["loss"] / pipe.objective.elements(video)


def learning_rate(step: int, args: Args) -> float:
    """Linear warm-up, then a constant rate, then linear decay. Steps count from 1."""
    warmup = step / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def validate(pipe: Reconstruction, args: Args, run: Run) -> None:
    with run.validation() as losses:
        for batch in run.val_batches():
            losses["val_loss"].append(compute_loss(pipe.model, batch, pipe, args))


@warn_on_failure("the preview")
def preview(pipe: Reconstruction, data: DataShard, run: Run) -> None:
    """Reconstruct a few validation clips, for the report."""
    clips, captions = reconstruction_previews(pipe.model, previews.preview_videos(data.val, 8, pipe.device))
    run.log.previews(run.step, clips, captions, data.train.fps, note="each clip beside its reconstruction")


def update_latent_scale(pipe: Reconstruction, ema: EMA, data: DataShard) -> None:
    """Measure the factor that normalises the latents for a diffusion model. All ranks must call this.

    The patch autoencoder's latents drift as it trains, so its factor follows the EMA weights on the validation
    clips. A released VAE keeps its own factor, on which released diffusion models rely.
    """
    if isinstance(pipe.model, PatchAutoencoder):
        videos = (to_video(load_batch(data.val, spec)["video"], pipe.device) for spec in data.val_specs())
        with ema.applied(), warn_on_failure("measuring the latent scale"):
            pipe.model.rescale(videos)


def main(launch: Launch[Args]) -> None:
    # Device and process groups. Plain `python` is a world of one rank, so there is one code path.
    args = launch.args()  # enough to start the ranks; the preset joins below, for --init may decide it
    device = distributed.choose_device(args.device)
    precision = args.precision or distributed.default_precision(device)
    distributed.tune_backends(tf32=True, cudnn_benchmark=True)
    timeout = timedelta(minutes=args.timeout)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=timeout, **distributed.rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # for long waits on rank 0

    # `start` is the weights to start from, with their config: the checkpoint in --out, else --init, else None.
    # `args` say how to train, and go into state.json. `config` is the model, and goes into model.pt.
    #   args   = Args' defaults < the preset < the saved flags of this run or of --flags-from < the command line
    #   config = (start's, else the preset's) < the data's shape < flags and --set
    run = Run(launch, device, precision, cpu_group)
    start = run.read_start(read_autoencoder)
    preset = find_preset(PRESETS, args.preset, start)
    args = launch.args(preset["flags"])
    shape = {"sampling": {"size": args.size, "frames": args.frames}}  # eval_vae.py's defaults
    config = AutoencoderConfig.merged(preset["config"], start, shape, args.set)
    config.check_trainable()

    # Data. --epochs becomes a number of steps.
    source = args.source(single_size_buckets(args.size, args.frames, args.batch_size), captions=False)
    data = sources.open_clips(source, args, run, rank, world_size)
    if args.augment or (args.augment is None and args.data):
        data.train = AugmentedDataset(data.train)
    args = run.plan(args, data)
    if run.awaits_download(config):
        return

    # The pipeline: the autoencoder, the objective and its frozen LPIPS network.
    squared = args.pixel_loss == "l2"
    objective = VAELoss(args.kl_weight, args.perceptual_weight, reduction="frame", squared=squared)
    pipe = Reconstruction.build(
        config, start, objective, args.lpips, seed=args.seed, cpu_group=cpu_group,
        videos=previews.clips_for_pca(data.train),
    )  # fmt: skip
    del start
    model = pipe.model
    tune_blocks(model.blocks(), args.grad_checkpoint, args.compile, dynamic=False)  # a graph for each shape
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {device.type} in {precision}")
    if not run.should_train(pipe.config):
        return
    pipe.to(device)

    # DDP averages gradients over all ranks. ZeRO shards the AdamW moments, and the EMA is sharded with them.
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = ZeroRedundancyOptimizer(
        params, torch.optim.AdamW, lr=args.lr, betas=args.adam.betas, eps=args.adam.eps,
        weight_decay=args.weight_decay, parameters_as_bucket_view=True, fused=None if device.type == "npu" else True,
    )  # fmt: skip
    dist.barrier(cpu_group)  # ranks finish loading at different times, and DDP has the short timeout
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    ddp.broadcast_buffers = False  # they are constant, and ranks would wait for each other in every pass
    ema = EMA(model, optimizer.optim, args.ema_decay)  # `optim` is the optimiser of this rank's shard
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    autocast = distributed.autocast(device, precision)

    # DDP reorders its sums after the first backward pass. A throwaway pass keeps a resume bit-exact.
    trial_batch = data.trial_batch()
    with autocast:
        throwaway_loss = compute_loss(ddp, trial_batch, pipe, args).mean()
    throwaway_loss.backward()
    optimizer.zero_grad(set_to_none=False)  # new gradients would be allocated beside DDP's buckets

    # `run.steps` restores a resumed optimiser, EMA and scaler, opens the log, and loads each step's batches.
    for step, batches in run.steps(data, optimizer.optim, ema, scaler):
        # Forward and backward. DDP all-reduces the gradients during the last backward pass only.
        seed_dropout(args.seed, step, rank, device)  # for any use of torch's own generator
        local_loss = torch.zeros((), device=device)
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else ddp.no_sync():
                with autocast:
                    loss = compute_loss(ddp, batch, pipe, args).mean() / args.grad_accum
                scaler.scale(loss).backward()
            local_loss += loss.detach()
        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(params, args.grad_clip or math.inf)

        # All-reduce the loss, gradient norm and stop signal together, so each step has one GPU-to-CPU sync.
        local = {"loss": local_loss, "grad_norm": grad_norm, "stop": run.signal.received}
        metrics = distributed.all_reduce_mean(local, device)
        metrics["lr"] = learning_rate(step, args)

        # In place of scaler.step: at any precision, all ranks skip a step whose gradient is not finite.
        metrics["skipped"] = not math.isfinite(metrics["grad_norm"])
        if not metrics["skipped"]:
            for group in optimizer.param_groups:
                group["lr"] = metrics["lr"]
            optimizer.step()
            ema.update(step)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        run.record(metrics)

        # Save before validation and previews, and only weights that still give a finite loss.
        if run.is_last_step or run.should_save(args.save_every) or run.should_save(args.keep_every):
            with torch.no_grad(), autocast:
                trial_losses = compute_loss(model, trial_batch, pipe, args)
            update_latent_scale(pipe, ema, data)
            run.save(pipe.metadata(), trial_losses)

        # Evaluate the EMA weights. All ranks swap them in, and use the model without its DDP wrapper.
        if run.due(args.val_every):
            with ema.eval_mode(), autocast:
                validate(pipe, args, run)
        if run.due(args.sample_every):
            with ema.eval_mode(), autocast:
                if rank == 0:
                    preview(pipe, data, run)
                dist.barrier(cpu_group)

    run.finish(examples.evaluate_vae(run.out, args.val_data or args.data))


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or smaller clips"):
        main(read_launch(Args, __doc__, PRESETS))
        dist.destroy_process_group()
