"""From a trainer's flags to this rank's data: --data, --buckets, --mix and --cache. Every rank calls these."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from data.buckets import read_buckets, single_size_buckets, snap_buckets
from data.cache import Cache, CachedTextEncoder, check_cache, fill_cache
from data.cli.run import Run
from data.clips import Source
from data.loader import DataShard
from data.mix import read_mix
from data.plan import describe_captions, shard_data
from data.scan import scan
from models.dit_config import DiTConfig
from models.frame_masks import parse_mask_ratios
from models.frames_to_video import FramesToVideo
from models.next_frame import FROM_FIRST_FRAME
from models.runtime.console import print0, require
from models.runtime.distributed import autocast, freeze
from models.runtime.weights import fingerprint
from models.text_to_video import TextToVideo


def open_clips(source: Source, args: Any, run: Run, dp_rank: int, dp_size: int) -> DataShard:
    """The ranks scan the files, and each of the `dp_size` data-parallel ranks gets its shard."""
    source = replace(source, hold_out_small=args.hold_out_small)
    if source.path and source.stride.fps:
        print0(f"clips are read at {source.stride.fps:g} frames a second")
    return shard_data(
        lambda pool: scan([source], args.val_data, run.index, thorough=args.dry_run, pool=pool)[0],
        dp_rank,
        dp_size,
        args.grad_accum,
        args.seed,
        run.group,
    )


def open_captioned_clips(args: Any, config: DiTConfig, run: Run, dp_rank: int, dp_size: int) -> DataShard:
    """`open_clips` with --buckets and --mix, at shapes that this model takes."""
    typed = run.launch.typed
    if config.actions or run.checkpoint:
        message = "--use-actions cannot be turned off for trained weights, and only a new run with --init turns it on"
        require(args.use_actions == bool(config.actions), message)
    if config.kind == "next_frame":
        require(
            parse_mask_ratios(args.masks) == {"image_head": 1}, f"{FROM_FIRST_FRAME}: leave out --masks"
        )
    buckets = single_size_buckets(args.size, args.frames, args.batch_size, turns=args.both_orientations)
    if args.buckets:
        if typed.keys() & {"size", "frames", "batch_size"}:
            message = f"the run's --buckets {args.buckets} has its own batch sizes: edit it, or give --buckets none"
            require("buckets" in typed, message)
            print0("--buckets is given, so --size, --frames and --batch-size do not shape batches")
        buckets = read_buckets(args.buckets)
    source = args.source(snap_buckets(buckets, config.grid))
    source = replace(source, cached=bool(args.cache), by_window=args.by_window, actions=args.use_actions)

    if args.mix:
        source = replace(source, hold_out_small=args.hold_out_small)
        mix = read_mix(args.mix, source, config.grid, may_import="mix" in typed)
        print0(mix.table(dp_size, args.sp_size))
        data = mix.open(
            dp_rank, dp_size, args.grad_accum, args.seed, args.val_data, run.index, args.dry_run, run.group
        )
    else:
        data = open_clips(source, args, run, dp_rank, dp_size)
    if dist.get_rank() == 0 and (remark := describe_captions(data.train_sets, config.text_encoder())):
        print0(remark)
    if args.cache:
        check_cache(data, args.cache)
    return data


def with_cache(
    data: DataShard, pipe: TextToVideo | FramesToVideo, args: Any, run: Run, prompts: Sequence[str] = ()
) -> DataShard:
    """Encode all the data and the previews' prompts now, before the network takes up the device."""
    encoder = pipe.text_encoder if isinstance(pipe, TextToVideo) else None
    text_key = encoder.cache_key() if encoder else None
    images = isinstance(pipe, TextToVideo) and pipe.config.takes_image
    vae_key = fingerprint(pipe.vae.state_dict())
    cache = Cache(args.cache, args.cache_windows, vae_key, text_key, run.precision, images)
    freeze(pipe.vae, pipe.vae.working_precision(run.precision), run.device)
    with autocast(run.device, run.precision):
        sp_size = args.sp_size if encoder else 1
        data = fill_cache(data, cache, pipe.vae, encoder, args.workers, sp_size, run.group)
    pipe.vae.cpu()
    if isinstance(pipe, TextToVideo):
        pipe.text_encoder = CachedTextEncoder(pipe.text_encoder, cache, run.device)
        if args.sample_every and dist.get_rank() == 0:
            with autocast(run.device, run.precision):
                cache_prompts(pipe, prompts, loop_syntax=bool(args.prompts))
    return data


@torch.no_grad()
def cache_prompts(pipe: TextToVideo, prompts: Sequence[str], loop_syntax: bool) -> None:
    """Give the cached text encoder every text that `pipe.previews` will ask of it."""
    sampling = replace(pipe.config.sampling, loop_syntax=loop_syntax)
    negative = [] if sampling.negative_prompt is None else [sampling.negative_prompt]
    pipe.text_encoder([sampling.caption(prompt, 0) for prompt in prompts] + negative)
