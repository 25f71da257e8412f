"""Gradient checkpointing that does not run a long attention twice.

On long sequences, attention is most of a block's time, and its output is no larger than the block's input. So the
forward pass keeps what the fused kernel returns, and the recomputation takes that in place of running it.
"""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

MIN_KEYS = 1024  # a shorter attention, such as that to a caption, is cheap to run again
Context = AbstractContextManager[Any]
_keeper: ContextVar[Context] = ContextVar("keeper", default=nullcontext())  # noqa: B039


def is_long_attention(op: Any, args: Any) -> bool:
    """Flash, cuDNN's, the memory-efficient and the CPU's kernels all take (batch, heads, tokens, d) first."""
    return op.__name__.startswith("_scaled_dot_product_") and args[1].shape[2] >= MIN_KEYS


class Keeper(TorchDispatchMode):
    """Works below autograd, which so records the same graph. `kept` is shared by the two passes of one block."""

    def __init__(self, kept: deque[Any], replays: bool, on_host: bool) -> None:
        super().__init__()
        self.kept = kept
        self.replays = replays
        self.on_host = on_host

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_long_attention(op, args):
            return op(*args, **kwargs or {})
        if self.replays and self.kept:  # a second backward pass finds nothing, and computes it again
            output, *rest = self.kept.popleft()
            return output.to(args[0].device), *rest
        results = op(*args, **kwargs or {})
        if not self.replays:  # the rest is small, such as the softmax's sums
            output, *rest = (each.detach() if isinstance(each, Tensor) else each for each in results)
            self.kept.append([output.cpu() if self.on_host else output, *rest])
        return results


@dataclass
class Using:
    """Lets `attention` find a keeper. Unlike a generator's context, it can be entered for each backward pass."""

    keeper: Keeper

    def __enter__(self) -> None:
        self.token = _keeper.set(self.keeper)

    def __exit__(self, *_: object) -> None:
        _keeper.reset(self.token)


def keeping() -> Context:
    """Wraps the call of attention alone, because a dispatch mode runs Python for every operator within it."""
    return nullcontext() if torch.compiler.is_compiling() else _keeper.get()


def spends_memory() -> bool:
    """Whether this block keeps its attention on the device, and so would rather not run anything a third time."""
    keeper = _keeper.get()
    return isinstance(keeper, Keeper) and not keeper.on_host


def eager_contexts(on_host: bool = False) -> tuple[Context, Context]:
    """`checkpoint`'s `context_fn`: the contexts of a block's forward pass and of its recomputation."""
    kept: deque[Any] = deque()
    return Using(Keeper(kept, False, on_host)), Using(Keeper(kept, True, on_host))


def compiled_contexts() -> tuple[Context, Context]:
    """The same for the compiler, which reads torch's own policies."""

    def policy(_: Any, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
        if is_long_attention(op, args):
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
