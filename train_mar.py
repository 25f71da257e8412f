"""Train a masked autoregressive video model with a diffusion head (UVA's MAR) to continue a first frame.

    python train_mar.py --out runs/mar                         the built-in clips, on a CPU
    python train_mar.py --data my_clips --out runs/mine        your own clips: a folder or a manifest
    torchrun --nproc_per_node 8 train_mar.py --preset base --vae kl16.ckpt --data gifs --out runs/base

The same command, or --resume RUN, continues the run. In the source, `compute_loss` is the task and `main` is the
loop, which docs/training-step.md explains.
"""

import argparse
import contextlib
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

from data.buckets import single_size_buckets
from data.cache import Cache, check_cache, fill_cache
from data.cli import flags, saved_flags
from data.cli.examples import write_example_frame
from data.cli.log import RunLog, open_run_dir
from data.cli.plan import describe_plan
from data.clips import Layout, Resize, Source, Stride
from data.loader import Batch, Dataset, DataShard, load_batch, to_video
from data.previews import clips_for_pca, preview_videos
from data.scan import scan
from models.layers import compile_block, describe_parameters, enable_grad_checkpointing
from models.mar import MAR, FramesToVideo, MARConfig, num_masked_tokens, patch_size, patchify, token_indices
from models.presets.mar import PRESETS, build_mar, choose_autoencoder, configure, image_stage, read_mar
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
    cast_frozen,
    choose_device,
    default_precision,
    mean_over_ranks,
    moved_to,
    peak_memory_bytes,
    rank_zero_first,
    rendezvous,
    to_device,
    tune_backends,
)
from models.runtime.ema import EMA
from models.runtime.pretrained import read_weights
from models.runtime.rng import BatchRNG, make_generator, seed_dropout
from models.runtime.stopping import StopSignal, check_weights
from models.runtime.weights import fingerprint
from models.vae.base import Autoencoder, check_size, describe_autoencoder, keep_autoencoder
from models.vae.patch import PatchConfig, fit_pca_autoencoder

TASK = "mar"
UVA_FLAGS = (
    "--data-root --vae-ckpt --pretrain-mar --vis-every --num-iter --log_wandb --name --checkpoint-dir "
    "--checkpoint-every --max-samples"
).split()
MAX_SKIPPED = 20  # steps in a row with a gradient that is not finite; fp16 may skip 16 to find its scale
Config = dict[str, Any]


def compute_loss(
    model: nn.Module,
    batch: Batch,
    vae: Autoencoder,
    model_config: MARConfig,
    patch: int,
    condition: str,
    mask_ratio: dict[str, float],
    noise_draws: int,
    device: torch.device,
    quantile: float | None = None,
) -> Tensor:
    """The diffusion loss of each clip's masked tokens, (B). The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["order"]  # the BatchSpec: which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, device)

    if "video" in batch:
        video = to_video(batch["video"], device)  # (B, 3, frames, height, width) in [-1, 1]
        moments = vae.encode(video, rng)  # the latents, or their mean and log-variance
    else:  # --cache has run the VAE already
        moments = to_device(batch["moments"], device)
    latents = vae.sample(moments, rng)  # (B, C, T, H, W)
    tokens = patchify(latents, patch)  # (B, T, S, K): K values for each of S tokens a frame
    if condition == "preceding":  # the clip is twice as long, and its first half conditions its second
        cond, tokens = tokens.chunk(2, dim=1)
    else:
        cond = tokens[:, :1].expand_as(tokens)  # the first frame, which is also one of the targets
    B, _, _, K = tokens.shape

    # The step has one mask ratio, drawn from a normal around 1 that is truncated to [low, 1]. Each clip has
    # its own random mask over `num_tokens` tokens: one frame's, repeated for every frame as in UVA, or else
    # the whole clip's, with one repeat.
    repeats, num_tokens = model_config.mask_shape
    if quantile is None:  # of the mask ratio; validation passes evenly spaced ones
        quantile = make_generator(spec.seed, "ratio", spec.step).random()
    num_masked = num_masked_tokens(num_tokens, mask_ratio["low"], mask_ratio["deviation"], quantile)
    chosen = rng.permutations(num_tokens)[:, :num_masked]
    masked = to_device(token_indices(chosen, repeats, num_tokens), device)  # (M) indices into B T S tokens

    # The transformer runs once. The small diffusion head then denoises each masked token R times.
    R = noise_draws
    t = rng.integers(1000, R, repeats * num_masked).transpose(0, 1).flatten(1)  # (R, M) DDPM timesteps
    noise = rng.normal(R, repeats * num_masked, K).transpose(0, 1).flatten(1, 2)  # (R, M, K)
    # DiffusionHead in models/mar.py adds the noise, and returns its MSE plus the variational bound.
    # `cond` is never dropped, so this model has no classifier-free guidance.
    token_losses = model(tokens, cond, masked, t, noise)  # (M)
    return token_losses.view(B, -1).mean(1)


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
        help="change the preset's settings, as in model.diffloss_d=3; --dry-run lists them (default: none)")
    add("--init", "--pretrain-mar",
        help="weights to start a new run from: a file, folder, run or hub name")
    add("--seed", type=flags.count, default=0, help="seed of every random draw; validation always uses 0")
    add("--dry-run", action="store_true", help="check the data and the model and print the plan, but do not train")

    add = parser.add_argument_group("data").add_argument
    add("--data", "--data-root", type=Path,
        help="training clips and stills: a folder or a manifest (default: the built-in moving shapes)")
    add("--val-data", type=Path,
        help="validation clips: a folder or a manifest (default: a few files held out of --data)")
    add("--root", type=Path, help="folder that a manifest's paths start from (default: the manifest's)")
    add("--caption-column", help="manifest column of captions, which go unused (default: found by its name)")
    add("--frame-folders", action="store_true", help="read each folder of numbered images as one clip")
    add("--size", type=flags.size,
        help="training resolution in pixels, as N or HxW (default: the checkpoint's, else the preset's; tiny: 32x32)")
    add("--frames", type=flags.length,
        help="frames to generate; --condition first gives the first of them "
             "(default: the checkpoint's, else the preset's; tiny: 4)")
    add("--frame-interval", type=flags.length, default=1, help="use every n-th frame of a clip")
    add("--fps", type=flags.rate, help="resample clips to this frame rate, in place of --frame-interval")
    add("--no-antialias", dest="antialias", action="store_false",
        help="shrink frames without antialiasing, as Open-Sora does")
    add("--window", choices=("random", "first"), help="where in a longer clip a sample starts")
    add("--stretch", action=argparse.BooleanOptionalAction,
        help="stretch frames to --size, without cropping (default: the checkpoint's, else the preset's; tiny: off)")
    add("--max-files", "--max-samples", type=flags.positive,
        help="use only this many files, from the start of --data (default: all)")
    add("--cache", type=Path, help="folder in which to store the VAE's latents, so that it runs once")
    add("--cache-windows", type=flags.positive, default=4,
        help="windows of frames that --cache stores for each clip")
    add("--workers", type=flags.workers, help="data loader processes for each rank")

    add = parser.add_argument_group("model").add_argument
    add("--vae",
        help="autoencoder: a file, folder, run or hub name, or patch, which is fitted to the data by PCA "
             "(default: the checkpoint's, else the preset's; tiny: patch)")
    add("--condition", choices=("first", "preceding"),
        help="condition on the clip's first frame, or on the --frames frames that precede the clip "
             "(default: the checkpoint's, else first)")
    add("--noise-draws", type=flags.number(int, 1, 64),
        help="timesteps and noises that the diffusion head trains on for each masked token")
    add("--num-heads", type=flags.positive,
        help="attention heads of an --init from UVA or MAR (default: those of the released size)")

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
    add("--weight-decay", type=flags.amount, help="weight decay of AdamW")
    add("--grad-clip", type=flags.amount, help="largest gradient norm; 0 turns clipping off")
    add("--ema-decay", type=flags.fraction,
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
    add("--sample-every", "--vis-every", type=flags.count, help="steps between previews")
    add("--save-every", "--checkpoint-every", type=flags.count,
        help="steps between checkpoints; the last step is always saved")
    add("--keep-every", type=flags.count, default=0,
        help="steps between checkpoints that are kept for good; the newest three are always kept too")
    add("--wandb", "--log_wandb", action=argparse.BooleanOptionalAction, default=False,
        help="also log to Weights & Biases")
    add("--profile", action="store_true", help="write a profiler trace of three early steps to trace.json")
    add("--iterations", "--num-iter", type=flags.positive,
        help="rounds in which a preview's tokens are unmasked (default: the checkpoint's, else 64)")

    add = parser.add_argument_group(
        "UVA's GIF script",
        "These flags, and the second spellings above, also bring that script's defaults, which\n"
        "are --preset base, --condition first, and the run folder checkpoints/simple_uva_rtx_dist.",
    ).add_argument
    add("--vae-ckpt", help="autoencoder to use if --init does not include one")
    add("--checkpoint-dir", type=Path, help="folder that holds the run folder (default: checkpoints)")
    add("--name", help="name of the run folder in --checkpoint-dir (default: simple_uva_rtx_dist)")
    # fmt: on

    args = parser.parse_args()
    if (args.checkpoint_dir or args.name) and parser.typed("--out"):
        parser.error("give either --out, or --checkpoint-dir and --name")
    if parser.typed(*UVA_FLAGS):
        args.preset = args.preset or "base"
        args.condition = args.condition or "first"
        if not parser.typed("--out"):
            args.out = (args.checkpoint_dir or Path("checkpoints")) / (args.name or "simple_uva_rtx_dist")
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
    return read_mar(read_weights(args.init), args.init, args.num_heads) if args.init else None


def apply_preset(args: argparse.Namespace, init_ckpt: Checkpoint | None) -> tuple[Config, Config]:
    """Fill in the flags that were left unset. Returns the preset, and the config to base the model on.

    What describes the model comes from a flag or --set, else from the checkpoint, else from the preset.
    Training settings, such as --lr, never come from the checkpoint. The presets are in models/presets/.
    """
    args.preset = args.preset or (init_ckpt["config"]["preset"] if init_ckpt else "tiny")
    preset = flags.find_preset(PRESETS, args.preset, init_ckpt)
    preset = configure(preset, init_ckpt, args.set, show=args.dry_run)
    base_config = init_ckpt["config"] if init_ckpt else preset
    defaults = preset["flags"] | {"condition": base_config.get("condition", "first")}
    for name in base_config["sampling"].keys() & {"size", "frames", "iterations", "stretch"}:
        defaults[name] = base_config["sampling"][name]
    flags.fill_from_preset(args, defaults)
    return preset, base_config


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """Linear warm-up, then a constant rate, then linear decay. Steps count from 1."""
    warmup = step / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def build_data(args: argparse.Namespace, cpu_group: dist.ProcessGroup) -> DataShard:
    """This rank's shard of the data. A clip that is too short repeats its last frame."""
    frames = 2 * args.frames if args.condition == "preceding" else args.frames
    source = Source(
        path=args.data,
        buckets=single_size_buckets(args.size, frames, args.batch_size, pad=True),
        layout=Layout(args.root, args.frame_folders, args.caption_column),
        stride=Stride(args.frame_interval, args.fps),
        resize=Resize(args.antialias, args.stretch),
        first_frames=args.window == "first",
        max_files=args.max_files,
    )
    datasets = None
    if dist.get_rank() == 0:
        [datasets] = scan([source], args.val_data, args.out, thorough=args.dry_run)
    train_set, val_set = broadcast_object(datasets, cpu_group)
    print0(describe_plan(train_set, val_set, args.seed, dist.get_world_size(), args.grad_accum))
    data = DataShard(train_set, val_set, dist.get_rank(), dist.get_world_size(), args.grad_accum)
    if args.cache:
        check_cache(data, args.cache)
    return data


def build_vae(
    args: argparse.Namespace,
    init_ckpt: Checkpoint | None,
    resume_dir: Path | None,
    preset: Config,
    train_set: Dataset,
    cpu_group: dist.ProcessGroup,
) -> Autoencoder:
    fallback = args.vae_ckpt or preset["vae"]
    with rank_zero_first(cpu_group):
        vae = choose_autoencoder(args.vae, init_ckpt, fallback, resuming=bool(resume_dir))
    if vae is None:  # the patch autoencoder, which rank 0 fits to the training clips by PCA
        patch_config = PatchConfig(deviation=0.25)  # the standard deviation that the latents are scaled to
        videos = clips_for_pca(train_set)
        fitted = fit_pca_autoencoder(patch_config, videos) if dist.get_rank() == 0 else None
        vae = broadcast_object(fitted, cpu_group)
    check_size(args.size, vae.stride)
    return vae


def build_model_config(
    args: argparse.Namespace, base_config: Config, init_ckpt: Checkpoint | None, vae: Autoencoder
) -> MARConfig:
    """The position embeddings are learned, so a trained video model keeps its resolution and length."""
    model_config = MARConfig(**base_config["model"])
    channels, frames, height, width = vae.latent_shape(args.frames, *args.size)
    if not init_ckpt:
        model_config = replace(model_config, token_width=channels)
    if not init_ckpt or init_ckpt.get("partial"):  # partial weights are those of an image MAR
        model_config = replace(model_config, num_frames=frames, positions=height * width)
    if args.frames != model_config.num_frames:
        raise InputError(f"--frames {args.frames}: these weights predict {model_config.num_frames} frames")
    return model_config


def build_metadata(
    args: argparse.Namespace, base_config: Config, model_config: MARConfig, vae: Autoencoder, fps: float
) -> Checkpoint:
    """What model.pt holds besides the weights: all that sample.py needs to build the model and use it."""
    sampling = base_config["sampling"] | {"size": args.size, "frames": args.frames, "fps": fps}
    sampling |= {"iterations": args.iterations, "stretch": args.stretch}
    vae_config, embedded_vae = describe_autoencoder(vae)  # a small autoencoder's weights are stored too
    config = {
        "preset": args.preset,
        "model": asdict(model_config),
        "condition": args.condition,
        "vae": vae_config,
        "sampling": sampling,
    }
    return {"task": TASK, "config": config} | embedded_vae


def build_model(
    args: argparse.Namespace, model_config: MARConfig, init_ckpt: Checkpoint | None, resume_dir: Path | None
) -> MAR:
    torch.manual_seed(args.seed)
    model = build_mar(model_config, init_ckpt, resume_dir or args.init) if init_ckpt else MAR(model_config)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            compile_block(block)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {args.device} in {args.precision}")
    return model


def prepare_encoder(
    args: argparse.Namespace,
    data: DataShard,
    full_vae: Autoencoder,
    vae: Autoencoder,
    device: torch.device,
    cpu_group: dist.ProcessGroup,
) -> DataShard:
    """Freeze `vae`, the image stage of `full_vae`, on the device. With --cache, it encodes all the data now."""
    if dist.get_rank() == 0:
        keep_autoencoder(full_vae, args.out)
    vae.requires_grad_(False).eval()
    cast_frozen(vae, vae.working_precision(args.precision), args.device)
    vae.to(device)
    if args.cache:
        cache = Cache(args.cache, args.cache_windows, fingerprint(vae.state_dict()), None, args.precision)
        with autocast(device, args.precision):
            data = fill_cache(data, cache, vae, None, args.workers, sp_size=1, group=cpu_group)
        vae.cpu()
    return data


def validate(
    args: argparse.Namespace,
    model: nn.Module,
    data: DataShard,
    loss_fn: Callable[..., Tensor],
    cpu_group: dist.ProcessGroup,
) -> float:
    """The mean of `compute_loss` on 64 validation samples, with mask ratios spread as in training."""
    specs = data.val_specs(batch_size=1)  # a batch has only one mask ratio
    quantiles = [(index + 0.5) / len(specs) for index in range(len(specs))]
    local_specs = specs[data.rank :: data.ranks]
    batches = data.val_batches(local_specs, args.workers, next(model.parameters()).device)
    local = zip(batches, quantiles[data.rank :: data.ranks], strict=True)
    losses = [torch.tensor([math.nan])]  # what a rank that fails contributes
    with warn_on_failure("validation"):
        losses = [loss_fn(model, batch, quantile=q).cpu() for batch, q in local]
    return mean_over_ranks(losses, cpu_group)


def preview(
    args: argparse.Namespace, pipeline: FramesToVideo, val_set: Dataset, count: int, log: RunLog, step: int
) -> None:
    """Continue a few validation clips, for the report."""
    device = next(pipeline.model.parameters()).device
    with warn_on_failure("the preview"), moved_to(pipeline.vae, device):  # --cache keeps it on the CPU
        videos = preview_videos(val_set, count, device)
        clips = pipeline.previews(videos, args.seed, preceding=args.condition == "preceding")
        log.previews(step, clips, ["given, predicted, true"] * len(clips), val_set.fps)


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
    preview_set = data.val  # pixels, whether or not there is a cache

    # The frozen VAE and the model. Of a video VAE, only the per-frame encoder and decoder are used.
    full_vae = build_vae(args, init_ckpt, resume_dir, preset, data.train, cpu_group)
    vae = image_stage(full_vae)
    model_config = build_model_config(args, base_config, init_ckpt, vae)
    patch = patch_size(model_config, vae, args.size, base_config["sampling"].get("size"))
    metadata = build_metadata(args, base_config, model_config, full_vae, data.train.fps)
    if resume_dir:
        check_resumable(resume_dir, metadata)
        if has_finished(resume_dir, args.steps):
            return
    model = build_model(args, model_config, init_ckpt, resume_dir).to(device)
    del init_ckpt
    if args.dry_run:
        return
    data = prepare_encoder(args, data, full_vae, vae, device, cpu_group)
    sampling = metadata["config"]["sampling"]
    pipeline = FramesToVideo(model, vae, sampling["respacing"], args.iterations, sampling["temperature"])
    loss_fn = partial(
        compute_loss, vae=vae, model_config=model_config, patch=patch, condition=args.condition,
        mask_ratio=preset["mask_ratio"], noise_draws=args.noise_draws, device=device,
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
                    preview(args, pipeline, preview_set, preset["previews"], log, step)
                dist.barrier(cpu_group)
        if saving or due(args.sample_every):
            log.report()

    log.close()
    stop_signal.raise_if_failed(step, args.steps)
    print0(
        log.summary(
            step, "sample", "--ckpt", args.out, "--image", write_example_frame(args.out, preview_set)
        )
    )


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or smaller clips"):
        main(parse_args())
        dist.destroy_process_group()
