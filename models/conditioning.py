"""What steers a sample: reference frames, by Open-Sora's mask strategies, and classifier-free guidance."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.diffusion import Predict
from models.next_frame import NextFrame
from models.runtime.config import Size
from models.runtime.console import InputError
from models.sequence_parallel import Group
from models.stdit import STDiT3
from models.wan import Wan

Network = STDiT3 | Wan | NextFrame


class Paste(NamedTuple):
    """One entry of a mask strategy: which latent frames of a reference to copy into the clip, and where."""

    loop: int = 0
    reference: int = 0  # an index into the prompt's reference clips
    source: int = 0  # the first latent frame to copy; a negative one counts from the end
    target: int = 0  # the first latent frame to overwrite, counted likewise
    length: int = 1  # in latent frames
    edit: float = 0  # the edit ratio: 0 keeps the frames, and 1 generates them anew


# One prompt's reference clips, each (1, 3, T, H, W), and its mask strategy.
Condition = tuple[list[Tensor], list[Paste]]


def parse_mask_strategy(text: str, references: int, loops: int) -> list[Paste]:
    """Parse `loop,reference,source,target,length,edit;...`. An entry may leave out its last numbers."""
    pastes = []
    for entry in filter(str.strip, text.split(";")):
        try:
            values = entry.split(",")
            paste = Paste(*map(int, values[:5]), *map(float, values[5:]))  # type: ignore[arg-type]
        except (ValueError, TypeError):
            names = ",".join(Paste._fields)
            raise InputError(f"--mask-strategy {entry!r} is not up to six numbers: {names}") from None
        in_range = 0 <= paste.loop < loops and 0 <= paste.reference < references
        if not (in_range and paste.length > 0 and 0 <= paste.edit <= 1):
            raise InputError(
                f"--mask-strategy {entry!r} needs a loop below {loops}, a reference below {references} (the "
                "number of files in --reference-path), a length of 1 or more, and an edit ratio from 0 to 1"
            )
        pastes.append(paste)
    return pastes


def align_start(start: int, frames: int, align: int) -> int:
    """Round a latent frame to the nearest multiple of `align`, but up only if a whole chunk fits there."""
    if not -frames <= start < frames:
        raise InputError(f"--mask-strategy: the start {start} is outside a clip of {frames} latent frames")
    chunk, offset = divmod(start % frames, align)
    if offset > align / 2 and (chunk + 2) * align <= frames:
        chunk += 1
    return align * chunk


def paste_into(z: Tensor, edit: Tensor, reference: Tensor, paste: Paste, align: int) -> None:
    """Copy reference latents into one sample's latents z (C, T, H, W), and set their edit ratios (T)."""
    source = align_start(paste.source, reference.shape[1], align)
    target = align_start(paste.target, z.shape[1], align)
    length = min(paste.length, reference.shape[1] - source, z.shape[1] - target)
    z[:, target : target + length] = reference[:, source : source + length]
    edit[target : target + length] = paste.edit


def guided_predictor(
    model: Network,
    y: Tensor,
    y_mask: Tensor | None,
    fps: Tensor,
    size: Size,
    group: Group | None = None,
    **extra: Tensor,
) -> Predict:
    """Run the conditional and unconditional branches of classifier-free guidance as one batch of 2 B.

    y holds the features of B captions, optionally followed by those of B negative prompts. Without negative
    prompts, the second half repeats the captions with `drop` set, so that the model uses its null caption.
    """
    batch_size = len(fps)
    drop = None
    if len(y) == batch_size:
        drop = torch.arange(2 * batch_size, device=y.device) >= batch_size
        y = torch.cat([y, y])
        y_mask = None if y_mask is None else torch.cat([y_mask, y_mask])

    # Both branches are identical up to the first cross-attention. Our own networks broadcast a single clip
    # from there on, so that part runs once.
    shares_start = batch_size == 1 and type(model) in (STDiT3, Wan)

    def both(x: Tensor) -> Tensor:
        return x if shares_start else torch.cat([x, x])

    extra = {name: both(value) for name, value in extra.items()}

    def predict(z: Tensor, t: Tensor, x_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        x_mask = None if x_mask is None else both(x_mask)
        output = model(both(z), both(t), y, y_mask, both(fps), size, x_mask, drop, group, **extra)
        cond, uncond = output.chunk(2)
        return cond, uncond

    return predict


def unguided_predictor(
    model: Network,
    y: Tensor,
    y_mask: Tensor | None,
    fps: Tensor,
    size: Size,
    group: Group | None = None,
    **extra: Tensor,
) -> Predict:
    """At a guidance scale of 1, the unconditional branch has no effect and is not run."""

    def predict(z: Tensor, t: Tensor, x_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        cond = model(z, t, y, y_mask, fps, size, x_mask, None, group, **extra)
        return cond, cond

    return predict


def caption_layers(model: nn.Module) -> list[nn.Module]:
    """STDiT3's layers from captions to keys and values, whose outputs are the same at every sampling step."""
    return [layer for name, layer in model.named_modules() if name.endswith(("y_embedder", "kv_linear"))]
