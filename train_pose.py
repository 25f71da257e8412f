"""Train a pose-guided diffusion UNet (PIDM): given a photo and a target pose, draw that person in that pose.

    python train_pose.py --out runs/pose                       the built-in figures, on a CPU
    python train_pose.py --data my_people --out runs/mine      your own photos: a folder for each person
    torchrun --nproc_per_node 8 train_pose.py --preset base --data deepfashion --out runs/base

The same command, or --resume RUN, continues the run. In the source, `compute_loss` is the task and `main` is the
set-up and the loop; docs/training-step.md follows one step through both.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data import previews
from data.cli import examples, flags, originals
from data.cli.launch import Launch, read_launch
from data.cli.parser import flag
from data.cli.run import Run
from data.loader import Batch, DataShard
from data.people_scan import scan_people
from data.plan import shard_data
from models.layers import describe_parameters, tune_blocks
from models.metrics import SSIM_WINDOW, psnr, ssim, to_unit_range
from models.pose_transfer import PoseTransfer, PoseTransferConfig
from models.presets import find_preset
from models.presets.pose import PRESETS, read_pose
from models.runtime import distributed
from models.runtime.config import Layer, without_none
from models.runtime.console import print0, short_errors, warn_on_failure
from models.runtime.ema import EMA
from models.runtime.rng import BatchRNG, seed_dropout
from models.vae.base import to_frames

NETWORK: type | None = None  # a fork names its subclass of PoseUNet here; see docs/forking.md
SOURCE_DROPOUT = 0.1  # the share of samples that train without a source photo, for classifier-free guidance
SCORED_PAIRS = 16  # validation pairs that are sampled for PSNR and SSIM
PREVIEW_PAIRS = 8


# fmt: off
@dataclass(frozen=True)
class Args(flags.DataArgs, flags.TrainArgs):
    """train_pose.py's own; a sample is a pair of photos, and --size defaults to that of --init"""

    task = "pose"
    data: Path | None = flag(
        None, "photos: DeepFashion's root, or a folder with a subfolder for each person "
              "(default: the built-in figures)")
    pose_frame: flags.PoseFrame | None = flag(
        None, "image size that the keypoints refer to: HxW or deepfashion "
              "(default: the file's canvas, else deepfashion for its pose/ files, else their photo's)")
    prediction: Literal["noise", "v"] | None = flag(
        None, "what the UNet predicts (default: the checkpoint's, else the preset's; tiny: v)")
    attention: bool = flag(True, "--no-attention leaves out all attention but the middle block's")
    channels_last: bool = flag(False, "give the UNet its images in the channels-last memory format")
    # fmt: on

    def config_layer(self) -> Layer:
        """What these flags change in the model's config."""
        layer = without_none({"prediction": self.prediction, "sampling": {"size": self.size}})
        return layer if self.attention else layer | {"model": {"attention_levels": ()}}


def compute_loss(model: nn.Module, batch: Batch, pipe: PoseTransfer, args: Args) -> Tensor:
    """The diffusion loss of each pair of photos, (B), in pixel space. The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["spec"]  # which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, pipe.device)
    source, target, pose = pipe.encode_batch(batch)  # 2 B images each, for a pair is used both ways

    objective = pipe.objective  # PoseDiffusion, from models/pose_unet.py
    t = rng.integers(1000, 2).flatten()  # (2 B) DDPM timesteps, from 0 (nearly clean) to 999 (pure noise)
    noise = rng.normal(2, *target.shape[1:]).flatten(0, 1)
    # For classifier-free guidance, some sources are replaced with zeros. The pose is always given.
    keep_source = rng.uniform(2).view(-1, 1, 1, 1) >= (SOURCE_DROPOUT if model.training else 0)

    noisy = objective.process.add_noise(target, noise, t)
    prediction = model(noisy, pose, t, source * keep_source)  # the noise or v, and a learned variance
    mse, variational_bound = objective.losses(prediction, target, noisy, noise, t)
    return (mse + variational_bound).view(-1, 2).mean(1)


def learning_rate(step: int, args: Args) -> float:
    """Linear warm-up from 4 %, as in PIDM, a constant rate and linear decay. Steps count from 1."""
    warmup = 0.04 + 0.96 * (step - 1) / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def sample_pair(pipe: PoseTransfer, batch: Batch, seed: int) -> list[Tensor]:
    """One pair's source, target pose, generated image and true target, each as a clip (1, 3, 1, H, W)."""
    source, target, pose = (x[:1] for x in pipe.encode_batch(batch))
    generated = pipe.generate(source, pose, batch["spec"].positions, seed)
    skeleton = pose[:, :3] * 2 - 1  # the first 3 of a pose map's 20 channels are an RGB drawing
    return [source[:, :, None], skeleton[:, :, None], generated, target[:, :, None]]


def validate(pipe: PoseTransfer, data: DataShard, args: Args, run: Run) -> None:
    """The loss, and the PSNR and SSIM of generated images against the true targets."""
    with run.validation() as losses:
        for batch in run.val_batches():
            losses["val_loss"].append(compute_loss(pipe.model, batch, pipe, args))
    metrics = {"val_psnr": psnr, "val_ssim": ssim} if min(args.size) >= SSIM_WINDOW else {"val_psnr": psnr}
    with run.validation() as scores:
        pairs = previews.single_batches(data.val, SCORED_PAIRS)
        for batch in itertools.islice(pairs, data.rank, None, data.ranks):
            _, _, generated, target = sample_pair(pipe, batch, args.seed)
            for name, metric in metrics.items():
                scores[name].append(metric(to_unit_range(generated), to_unit_range(target))[0])


@warn_on_failure("the preview")
def preview(pipe: PoseTransfer, data: DataShard, args: Args, run: Run) -> None:
    """Generate the targets of a few validation pairs, for the report."""
    rows = []
    for batch in previews.single_batches(data.val, PREVIEW_PAIRS):
        side_by_side = torch.cat(sample_pair(pipe, batch, args.seed), dim=4)
        rows.append(to_frames(side_by_side)[0])
    run.log.previews(run.step, rows, ["source, pose, result, truth"] * len(rows), fps=1)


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
    start = run.read_start(read_pose)
    preset = find_preset(PRESETS, args.preset, start)
    args = launch.args(preset["flags"] | flags.trained_shape(start, "size"))
    config = PoseTransferConfig.merged(preset["config"], start, args.config_layer(), args.set, NETWORK)

    # Data: pairs of photos of one person, with their pose maps. --epochs becomes a number of steps.
    data = shard_data(
        lambda _: scan_people(
            args.data, args.val_data, args.size, args.batch_size, config.pose_map, run.index,
            thorough=args.dry_run, pose_frame=args.pose_frame, encoding=args.encoding,
            hold_out_small=args.hold_out_small,
        ),
        rank, world_size, args.grad_accum, args.seed, cpu_group,
    )  # fmt: skip
    args = run.plan(args, data)
    if run.awaits_download(config):
        return
    epoch_times = originals.EpochTimes(len(data.train.sizes) // args.batch_size, world_size * args.grad_accum)

    # The pipeline: the network and the objective.
    pipe = PoseTransfer.build(config, start, NETWORK, seed=args.seed)
    del start
    model = pipe.model
    pipe.channels_last = args.channels_last and device.type != "npu"
    if args.channels_last and not pipe.channels_last:
        print0("--channels-last is ignored, because an NPU has no such layout")
    tune_blocks(model.blocks(), args.grad_checkpoint, args.compile, dynamic=False)  # True fails on the UNet
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {device.type} in {precision}")
    if not run.should_train(pipe.config):
        return
    model.to(device)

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
        epoch_times.add(run.record(metrics), batches[-1]["spec"].place, run.is_last_step)

        # Save before validation and previews, and only weights that still give a finite loss.
        if run.is_last_step or run.should_save(args.save_every) or run.should_save(args.keep_every):
            with torch.no_grad(), autocast:
                trial_losses = compute_loss(model, trial_batch, pipe, args)
            run.save(pipe.metadata(), trial_losses)

        # Evaluate the EMA weights. All ranks swap them in, and use the model without its DDP wrapper.
        if run.due(args.val_every):
            with ema.eval_mode(), autocast:
                validate(pipe, data, args, run)
        if run.due(args.sample_every):
            with ema.eval_mode(), autocast:
                if rank == 0:
                    preview(pipe, data, args, run)
                dist.barrier(cpu_group)

    run.finish(examples.sample_pair(run.out, data.val, args.size, NETWORK))


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or smaller images"):
        main(read_launch(Args, __doc__, PRESETS, originals.pidm_training))
        dist.destroy_process_group()
