"""Open-Sora's mask strategies: which latent frames of which reference go where, and how far they may change."""

from typing import NamedTuple

from torch import Tensor

from models.messages import InputError


class Paste(NamedTuple):
    """Starts and lengths count latent frames, and negative starts count from the end."""

    loop: int = 0
    reference: int = 0
    source: int = 0
    target: int = 0
    length: int = 1
    edit: float = 0  # 0 keeps the frames, and 1 generates them anew


def parse_strategy(text: str, references: int, loops: int) -> list[Paste]:
    """Pastes separated by semicolons, each `loop,reference,source,target,length,edit` or the first few of those."""
    pastes = []
    for part in filter(str.strip, text.split(";")):
        try:
            values = part.split(",")
            paste = Paste(*map(int, values[:5]), *map(float, values[5:]))  # type: ignore[arg-type]
        except (ValueError, TypeError):
            raise InputError(f"--mask-strategy {part!r} is not up to six numbers: {','.join(Paste._fields)}") from None
        exists = 0 <= paste.loop < loops and 0 <= paste.reference < references
        if not (exists and paste.length > 0 and 0 <= paste.edit <= 1):
            raise InputError(
                f"--mask-strategy {part!r} needs a loop below {loops}, a reference below {references} (the number "
                "of files in --reference-path), a length of 1 or more, and an edit ratio from 0 to 1"
            )
        pastes.append(paste)
    return pastes


def aligned(start: int, frames: int, align: int) -> int:
    """The nearest start of a chunk, but a later one only if that chunk is whole."""
    if not -frames <= start < frames:
        raise InputError(f"--mask-strategy: the start {start} is outside a clip of {frames} latent frames")
    chunk, offset = divmod(start % frames, align)
    return align * (chunk + (offset > align / 2 and (chunk + 2) * align <= frames))


def paste_into(z: Tensor, edit: Tensor, reference: Tensor, paste: Paste, align: int) -> None:
    """Change one sample's latents z (C, T, H, W) and edit ratios (T) in place."""
    source, target = aligned(paste.source, reference.shape[1], align), aligned(paste.target, z.shape[1], align)
    length = min(paste.length, reference.shape[1] - source, z.shape[1] - target)
    z[:, target : target + length] = reference[:, source : source + length]
    edit[target : target + length] = paste.edit
