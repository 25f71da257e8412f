"""What several networks share: attention, norms, embeddings, adaLN, gradient checkpointing, compiling."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.kept_attention import compiled_contexts, eager_contexts, keeping, spends_memory

T = TypeVar("T")
MIN_CHECKPOINT_NUMEL = 1 << 20  # recomputing a smaller tensor saves too little memory to repay the time
# Flash attention's backward pass rounds each sequence up to 128 tokens, in a float32 workspace. For the
# millions of short sequences of temporal attention, that would be tens of gigabytes.
MAX_UNFUSED_TOKENS = 32
MAX_FUSED_BATCH = 65535  # the limit of a CUDA grid axis


def autocast_device(x: Tensor) -> str:
    """The device type whose autocast applies to x. The meta device, used for counting, has none of its own."""
    return "cpu" if x.is_meta else x.device.type


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0) -> Tensor:
    """Attention on (batch, tokens, heads, d). `mask` (batch, keys) is true on keys to attend to, or a bias."""
    num_queries, num_keys = q.shape[1], k.shape[1]
    if num_keys == 1 and not dropout:  # as in a still's temporal attention
        return v + 0 * (q + k)  # DDP needs a gradient for every parameter, even one of zero
    if max(num_queries, num_keys) <= MAX_UNFUSED_TOKENS and mask is None and q.device.type != "cpu":
        scores = torch.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
        return torch.einsum("bhqk,bkhd->bqhd", F.dropout(scores.softmax(-1), dropout), v)
    if len(q) > MAX_FUSED_BATCH:  # temporal attention has a batch of B S
        outputs = []
        for start in range(0, len(q), MAX_FUSED_BATCH):
            rows = slice(start, start + MAX_FUSED_BATCH)
            rows_mask = None if mask is None else mask[rows]
            outputs.append(attention(q[rows], k[rows], v[rows], rows_mask, dropout))
        return torch.cat(outputs)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if mask is not None:
        mask = mask[:, None, None]
        if q.device.type == "npu":  # Ascend's kernel does not broadcast a mask over the queries
            mask = mask.expand(-1, -1, num_queries, -1)
    with contextlib.nullcontext() if dropout else keeping():  # a replay would skip its draws
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout).transpose(1, 2)


def sinusoidal_embedding(values: Tensor, width: int, sine_first: bool = False) -> Tensor:
    """Embed each value v as [cos(v f), sin(v f)] in float32, where f_k = 10000^(-k / (width / 2))."""
    half = width // 2
    frequencies = 10000 ** (-torch.arange(half, device=values.device) / half)
    angles = values.float()[..., None] * frequencies  # (..., width / 2)
    return torch.cat([angles.sin(), angles.cos()] if sine_first else [angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """RoPE: turn channels 2k and 2k + 1 by the angles whose cosines and sines are `rotation` (2, ..., d / 2)."""
    cos, sin = rotation.to(x.dtype)
    cosines = torch.stack([cos, cos], dim=-1).flatten(-2)
    sines = torch.stack([-sin, sin], dim=-1).flatten(-2)
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return torch.addcmul(x * cosines, swapped, sines)


class _RMSNorm(torch.autograd.Function):
    """Autograd's own backward pass would move three times as many bytes, and keep a float32 copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / x.shape[-1] + 1e-6).rsqrt().to(x.dtype)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, weight, scale = ctx.saved_tensors
        normalized = x * scale
        product = gradient * normalized
        along_x = (product @ weight)[..., None] / x.shape[-1]  # which the norm removes from the gradient
        x_gradient = (gradient * weight).addcmul_(normalized, -along_x).mul_(scale)
        return x_gradient, product.flatten(0, -2).sum(0)


class RMSNorm(nn.RMSNorm):
    """Over the last axis, in x's dtype. Only the mean square is taken in float32."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        with torch.autocast(autocast_device(x), enabled=False):
            if torch.compiler.is_compiling() or (x.is_cuda and hasattr(torch, "_fused_rms_norm")):
                return F.rms_norm(x, weight.shape, weight, self.eps)  # one kernel in each direction
            return _RMSNorm.apply(x, weight)


class LayerNorm(nn.LayerNorm):
    """In x's dtype. CUDA's autocast would copy x to float32, though the kernel computes in float32 anyway."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        with torch.autocast(autocast_device(x), enabled=False):
            if x.is_cpu and x.dtype != torch.float32 and torch.is_grad_enabled():
                # The CPU's kernel sums these two gradients in x's dtype, which loses most of a long sum.
                return torch.addcmul(bias, F.layer_norm(x, weight.shape, eps=self.eps), weight)
            return F.layer_norm(x, weight.shape, weight, bias, self.eps)


def residual_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a residual stream that starts from x, a layer's output. In fp16, the sums could overflow."""
    return torch.float32 if x.dtype == torch.float16 else x.dtype


class ScalarEmbedder(nn.Module):
    """Embeds timesteps or frame rates: (...) -> (..., width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, values: Tensor) -> Tensor:
        return self.mlp(sinusoidal_embedding(values, 256))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive LayerNorm (adaLN): LayerNorm(x) (1 + scale) + shift. The norm has no weights of its own."""

    def norm_and_scale(x: Tensor) -> Tensor:
        with torch.autocast(autocast_device(x), enabled=False):  # as in LayerNorm
            return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)

    # Only the gradient of `scale` needs the norm's output.
    return maybe_checkpoint(norm_and_scale, x) if scale.requires_grad else norm_and_scale(x)


def maybe_checkpoint(function: Callable[..., T], *inputs: Any) -> T:
    """Call a cheap function. If its first input is large, recompute it in the backward pass to save memory.

    Recomputation stops at the last tensor that the gradient needs, so a final linear layer is not repeated.
    Under torch.compile this is a plain call, because the compiler chooses what to recompute.
    """
    eager_training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if eager_training and inputs[0].numel() >= MIN_CHECKPOINT_NUMEL and not spends_memory():
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return function(*inputs)


def enable_grad_checkpointing(block: nn.Module) -> None:
    """Activation checkpointing: the block keeps only its inputs, and runs again in the backward pass."""
    has_dropout = any(getattr(layer, "p", 0) or getattr(layer, "dropout", 0) for layer in block.modules())

    # torch.compile needs a Python frame here. It would skip a functools.partial, and compile nothing.
    def forward(self: nn.Module, *inputs: Any, **options: Any) -> Any:
        options |= dict(use_reentrant=False, preserve_rng_state=has_dropout)
        if getattr(self, "keeps_attention", False):
            is_compiling = torch.compiler.is_compiling()
            options["context_fn"] = compiled_contexts if is_compiling else eager_contexts
        return checkpoint(type(self).forward, self, *inputs, **options)

    block.forward = types.MethodType(forward, block)


@contextlib.contextmanager
def reuse_outputs(layers: list[nn.Module]) -> Iterator[None]:
    """For sampling: a layer that gets the very same tensors as last time returns its last output."""

    def remembering(plain: Callable[..., T]) -> Callable[..., T]:
        cached = functools.lru_cache(maxsize=1)(plain)  # tensors hash by identity

        def forward(*inputs: Any, **options: Any) -> T:
            function = plain if torch.compiler.is_compiling() else cached
            return function(*inputs, **options)

        return forward

    for layer in layers:
        layer.forward = remembering(layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def compile_block(block: nn.Module, dynamic: bool | None = None) -> None:
    """Compile only `forward`, so that the state dict keeps its keys. Blocks of one shape share a graph."""
    # By default torch runs eagerly after 8 graphs. Even with dynamic shapes, a size of 1 needs its own.
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.optimize_ddp = False  # DDP already overlaps its all-reduce with other blocks
    block.forward = torch.compile(block.forward, dynamic=dynamic)


def tune_blocks(
    blocks: list[nn.Module],
    grad_checkpoint: bool,
    compile: bool,
    dynamic: bool | None,
    keep_attention: bool = False,
) -> None:
    """--grad-checkpoint and --compile. `dynamic` lets inputs of many shapes share a graph."""
    for block in blocks:
        vars(block)["keeps_attention"] = keep_attention  # which --offload's checkpointing reads too
        if grad_checkpoint:
            enable_grad_checkpointing(block)
        if compile:
            compile_block(block, dynamic)


def describe_parameters(model: nn.Module) -> str:
    total = sum(param.numel() for param in model.parameters())
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    return f"{total:,} parameters, {trained:,} trained"
