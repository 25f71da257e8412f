"""Small things that the ranks of a job do together."""

import os
import signal
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def rendezvous() -> dict[str, Any]:
    """Arguments of init_process_group. Without torchrun, a world of one that needs no port."""
    return {} if "WORLD_SIZE" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}


def from_rank_zero(value: T | None, group: dist.ProcessGroup) -> T:
    """Rank 0's value, on every rank."""
    box: list[Any] = [value]
    dist.broadcast_object_list(box, src=0, group=group)
    return box[0]


class StopSignal:
    """Turns SIGTERM and Ctrl-C into a flag, so that all ranks can finish the step and save."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle)

    def handle(self, *_: object) -> None:
        self.received = True
