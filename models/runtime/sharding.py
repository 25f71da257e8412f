"""--shard: torch's `fully_shard` (FSDP), under which a rank holds a slice of every weight and gradient.

Each block all-gathers its weights to run, and frees them again. So every forward pass is a collective, and a
parameter, its gradient, its moments and its EMA are DTensors. Ordinary tensors pass through these functions.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from models.runtime.console import require
from models.runtime.distributed import autocast_dtype, cast_frozen


def device_mesh(device: torch.device, shard_size: int | None, timeout: timedelta) -> DeviceMesh:
    """Each row of `shard_size` consecutive ranks shards one copy of the model. The columns average gradients."""
    require(
        torch.__version__ >= "2.8", "--shard needs torch 2.8 or later, for frozen weights of another dtype"
    )
    world_size = dist.get_world_size()
    shard_size = min(shard_size or world_size, world_size)
    require(world_size % shard_size == 0, f"--shard-size must divide the number of ranks, {world_size}")
    ranks = torch.arange(world_size).view(-1, shard_size)
    column, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist(), timeout)
    row, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), timeout)
    mesh = DeviceMesh.from_group([column, row], device.type, ranks, mesh_dim_names=("replicate", "shard"))

    # The gloo of some releases silently sums, so try a layer whose gradient is 1 on every rank.
    layer: Any = fully_shard(nn.Linear(1, shard_size, bias=False), mesh=mesh)
    torch.autograd.backward(layer(torch.ones(1, 1, device=device)).sum())
    message = f"--shard: on {device.type}, this torch sums gradients and does not average: upgrade it"
    require(round(full_tensor(layer.weight.grad).mean().item()) == 1, message)
    return mesh


def shard_network(model: Any, mesh: DeviceMesh, precision: str, scales: dict[str, float]) -> None:
    """Move a network to the devices one block at a time. `scales` are those of frozen fp8 matrices, by key."""
    dtype = autocast_dtype(mesh.device_type, precision)
    names = {module: name for name, module in model.named_modules()}
    # Blocks are gathered in the working precision. Autocast would keep its own copy of them all, unsharded.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in model.blocks():
        for key, parameter in block.named_parameters(names[block]):
            if scale := scales.get(key):
                parameter.data = parameter.data.to(dtype) * scale
        cast_frozen(block, precision, mesh.device_type)
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    cast_frozen(model, precision, mesh.device_type)
    # FSDP hooks the backward pass to the output. On a view, an in-place change would drop that hook.
    model.register_forward_hook(lambda _, __, output: output.clone())
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


@contextmanager
def uneven_passes(model: nn.Module, group: dist.ProcessGroup) -> Iterator[None]:
    """Let each rank run any number of passes without gradients, or none. All ranks of the CPU `group` must enter.

    Ranks announce each all-gather, and one that has finished or failed joins in until all have finished.
    """
    units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]

    def next_unit(own: int) -> int:
        index = torch.tensor(own)
        dist.all_reduce(index, dist.ReduceOp.MAX, group)
        return int(index)

    def announce(unit: nn.Module, _: object) -> None:
        next_unit(units.index(unit))

    hooks = [unit.register_forward_pre_hook(announce, prepend=True) for unit in units]
    try:
        yield
    finally:
        for unit, hook in zip(units, hooks, strict=True):
            hook.remove()
            unit.reshard()  # a pass that failed has left its weights gathered
        while (index := next_unit(-1)) >= 0:
            units[index].unshard()
            units[index].reshard()


def full_tensor(tensor: Tensor) -> Tensor:
    """All-gather a DTensor. Every rank that holds a slice of it must call this."""
    if isinstance(tensor, DTensor):
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
    return tensor


def copy_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """A copy of a stored tensor, or of only the rows that this rank has of the parameter. Scalars stay whole."""
    if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
        return tensor.clone()
    mesh = parameter.device_mesh
    first = mesh.get_local_rank("shard") * len(tensor.chunk(mesh.size(1))[0])
    copy: Any = torch.empty_like(parameter, requires_grad=False)
    rows = copy.to_local()
    rows.copy_(tensor[first : first + len(rows)])
    return copy
