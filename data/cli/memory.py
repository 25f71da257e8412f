"""What a dry run says of a Wan's GPU memory. The formula is fitted to the memory model in tests/bench."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from data.buckets import Bucket
from models.dit_config import DiTConfig
from models.presets.vae import WAN_KINDS
from models.runtime.config import Shape
from models.runtime.console import print0
from models.wan import Wan, WanConfig

ENCODERS_BYTES = 9.5e9  # UMT5 and the VAE, which stay on the device without a cache


def expected_gb(
    config: DiTConfig, args: Any, shape: Shape, batch_size: int, offload: bool, ranks: int = 1
) -> float:
    """The peak of a checkpointed step in bf16, with 10 % for fragmentation and 1 GB, or 3 with NCCL, beside it."""
    sizes, grid = config.model, config.grid
    assert isinstance(sizes, WanConfig)
    with torch.device("meta"):
        model = Wan(sizes)
    total = sum(parameter.numel() for parameter in model.parameters())
    matrices = [layer.weight for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
    in_blocks = sum(matrix.numel() for matrix in matrices)
    if rank := config.lora_rank:
        trained = rank * sum(sum(matrix.shape) for matrix in matrices)
        outside_blocks = 4 * (total - in_blocks) * (2 if config.expert else 1)
        frozen = outside_blocks + 2 * in_blocks / (sizes.depth if offload else 1)
    else:
        trained, frozen = total, 0
    # Bytes of a trained weight: 4 for it, 4 for its gradient, and 12 for AdamW's moments and the EMA.
    state = trained * (8 + 12 / ranks)
    if args.shard:  # the layers outside the blocks are whole, and some blocks are in transit
        shards = min(args.shard_size or ranks, ranks)
        state = 20 * trained / shards + 8 * (total - in_blocks) + 16 * in_blocks / sizes.depth
        frozen = frozen if offload else frozen / shards

    frames, height, width = shape
    tokens = batch_size * math.ceil(frames / grid.frames) * height * width / grid.side**2 / args.sp_size
    keeps_attention = replace(args, offload=False).keeps_attention(args.shard)
    kept = 0 if offload else 1 + keeps_attention  # tensors of each block
    block_inputs = 2 * kept * sizes.depth * sizes.hidden_size
    one_block = (46 if sizes.frame_timesteps else 38) * sizes.hidden_size + 3 * sizes.ffn_dim
    tensors = frozen + state + tokens * (block_inputs + one_block) + (0 if args.cache else ENCODERS_BYTES)
    return 1.1 * tensors / 1e9 + (3 if ranks > 1 else 1)


def describe_wan(
    config: DiTConfig, args: Any, buckets: list[Bucket], device: torch.device, ranks: int
) -> None:
    if config.kind != "wan" or config.vae.kind not in WAN_KINDS:
        return
    batches = [
        ((each.frames, *size), each.batch_size) for each in buckets if each.keep for _, size in each.sizes
    ]
    largest = max(batches, key=lambda batch: math.prod(batch[0]) * batch[1])
    plain, offloaded = (expected_gb(config, args, *largest, offload, ranks) for offload in (False, True))
    # Taking a card's GiB as GB leaves a margin.
    card = torch.cuda.mem_get_info(device)[1] / 2**30 if device.type == "cuda" else 24
    verdict = "does not need --offload" if plain <= card else "needs --offload"
    if offloaded > card:
        verdict = f"needs --offload, and also {'' if args.cache else '--cache or '}smaller clips"
    print0(
        f"a checkpointed step in bf16 is expected to take {plain:.0f} GB of GPU memory, or {offloaded:.0f} with "
        f"--offload: a card of {card:.0f} GB {verdict}"
    )
