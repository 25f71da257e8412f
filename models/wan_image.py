"""The first frame as Wan 2.2's I2V-A14B takes it: as further input channels, beside latents that are all noised."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.conditioning import Condition, Paste
from models.runtime.console import require

NEEDS_IMAGE = "this model animates one first frame: give --image, and no other conditioning frames"


def first_frame_clip(video: Tensor, frames: int) -> Tensor:
    """The first frame of (B, 3, T, H, W), followed by mid-grey. The model learned from this clip's latents."""
    return F.pad(video[:, :, :1], (0, 0, 0, 0, 0, frames - 1))


def image_channels(latents: Tensor) -> Tensor:
    """That clip's scaled latents, after a mask with a channel for each of a latent frame's 4 frames."""
    given = torch.zeros_like(latents[:, :4])
    given[:, :, 0] = 1
    return torch.cat([given, latents], dim=1)


def given_images(conditions: list[Condition] | None) -> Tensor:
    """Each prompt's first frame, as (B, 3, 1, H, W)."""
    require(conditions and all(pastes == [Paste()] for _, pastes in conditions), NEEDS_IMAGE)
    return torch.cat([references[0][:, :, :1] for references, _ in conditions or []])
