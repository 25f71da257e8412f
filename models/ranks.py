"""Small things that the ranks of a job do together."""

import os
import signal
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def rendezvous() -> dict[str, Any]:
    """Arguments of init_process_group. Without torchrun, a world of one that needs no port."""
    return {} if "WORLD_SIZE" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}


def from_rank_zero(value: T | None, group: dist.ProcessGroup | None = None) -> T:
    """Rank 0's value, on every rank."""
    box: list[Any] = [value]
    dist.broadcast_object_list(box, src=0, group=group)
    return box[0]


def by_key(key: object, value: T, group: dist.ProcessGroup | None = None) -> dict[str, T]:
    """Every rank's value under its key, on every rank. Ranks with one key have one value."""
    pairs: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(pairs, (str(key), value), group=group)
    return dict(pairs)


def mean_over_ranks(values: list[torch.Tensor], group: dist.ProcessGroup) -> float:
    """The mean of all values that all ranks have, on the CPU in float64. A rank may have none."""
    own = torch.cat([torch.zeros(0), *values]).double()
    totals = torch.stack([own.sum(), torch.tensor(len(own))])
    dist.all_reduce(totals, group=group)
    return (totals[0] / totals[1]).item()


class StopSignal:
    """Turns SIGTERM and Ctrl-C into a flag, so that all ranks can finish the step and save."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle)

    def handle(self, *_: object) -> None:
        self.received = True
