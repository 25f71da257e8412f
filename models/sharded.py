"""Tensors that `fully_shard` has split among the ranks (docs/forking.md). Ordinary ones pass through unchanged."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    """All ranks that hold a part must call this."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def split_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank has read. Scalars, such as Adam's step count, stay whole."""
    if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
