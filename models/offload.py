"""Frozen weights that stay in host memory as they are stored, and reach the device only when they are needed.

With --offload, one block's matrices are on the device at a time, and the blocks' inputs wait on the host for the
backward pass. Without it, Wan's blocks load once, and leave only for its encoders or its other expert.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint, noop_context_fn

from models import layers
from models.kept_attention import eager_contexts
from models.runtime.distributed import autocast_dtype, cast_frozen
from models.runtime.sharding import shard_network


@dataclass
class Matrix:
    """A layer's frozen weight. It is no parameter, so DDP, the optimiser and `.to` pass it by."""

    layer: Any
    stored: Tensor  # usually mapped from its file, which the ranks of a machine share
    scale: float | None
    narrowed: Tensor | None = None  # so that a float32 file is not converted and sent whole in every pass

    def load(self, device: torch.device, dtype: torch.dtype, stream: bool) -> None:
        if stream and self.narrowed is None and self.stored.itemsize > dtype.itemsize:
            self.narrowed = self.stored.to(dtype)
        source = self.stored if self.narrowed is None else self.narrowed
        weight = source.to(device).to(dtype)  # in this order, fp8 travels as fp8
        self.layer.weight = weight if self.scale is None else weight * self.scale

    def evict(self) -> None:
        self.layer.weight = None


class HostWeights:
    """Takes the frozen matrices out of a network's blocks. Each block then loads its own before it runs."""

    def __init__(
        self, model: Any, scales: dict[str, float], device: torch.device, dtype: torch.dtype, stream: bool
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.stream = stream
        self.loaded: list[nn.Module] = []
        self.matrices: dict[nn.Module, list[Matrix]] = {block: [] for block in model.blocks()}
        keys = {layer: f"{name}.weight" for name, layer in model.named_modules()}
        stored = {}
        for block, matrices in self.matrices.items():
            for layer in block.modules():
                weight = getattr(layer, "weight", None)
                if weight is not None and weight.dim() > 1 and not weight.requires_grad:
                    del layer.weight
                    matrices.append(Matrix(layer, weight.data, scales.get(keys[layer])))
                    stored[keys[layer]] = weight.data
            forward = self.loading(block, block.forward)
            block.forward = checkpointed_on_host(block, forward) if stream else forward

        def restore(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, __: object) -> None:
            state_dict.update({prefix + key: weight for key, weight in stored.items()})

        model.register_state_dict_post_hook(restore)

    def loading(self, block: nn.Module, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        # A block keeps its weights until another needs the room, as its backward pass may read them again.
        def load_and_run(*inputs: Any, **options: Any) -> Tensor:
            if block not in self.loaded:
                if self.stream:
                    self.evict()
                for matrix in self.matrices[block]:
                    matrix.load(self.device, self.dtype, self.stream)
                self.loaded.append(block)
            return forward(*inputs, **options)

        return load_and_run

    def evict(self) -> None:
        while self.loaded:
            for matrix in self.matrices[self.loaded.pop()]:
                matrix.evict()

    def release(self) -> None:
        """Give up all memory that can be filled again from the stored weights."""
        self.evict()
        for matrices in self.matrices.values():
            for matrix in matrices:
                matrix.narrowed = None


def checkpointed_on_host(block: nn.Module, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gradient checkpointing that keeps the largest input on the host. It runs outside any compiled call."""

    keeps_attention = getattr(block, "keeps_attention", False)
    contexts: Any = partial(eager_contexts, on_host=True) if keeps_attention else noop_context_fn

    def checkpointed(x: Tensor, *inputs: Any, **options: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(x, *inputs, **options)
        device = x.device
        large = max(x.numel(), layers.MIN_CHECKPOINT_NUMEL)  # the others are the same for all blocks

        def pack(tensor: Tensor) -> Tensor:
            return tensor.detach().cpu() if tensor.numel() >= large else tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(device)):
            return checkpoint(forward, x, *inputs, use_reentrant=False, context_fn=contexts, **options)

    return checkpointed


def place(
    model: nn.Module,
    device: torch.device,
    precision: str,
    offload: bool,
    scales: dict[str, float] | None = None,  # of fp8 matrices, by key
    takes_turns: bool = False,  # on the device, with other large networks
    mesh: DeviceMesh | None = None,  # the ranks that shard whatever does not stay on the host
) -> list[HostWeights]:
    """Move a network to the device. Returns what holds its frozen matrices, if they stay on the host."""
    hosts = []
    if offload or ((scales or takes_turns) and mesh is None):
        hosts.append(
            HostWeights(model, scales or {}, device, autocast_dtype(device.type, precision), offload)
        )
    if mesh is None:
        cast_frozen(model, precision, device.type)
        model.to(device)
    else:
        shard_network(model, mesh, precision, scales or {})
    return hosts


@contextmanager
def one_turn(hosts: list[HostWeights]) -> Iterator[None]:
    """Leave the device to other networks afterwards, even after a failure."""
    try:
        yield
    finally:
        for host in hosts:
            host.release()
