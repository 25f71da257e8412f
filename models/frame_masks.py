"""--masks: leaving some frames clean in training teaches a model to extend clips, join them and animate images."""

import math

import numpy as np
from torch import Tensor

from models.runtime.console import InputError
from models.runtime.rng import BatchRNG

MASK_KINDS = (
    "identity", "quarter_head", "quarter_tail", "quarter_head_tail", "quarter_random",
    "image_head", "image_tail", "image_head_tail", "image_random", "interpolate", "random",
)  # fmt: skip
# Open-Sora 1.1 has mask_no, and 1.2 misspells interpolate.
MASK_ALIASES = {"no": "identity", "intepolate": "interpolate"}


def parse_mask_ratios(text: str) -> dict[str, float]:
    """Parse "image_head=0.2,random=0.05". The remaining probability goes to identity: no conditioning."""
    ratios: dict[str, float] = {}
    for entry in filter(None, text.lower().replace(" ", "").split(",")):
        name, _, value = entry.removeprefix("mask_").partition("=")
        kind = MASK_ALIASES.get(name, name)
        if kind not in MASK_KINDS or kind in ratios:
            raise InputError(f"--masks: {name!r} is repeated, or not one of {', '.join(MASK_KINDS)}")
        try:
            ratios[kind] = float(value)
        except ValueError:
            ratios[kind] = math.nan
        if not 0 <= ratios[kind] <= 1:
            raise InputError(f"--masks: {entry!r} needs a probability from 0 to 1, as in image_head=0.2")
    total = sum(ratios.values())
    if total > 1 + 1e-6 or ("identity" in ratios and total < 1 - 1e-6):
        raise InputError(
            f"--masks: the probabilities sum to {total:g}; with identity they must make 1, and never more"
        )
    return {kind: ratios[kind] for kind in MASK_KINDS if kind != "identity" and ratios.get(kind)}


def conditioning_frames(kind: str, frames: int, rng: np.random.Generator) -> np.ndarray:
    """A mask (T) that is true on conditioning frames. At least one frame is always left to generate."""
    is_cond = np.zeros(frames, bool)
    count = rng.integers(1, max(frames // 4, 1) + 1) if kind.startswith("quarter") else 1
    if "head" in kind:
        is_cond[:count] = True
    if "tail" in kind:
        is_cond[-count:] = True
    if kind.endswith("_random"):
        start = rng.integers(frames - count + 1)
        is_cond[start : start + count] = True
    if kind == "interpolate":
        is_cond = np.arange(frames) % 2 == rng.integers(2)
    if kind == "random":
        is_cond = rng.random(frames) < rng.uniform(0.1, 0.9)
    if is_cond.all():
        is_cond[-1] = False
    return is_cond


def sample_frame_masks(mask_ratios: dict[str, float], frames: int, rng: BatchRNG) -> Tensor | None:
    """Draw `x_mask` (B, T), with one kind of mask for each sample. Returns None if there are no ratios."""
    if not mask_ratios:
        return None
    kinds = [*mask_ratios, "identity"]
    cumulative = np.cumsum(list(mask_ratios.values()))
    masks = []
    for generator in rng.generators:
        kind = kinds[np.searchsorted(cumulative, generator.random(), side="right")]
        masks.append(~conditioning_frames(kind, frames, generator))
    return rng.stack(masks)
