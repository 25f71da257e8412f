"""Find a batch size for each bucket, so that all steps take the same time and no rank waits for another.

    python bench_buckets.py buckets.json -o found.json --step-time 0.2                     on a CPU
    torchrun --nproc_per_node 8 bench_buckets.py buckets.json -o found.json --preset xl

Run it on the devices that you will train on, with the same model and device flags, and then run
`train_dit.py --buckets found.json`. It times train_dit.py's step on made-up batches, so it needs no data.
Running the same command again continues an interrupted search.
"""

import contextlib
import gc
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from data.cli import flags, originals
from data.cli.bucket_search import (
    Entry,
    Trial,
    add_trial,
    best_throughput_size,
    check_replaceable,
    choose_base,
    idle_fraction,
    memory_margin,
    nearest_time_size,
    read_entries,
    read_trials,
    search_batch_sizes,
    write_entries,
)
from data.cli.parser import Parser, flag, merge_flags, setting
from data.loader import Batch
from data.sampler import BatchSpec
from models.dit_config import DiTConfig
from models.forks import import_network
from models.frame_masks import parse_mask_ratios, sample_frame_masks
from models.layers import describe_parameters, tune_blocks
from models.presets.dit import choose_preset, read_dit
from models.runtime import distributed
from models.runtime.config import Amount, Count, Layer, Positive, Shape, number, plain
from models.runtime.console import InputError, is_out_of_memory, pluralize, print0, require, short_errors
from models.runtime.ema import EMA
from models.runtime.muon import MuonAdamW, parameter_groups
from models.runtime.rng import BatchRNG
from models.sequence_parallel import FakeProcessGroup
from models.text_to_video import TextToVideo
from models.vae.base import check_size


# fmt: off
@dataclass(frozen=True)
class Args(flags.TextToVideoArgs, flags.StepArgs):
    """the search; give the other flags as you will give them to train_dit.py"""

    output: Path = flag(Path("found-buckets.json"), "bucket file to write or replace, as .json or .py", "-o")
    step_time: Amount | None = flag(
        None, "seconds that a step should take (default: the time of the base bucket at its best throughput)",
        "--base-step-time")
    base_resolution: str | None = flag(
        None, "resolution of the base bucket (default: 240p if it has 128 frames, else the largest bucket's)")
    base_frames: flags.Length | None = flag(
        None, "frames of the base bucket (default: 128 if 240p has them, else the largest bucket's)")
    batch_size_start: Positive = flag(1, "smallest batch size to try, unless it does not fit or the file has a range")
    batch_size_end: Positive = flag(256, "try only batch sizes below this one, unless the file gives a range")
    batch_size_step: Positive | None = flag(None, "Open-Sora's search stride; bisection reaches every size without it")
    guesses: bool = flag(False, "read the entries as Open-Sora 1.2's [guess, spread], even if no guess is above 1")
    warmup_steps: Count = flag(1, "untimed steps at the start of each trial")
    active_steps: Positive = flag(3, "timed steps in a trial; their median counts")
    memory_margin: Annotated[float, number(float, 0, 0.9)] = flag(0.1, "fraction of the device's memory to leave free")
    caption_tokens: Positive | None = flag(None, "tokens in a typical caption (default: 120 for T5, 8 for words)")
    data: str | None = flag(
        None, "a dataset, which is not read; as in Open-Sora, --data-path makes xl the default --preset", "--data-path")
    network: str | None = flag(None, "a fork's network class, as mine:Mine or path/mine.py:Mine; it is imported")
    cache: str | None = flag(None, "time steps without the encoders, as with a cache; nothing is written", bare="yes")
    previews: Positive = setting(8)  # so that train_dit.py's --set can be given whole
# fmt: on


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


def made_up_batch(shape: Shape, batch_size: int, tokens: int, pipe: TextToVideo, args: Args) -> Batch:
    spec = BatchSpec([0] * batch_size, shape, args.seed, step=1, positions=range(batch_size), place=(0, 0))
    batch: Batch = {
        "spec": spec,
        "fps": torch.full((batch_size,), 24.0),
        "text": ["the " * tokens] * batch_size,
    }
    if actions := pipe.config.actions:
        batch["frames"] = torch.arange(shape[0]).expand(batch_size, -1)
        batch["actions"] = torch.zeros(batch_size, shape[0] - 1, len(actions.mean)).numpy()
    if not args.cache:
        return batch | {"video": torch.randint(256, (batch_size, 3, *shape), dtype=torch.uint8)}
    moments = torch.randn(batch_size, *pipe.vae.moments_shape(*shape))
    return batch | {
        "moments": moments,
        "image_moments": moments,
        "features": [torch.randn(tokens, pipe.text_encoder.width)] * batch_size,
    }


def search_buckets(
    args: Args, source: Path, entries: list[Entry], base: Entry, trial: Callable[[Shape, int], Trial | None]
) -> list[tuple[Entry, int | None, dict[int, Trial]]]:
    """Set each entry's batch size. Returns each searched entry, its batch size before, and its trials."""
    target_seconds = args.step_time or math.inf
    results = []
    # The base bucket comes first. Without --step-time, its best throughput sets the time for the others.
    for entry in sorted(entries, key=lambda entry: entry is not base):
        if not entry.sizes:
            continue
        print0(f"{entry.resolution}, {pluralize(entry.frames, 'frame')}")
        trials = search_batch_sizes(partial(trial, entry.shape), *entry.sizes, target_seconds)
        results.append((entry, entry.batch_size, trials))
        if not trials:
            entry.batch_size = None
        elif target_seconds == math.inf:
            entry.batch_size = best_throughput_size(trials)
            target_seconds = trials[entry.batch_size].seconds
        else:
            entry.batch_size = nearest_time_size(trials, target_seconds)
        if dist.get_rank() == 0:
            write_entries(args.output, entries, source)
    return results


def print_results(results: list[tuple[Entry, int | None, dict[int, Trial]]], output: Path) -> None:
    """A row for each bucket, and the share of time that ranks wait for each other, before and after."""
    print0(f"{'resolution':>10} {'frames':>6} {'batch':>6} {'seconds':>8} {'samples/s':>10} {'peak GB':>8}")
    seconds_before, seconds_after = [], []
    for entry, old_size, trials in results:
        bucket = f"{entry.resolution:>10} {entry.frames:>6}"
        if not (size := entry.batch_size):
            print0(f"{bucket}    does not fit even at batch 1, and is turned off")
            continue
        seconds, peak_bytes = trials[size]
        print0(f"{bucket} {size:>6} {seconds:>8.3f} {size / seconds:>10.2f} {peak_bytes / 1e9:>8.2f}")
        # The old batch size may not have been tried, so its time is scaled from the nearest one that was.
        nearest = min(trials, key=lambda tried: abs(tried - (old_size or 0)))
        seconds_before.append(trials[nearest].seconds * (old_size or nearest) / nearest)
        seconds_after.append(seconds)
    if not seconds_after:
        raise InputError(
            "no bucket fits. Try --offload, --grad-checkpoint, --sp-size, --cache, or smaller buckets"
        )
    before, after = idle_fraction(seconds_before), idle_fraction(seconds_after)
    print0(f"idle share: about {before:.0%} before, {after:.0%} after. Wrote {output}")


def main(original: Layer, typed: Layer) -> None:
    """`original` holds the flags that an Open-Sora config gives."""
    given = merge_flags(Args, original, typed)
    source = given.pop("buckets")
    args = Args.of(given)
    is_new_file = args.output.resolve() != source.resolve() and not args.output.is_dir()
    message = f"-o {args.output} must be a file in a folder that exists, and not the one that is read"
    require(is_new_file and args.output.parent.is_dir(), message)
    check_replaceable(args.output)

    # Device and process groups. Plain `python` is a world of one rank, so there is one code path.
    device = distributed.choose_device(args.device)
    precision = args.precision or distributed.default_precision(device)
    distributed.tune_backends(tf32=True, cudnn_benchmark=False)
    timeout = timedelta(minutes=args.timeout)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=timeout, **distributed.rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # for long waits on rank 0
    require(world_size % args.sp_size == 0, f"--sp-size must divide the number of ranks, {world_size}")
    sp_group = None  # sequence parallelism: consecutive ranks split the tokens of one batch among them
    fake_sp_group = None  # gives the same shapes, but never communicates
    if args.sp_size > 1:
        sp_group, _ = dist.new_subgroups(args.sp_size, timeout=timeout)
        fake_sp_group = FakeProcessGroup(args.sp_size, rank % args.sp_size)

    # The buckets, the weights to start from, and the preset, of whose flags only those of the step matter.
    entries = read_entries(source, args.batch_size_start, args.batch_size_end, args.guesses)
    base = choose_base(entries, args.base_resolution, args.base_frames)
    with distributed.rank_zero_first(cpu_group):
        start = read_dit(args.init, expert=args.expert, base=args.base) if args.init else None
    preset = choose_preset(args.preset, start, bool(args.lora_rank), args.default_preset(own_data=True))
    step_flags = preset["flags"].keys() & {"preset", "masks", "grad_checkpoint", "frozen", "muon", "adam"}
    args = Args.of(merge_flags(Args, {name: preset["flags"][name] for name in step_flags}, given))
    network = import_network(args.network)
    config = DiTConfig.merged(preset["config"], start, args.config_layer(), args.set, network)

    # The pipeline. A patch or pixel autoencoder is fitted to noise, for only its shapes matter.
    pipe = TextToVideo.build(
        config, start, network, precision, seed=args.seed, cpu_group=cpu_group,
        videos=[torch.randn(1, 3, 2, 32, 32)], side=min(min(entry.shape[1:]) for entry in entries),
    )  # fmt: skip
    del start
    for entry in entries:
        check_size(entry.shape[1:], pipe.vae.stride, exact=False)
        if entry.sizes:  # a bucket that is turned off may have any length
            pipe.vae.latent_frames(entry.frames)  # refuses a length that this autoencoder cannot take
    model = pipe.model
    pipe.group = sp_group
    pipe.freeze_submodules(args.frozen)
    grad_checkpoint = args.grad_checkpoint and not args.offload  # --offload checkpoints the blocks itself
    keep = args.keeps_attention()
    tune_blocks(model.blocks(), grad_checkpoint, args.compile, dynamic=True, keep_attention=keep)
    print0(f"preset {args.preset}: {describe_parameters(model)}, on {device.type} in {precision}")
    pipe.to(device, precision, encoders=not args.cache, offload=args.offload)
    max_tokens = pipe.text_encoder.max_length
    typical_tokens = 8 if pipe.config.text.source == "words" else 120
    caption_tokens = min(args.caption_tokens or typical_tokens, max_tokens)

    # DDP averages gradients over all ranks. ZeRO shards the AdamW moments, and the EMA is sharded with them.
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = ZeroRedundancyOptimizer(
        parameter_groups(model, args.muon), MuonAdamW, lr=0.0, betas=args.adam.betas, eps=args.adam.eps,
        parameters_as_bucket_view=True, fused=None if device.type == "npu" else True,
    )  # fmt: skip
    dist.barrier(cpu_group)  # ranks finish loading at different times, and DDP has the short timeout
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    ddp.broadcast_buffers = False  # they are constant, and ranks would wait for each other in every pass
    ema = EMA(model, optimizer.optim, 0.99)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def time_step(batch: Batch) -> float:
        """The seconds of one whole step of train_dit.py, on all ranks."""
        dist.barrier(cpu_group)
        step_start = time.perf_counter()
        for index in range(args.grad_accum):
            with contextlib.nullcontext() if index == args.grad_accum - 1 else ddp.no_sync():
                with distributed.autocast(device, precision):
                    loss = compute_loss(ddp, batch, pipe, args).mean() / args.grad_accum
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        local = {"loss": loss.detach(), "grad_norm": nn.utils.clip_grad_norm_(params, 1.0)}
        if math.isfinite(distributed.all_reduce_mean(local, device)["grad_norm"]):
            optimizer.step()
            ema.update(1)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # so that `fits` too puts its gradients into DDP's buckets
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - step_start

    def fits(shape: Shape, batch_size: int) -> bool:
        """Try the longest captions. Nothing communicates here, so a rank that fails leaves none waiting."""
        try:
            with memory_margin(device, args.memory_margin):
                batch = made_up_batch(shape, batch_size, max_tokens, pipe, args)
                with distributed.autocast(device, precision):
                    loss = compute_loss(model, batch, replace(pipe, group=fake_sp_group), args).mean()
                loss.backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def measure(shape: Shape, batch_size: int) -> Trial | None:
        """The step time and peak memory of the worst rank, or None if any rank runs out of memory."""
        local_fits = fits(shape, batch_size)
        gc.collect()  # a failed pass leaves its activations in reference cycles
        optimizer.zero_grad(set_to_none=False)
        if not all(distributed.all_gather_dict(rank, local_fits, cpu_group).values()):
            return None
        batch = made_up_batch(shape, batch_size, caption_tokens, pipe, args)
        distributed.peak_memory_bytes(device)  # resets the peak
        times = [time_step(batch) for _ in range(args.warmup_steps + args.active_steps)]
        local = Trial(statistics.median(times[args.warmup_steps :]), distributed.peak_memory_bytes(device))
        seconds, peaks = zip(*distributed.all_gather_dict(rank, local, cpu_group).values(), strict=True)
        return Trial(max(seconds), max(peaks))

    # Two small steps allocate AdamW's moments and DDP's final buckets, which every trial must have room for.
    for _ in range(2):
        time_step(made_up_batch((1, pipe.vae.stride, pipe.vae.stride), 1, caption_tokens, pipe, args))
        optimizer.step()  # on zero gradients, in case fp16's loss scale made the step skip it

    # Each trial is written to a journal, from which an interrupted search continues.
    journal = args.output.with_name(args.output.name + ".trials")
    conditions = json.dumps([plain(args), str(source), device.type, precision, world_size])
    trials = distributed.on_rank_zero(lambda: read_trials(journal, conditions), cpu_group)

    def trial(shape: Shape, batch_size: int) -> Trial | None:
        if (shape, batch_size) not in trials:
            result = trials[shape, batch_size] = measure(shape, batch_size)
            print0(f"  batch {batch_size}: " + (f"{result.seconds:.3f} s" if result else "out of memory"))
            if rank == 0:
                add_trial(journal, conditions, shape, batch_size, result)
        return trials[shape, batch_size]

    results = search_buckets(args, source, entries, base, trial)
    if rank == 0:
        journal.unlink(missing_ok=True)
    print_results(results, args.output)


if __name__ == "__main__":
    with short_errors(
        "Raise --memory-margin or, if no trial had begun, try --offload, --cache or a smaller --preset"
    ):
        main(*originals.open_sora_search(Parser(__doc__, Args)))
        dist.destroy_process_group()
