"""The EMA of the weights, which is what validation, previews and model.pt use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn


class EMA:
    """An exponential moving average of the weights, sharded like the ZeRO optimiser state.

    `inner` is this rank's local optimiser. Each rank averages only the parameters that it updates, so all
    ranks together hold one copy.
    """

    def __init__(self, model: nn.Module, inner: torch.optim.Optimizer, decay: float) -> None:
        self.model = model
        self.decay = decay
        local_ids = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
        self.owned = {name: p for name, p in model.named_parameters() if id(p) in local_ids}
        self.averages = {name: p.detach().clone() for name, p in self.owned.items()}
        world_size = dist.get_world_size()
        names_by_rank: list[list[str]] = [[] for _ in range(world_size)]
        dist.all_gather_object(names_by_rank, list(self.owned))
        # `owners` says which rank saves each parameter. Under --shard, every rank has a slice of every
        # parameter (`shared`), so the ranks take turns.
        self.shared = all(names == names_by_rank[0] for names in names_by_rank)
        if self.shared:
            self.owners = {name: index % world_size for index, name in enumerate(self.owned)}
        else:
            self.owners = {name: rank for rank, names in enumerate(names_by_rank) for name in names}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay warms up, or a short run's average would still hold its random initial weights.
        decay = min(self.decay, step / (step + 9))
        if self.owned:
            torch._foreach_lerp_(list(self.averages.values()), list(self.owned.values()), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the EMA weights for a while, with no second copy on the device.

        All ranks must enter. Leaving needs no other rank, so an error on one of them restores it too.
        """
        others = {name: self.model.get_parameter(name).detach() for name in self.owners.keys() - self.owned}
        backup = {name: weight.to("cpu", copy=True) for name, weight in others.items()}
        self.swap()
        try:
            yield
        finally:
            self._swap_owned()
            for name, weight in others.items():
                weight.copy_(backup[name])

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Like `applied`, but also in eval mode and without gradients. All ranks must enter."""
        with self.applied(), torch.no_grad():
            self.model.eval()
            try:
                yield
            finally:
                self.model.train()

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the training weights and their averages, on all ranks."""
        self._swap_owned()
        if not self.shared:
            for name, owner in self.owners.items():
                dist.broadcast(self.model.get_parameter(name).detach(), owner)

    @torch.no_grad()
    def _swap_owned(self) -> None:
        for name, parameter in self.owned.items():
            weight = parameter.clone()
            parameter.copy_(self.averages[name])
            self.averages[name] = weight
