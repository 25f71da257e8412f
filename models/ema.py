"""An exponential moving average of the weights, sharded like the optimiser state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn


class EMA:
    """Each rank averages the parameters that its optimiser `inner` updates, so all ranks together hold one copy."""

    def __init__(self, model: nn.Module, inner: torch.optim.Optimizer, decay: float) -> None:
        self.model, self.decay = model, decay
        updated = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
        self.owned = {name: p for name, p in model.named_parameters() if id(p) in updated}
        self.averages = {name: p.detach().clone() for name, p in self.owned.items()}
        names: list[list[str]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(names, list(self.owned))
        # Who saves each parameter. Under fully_shard every rank has a part of each, and they take turns.
        self.shared = all(owned == names[0] for owned in names)
        self.owners = {name: rank for rank, owned in enumerate(names) for name in owned}
        if self.shared:
            self.owners = {name: index % len(names) for index, name in enumerate(self.owned)}

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, step / (step + 9))  # a short run would otherwise average in its random start
        if self.owned:
            torch._foreach_lerp_(list(self.averages.values()), list(self.owned.values()), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights. Every rank takes part, and no extra copy is made."""
        self.swap()
        yield
        self.swap()

    @torch.no_grad()
    def swap(self) -> None:
        for name, parameter in self.owned.items():
            weight = parameter.clone()
            parameter.copy_(self.averages[name])
            self.averages[name] = weight
        if not self.shared:
            for name, owner in self.owners.items():
                dist.broadcast(self.model.get_parameter(name).detach(), owner)
