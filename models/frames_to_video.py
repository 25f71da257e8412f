"""Given frames to a clip. sample.py and the previews of train_mar.py both come through here."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from models.autoencoder import Autoencoder, to_frames
from models.draws import Draws
from models.gaussian import Gaussian
from models.mar import MAR, MARConfig, from_tokens, to_tokens
from models.messages import InputError
from models.stdit import Size


def patch_size(settings: MARConfig, vae: Autoencoder, size: Size, trained: Size | None = None) -> int:
    """The side of a token in latents. Fails unless clips of this size give the tokens that the model has."""
    patch = math.isqrt(settings.token_width // vae.channels)
    if patch**2 * vae.channels != settings.token_width:
        raise InputError(
            f"--vae has {vae.channels} latent channels, but the model's tokens have {settings.token_width} values"
        )
    side = vae.stride * patch
    if size[0] % side or size[1] % side or (size[0] // side) * (size[1] // side) != settings.positions:
        raise InputError(
            f"--size {size[0]}x{size[1]} does not make the model's {settings.positions} tokens of {side}x{side} pixels"
        )
    if trained and size[0] * trained[1] != size[1] * trained[0]:
        raise InputError(f"--size {size[0]}x{size[1]}: the model learned the positions of {trained[0]}x{trained[1]}")
    return patch


@dataclass
class FramesToVideo:
    model: MAR
    vae: Autoencoder
    respacing: str
    iterations: int
    temperature: float

    @torch.no_grad()
    def generate(self, given: Tensor, positions: range, seed: int) -> np.ndarray:
        """given (B, 3, 1 or T, H, W) -> uint8 (B, T, H, W, 3). A clip depends on the seed and its position only."""
        settings, process = self.model.config, Gaussian("cosine", respacing=self.respacing)
        patch = patch_size(settings, self.vae, (given.shape[3], given.shape[4]))
        draws = Draws(seed, "sample", 0, positions, given.device)
        latents = self.vae.sample(self.vae.encode(given, draws), draws)
        cond = to_tokens(latents, patch).expand(-1, settings.num_frames, -1, -1)
        noise = draws.normal(process.steps, settings.num_frames * settings.positions, settings.token_width)
        noise, orders = noise.transpose(0, 1).flatten(1, 2), draws.permutations(settings.mask_shape[1])
        tokens = self.model.sample_tokens(cond, orders, noise, process, self.iterations, self.temperature)
        return to_frames(self.vae.decode(from_tokens(tokens, patch, latents.shape[3]), settings.num_frames))

    def previews(self, videos: list[Tensor], seed: int, preceding: bool) -> list[np.ndarray]:
        """For clips (3, T or 2 T, H, W): the last given frame, the prediction and the truth, side by side."""
        frames, clips = self.model.config.num_frames, []
        for position, video in enumerate(videos):
            given = video[None, :, : frames if preceding else 1]
            [made] = self.generate(given, range(position, position + 1), seed)
            still, truth = (to_frames(part)[0] for part in (given[:, :, -1:], video[None, :, -frames:]))
            clips.append(np.concatenate([still.repeat(frames, 0), made, truth], axis=2))
        return clips
