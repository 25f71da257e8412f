"""--mix: several datasets in one run. Each data-parallel rank reads one of them, so ranks set the proportions."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from data.clips import Source
from data.loader import Dataset
from data.plan import describe_plan
from data.reading import Reading
from data.scan import scan
from data.user_dataset import UserDataset
from models.messages import InputError, say, some
from models.ranks import from_rank_zero


@dataclass(frozen=True)
class Part:
    """One dataset of a mix: files, or a user's class and its arguments."""

    source: Source
    loss_weight: float = 1.0
    loader: dict[str, Any] = field(default_factory=dict)
    target: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Share:
    """What one data-parallel rank reads: a partition of a dataset, and the factor on its loss."""

    dataset: int
    partition: int
    partitions: int
    weight: float


@dataclass(frozen=True)
class Mix:
    parts: list[Part]
    rank_index_map: tuple[int, ...] = (0,)

    def shares(self, ranks: int) -> list[Share]:
        """For each data-parallel rank. The map repeats, and the weights average one over the ranks that exist."""
        chosen = [self.rank_index_map[rank % len(self.rank_index_map)] for rank in range(ranks)]
        if unread := sorted(set(range(len(self.parts))) - set(chosen)):
            raise InputError(
                f"--mix: no rank would read dataset {some(unread)}, with {ranks} data-parallel rank(s) and the map "
                f"{list(self.rank_index_map)}. Launch more ranks, or change rank_index_map"
            )
        mean = sum(self.parts[index].loss_weight for index in chosen) / ranks
        return [
            Share(index, chosen[:rank].count(index), chosen.count(index), self.parts[index].loss_weight / mean)
            for rank, index in enumerate(chosen)
        ]

    def table(self, ranks: int, sp_size: int) -> str:
        lines = [f"{'rank':>5} {'dataset':>8} {'partition':>10} {'loss weight':>12}"]
        for rank, share in enumerate(share for share in self.shares(ranks) for _ in range(sp_size)):
            part, partition = self.parts[share.dataset], f"{share.partition}/{share.partitions}"
            name = part.target.__name__ if part.target else part.source.path or "the built-in set"
            lines.append(f"{rank:>5} {share.dataset:>8} {partition:>10} {share.weight:>12.4f}  {name}")
        return "\n".join(lines)

    def open(
        self, rank: int, ranks: int, accumulate: int, seed: int, val: Path | None, out: Path, thorough: bool,
        group: dist.ProcessGroup,
    ) -> tuple[Reading, list[Dataset]]:  # fmt: skip
        """What this data-parallel rank reads, and the training sets of all ranks' files. Rank 0 prints the plan."""
        shares, files = self.shares(ranks), [index for index, part in enumerate(self.parts) if not part.target]
        if val and not files:
            raise InputError("--val-data has no use when every dataset is a class: those validate on their own items")
        sources = [self.parts[index].source for index in files]
        found = from_rank_zero(scan(sources, val, out, thorough) if dist.get_rank() == 0 else None, group)
        pairs, train_sets = dict(zip(files, found, strict=True)), list[Dataset](train for train, _ in found)
        for index, pair in pairs.items() if dist.get_rank() == 0 else []:
            heading = f"dataset {index}:\n" * (len(self.parts) > 1)
            say(heading + describe_plan(*pair, seed, sum(share.dataset == index for share in shares), accumulate))

        share, part = shares[rank], self.parts[shares[rank].dataset]
        if not part.target:
            train_set, val_set = pairs[share.dataset]
            return Reading(train_set, val_set, share.partition, share.partitions, accumulate, share.dataset), train_sets
        # A user's class is told its partition and splits itself, so each of its ranks has a stream of its own.
        items = part.target(partition_id=share.partition, num_partitions=share.partitions, **part.arguments)
        name = f"{part.target.__name__} {share.partition}/{share.partitions}"
        train = UserDataset(items, name, part.source.buckets[0].batch_size)
        stream = share.dataset + share.partition * len(self.parts)
        return Reading(train, train.for_validation(), 0, 1, accumulate, stream), train_sets or [train]
