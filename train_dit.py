"""Train a text-to-video diffusion transformer (Open-Sora's STDiT3, or Wan) with rectified flow or DDPM.

    python train_dit.py --preset pixel --out runs/shapes                           built-in clips, on a CPU
    python train_dit.py --data my_clips --size 64 --out runs/mine                  a folder or a manifest
    python train_dit.py --preset world --data episodes --out runs/world            from frames and actions
    torchrun --nproc_per_node 8 train_dit.py --preset xl --data clips.csv --out runs/xl
    python train_dit.py --init Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data my_clips --lora-rank 32 --cache cache

The same command, or --resume RUN, continues the run. In the source, `compute_loss` is the task and `main` is the
set-up and the loop; docs/training-step.md follows one step through both.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data import episodes, previews, shapes
from data.cli import examples, flags, memory, originals, sources
from data.cli.launch import Launch, read_launch
from data.cli.parser import flag, setting
from data.cli.run import Run
from data.loader import Batch, DataShard
from models.diffusion import fixed_timestep_objectives
from models.dit_config import DiTConfig
from models.frame_masks import parse_mask_ratios, sample_frame_masks
from models.layers import describe_parameters, tune_blocks
from models.presets.dit import PRESETS, choose_preset, read_init
from models.runtime import distributed, sharding
from models.runtime.config import Name, Positive
from models.runtime.console import print0, require, short_errors, warn_on_failure
from models.runtime.ema import EMA
from models.runtime.muon import MuonAdamW, parameter_groups
from models.runtime.rng import BatchRNG, seed_dropout
from models.text_to_video import TextToVideo

# A fork names its subclass of STDiT3 or Wan here. With --init, the weights that it adds start afresh, and
# sample.py finds it by --network. For a new condition, override STDiT3.embed_conditions(t, fps, **extra), and
# add (B, 1, D) to its result. `extra` is the further keywords of the model's call, or of `pipe.generate`.
# Previews and sample.py pass none, so give them defaults. docs/forking.md has a whole example.
NETWORK: type | None = None
FIXED_SAMPLES = 16  # the first validation samples, which also run at fixed timesteps


# fmt: off
@dataclass(frozen=True)
class Args(flags.TextToVideoArgs, flags.ClipArgs, flags.CacheArgs, flags.TrainArgs):
    """train_dit.py's own"""

    task = "dit"
    buckets: Path | None = flag(None, "train on many resolutions and lengths: a JSON file or an Open-Sora config")
    mix: Path | None = flag(
        None, "JSON or YAML file that gives each rank one of several datasets; it can run code", replaces=("data",))
    lora: Name | None = flag(None, "adapter to train on from, whose rank is the default of --lora-rank")
    use_actions: bool = flag(False, "take each clip's actions too (default: on for world, and if --init takes them)")
    prompts: Path | None = flag(None, "file of preview prompts, one a line (default: some training captions)")
    shard: bool = flag(False, "shard weights and gradients too (FSDP), in place of DDP", replaces=("shard_size",))
    shard_size: Positive | None = flag(None, "with --shard, the ranks that hold each copy of the model (default: all)")
    world_size: Positive | None = flag(None, "with --dry-run, the number of ranks to plan for", saved=False)
    previews: Positive = setting(8)  # clips in a preview
    preview_steps: Positive = setting(1000)  # the most denoising steps of each
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.mix and self.data), "--mix names its own data, so --data has no place beside it")
        require(self.shard or not self.shard_size, "--shard-size needs --shard")
        require(not (self.shard and self.muon), "Muon needs whole matrices, so --shard needs --set muon=0")


def compute_loss(model: nn.Module, batch: Batch, pipe: TextToVideo, args: Args) -> Tensor:
    """The diffusion loss of each sample in the batch, (B). The caller provides autocast.

    A batch has "video" (or its cached latents), "text", "fps", "frames" (their numbers in the file), "spec", and
    "columns", a dict for each sample of its cells in the manifest. Those of a CSV file are text.
    """
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["spec"]  # which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, pipe.device)
    latents, text, text_mask = pipe.encode_batch(batch, rng)  # (B, C, T, H, W), (B, L, D), (B, L)
    fps = distributed.to_device(batch["fps"].float(), pipe.device)  # (B)
    conditions = pipe.encode_conditions(batch, rng)  # {}, unless the model takes actions or an image

    objective = pipe.objective  # RectifiedFlow or IDDPM, from models/diffusion.py
    t = objective.draw_times(rng, spec.shape)  # (B) timesteps, from 0 (clean) to 1000 (pure noise)
    noise = rng.normal(*latents.shape[1:])
    # For classifier-free guidance, the null caption replaces some captions.
    drop_caption = rng.uniform() < (pipe.config.model.class_dropout_prob if model.training else 0)  # (B)
    # With --masks, some frames stay clean as conditioning. x_mask is true on the frames to generate.
    x_mask = sample_frame_masks(parse_mask_ratios(args.masks), latents.shape[2], rng)  # (B, T) or None

    noisy = objective.add_noise(latents, noise, t, x_mask)
    size = spec.shape[1:]  # height and width in pixels
    prediction = model(noisy, t, text, text_mask, fps, size, x_mask, drop_caption, pipe.group, **conditions)
    return objective.loss(prediction, latents, noise, t, x_mask)  # rectified flow: MSE to latents - noise


def learning_rate(step: int, args: Args) -> float:
    """Linear warm-up, then a constant rate, then linear decay. Steps count from 1."""
    warmup = step / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def validate(pipe: TextToVideo, args: Args, run: Run) -> None:
    """val_loss has the training timesteps. The losses at fixed ones can be compared between recipes."""
    with run.validation() as losses:
        for batch in run.val_batches():
            losses["val_loss"].append(compute_loss(pipe.model, batch, pipe, args))
            if (count := FIXED_SAMPLES - batch["spec"].positions.start) > 0:  # all samples are one global batch
                for t, objective in fixed_timestep_objectives(pipe.objective).items():
                    loss = compute_loss(pipe.model, batch, replace(pipe, objective=objective), args)[:count]
                    losses[f"val_loss_t{t}"].append(loss)
                    losses["val_loss_fixed"].append(loss)


@warn_on_failure("the preview")
def preview(pipe: TextToVideo, prompts: list[str], data: DataShard, args: Args, run: Run) -> None:
    """Generate a clip for each prompt. The report shows it beside a training clip that has this caption."""
    sampling = replace(pipe.config.sampling, steps=min(pipe.config.sampling.steps, args.preview_steps))
    pipe = replace(pipe, config=replace(pipe.config, sampling=sampling))
    batch_size = min(bucket.batch_size for bucket in data.train.buckets)
    clips = pipe.previews(prompts, args.seed, batch_size, loop_syntax=bool(args.prompts))
    truths = previews.true_clips(data.train, prompts, (sampling.frames, *sampling.size))
    score = shapes.score_text(clips, prompts)
    # A model that takes frames also continues some validation clips, and each is shown beside its own truth.
    rollouts, labels, futures = episodes.preview_rollouts(pipe, data.val, args.previews, args.seed)
    run.log.previews(run.step, clips + rollouts, prompts + labels, sampling.fps, score, truths + futures)


def main(launch: Launch[Args]) -> None:
    # Device and process groups. Plain `python` is a world of one rank, so there is one code path.
    args = launch.args()  # enough to start the ranks; the preset joins below, for --init may decide it
    device = distributed.choose_device(args.device)
    precision = args.precision or distributed.default_precision(device)
    distributed.tune_backends(tf32=True, cudnn_benchmark=not (args.buckets or args.mix))
    timeout = timedelta(minutes=args.timeout)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=timeout, **distributed.rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # for long waits on rank 0

    # Sequence parallelism: consecutive ranks split the tokens of one batch, so they are one data-parallel rank.
    is_lone_dry_run = args.dry_run and world_size == 1
    require(is_lone_dry_run or not args.world_size, "--world-size is for a lone --dry-run")
    world_size = args.world_size or world_size
    require(world_size % args.sp_size == 0, f"--sp-size must divide the number of ranks, {world_size}")
    dp_rank, dp_size = rank // args.sp_size, world_size // args.sp_size
    sp_group = None
    if args.sp_size > 1 and not args.dry_run:
        sp_group, _ = dist.new_subgroups(args.sp_size, timeout=timeout)

    # `start` is the weights to start from, with their config: the checkpoint in --out, else --init, else None.
    # `args` say how to train, and go into state.json. `config` is the model, and goes into model.pt.
    #   args   = Args' defaults < the preset < the saved flags of this run or of --flags-from < the command line
    #   config = (start's, else the preset's) < the data's shape < flags and --set
    run = Run(launch, device, precision, cpu_group)
    start = run.read_start(partial(read_init, args.expert), args.base)
    uses_lora = bool(args.lora_rank or args.lora)
    require(start or not uses_lora, "--lora-rank and --lora need --init, the model to adapt")
    default_preset = args.default_preset(own_data=bool(args.data or args.mix))
    preset = choose_preset(args.preset, start, uses_lora, default_preset, args.use_actions)
    args = launch.args(preset["flags"] | flags.trained_shape(start, "size", "frames"))
    config = DiTConfig.merged(preset["config"], start, args.config_layer(), args.set, NETWORK)
    mesh = sharding.device_mesh(device, args.shard_size, timeout) if args.shard else None

    # Data. The model samples at its commonest shape by default, and --epochs becomes a number of steps.
    data = sources.open_captioned_clips(args, config, run, dp_rank, dp_size)
    config = config.changed(previews.sampling_defaults(data.train))
    prompts = previews.preview_prompts(data.train, args.prompts, args.previews, args.encoding)
    if args.use_actions:
        config = episodes.with_actions(config, data.train_sets)  # which holds their statistics
    if not (args.prompts or config.takes_text_alone):
        prompts = []  # its previews are rollouts
    args = run.plan(args, data)
    if args.dry_run:
        memory.describe_wan(config, args, data.train.buckets, device, world_size)
    if run.awaits_download(config, **config.weight_sources()):
        return

    # The pipeline: the network, its frozen VAE and text encoder, and the objective.
    pipe = TextToVideo.build(
        config, start, NETWORK, precision, seed=args.seed, lora=args.lora, cpu_group=cpu_group,
        videos=previews.clips_for_pca(*data.train_sets), side=data.shortest_side(cpu_group),
        previews=args.sample_every > 0 and rank == 0,
    )  # fmt: skip
    del start
    model = pipe.model
    pipe.group = sp_group
    pipe.freeze_submodules(args.frozen)
    grad_checkpoint = args.grad_checkpoint and not args.offload  # --offload checkpoints the blocks itself
    keep = args.keeps_attention(args.shard)
    tune_blocks(model.blocks(), grad_checkpoint, args.compile, dynamic=True, keep_attention=keep)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {device.type} in {precision}")
    if not run.should_train(pipe.config, pipe.vae):
        return
    if args.cache:
        data = sources.with_cache(data, pipe, args, run, prompts)
    pipe.to(device, precision, encoders=not args.cache, offload=args.offload, mesh=mesh)

    params = [param for param in model.parameters() if param.requires_grad]
    adam: dict[str, Any] = dict(lr=args.lr, betas=args.adam.betas, eps=args.adam.eps)
    adam |= dict(weight_decay=args.weight_decay, fused=None if device.type == "npu" else True)
    dist.barrier(cpu_group)  # ranks finish loading at different times, and a step has the short timeout
    if args.shard:
        # `fully_shard` has left this rank a slice of each weight, and averages the same slice of its gradient.
        ddp: Any = model
        optimizer: Any = torch.optim.AdamW(params, **adam)
        local_optimizer = optimizer
    else:
        # DDP averages gradients over all ranks. ZeRO shards the AdamW moments.
        groups = parameter_groups(model, args.muon)
        optimizer = ZeroRedundancyOptimizer(groups, MuonAdamW, parameters_as_bucket_view=True, **adam)
        local_optimizer = optimizer.optim  # that of this rank's shard
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        ddp.broadcast_buffers = False  # they are constant, and ranks would wait for each other in every pass
    ema = EMA(model, local_optimizer, args.ema_decay)  # which is sharded like the moments
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    autocast = distributed.autocast(device, precision)

    # DDP reorders its sums after the first backward pass. A throwaway pass keeps a resume bit-exact.
    trial_batch = data.trial_batch()
    with autocast:
        throwaway_loss = compute_loss(ddp, trial_batch, pipe, args).mean()
    throwaway_loss.backward()
    optimizer.zero_grad(set_to_none=False)  # new gradients would be allocated beside DDP's buckets

    def evaluate() -> None:
        """All ranks swap the EMA weights in, and use the model without its DDP wrapper."""
        if run.due(args.val_every):
            with ema.eval_mode(), autocast:
                validate(pipe, args, run)
        if run.due(args.sample_every):
            with ema.eval_mode(), autocast, sharding.uneven_passes(model, cpu_group):  # the others wait
                if rank == 0:
                    preview(pipe, prompts, data, args, run)

    args = run.space_checkpoints(params, uses_lora)
    # `run.steps` restores a resumed optimiser, EMA and scaler, opens the log, and loads each step's batches.
    steps = run.steps(data, local_optimizer, ema, scaler)
    if args.init and run.step == 0:
        evaluate()  # the untouched weights, with which a fine-tune is compared
    for step, batches in steps:
        # Forward and backward. DDP all-reduces the gradients during the last backward pass only.
        seed_dropout(args.seed, step, dp_rank, device)  # for any use of torch's own generator
        local_loss = torch.zeros((), device=device)
        for batch in batches:
            syncs = batch is batches[-1] or args.shard  # a gradient that waited would not be sharded
            with contextlib.nullcontext() if syncs else ddp.no_sync():
                with autocast:
                    loss = compute_loss(ddp, batch, pipe, args).mean() / args.grad_accum
                scaler.scale(loss * data.loss_weight).backward()  # the weight is 1 without --mix
            local_loss += loss.detach()
        scaler.unscale_(optimizer)
        grad_norm = sharding.full_tensor(nn.utils.clip_grad_norm_(params, args.grad_clip or math.inf))

        # All-reduce the loss, gradient norm and stop signal together, so each step has one GPU-to-CPU sync.
        local = data.named_losses(local_loss) | {"grad_norm": grad_norm, "stop": run.signal.received}
        metrics = distributed.all_reduce_mean(local, device)
        metrics["lr"] = learning_rate(step, args)

        # In place of scaler.step: at any precision, all ranks skip a step whose gradient is not finite.
        metrics["skipped"] = not math.isfinite(metrics["grad_norm"])
        if not metrics["skipped"]:
            for group in optimizer.param_groups:  # Muon's group multiplies this by args.muon
                group["lr"] = metrics["lr"]
            optimizer.step()
            ema.update(step)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        run.record(metrics, pipe.count_work)

        # Save before validation and previews, and only weights that still give a finite loss.
        if run.is_last_step or run.should_save(args.save_every) or run.should_save(args.keep_every):
            with torch.no_grad(), autocast:
                trial_losses = compute_loss(model, trial_batch, pipe, args)
            run.save(pipe.metadata(), trial_losses)
        evaluate()

    run.finish(examples.sample_dit(run.out, pipe.config, prompts, data.val, NETWORK))


if __name__ == "__main__":
    with short_errors("Try --grad-checkpoint, --no-keep-attention, --offload, --shard, or less --batch-size or --size"):
        main(read_launch(Args, __doc__, PRESETS, originals.open_sora_training))
        dist.destroy_process_group()
