"""Finding a batch size in few trials. A trial gives a step's time and peak memory, or None if it does not fit."""

from collections.abc import Callable
from typing import NamedTuple

TIE = 0.05  # throughputs this close count as equal, and the larger batch wins


class Trial(NamedTuple):
    seconds: float
    peak_bytes: int


def explore(trial: Callable[[int], Trial | None], low: int, high: int, target: float) -> dict[int, Trial]:
    """The trials that fitted. The size doubles from `low` until it is too slow or too large, and then bisects.

    So nothing much slower than the target is ever run. Sizes below `low` are tried only if `low` does not fit.
    """
    found, good, bad, size = {}, 0, high + 1, low  # `good` fits and is faster than the target; `bad` is not both
    while bad - good > 1:
        if result := trial(size):
            found[size] = result
        good, bad = (size, bad) if result and result.seconds < target else (good, size)
        if result and bad == low:
            break
        size = min(2 * good, high) if bad > high else (good + bad) // 2
    return found


def fastest(found: dict[int, Trial]) -> int:
    """The size of the highest throughput."""
    best = max(size / result.seconds for size, result in found.items())
    return max(size for size, result in found.items() if size / result.seconds >= (1 - TIE) * best)


def nearest(found: dict[int, Trial], target: float) -> int:
    """The size whose time is nearest to the target, or the largest if none reaches it."""
    if all(result.seconds < target for result in found.values()):
        return max(found)
    return min(found, key=lambda size: abs(found[size].seconds - target))


def idle_share(seconds: list[float]) -> float:
    """The time that ranks wait for the slowest, when there are many and each draws one of these buckets."""
    return 1 - sum(seconds) / len(seconds) / max(seconds)
