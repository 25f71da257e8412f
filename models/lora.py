"""LoRA: a frozen linear layer W becomes W + B A, where A and B have low rank and B starts at 0.

Adapters as files are in runtime/adapters.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.compat import keep_old_names
from models.runtime.weights import StateDict


class LoRALinear(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_a = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.lora_b = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(F.linear(x, self.lora_a), self.lora_b)


def base_weights(weights: StateDict) -> StateDict:
    return {key: value for key, value in weights.items() if ".lora_" not in key}


def add_lora(model: nn.Module, blocks: list[nn.Module], rank: int, weights: StateDict) -> None:
    """Freeze the model, add adapters to the linear layers of `blocks`, and load any found in `weights`."""
    model.requires_grad_(False)
    for block in blocks:
        for name, layer in list(block.named_modules()):
            if isinstance(layer, nn.Linear):
                block.set_submodule(name, LoRALinear(layer, rank))
    adapters = {key: value for key, value in weights.items() if ".lora_" in key}
    model.load_state_dict(adapters, strict=False)


def merge_lora(weights: StateDict) -> StateDict:
    """The state dict of an equivalent model without adapters, in which each W is W + B A."""
    merged = base_weights(weights)
    for key, lora_a in weights.items():
        if key.endswith(".lora_a"):
            layer = key.removesuffix(".lora_a")
            lora_b = weights[f"{layer}.lora_b"]
            merged[f"{layer}.weight"] = torch.addmm(weights[f"{layer}.weight"], lora_b, lora_a)
    return merged


keep_old_names(__name__)  # release 0.1's names still import from here
