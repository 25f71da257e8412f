"""Train a text-to-video diffusion transformer (Open-Sora's STDiT3, or Wan 2.1) with rectified flow or DDPM.

    python train_dit.py --preset pixel --out runs/shapes                           built-in clips, on a CPU
    python train_dit.py --preset pixel --data my_clips --size 64 --out runs/mine   a folder or a manifest
    torchrun --nproc_per_node 8 train_dit.py --preset xl --data clips.csv --out runs/xl
    python train_dit.py --init Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data my_clips --lora-rank 32 --cache cache

The same command, or --resume RUN, continues the run. In the source, `compute_loss` is the task and `main` is the
loop; docs/training-step.md follows one step through both.
"""

import argparse
import contextlib
import math
import os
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

from data import shapes
from data.buckets import read_buckets, single_size_buckets, snap_buckets
from data.cache import Cache, CachedTextEncoder, check_cache, fill_cache
from data.cli import flags, open_sora, plan, saved_flags
from data.cli.log import RunLog, open_run_dir
from data.cli.sample_inputs import read_prompts
from data.clips import Layout, Resize, Source, Stride
from data.loader import Batch, Dataset, DataShard, load_batch, to_video
from data.mix import UserDataset, read_mix
from data.previews import clips_for_pca, preview_captions, preview_shape, true_clips
from data.scan import scan
from models.diffusion import FIXED_TIMESTEPS, Objective, at_timestep, parse_mask_ratios, sample_frame_masks
from models.layers import compile_block, describe_parameters, enable_grad_checkpointing
from models.lora import adapter_rank, add_lora
from models.presets.dit import (
    PRESETS,
    ModelConfig,
    build_dit,
    check_frame_masks,
    choose_autoencoder,
    choose_model_config,
    choose_objective,
    choose_text_encoder,
    configure,
    fit_autoencoder,
    fit_to_size,
    load_resumed,
    load_start,
    load_text_encoder,
    lora_config,
    merge_adapters,
    needs_download,
    new_network,
    shape_grid,
)
from models.runtime.checkpoint import (
    Checkpoint,
    check_resumable,
    has_finished,
    load_training_state,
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
from models.runtime.muon import MuonAdamW, parameter_groups
from models.runtime.rng import BatchRNG, seed_dropout
from models.runtime.stopping import StopSignal, check_weights
from models.text_encoder import TextEncoder, batch_features, encode_text
from models.text_to_video import Network, Sampling, TextToVideo
from models.vae.base import (
    Autoencoder,
    Grid,
    check_size,
    describe_autoencoder,
    encode_video,
    keep_autoencoder,
)

TASK = "dit"
MAX_SKIPPED = 20  # steps in a row with a gradient that is not finite; fp16 may skip 16 to find its scale
FIXED_SAMPLES = 16  # the first validation samples, which also run at each of the fixed timesteps
Config = dict[str, Any]


def compute_loss(
    model: nn.Module,
    batch: Batch,
    vae: Autoencoder,
    text_encoder: TextEncoder,
    objective: Objective,
    caption_dropout: float,
    mask_ratios: dict[str, float],
    sp_group: dist.ProcessGroup | None,
    device: torch.device,
) -> Tensor:
    """The diffusion loss of each sample in the batch, (B). The caller provides autocast."""
    # Draws are (B, *shape), keyed by seed, step and `positions` (indices in the global batch), not by rank.
    spec = batch["order"]  # the BatchSpec: which samples these are, and their (frames, height, width)
    rng = BatchRNG(spec.seed, "loss", spec.step, spec.positions, device)

    if "video" in batch:
        video = to_video(batch["video"], device)  # (B, 3, frames, height, width) in [-1, 1]
        moments = encode_video(vae, video, rng, sp_group)  # the latents, or their mean and log-variance
        text_features = encode_text(text_encoder, batch["text"], device, sp_group)
    else:  # --cache has run both encoders already
        moments = to_device(batch["moments"], device)
        text_features = batch["features"]
    latents = vae.sample(moments, rng)  # (B, C, T, H, W)
    text, text_mask = batch_features(text_features, text_encoder.max_length, device)  # (B, L, D), (B, L)
    fps = to_device(batch["fps"].float(), device)  # (B)

    # `objective` is RectifiedFlow (logit-normal t) or IDDPM (uniform t), from models/diffusion.py.
    t = objective.draw_times(rng, spec.shape)  # (B) timesteps, from 0 (clean) to 1000 (pure noise)
    noise = rng.normal(*latents.shape[1:])
    # For classifier-free guidance, the null caption replaces some captions: 10 % by default, in STDiTConfig.
    drop_caption = rng.uniform() < (caption_dropout if model.training else 0)  # (B)
    # With --masks, some frames stay clean as conditioning. x_mask is true on the frames to generate.
    x_mask = sample_frame_masks(mask_ratios, latents.shape[2], rng)  # (B, T) or None

    noisy = objective.add_noise(latents, noise, t, x_mask)
    _, height, width = spec.shape  # in pixels
    prediction = model(noisy, t, text, text_mask, fps, (height, width), x_mask, drop_caption, sp_group)
    return objective.loss(prediction, latents, noise, t, x_mask)  # rectified flow: MSE to latents - noise


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__, tiny_defaults=PRESETS["tiny"]["flags"])
    # fmt: off
    add = parser.add_argument_group("run").add_argument
    add("--out", "--outputs", type=Path, default=Path("runs") / TASK,
        help="folder for checkpoints, logs and previews")
    add("--resume", type=Path, metavar="RUN", help="run folder to continue, with its saved flags as defaults")
    add("--flags-from", type=Path, metavar="RUN", help="run whose flags and settings are a new run's defaults")
    add("--preset", choices=PRESETS,
        help="flag defaults and, without --init, the model size (default: the checkpoint's, else tiny)")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE",
        help="change the preset's settings, as in model.depth=3; --dry-run lists them (default: none)")
    add("--init", help="weights to start a new run from: a file, folder, run or hub name")
    add("--seed", type=flags.count, default=0, help="seed of every random draw; validation always uses 0")
    add("--dry-run", action="store_true", help="check the data and the model and print the plan, but do not train")
    add("--world-size", type=flags.number(int, 1, 65536),
        help="with --dry-run, the number of ranks to plan for (default: those launched)")

    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path,
        help="training clips and stills: a folder or a manifest (default: the built-in moving shapes)")
    add("--val-data", type=Path,
        help="validation clips: a folder or a manifest (default: a few files held out of --data)")
    add("--root", type=Path, help="folder that a manifest's paths start from (default: the manifest's)")
    add("--caption-column", help="manifest column that holds the captions (default: found by its name)")
    add("--frame-folders", action="store_true", help="read each folder of numbered images as one clip")
    add("--size", type=flags.size, help="training resolution in pixels, as N or HxW")
    add("--frames", type=flags.length, help="frames in each training sample")
    add("--frame-interval", type=flags.length, default=1, help="use every n-th frame of a clip")
    add("--fps", type=flags.rate,
        help="resample clips to this frame rate, in place of --frame-interval (default: 16 for Wan, else none)")
    add("--no-antialias", dest="antialias", action="store_false",
        help="shrink frames without antialiasing, as Open-Sora does")
    add("--buckets", type=Path,
        help="train on many resolutions and lengths, listed in a JSON file or an Open-Sora config")
    add("--mix", type=Path,
        help="JSON or YAML file that gives each rank one of several datasets; it can import and run code")
    add("--cache", type=Path, help="folder in which to store the encoders' outputs, so that they run once")
    add("--cache-windows", type=flags.positive, default=4,
        help="windows of frames that --cache stores for each clip and bucket")
    add("--workers", type=flags.workers, help="data loader processes for each rank")

    add = parser.add_argument_group("model").add_argument
    add("--vae",
        help="autoencoder: a file, folder, run or hub name, patch (fitted to the data by PCA) or pixel (none) "
             "(default: the checkpoint's, else the preset's; tiny: patch)")
    add("--text-encoder",
        help="text encoder: a T5's hub name or folder, or words, which needs no download "
             "(default: the checkpoint's, else words, but T5-XXL for xl and UMT5 for wan)")
    add("--objective", choices=("rflow", "iddpm"),
        help="rectified flow, or DDPM with a learned variance (default: the checkpoint's, else rflow)")
    add("--masks",
        help="how often each kind of conditioning frames is left clean, as in image_head=0.2,random=0.05; "
             "see docs/sampling.md (default: Open-Sora's ratios for xl, else none)")
    add("--lora-rank", type=flags.count, default=0,
        help="freeze the weights of --init and train LoRA adapters of this rank; 0 trains all weights")
    add("--lora", help="adapter to train on from, whose rank is the default of --lora-rank: a file or a run")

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
    add("--precision", "--dtype", choices=DTYPES,
        help="autocast dtype; weights stay in float32 (default: bf16 on a GPU that has it, else fp32)")
    add("--grad-checkpoint", action=argparse.BooleanOptionalAction,
        help="save memory by recomputing activations in the backward pass (default: on for xl and wan)")
    add("--compile", action=argparse.BooleanOptionalAction, default=False,
        help="torch.compile each block of the network")
    add("--timeout", type=flags.rate, default=10.0, help="minutes that a rank waits for others in a step")
    add("--sp-size", type=flags.positive, default=1,
        help="sequence parallelism: the number of ranks that split each clip's tokens among them")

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
    add("--prompts", type=Path, help="file of preview prompts, one a line (default: some training captions)")

    add = parser.add_argument_group("Open-Sora's command line, which selects --preset xl").add_argument
    add("config", nargs="?", type=Path, help="Open-Sora training config, which is parsed but never run")
    add("--data-path", type=Path, help="Open-Sora's name for --data")
    add("--ckpt-path", help="Open-Sora's name for --init")
    # fmt: on

    args = open_sora.parse_with_config(parser, open_sora.TRAINING)
    args.data = args.data_path or args.data
    args.init = args.ckpt_path or args.init
    if args.config or args.data_path or args.ckpt_path:
        args.preset = args.preset or "xl"
    saved_flags.restore(parser, args)
    launched_ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if args.world_size and (not args.dry_run or launched_ranks > 1):
        parser.error("--world-size is for a --dry-run in one process; use torchrun to start several ranks")
    if (world_size := args.world_size or launched_ranks) % args.sp_size:
        parser.error(f"--sp-size {args.sp_size} must divide the number of ranks, {world_size}")
    if args.mix and args.data:
        parser.error("--mix names its own data, so --data has no place beside it")
    if args.buckets and parser.typed("--size", "--frames", "--batch-size"):
        print0("--buckets is given, so --size, --frames and --batch-size do not shape batches")
    if args.fps and args.frame_interval > 1:
        print0("--fps is given, so --frame-interval has no effect")
    if args.wandb:
        import_extra("wandb", "wandb", "--wandb")
    return args


def read_init_ckpt(args: argparse.Namespace, resume_dir: Path | None) -> Checkpoint | None:
    """The weights to start from: those of the run being resumed, else those of --init, else None."""
    if resume_dir:
        return load_resumed(resume_dir, args.init)
    return load_start(args.init, args.lora) if args.init else None


def apply_preset(args: argparse.Namespace, init_ckpt: Checkpoint | None) -> tuple[Config, Config]:
    """Fill in the flags that were left unset. Returns the preset, and the config to base the model on.

    What describes the model comes from a flag or --set, else from the checkpoint, else from the preset.
    Training settings, such as --lr, never come from the checkpoint. The presets are in models/presets/.
    """
    args.preset = args.preset or (init_ckpt["config"]["preset"] if init_ckpt else "tiny")
    preset = flags.find_preset(PRESETS, args.preset, init_ckpt)
    preset = configure(preset, init_ckpt, args.set, args.objective, args.text_encoder, show=args.dry_run)
    base_config = init_ckpt["config"] if init_ckpt else preset
    if (args.lora_rank or args.lora) and not init_ckpt:
        raise InputError("--lora-rank and --lora need --init, the model to adapt")
    if args.lora and init_ckpt:
        args.lora_rank = args.lora_rank or adapter_rank(init_ckpt["model"])
    flags.fill_from_preset(args, preset["flags"] | (preset.get("lora_flags", {}) if args.lora_rank else {}))
    if not args.buckets:
        flags.note_new_size(init_ckpt, args.size)
    if args.preset == "tiny" and (args.data or args.mix) and not (init_ckpt or args.vae):
        print0("the tiny preset draws real footage as blocks of colour: --preset pixel does far better")
    if parse_mask_ratios(args.masks or ""):  # refuses a mistake before the data is scanned
        check_frame_masks(base_config, "--masks")
    return preset, base_config


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """Linear warm-up, then a constant rate, then linear decay. Steps count from 1."""
    warmup = step / args.warmup_steps if args.warmup_steps else 1
    decay = (args.steps - step + 1) / args.decay_steps if args.decay_steps else 1
    return args.lr * min(warmup, 1, decay)


def build_data(
    args: argparse.Namespace, text_encoder: TextEncoder, cpu_group: dist.ProcessGroup, grid: Grid = Grid()
) -> tuple[DataShard, list[Dataset]]:
    """This rank's shard of the data, and the training sets of all ranks, of which only --mix has several."""
    buckets = single_size_buckets(args.size, args.frames, args.batch_size)
    source = Source(
        path=args.data,
        buckets=snap_buckets(read_buckets(args.buckets) if args.buckets else buckets, grid),
        layout=Layout(args.root, args.frame_folders, args.caption_column),
        stride=Stride(args.frame_interval, args.fps),
        resize=Resize(args.antialias),
    )
    # The ranks of a sequence-parallel group load the same batch, so they count as one data-parallel rank.
    dp_rank = dist.get_rank() // args.sp_size
    dp_size = (args.world_size or dist.get_world_size()) // args.sp_size
    if args.mix:
        mix = read_mix(args.mix, source).snapped(grid)
        print0(mix.table(dp_size, args.sp_size))
        data, train_sets = mix.open(
            dp_rank, dp_size, args.grad_accum, args.seed, args.val_data, args.out, args.dry_run, cpu_group
        )
    else:
        datasets = None
        if dist.get_rank() == 0:
            [datasets] = scan([source], args.val_data, args.out, thorough=args.dry_run)
        train_set, val_set = broadcast_object(datasets, cpu_group)
        print0(plan.describe_plan(train_set, val_set, args.seed, dp_size, args.grad_accum))
        data = DataShard(train_set, val_set, dp_rank, dp_size, args.grad_accum)
        train_sets = [train_set]
    if dist.get_rank() == 0 and not isinstance(data.train, UserDataset):
        print0(plan.describe_captions(train_sets, text_encoder))
    if args.cache:
        check_cache(data, args.cache)
    return data, train_sets


def load_encoders(
    args: argparse.Namespace,
    init_ckpt: Checkpoint | None,
    resume_dir: Path | None,
    preset: Config,
    text_encoder: TextEncoder,
    data: DataShard,
    train_sets: list[Dataset],
    cpu_group: dist.ProcessGroup,
) -> Autoencoder:
    """Load the text encoder's weights, and return the VAE."""
    with rank_zero_first(cpu_group):
        load_text_encoder(text_encoder, args.precision, init_ckpt, args.text_encoder)
        vae = choose_autoencoder(args.vae, init_ckpt, preset, resuming=bool(resume_dir))
    if vae is None:  # the patch autoencoder or plain pixels, which rank 0 fits to the training clips
        videos = (video for dataset in train_sets for video in clips_for_pca(dataset))
        fitted = fit_autoencoder(args.vae, preset, videos) if dist.get_rank() == 0 else None
        vae = broadcast_object(fitted, cpu_group)
    # --size must be a multiple of the VAE's stride. The sizes of --buckets need only be as large as it.
    for bucket in data.train.buckets:
        narrowest = min((size for _, size in bucket.sizes), key=min)
        check_size(narrowest, vae.stride, exact=not bucket.from_file)
    return vae


def build_metadata(
    args: argparse.Namespace,
    base_config: Config,
    model_config: ModelConfig,
    vae: Autoencoder,
    text_encoder: TextEncoder,
    objective: Objective,
    train_set: Dataset,
) -> Checkpoint:
    """What model.pt holds besides the weights: all that sample.py needs to build the model and use it."""
    frames, height, width = preview_shape(train_set)
    sampling = base_config["sampling"] | {"size": (height, width), "frames": frames, "fps": train_set.fps}
    sampling["built_in"] = isinstance(train_set, shapes.ShapesDataset)  # sample.py can score such clips
    # Whether this model, or the one it started from, has learned to follow conditioning frames.
    sampling["masks"] = bool(parse_mask_ratios(args.masks or "") or sampling.get("masks"))
    if objective.kind == "iddpm":
        sampling["steps"] = 100  # DDPM needs more sampling steps than the presets give rectified flow
    vae_config, embedded_vae = describe_autoencoder(vae)  # a small autoencoder's weights are stored too
    config = {
        "preset": args.preset,
        "model": asdict(model_config),
        "objective": {"kind": objective.kind} | asdict(objective),
        **lora_config(base_config, args.lora_rank),
        "vae": vae_config,
        "text": text_encoder.describe(),
        "sampling": sampling,
    }
    return {"task": TASK, "config": config} | embedded_vae


def build_model(
    args: argparse.Namespace,
    model_config: ModelConfig,
    init_ckpt: Checkpoint | None,
    resume_dir: Path | None,
    frozen_modules: list[str],
) -> Network:
    torch.manual_seed(args.seed)
    if init_ckpt:
        if not args.lora_rank:  # a LoRA run on Wan keeps its adapter apart from the weights
            merge_adapters(init_ckpt, "fp32")
        model = build_dit(model_config, init_ckpt, resume_dir or args.init)
        if args.lora_rank:
            add_lora(model, model.blocks(), args.lora_rank, init_ckpt["model"])
    else:
        model = new_network(model_config)
    for name in frozen_modules:  # the preset's: tiny freezes the fps embedder, and xl the caption embedder
        model.get_submodule(name).requires_grad_(False)
    for block in model.blocks():
        if args.grad_checkpoint:
            enable_grad_checkpointing(block)
        if args.compile:
            compile_block(block, dynamic=True)  # buckets and captions vary in size
    cast_frozen(model, args.precision, args.device)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {args.device} in {args.precision}")
    return model


def prepare_encoders(
    args: argparse.Namespace,
    data: DataShard,
    pipeline: TextToVideo,
    metadata: Checkpoint,
    device: torch.device,
    cpu_group: dist.ProcessGroup,
) -> DataShard:
    """Freeze the encoders on the device. With --cache, they encode all the data now and then leave it."""
    vae, text_encoder = pipeline.vae, pipeline.text_encoder
    if dist.get_rank() == 0:
        keep_autoencoder(vae, args.out)
    nn.ModuleList([vae, text_encoder]).requires_grad_(False).eval()
    cast_frozen(vae, vae.working_precision(args.precision), args.device)
    vae.to(device)
    if args.cache:
        vae_key = metadata["config"]["vae"]["fingerprint"]
        cache = Cache(args.cache, args.cache_windows, vae_key, text_encoder.cache_key(), args.precision)
        with autocast(device, args.precision):
            data = fill_cache(data, cache, vae, text_encoder, args.workers, args.sp_size, cpu_group)
        vae.cpu()
        pipeline.text_encoder = CachedTextEncoder(text_encoder, cache, device)
    else:
        text_encoder.to(device)
    pipeline.encode_empty_caption(device)
    return data


def bind_loss(
    args: argparse.Namespace,
    pipeline: TextToVideo,
    sp_group: dist.ProcessGroup | None,
    device: torch.device,
) -> Callable[..., Tensor]:
    """`compute_loss` as a function of the model and the batch alone."""
    return partial(
        compute_loss,
        vae=pipeline.vae,
        text_encoder=pipeline.text_encoder,
        objective=pipeline.objective,
        caption_dropout=pipeline.model.config.class_dropout_prob,
        mask_ratios=parse_mask_ratios(args.masks or ""),
        sp_group=sp_group,
        device=device,
    )


def validate(
    args: argparse.Namespace,
    model: nn.Module,
    data: DataShard,
    loss_fn: Callable[..., Tensor],
    objective: Objective,
    cpu_group: dist.ProcessGroup,
) -> dict[str, float]:
    """The mean of `compute_loss` on about 64 validation samples, with the same random draws every time.

    val_loss has the training timesteps. The others have fixed ones, to compare runs of one `compute_loss`.
    """
    fixed = {f"val_loss_t{t}": at_timestep(objective, t) for t in FIXED_TIMESTEPS}
    losses: dict[str, list[Tensor]] = {name: [] for name in ("val_loss", *fixed)}
    local_specs = data.val_specs()[data.rank :: data.ranks]
    batches = data.val_batches(local_specs, args.workers, next(model.parameters()).device)
    results = dict.fromkeys(losses, [torch.tensor([math.nan])])  # what a rank that fails contributes
    with warn_on_failure("validation"):
        for batch in batches:
            losses["val_loss"].append(loss_fn(model, batch).cpu())
            if (count := FIXED_SAMPLES - batch["order"].positions.start) > 0:
                for name, fixed_objective in fixed.items():
                    losses[name].append(loss_fn(model, batch, objective=fixed_objective)[:count].cpu())
        results = losses
    means = {name: mean_over_ranks(values, cpu_group) for name, values in results.items()}
    return means | {"val_loss_fixed": sum(means[name] for name in fixed) / len(fixed)}


def preview_prompts(args: argparse.Namespace, train_set: Dataset, count: int = 8) -> list[str]:
    if args.prompts:
        return read_prompts(args.prompts)
    is_scored = isinstance(train_set, shapes.ShapesDataset)  # a score needs more samples than a glance
    return preview_captions(train_set, 32 if is_scored and count >= 8 else count)


def preview(
    args: argparse.Namespace,
    pipeline: TextToVideo,
    prompts: list[str],
    metadata: Checkpoint,
    data: DataShard,
    log: RunLog,
    step: int,
) -> None:
    """Generate a clip for each prompt. The report shows it beside a training clip that has this caption."""
    device = next(pipeline.model.parameters()).device
    sampling = Sampling.of(metadata["config"]["sampling"])
    batch_size = min(bucket.batch_size for bucket in data.train.buckets)
    with warn_on_failure("the preview"), moved_to(pipeline.vae, device):  # --cache keeps it on the CPU
        clips = pipeline.previews(prompts, args.seed, sampling, batch_size, loop_syntax=bool(args.prompts))
        truths = true_clips(data.train, prompts, (sampling.frames, *sampling.size))
        log.previews(step, clips, prompts, sampling.fps, shapes.score_text(clips, prompts), truths)


def throughput(
    batches: list[Batch], seconds: float, pipeline: TextToVideo, sp_size: int, cpu_group: dist.ProcessGroup
) -> dict[str, float]:
    """A step's samples, tokens and FLOP per second, over all ranks. Recomputed activations do not count."""
    model_config, text_encoder = pipeline.model.config, pipeline.text_encoder
    totals = torch.zeros(3, dtype=torch.float64)
    for batch in batches:
        latent_size = pipeline.vae.latent_shape(*batch["order"].shape)[1:]
        text_length = min(max(map(text_encoder.count_tokens, batch["text"])), text_encoder.max_length)
        tokens = math.prod(model_config.tokens(latent_size))
        flops = 3 * model_config.flops(latent_size, text_length)  # a backward pass costs two forward passes
        totals += len(batch["text"]) * totals.new_tensor([1, tokens, flops])
    dist.all_reduce(totals, group=cpu_group)
    samples, tokens, flops = (totals / sp_size / seconds).tolist()
    return {"samples_per_second": samples, "tokens_per_second": tokens, "flops_per_second": flops}


def main(args: argparse.Namespace) -> None:
    # Device and process groups. Plain `python` is a world of one rank, so there is one code path.
    device = choose_device(args.device)
    tune_backends(tf32=True, cudnn_benchmark=not (args.buckets or args.mix))
    args.device = device.type
    args.precision = args.precision or default_precision(device)
    timeout = timedelta(minutes=args.timeout)
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timeout, **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # for long waits on rank 0
    sp_group = None  # sequence parallelism: consecutive ranks split the tokens of one batch among them
    if args.sp_size > 1 and not args.dry_run:
        sp_group, _ = dist.new_subgroups(args.sp_size, timeout=timeout)

    # A run folder that has a checkpoint is resumed.
    resume_dir = open_run_dir(args.out, cpu_group)
    with rank_zero_first(cpu_group):
        init_ckpt = read_init_ckpt(args, resume_dir)
    preset, base_config = apply_preset(args, init_ckpt)

    # Data.
    text_encoder = choose_text_encoder(base_config, args.text_encoder)  # its weights are loaded below
    data, train_sets = build_data(args, text_encoder, cpu_group, shape_grid(base_config))
    args.steps = args.steps or args.epochs * data.steps_per_epoch(args.seed, cpu_group)
    prompts = preview_prompts(args, data.train, preset.get("previews", 8))
    if args.dry_run and needs_download(base_config, args.vae, text_encoder):
        return

    # The frozen VAE and text encoder, the objective and the model.
    vae = load_encoders(args, init_ckpt, resume_dir, preset, text_encoder, data, train_sets, cpu_group)
    preset = fit_to_size(preset, vae, data.shortest_side(cpu_group))
    objective = choose_objective(args.objective, init_ckpt, preset)
    model_config = choose_model_config(init_ckpt, preset, vae, text_encoder, objective)
    metadata = build_metadata(args, base_config, model_config, vae, text_encoder, objective, data.train)
    if resume_dir:
        check_resumable(resume_dir, metadata)
        if has_finished(resume_dir, args.steps):
            return
    model = build_model(args, model_config, init_ckpt, resume_dir, preset["frozen"])
    del init_ckpt
    if args.dry_run:
        return
    pipeline = TextToVideo(model, vae, text_encoder, objective)
    data = prepare_encoders(args, data, pipeline, metadata, device, cpu_group)
    model.to(device)  # only now, for --cache needs the room
    loss_fn = bind_loss(args, pipeline, sp_group, device)

    # DDP averages gradients over all ranks. ZeRO shards the AdamW moments, and the EMA is sharded with them.
    params = [param for param in model.parameters() if param.requires_grad]
    groups = parameter_groups(model, preset["muon"])  # AdamW's, and any matrices for Muon
    optimizer = ZeroRedundancyOptimizer(
        groups, MuonAdamW, lr=args.lr, weight_decay=args.weight_decay, **preset["adam"],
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

    def due(every: int) -> bool:
        return every > 0 and (step % every == 0 or step == args.steps)

    while step < args.steps and not stop:
        step += 1
        step_start = time.perf_counter()
        batches = next(step_batches)
        data_seconds = time.perf_counter() - step_start

        # Forward and backward. DDP all-reduces the gradients during the last backward pass only.
        seed_dropout(args.seed, step, rank // args.sp_size, device)  # for any use of torch's generator
        local_loss = torch.zeros((), device=device)
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else ddp.no_sync():
                with autocast(device, args.precision):
                    loss = loss_fn(ddp, batch).mean() / args.grad_accum
                scaler.scale(loss * data.loss_weight).backward()  # the weight is 1 without --mix
            local_loss += loss.detach()
        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(params, args.grad_clip or math.inf)

        # All-reduce the loss, gradient norm and stop flag together, so each step has one GPU-to-CPU sync.
        local = data.named_losses(local_loss)  # "loss", and with --mix one more for each dataset
        local |= {"grad_norm": grad_norm, "stop": stop_signal.received}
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
            metrics |= throughput(batches, metrics["step_seconds"], pipeline, args.sp_size, cpu_group)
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
                log.write({"step": step} | validate(args, model, data, loss_fn, objective, cpu_group))
        if due(args.sample_every):
            with ema.eval_mode(), autocast(device, args.precision):
                if rank == 0:
                    preview(args, pipeline, prompts, metadata, data, log, step)
                dist.barrier(cpu_group)
        if saving or due(args.sample_every):
            log.report()

    log.close()
    stop_signal.raise_if_failed(step, args.steps)
    print0(log.summary(step, "sample", "--ckpt", args.out, f"--prompt={' '.join(prompts[0].split())}"))


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size with --grad-accum, --grad-checkpoint, or smaller clips"):
        main(parse_args())
        dist.destroy_process_group()
