"""Frame masks for training: which latent frames are given, so that the model learns to extend, join and animate."""

import math

import numpy as np
from torch import Tensor

from models.draws import Draws
from models.messages import InputError

KINDS = (
    "identity", "quarter_head", "quarter_tail", "quarter_head_tail", "quarter_random",
    "image_head", "image_tail", "image_head_tail", "image_random", "interpolate", "random",
)  # fmt: skip
OTHER_NAMES = {"no": "identity", "intepolate": "interpolate"}  # Open-Sora 1.1's mask_no, and 1.2's spelling


def parse_masks(text: str) -> dict[str, float]:
    """The probabilities in image_head=0.2,random=0.05. What is left goes to identity, which gives no frame."""
    chances: dict[str, float] = {}
    for entry in filter(None, text.lower().replace(" ", "").split(",")):
        name, _, value = entry.removeprefix("mask_").partition("=")
        kind = OTHER_NAMES.get(name, name)
        if kind not in KINDS or kind in chances:
            raise InputError(f"--masks: {name!r} is repeated, or not one of {', '.join(KINDS)}")
        try:
            chances[kind] = float(value)
        except ValueError:
            chances[kind] = math.nan
        if not 0 <= chances[kind] <= 1:
            raise InputError(f"--masks: {entry!r} needs a probability from 0 to 1, as in image_head=0.2")
    total = sum(chances.values())
    if total > 1 + 1e-6 or ("identity" in chances and total < 1 - 1e-6):
        raise InputError(f"--masks: the probabilities sum to {total:g}; with identity they must make 1, and never more")
    return {kind: chances[kind] for kind in KINDS[1:] if chances.get(kind)}


def given_frames(kind: str, frames: int, rng: np.random.Generator) -> np.ndarray:
    """(T), true on given frames. At least one frame is always left to generate."""
    index, given = np.arange(frames), np.zeros(frames, bool)
    count = rng.integers(1, max(frames // 4, 1) + 1) if kind.startswith("quarter") else 1
    if "head" in kind:
        given[:count] = True
    if "tail" in kind:
        given[-count:] = True
    if kind.endswith("_random"):
        start = rng.integers(frames - count + 1)
        given[start : start + count] = True
    if kind == "interpolate":
        given = index % 2 == rng.integers(2)
    if kind == "random":
        given = rng.random(frames) < rng.uniform(0.1, 0.9)
    if given.all():
        given[-1] = False
    return given


def draw_masks(chances: dict[str, float], frames: int, draws: Draws) -> Tensor | None:
    """(B, T), true on frames to generate; None if no kind has a chance."""
    if not chances:
        return None
    kinds, edges = [*chances, "identity"], np.cumsum(list(chances.values()))
    drawn = [kinds[np.searchsorted(edges, rng.random(), side="right")] for rng in draws.generators]
    return draws.stack([~given_frames(kind, frames, rng) for kind, rng in zip(drawn, draws.generators, strict=True)])
