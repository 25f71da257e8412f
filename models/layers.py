"""What several networks share: attention, timestep embeddings, adaLN, gradient checkpointing, compiling."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.compat import keep_old_names

T = TypeVar("T")
MIN_CHECKPOINT_NUMEL = 1 << 20  # recomputing a smaller tensor saves too little memory to repay the time


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0) -> Tensor:
    """Fused attention on (batch, tokens, heads, d). `mask` (batch, keys) is true on keys to attend to."""
    # Temporal attention has a batch of B S. The limit is 2,048 on Ascend and 65,535 on a CUDA grid axis.
    max_batch = 2048 if q.device.type == "npu" else 65535
    if len(q) > max_batch:
        outputs = []
        for start in range(0, len(q), max_batch):
            rows = slice(start, start + max_batch)
            rows_mask = None if mask is None else mask[rows]
            outputs.append(attention(q[rows], k[rows], v[rows], rows_mask, dropout))
        return torch.cat(outputs)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else mask[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout).transpose(1, 2)


def sinusoidal_embedding(values: Tensor, width: int, sine_first: bool = False) -> Tensor:
    """Embed each value v as [cos(v f), sin(v f)] in float32, where f_k = 10000^(-k / (width / 2))."""
    half = width // 2
    frequencies = 10000 ** (-torch.arange(half, device=values.device) / half)
    angles = values.float()[..., None] * frequencies  # (..., width / 2)
    return torch.cat([angles.sin(), angles.cos()] if sine_first else [angles.cos(), angles.sin()], dim=-1)


class ScalarEmbedder(nn.Module):
    """Embeds timesteps or frame rates: (...) -> (..., width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        return self.mlp(sinusoidal_embedding(values, 256))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive LayerNorm (adaLN): LayerNorm(x) (1 + scale) + shift. The norm has no weights of its own."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def maybe_checkpoint(function: Callable[..., T], *inputs: Any) -> T:
    """Call a cheap function. If its first input is large, recompute it in the backward pass to save memory.

    Recomputation stops at the last tensor that the gradient needs, so a final linear layer is not repeated.
    Under torch.compile this is a plain call, because the compiler chooses what to recompute.
    """
    eager_training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if eager_training and inputs[0].numel() >= MIN_CHECKPOINT_NUMEL:
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return function(*inputs)


def enable_grad_checkpointing(block: nn.Module) -> None:
    """Activation checkpointing: the block keeps only its inputs, and runs again in the backward pass."""
    has_dropout = any(getattr(layer, "p", 0) or getattr(layer, "dropout", 0) for layer in block.modules())
    options = {"use_reentrant": False, "preserve_rng_state": has_dropout}
    block.forward = functools.partial(checkpoint, block.forward, **options)  # type: ignore[arg-type]


def compile_for_fixed_sizes(block: nn.Module) -> None:
    """Compile a static graph for each block of a convolutional network: they share code but not shapes.

    By default torch stops at 8 graphs and tries dynamic shapes, which break its code generator on the UNet.
    """
    torch._dynamo.config.recompile_limit = 256
    block.compile(dynamic=False)


def describe_parameters(model: nn.Module) -> str:
    total = sum(param.numel() for param in model.parameters())
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    return f"{total:,} parameters, {trained:,} trained"


keep_old_names(__name__)  # release 0.1's names still import from here
