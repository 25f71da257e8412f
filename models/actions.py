"""Actions as a condition: their statistics, their grouping by latent frame, and their embedding.

An action is a row of A numbers, and a file has one for each of its frames. A window of the frames numbered
f_0 < f_1 < ... has every row after f_0, and its frame j takes those that led from f_(j-1) to f_j.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from models.runtime.config import Config, Count, Factor
from models.runtime.console import require

OCTAVES = 4


@dataclass(frozen=True)
class ActionConfig(Config):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    first_row: Count  # the row of a training file that follows its first frame: 1, or 0 in LeRobot's layout
    frame_step: Factor  # the rows from one of the model's frames to the next

    def timeline(self, file_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A whole file's rows after its first frame, and the numbers of the frames that the model shows."""
        rows = file_rows[self.first_row :]
        frames = (np.arange(len(rows) / self.frame_step + 1) * self.frame_step + 0.01).astype(int)
        needed = self.first_row + int(np.ceil(self.frame_step))
        require(len(file_rows) >= needed, f"one frame takes {needed} rows of actions, not {len(file_rows)}")
        return rows, frames[frames <= len(rows)]

    def slots(self, actions: Sequence[ArrayLike], frames: np.ndarray, last_frames: Sequence[int]) -> Tensor:
        """Each latent frame's normalised rows, latest first and padded with NaN: (B, T, K, A).

        `frames` (B, pixel frames) numbers the windows' frames, and `last_frames` is the autoencoder's.
        """
        ends = frames[:, last_frames] - frames[:, :1]  # (B, T) rows up to each latent frame
        counts = np.diff(ends, prepend=0)
        slots = np.full((*ends.shape, max(counts.max(), 1), len(self.mean)), np.nan, np.float32)
        for sample, rows in enumerate(map(np.asarray, actions)):
            size = rows.shape[1]
            require(
                size == len(self.mean), f"the model's actions have {len(self.mean)} numbers, not {size}"
            )
            for frame, part in enumerate(np.split((rows - self.mean) / self.std, ends[sample])[:-1]):
                slots[sample, frame, : len(part)] = part[::-1]
        return torch.from_numpy(slots)


class ActionEmbedder(nn.Module):
    """Slots (B, T, K, A) -> (B, T, D). It starts at zero, so a trained model that gains it is unchanged."""

    def __init__(self, action_size: int, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear((action_size + 1) * (1 + 2 * OCTAVES), 4 * width)
        self.fc2 = nn.Linear(4 * width, width, bias=False)
        nn.init.zeros_(self.fc2.weight)

    def forward(self, slots: Tensor) -> Tensor:
        age = torch.arange(slots.shape[2], device=slots.device).expand(slots.shape[:3])
        values = torch.cat([slots.nan_to_num(), age[..., None]], dim=-1)
        angles = (values[..., None] * 2 ** torch.arange(OCTAVES, device=slots.device)).flatten(-2)
        hidden = F.silu(self.fc1(torch.cat([values, angles.sin(), angles.cos()], dim=-1)))
        return self.fc2((hidden * ~slots[..., :1].isnan()).sum(2))
