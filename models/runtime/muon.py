"""Muon (Jordan et al., 2024) for a network's matrices, as part of one AdamW, so that ZeRO can shard both.

Muon takes the gradient's momentum and sets all its singular values to about 1. Rare directions then learn as
fast as common ones. torch.optim.Muon would be a second optimiser, and its bfloat16 is slow on many CPUs.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from models.runtime.console import InputError

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 4


def _is_matrix(name: str, param: Tensor) -> bool:
    return param.dim() == 2 and name.endswith(".weight") and ("blocks." in name or "final" in name)


def parameter_groups(model: nn.Module, lr_factor: float) -> list[dict[str, Any]]:
    """The trained parameters. Unless `lr_factor` is 0, Muon takes the matrices after the embeddings."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    matrices = {name: param for name, param in trained.items() if lr_factor and _is_matrix(name, param)}
    others = [param for name, param in trained.items() if name not in matrices]
    groups: list[dict[str, Any]] = [
        {"params": others},
        {"params": list(matrices.values()), "muon": lr_factor},
    ]
    return [group for group in groups if group["params"]]


def orthogonalize(x: Tensor) -> Tensor:
    """U S V^T -> about U V^T, for each of a stack of matrices. The polynomial moves S towards 1."""
    if x.shape[1] > x.shape[2]:  # the Gram matrix should be the smaller one
        return orthogonalize(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that a group with the key "muon" takes Muon's step, at that factor times its rate."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if "muon" not in group]
        super().step()
        self.param_groups = groups
        for group in groups:
            if "muon" in group:
                self._muon_step(
                    group["params"], group["lr"] * group["muon"], group["lr"] * group["weight_decay"]
                )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        adam_params = [
            param for group in self.param_groups if "muon" not in group for param in group["params"]
        ]
        if any(self.state[param] and "exp_avg_sq" not in self.state[param] for param in adam_params):
            raise InputError("this run began with Muon, which cannot be turned off: use a new --out")

    def _muon_step(self, params: list[Tensor], lr: float, decay: float) -> None:
        by_shape = defaultdict(list)
        for param in params:
            by_shape[param.shape].append(param)
        for (rows, columns), stack in by_shape.items():
            updates = orthogonalize(torch.stack([self._nesterov_momentum(param) for param in stack]))
            for param, update in zip(stack, updates, strict=True):
                param.mul_(1 - decay).sub_(update, alpha=lr * max(1, rows / columns) ** 0.5)

    def _nesterov_momentum(self, param: Tensor) -> Tensor:
        assert param.grad is not None
        state = self.state[param]
        if not state:  # AdamW's loader expects a step count in every state
            state |= {"step": torch.zeros(()), "exp_avg": torch.zeros_like(param)}
        return param.grad.lerp(state["exp_avg"].lerp_(param.grad, 1 - MOMENTUM), MOMENTUM)
