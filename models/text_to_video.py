"""Prompts to pixels. sample.py and the previews of train_dit.py both come through here."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from models.autoencoder import Autoencoder, to_frames
from models.devices import send
from models.draws import Draws
from models.rflow import Predict, RectifiedFlow
from models.stdit import Size, STDiT3
from models.text import WordEncoder, pad_features

STILL_FPS = 120.0  # the rate by which the model knows a still


@dataclass(frozen=True)
class Sampling:
    size: Size
    frames: int
    fps: float
    steps: int
    guidance: float


def predictor(model: STDiT3, y: Tensor, y_mask: Tensor, fps: Tensor, size: Size) -> Predict:
    """Runs the caption and the null caption as one batch."""
    drop = torch.arange(2 * len(y), device=y.device) >= len(y)
    y, y_mask, fps = (torch.cat([value, value]) for value in (y, y_mask, fps))

    def predict(z: Tensor, t: Tensor, x_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        x_mask = None if x_mask is None else torch.cat([x_mask, x_mask])
        text, null = model(torch.cat([z, z]), torch.cat([t, t]), y, y_mask, fps, size, x_mask, drop).chunk(2)
        return text, null

    return predict


@dataclass
class TextToVideo:
    model: STDiT3
    vae: Autoencoder
    text_encoder: WordEncoder
    objective: RectifiedFlow

    @torch.no_grad()
    def generate(self, prompts: list[str], positions: range, seed: int, sampling: Sampling) -> np.ndarray:
        """uint8 (B, T, H, W, 3). A clip depends on its prompt, the seed and its position, and not on its batch."""
        device = self.model.rope.freqs.device
        shape = (sampling.frames, *sampling.size)
        y, y_mask = (send(part, device) for part in pad_features(self.text_encoder(prompts)))
        fps = torch.full((len(prompts),), STILL_FPS if sampling.frames == 1 else sampling.fps, device=device)
        draws = Draws(seed, "sample", 0, positions, device)
        z = draws.normal(*self.vae.latent_shape(*shape))
        predict = predictor(self.model, y, y_mask, fps, sampling.size)
        z = self.objective.sample(predict, z, shape, sampling.steps, sampling.guidance, None, draws)
        return to_frames(self.vae.decode(z, sampling.frames))

    def previews(self, prompts: list[str], seed: int, sampling: Sampling, batch_size: int) -> list[np.ndarray]:
        batches = [range(len(prompts))[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
        return [clip for batch in batches for clip in self.generate([prompts[i] for i in batch], batch, seed, sampling)]
