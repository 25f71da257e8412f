"""Sequence parallelism: differentiable all-to-all and all-gather among n ranks that shard the tokens.

In STDiT, spatial attention needs every position of a frame, and temporal attention every frame of a
position. So a rank holds 1/n of a batch's frames, then 1/n of its positions. In Wan, a rank holds 1/n of
the tokens, and for attention all tokens of 1/n of the heads (Ulysses). No count need be divisible by n: only
the sharded axis is padded, and attention never runs along it. `group=None` means a single rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


@dataclass(frozen=True)
class FakeProcessGroup:
    """A group with real shapes but no communication, so a rank that runs out of memory blocks no other."""

    ranks: int  # the size of the group
    own: int  # this process's rank in it

    def size(self) -> int:
        return self.ranks

    def rank(self) -> int:
        return self.own


Group = dist.ProcessGroup | FakeProcessGroup


class AllToAll(torch.autograd.Function):
    """Sends chunk i of the first axis to rank i. This is its own inverse, and so its own backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        x = x.contiguous()  # gloo silently scrambles an output that is not contiguous
        if isinstance(group, FakeProcessGroup):
            return x.clone()
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return AllToAll.apply(gradient, ctx.group), None


class AllGather(torch.autograd.Function):
    """Joins the shards along the second axis. Every rank gets the full tensor and computes the same loss.

    Each rank then backpropagates through its own shard only. DDP averages these gradients where they should
    be summed, so the backward pass multiplies them by n.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        shards = [x.contiguous().clone() for _ in range(group.size())]
        if not isinstance(group, FakeProcessGroup):
            dist.all_gather(shards, x.contiguous(), group=group)
        return torch.cat(shards, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        local_gradient = gradient.chunk(ctx.group.size(), dim=1)[ctx.group.rank()]
        return local_gradient * ctx.group.size(), None


def pad_to_multiple(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    later_axes = x.dim() - 1 - dim  # F.pad lists the axes from last to first
    return F.pad(x, (0, 0) * later_axes + (0, missing)) if missing else x


def split_sequence(x: Tensor, group: Group | None) -> Tensor:
    """(B, T, ...) -> this rank's shard (B, T / n, ...). It is a copy, so the full tensor can be freed."""
    if group is None:
        return x
    shards = pad_to_multiple(x, 1, group.size()).chunk(group.size(), dim=1)
    return shards[group.rank()].clone()


def all_to_all_transpose(x: Tensor, length: int, group: Group | None) -> Tensor:
    """(B, T / n, S, D) -> (B, S / n, T, D) with `length` = T, or the reverse with `length` = S."""
    if group is None:
        return x.transpose(1, 2).contiguous()
    x = pad_to_multiple(x, 2, group.size())
    x = rearrange(x, "b t (rank s) d -> rank b s t d", rank=group.size())
    x = rearrange(AllToAll.apply(x, group), "rank b s t d -> b s (rank t) d")
    return x[:, :, :length].contiguous()


def gather_sequence(x: Tensor, length: int, group: Group | None) -> Tensor:
    """All-gather (B, T / n, ...) -> (B, T, ...), where `length` is T before padding."""
    return x if group is None else AllGather.apply(x, group)[:, :length]


def all_reduce_sum(x: Tensor, group: Group) -> Tensor:
    """Sum x over the ranks in place. This gathers if each rank has filled its own part of a zero tensor."""
    if not isinstance(group, FakeProcessGroup):
        dist.all_reduce(x, group=group)
    return x
