"""LoRA: a frozen linear layer W becomes W + B A, where A and B have low rank and B starts at 0.

Adapters as files are in runtime/adapters.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.compat import keep_old_names
from models.runtime.console import InputError
from models.runtime.weights import StateDict


class LoRALinear(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_a = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.lora_b = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        output = F.linear(rows, self.weight, self.bias)
        # In place, the adapter's product needs no tensor of the output's size.
        output.addmm_(F.linear(rows, self.lora_a), self.lora_b.T.to(output.dtype))
        return output.view(*x.shape[:-1], -1)


def base_weights(weights: StateDict) -> StateDict:
    return {key: value for key, value in weights.items() if ".lora_" not in key}


def add_lora(model: nn.Module, blocks: list[nn.Module], rank: int, weights: StateDict) -> None:
    """Freeze the model, and add adapters to the linear layers of `blocks` and to any that have one in `weights`.

    Those in `weights` are loaded. One of a lower rank fills the first rows of A and columns of B.
    """
    if (stored_rank := adapter_rank(weights)) > rank:
        raise InputError(f"--lora-rank {rank} is below the rank of the adapter to train on, {stored_rank}")
    model.requires_grad_(False)
    block_layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)]
    names = {layer: name for name, layer in model.named_modules()}
    stored_layers = [
        model.get_submodule(key[: -len(".lora_a")]) for key in weights if key.endswith(".lora_a")
    ]
    for layer in dict.fromkeys([*block_layers, *stored_layers]):
        assert isinstance(layer, nn.Linear)
        adapted = LoRALinear(layer, rank)
        if (a := weights.get(f"{names[layer]}.lora_a")) is not None:
            adapted.lora_a.data[: len(a)] = a
            adapted.lora_b.data[:, : len(a)] = weights[f"{names[layer]}.lora_b"]
        model.set_submodule(names[layer], adapted)


def adapter_rank(weights: StateDict) -> int:
    """The highest rank of the adapters among `weights`, or 0."""
    return max((len(value) for key, value in weights.items() if key.endswith(".lora_a")), default=0)


def merge_lora(weights: StateDict, dtype: torch.dtype = torch.float32) -> StateDict:
    """The state dict of an equivalent model without adapters, in which each W is W + B A."""
    merged = base_weights(weights)
    for key, lora_a in weights.items():
        if key.endswith(".lora_a"):
            layer = key.removesuffix(".lora_a")
            lora_b = weights[f"{layer}.lora_b"]
            weight = weights[f"{layer}.weight"].float()
            merged[f"{layer}.weight"] = torch.addmm(weight, lora_b, lora_a).to(dtype)
    return merged


keep_old_names(__name__)  # release 0.1's names still import from here
