"""Pieces that several networks share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.compat import keep_old_names

T = TypeVar("T")
MIN_CHECKPOINT_NUMEL = 1 << 20  # values; a smaller tensor takes too little memory to repay the time


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0) -> Tensor:
    """Fused attention over (batch, tokens, heads, d). `mask` (batch, keys) is true on the keys to attend to."""
    # Temporal attention has a batch of B * S. Ascend's kernel takes 2,048, and a CUDA grid axis 65,535.
    limit = 2048 if q.device.type == "npu" else 65535
    if len(q) > limit:
        parts = [slice(start, start + limit) for start in range(0, len(q), limit)]
        return torch.cat(
            [attention(q[p], k[p], v[p], None if mask is None else mask[p], dropout) for p in parts]
        )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else mask[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout).transpose(1, 2)


def sinusoidal_embedding(values: Tensor, width: int, sine_first: bool = False) -> Tensor:
    """(...) -> (..., width): cos(v f) and sin(v f) with f_k = 10000^(-k / (width / 2)), in float32."""
    half = width // 2
    angles = values.float()[..., None] * 10000 ** (-torch.arange(half, device=values.device) / half)
    return torch.cat([angles.sin(), angles.cos()] if sine_first else [angles.cos(), angles.sin()], dim=-1)


class ScalarEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        return self.mlp(sinusoidal_embedding(values, 256))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """LayerNorm without weights, then a scale and shift that come from the condition."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def maybe_checkpoint(function: Callable[..., T], *inputs: Any) -> T:
    """Call a cheap function, and keep only its inputs for the backward pass, which runs it again.

    That second run stops at the last tensor that the gradient needs, so a linear layer at the end is not repeated.
    """
    if (
        not torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or inputs[0].numel() < MIN_CHECKPOINT_NUMEL
    ):
        return function(*inputs)  # the compiler makes this choice itself
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def enable_grad_checkpointing(block: nn.Module) -> None:
    """Activation checkpointing: from now on the block keeps only its inputs, and runs again in the backward pass."""
    dropout = any(getattr(module, "p", 0) or getattr(module, "dropout", 0) for module in block.modules())
    options = {"use_reentrant": False, "preserve_rng_state": dropout}
    block.forward = functools.partial(checkpoint, block.forward, **options)  # type: ignore[arg-type]


def compile_for_fixed_sizes(block: nn.Module) -> None:
    """A convolutional network's blocks share their code, but not their widths and sizes, so each gets its own graph.

    Left alone, torch would stop at 8 graphs, and try symbolic sizes, on which its code generator fails for the UNet.
    """
    torch._dynamo.config.recompile_limit = 256
    block.compile(dynamic=False)


keep_old_names(__name__)  # release 0.1's names still import from here
