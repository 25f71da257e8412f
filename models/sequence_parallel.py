"""Sequence parallelism: what the n ranks of a group exchange while each holds a part of one batch's tokens.

Spatial blocks need whole frames and temporal blocks need whole positions, so a rank holds 1/n of the frames, then
1/n of the positions. Padding only ever lies along the axis that is split, where no attention looks.
Without a group, each function does what is left of it on one rank.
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
    """Stands in for a group, with the same shapes but no communication: a rank may run out of memory in it alone."""

    ranks: int
    own: int

    def size(self) -> int:
        return self.ranks

    def rank(self) -> int:
        return self.own


Group = dist.ProcessGroup | FakeProcessGroup


class AllToAll(torch.autograd.Function):
    """Part i of the first axis goes to rank i. The exchange is its own inverse, and so its own backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group, x = group, x.contiguous()  # gloo silently scrambles an output that is not contiguous
        if isinstance(group, FakeProcessGroup):
            return x.clone()
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return AllToAll.apply(gradient, ctx.group), None


class AllGather(torch.autograd.Function):
    """Every rank gets the whole, and computes the same loss from it.

    Each then finds the gradient of its own part only, and DDP averages those where they should be summed: hence n.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group, parts = group, [x.contiguous().clone() for _ in range(group.size())]
        if not isinstance(group, FakeProcessGroup):
            dist.all_gather(parts, x.contiguous(), group=group)
        return torch.cat(parts, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient.chunk(ctx.group.size(), dim=1)[ctx.group.rank()] * ctx.group.size(), None


def pad_to_multiple(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x


def split_sequence(x: Tensor, group: Group | None) -> Tensor:
    """(B, T, ...) -> this rank's (B, T / n, ...). A copy, so that the whole can be freed."""
    return (
        x
        if group is None
        else pad_to_multiple(x, 1, group.size()).chunk(group.size(), dim=1)[group.rank()].clone()
    )


def all_to_all_transpose(x: Tensor, length: int, group: Group | None) -> Tensor:
    """(B, G / n, N, D) -> (B, N / n, G, D), where G is `length`: from split frames to split positions, or back."""
    if group is None:
        return x.transpose(1, 2).contiguous()
    x = rearrange(pad_to_multiple(x, 2, group.size()), "b g (rank n) d -> rank b n g d", rank=group.size())
    return rearrange(AllToAll.apply(x, group), "rank b n g d -> b n (rank g) d")[:, :, :length].contiguous()


def gather_sequence(x: Tensor, length: int, group: Group | None) -> Tensor:
    """(B, T / n, ...) -> (B, T, ...), where T is `length`."""
    return x if group is None else AllGather.apply(x, group)[:, :length]


def all_reduce_sum(x: Tensor, group: Group) -> Tensor:
    """Each rank has filled its own places among zeros. Afterwards all have everything."""
    if not isinstance(group, FakeProcessGroup):
        dist.all_reduce(x, group=group)
    return x
