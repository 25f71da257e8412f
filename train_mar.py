"""Train a masked autoregressive video model with a diffusion head (UVA's MAR) to continue a first frame.

    python train_mar.py --out runs/mar                         the built-in clips, on a CPU
    python train_mar.py --data my_clips --out runs/mine        your own clips: a folder or a manifest
    torchrun --nproc_per_node 8 train_mar.py --preset base --vae kl16.ckpt --data gifs --out runs/base

The same command, or --resume RUN, continues the run. In the source, `compute_loss` is the task and `main` is the
set-up and the loop; docs/training-step.md follows one step through both.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Annotated, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data import previews
from data.buckets import single_size_buckets
from data.cache import check_cache
from data.cli import examples, flags, originals, sources
from data.cli.launch import Launch, read_launch
from data.cli.parser import flag, setting
from data.cli.run import Run
from data.loader import VAL_SAMPLES, Batch, DataShard
from models.frames_to_video import FramesToVideo, FramesToVideoConfig
from models.layers import describe_parameters, tune_blocks
from models.mar import num_masked_tokens, token_indices
from models.presets import find_preset
from models.presets.mar import PRESETS, read_mar
from models.runtime import distributed
from models.runtime.config import Config, Factor, Fraction, Layer, Name, Positive, number, without_none
from models.runtime.console import print0, short_errors, warn_on_failure
from models.runtime.ema import EMA
from models.runtime.rng import BatchRNG, make_generator, seed_dropout

NETWORK: type | None = None  # a fork names its subclass of MAR here; see docs/forking.md


@dataclass(frozen=True)
class MaskRatio(Config):
    """A normal distribution around 1, truncated to [low, 1]. The defaults are UVA's."""

    low: Fraction = 0.7
    deviation: Factor = 0.25


# fmt: off
@dataclass(frozen=True)
class Args(flags.ClipArgs, flags.CacheArgs, flags.OffloadArgs, flags.TrainArgs):
    """train_mar.py's own; with --init, --size and --frames default to the checkpoint's"""

    task = "mar"
    vae: Name | None = flag(
        None, "autoencoder: a file, folder, run or hub name, or patch, which is fitted to the data by PCA "
              "(default: the checkpoint's, else the preset's; tiny: patch)")
    vae_ckpt: Name | None = flag(None, "autoencoder to use if --init does not include one")
    num_heads: Positive | None = flag(None, "attention heads of an --init from UVA or MAR that is no released size")
    condition: Literal["first", "preceding"] | None = flag(
        None, "condition on the clip's first frame, or on the --frames frames that precede the clip "
              "(default: the checkpoint's, else first)")
    noise_draws: Annotated[int, number(int, 1, 64)] = flag(
        1, "timesteps and noises that the diffusion head trains on for each masked token")
    window: Literal["random", "first"] = flag("first", "where in a longer clip a sample starts")
    stretch: bool | None = flag(
        None, "stretch frames to --size, without cropping (default: the checkpoint's, else the preset's; tiny: off)")
    max_files: Positive | None = flag(None, "use only this many files, from the start of --data (default: all)")
    iterations: Positive | None = flag(
        None, "rounds in which a preview's tokens are unmasked (default: the checkpoint's, else 64)")
    mask_ratio: MaskRatio = setting(MaskRatio())
    previews: Positive = setting(1)  # clips in a preview
    # fmt: on

    def config_layer(self, is_new: bool, preset_vae: str) -> Layer:
        """What these flags change in the model's config."""
        sampling = {name: getattr(self, name) for name in ("size", "frames", "stretch", "iterations")}
        layer = without_none({"condition": self.condition, "sampling": without_none(sampling)})
        if vae := self.vae or (is_new and self.vae_ckpt):
            layer["vae"] = {"source": vae, "fingerprint": None}
        if is_new and self.data and (vae or preset_vae) == "patch":  # footage has more detail than the shapes
            layer["model"] = {"predicts_change": True}
        return layer


def compute_loss(model: nn.Module, batch: Batch, pipe: FramesToVideo, args: Args) -> Tensor:
    """The diffusion loss of each clip's masked tokens, (B). The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["spec"]  # which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, pipe.device)
    tokens = pipe.encode_batch(batch, rng)  # (B, T, S, K): K values for each of S tokens a frame
    if pipe.config.condition == "preceding":  # the clip is twice as long, and its first half is given
        cond, tokens = tokens.chunk(2, dim=1)
    else:
        cond = tokens[:, :1].expand_as(tokens)  # the first frame, which is also one of the targets
    B, _, _, K = tokens.shape

    # A step has one mask ratio, at this quantile of its distribution. Validation spreads them evenly.
    quantile = make_generator(spec.seed, "ratio", spec.step).random()
    if not model.training:
        quantile = (spec.positions.start + 0.5) / VAL_SAMPLES
    # Each clip has its own random mask over `num_tokens` tokens: one frame's, repeated for every frame as in
    # UVA, or else the whole clip's, with one repeat.
    repeats, num_tokens = pipe.config.model.mask_shape
    num_masked = num_masked_tokens(num_tokens, args.mask_ratio.low, args.mask_ratio.deviation, quantile)
    chosen = rng.permutations(num_tokens)[:, :num_masked]
    masked = distributed.to_device(token_indices(chosen, repeats, num_tokens), pipe.device)  # (M) of B T S

    # The transformer runs once. The small diffusion head then denoises each masked token R times.
    R = args.noise_draws
    t = rng.integers(1000, R, repeats * num_masked).transpose(0, 1).flatten(1)  # (R, M) DDPM timesteps
    noise = rng.normal(R, repeats * num_masked, K).transpose(0, 1).flatten(1, 2)  # (R, M, K)
    # DiffusionHead in models/mar.py adds the noise, and returns its MSE plus the variational bound.
    # `cond` is never dropped, so this model has no classifier-free guidance.
    token_losses = model(tokens, cond, masked, t, noise)  # (M)
    return token_losses.view(B, -1).mean(1)


def learning_rate(step: int, args: Args) -> float:
    """Linear warm-up, then a constant rate, then linear decay. Steps count from 1."""
    warmup = step / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def open_data(args: Args, config: FramesToVideoConfig, run: Run) -> DataShard:
    """This rank's shard of the data. A clip that is too short repeats its last frame."""
    frames = 2 * args.frames if config.condition == "preceding" else args.frames
    source = args.source(single_size_buckets(args.size, frames, args.batch_size, pad=True), captions=False)
    resize = replace(source.resize, stretch=config.sampling.stretch)
    source = replace(source, resize=resize, first_frames=args.window == "first", max_files=args.max_files)
    source = replace(source, cached=bool(args.cache), by_window=args.by_window)
    data = sources.open_clips(source, args, run, dist.get_rank(), dist.get_world_size())
    if args.cache:
        check_cache(data, args.cache)
    return data


def validate(pipe: FramesToVideo, args: Args, run: Run) -> None:
    with run.validation() as losses:
        for batch in run.val_batches(batch_size=1):  # a batch has only one mask ratio
            losses["val_loss"].append(compute_loss(pipe.model, batch, pipe, args))


@warn_on_failure("the preview")
def preview(pipe: FramesToVideo, data: DataShard, args: Args, run: Run) -> None:
    """Continue a few validation clips, for the report."""
    clips = pipe.previews(previews.preview_videos(data.val, args.previews, pipe.device), args.seed)
    run.log.previews(run.step, clips, ["given, predicted, true"] * len(clips), data.val.fps)


def main(launch: Launch[Args]) -> None:
    # Device and process groups. Plain `python` is a world of one rank, so there is one code path.
    args = launch.args()  # enough to start the ranks; the preset joins below, for --init may decide it
    device = distributed.choose_device(args.device)
    precision = args.precision or distributed.default_precision(device)
    distributed.tune_backends(tf32=True, cudnn_benchmark=True)
    timeout = timedelta(minutes=args.timeout)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=timeout, **distributed.rendezvous())
    rank = dist.get_rank()
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # for long waits on rank 0

    # `start` is the weights to start from, with their config: the checkpoint in --out, else --init, else None.
    # `args` say how to train, and go into state.json. `config` is the model, and goes into model.pt.
    #   args   = Args' defaults < the preset < the saved flags of this run or of --flags-from < the command line
    #   config = (start's, else the preset's) < the data's shape < flags and --set
    run = Run(launch, device, precision, cpu_group)
    start = run.read_start(lambda name, loaded: read_mar(name, loaded, num_heads=args.num_heads))
    preset = find_preset(PRESETS, args.preset, start)
    args = launch.args(preset["flags"] | flags.trained_shape(start, "size", "frames"))
    preset_vae = preset["config"]["vae"]["source"]
    layer = args.config_layer(not start, preset_vae)
    config = FramesToVideoConfig.merged(preset["config"], start, layer, args.set, NETWORK)

    # Data. --epochs becomes a number of steps.
    data = open_data(args, config, run)
    config = config.changed({"sampling": {"fps": data.train.fps}})
    args = run.plan(args, data)
    fallback_vae = args.vae_ckpt or preset_vae
    if run.awaits_download(config, vae=config.vae.source or fallback_vae):
        return

    # The pipeline: the network and its frozen VAE.
    pipe = FramesToVideo.build(
        config, start, NETWORK, seed=args.seed, cpu_group=cpu_group,
        fallback_vae=fallback_vae, videos=previews.clips_for_pca(data.train),
    )  # fmt: skip
    del start
    model = pipe.model
    grad_checkpoint = args.grad_checkpoint and not args.offload  # --offload checkpoints the blocks itself
    tune_blocks(model.blocks(), grad_checkpoint, args.compile, dynamic=None)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {device.type} in {precision}")
    if not run.should_train(pipe.config, pipe.whole_vae):
        return
    if args.cache:
        data = sources.with_cache(data, pipe, args, run)
    pipe.to(device, precision, encoders=not args.cache, offload=args.offload)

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
            run.save(pipe.metadata(), trial_losses)

        # Evaluate the EMA weights. All ranks swap them in, and use the model without its DDP wrapper.
        if run.due(args.val_every):
            with ema.eval_mode(), autocast:
                validate(pipe, args, run)
        if run.due(args.sample_every):
            with ema.eval_mode(), autocast:
                if rank == 0:
                    preview(pipe, data, args, run)
                dist.barrier(cpu_group)

    run.finish(examples.sample_frame(run.out, data.val, NETWORK))


if __name__ == "__main__":
    with short_errors("Try --offload, --grad-checkpoint, a smaller --batch-size with --grad-accum, or smaller clips"):
        main(read_launch(Args, __doc__, PRESETS, originals.uva_training))
        dist.destroy_process_group()
