"""Sharing the scan's slow work, which is opening files, among the threads of all ranks."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist

from models.runtime.distributed import broadcast_object

T = TypeVar("T")


class Pool:
    """Rank 0 hands out the work, and the other ranks of `group` serve it. Without a group, it works alone."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank, self.ranks = (group.rank(), group.size()) if group else (0, 1)
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.threads = min(max(cores, 2), 16)

    def lead(self, compute: Callable[[], T]) -> T:
        """Every rank calls this and gets the result. Only rank 0 runs `compute`, which may call `map`."""
        if self.rank == 0:
            result = compute()
            self._share(None, [])
        else:
            result = None
            while self._share(None, []):
                pass
        return broadcast_object(result, self.group)

    def map(self, function: Callable[[Any], T], items: Iterable[Any], each: int = 16) -> Iterator[T]:
        """The results in order, computed in rounds of `each` items for a thread. `function` must pickle."""
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, each * self.threads * self.ranks)):
            parts = self._share(function, batch)
            if error := next((part for part in parts if isinstance(part, Exception)), None):
                raise error
            yield from (parts[index % self.ranks][index // self.ranks] for index in range(len(batch)))

    def _share(self, function: Callable[[Any], Any] | None, items: list[Any]) -> list[Any]:
        """One round of rank 0's arguments. It gets each rank's results or exception. No function ends the work."""
        if self.ranks > 1:
            function, items = broadcast_object((function, items), self.group)
        if function is None:
            return []
        part: Any
        try:
            with ThreadPoolExecutor(self.threads) as threads:
                part = list(threads.map(function, items[self.rank :: self.ranks]))
        except Exception as error:
            part = error
        parts = [part] * self.ranks
        if self.ranks > 1:
            dist.gather_object(part, parts if self.rank == 0 else None, group=self.group)
        return parts
