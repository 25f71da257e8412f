"""LoRA: a frozen linear layer W becomes W + B A, where A and B have low rank and B starts at 0.

Merging adapters, and their files, are in runtime/adapters.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.runtime.console import InputError
from models.runtime.weights import StateDict


class LoRALinear(nn.Module):
    def __init__(self, layer: nn.Module, lora_a: Tensor, lora_b: Tensor) -> None:
        super().__init__()
        assert isinstance(layer, nn.Linear)
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_a = nn.Parameter(lora_a)  # (rank, in)
        self.lora_b = nn.Parameter(lora_b)  # (out, rank)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        # The small term comes first: added to an output already rounded to bf16, it would be rounded away.
        output = F.linear(F.linear(rows, self.lora_a), self.lora_b, self.bias)
        output.addmm_(rows.to(output.dtype), self.weight.T.to(output.dtype))  # in place, to save memory
        return output.view(*x.shape[:-1], -1)


def attach_lora(model: nn.Module, weights: StateDict) -> None:
    """Give the model the adapters among `weights`."""
    for name in adapted_layers(weights):
        adapted = LoRALinear(
            model.get_submodule(name), weights[f"{name}.lora_a"], weights[f"{name}.lora_b"]
        )
        model.set_submodule(name, adapted)


def add_lora(model: nn.Module, blocks: list[nn.Module], rank: int, weights: StateDict) -> None:
    """Freeze the model, and add adapters to the linear layers of `blocks` and to any that have one in `weights`.

    Those in `weights` are loaded. One of a lower rank fills the first rows of A and columns of B.
    """
    if (stored_rank := adapter_rank(weights)) > rank:
        raise InputError(f"--lora-rank {rank} is below the rank of the adapter to train on, {stored_rank}")
    model.requires_grad_(False)
    block_layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)]
    names = {layer: name for name, layer in model.named_modules()}
    for name in dict.fromkeys([*(names[layer] for layer in block_layers), *adapted_layers(weights)]):
        out_features, in_features = model.get_parameter(f"{name}.weight").shape
        lora_a = torch.randn(rank, in_features) / in_features**0.5
        lora_b = torch.zeros(out_features, rank)
        if (stored_a := weights.get(f"{name}.lora_a")) is not None:
            lora_a[: len(stored_a)] = stored_a
            lora_b[:, : len(stored_a)] = weights[f"{name}.lora_b"]
        model.set_submodule(name, LoRALinear(model.get_submodule(name), lora_a, lora_b))


def adapted_layers(weights: StateDict) -> list[str]:
    return [key.removesuffix(".lora_a") for key in weights if key.endswith(".lora_a")]


def adapter_rank(weights: StateDict) -> int:
    """The highest rank of the adapters among `weights`, or 0."""
    return max((len(weights[f"{name}.lora_a"]) for name in adapted_layers(weights)), default=0)
