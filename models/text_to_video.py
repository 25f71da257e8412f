"""Prompts to pixels. sample.py and the previews of train_dit.py both come through here."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.autoencoder import Autoencoder, to_frames
from models.conditioning import Paste, paste_into
from models.devices import send
from models.draws import Draws
from models.exchange import Group
from models.iddpm import Objective
from models.messages import InputError
from models.prompts import clean, prompt_at, with_scores
from models.rflow import Predict
from models.stdit import STILL_FPS, Size, STDiT3
from models.text import TextEncoder, pad_features

Condition = tuple[list[Tensor], list[Paste]]  # one prompt's reference clips (1, 3, T, H, W), and what to do with them


@dataclass(frozen=True)
class Sampling:
    size: Size
    frames: int
    fps: float
    steps: int
    guidance: float
    negative_prompt: str | None = None  # guidance leads away from this, and else from the null caption
    aes: float | None = None  # the scores that end Open-Sora's captions
    flow: float | None = None
    camera_motion: str | None = None
    clean: bool = False
    loop: int = 1  # clips, each of which continues the last
    condition_frame_length: int | None = None  # the latent frames that they share
    align: int | None = None  # starts are rounded to multiples of this; by default to the autoencoder's chunks

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Sampling":
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def caption(self, prompt: str, loop: int) -> str:
        text = with_scores(prompt_at(prompt, loop), self.aes, self.flow, self.camera_motion)
        return clean(clean(text)) if self.clean else text


def predictor(model: STDiT3, y: Tensor, y_mask: Tensor, fps: Tensor, size: Size, group: Group | None = None) -> Predict:
    """Runs both sides of guidance as one batch. y holds B captions, and then B negative ones if there are any."""
    drop = None
    if len(y) == len(fps):
        drop = torch.arange(2 * len(y), device=y.device) >= len(y)
        y, y_mask = torch.cat([y, y]), torch.cat([y_mask, y_mask])

    def predict(z: Tensor, t: Tensor, x_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        x_mask = None if x_mask is None else torch.cat([x_mask, x_mask])
        text, null = model(torch.cat([z, z]), t.repeat(2), y, y_mask, fps.repeat(2), size, x_mask, drop, group).chunk(2)
        return text, null

    return predict


def overlap(vae: Autoencoder, sampling: Sampling) -> int:
    """The pixel frames that a loop shares with the one before: one chunk, or a quarter if there are no chunks."""
    chunk, frames = vae.chunk_frames, sampling.frames
    per_chunk = vae.latent_frames(chunk)
    latents = sampling.condition_frame_length or (per_chunk if chunk > 1 else max(1, vae.latent_frames(frames) // 4))
    if frames % chunk or latents % per_chunk or latents >= vae.latent_frames(frames):
        raise InputError(
            f"--loop needs --frames to be a multiple of {chunk}, and --condition-frame-length ({latents}) to be a "
            f"multiple of {per_chunk} below the clip's {vae.latent_frames(frames)} latent frames"
        )
    return max(count for count in range(1, frames) if vae.latent_frames(count) <= latents)


@dataclass
class TextToVideo:
    model: STDiT3
    vae: Autoencoder
    text_encoder: TextEncoder
    objective: Objective
    group: Group | None = None  # ranks that make the same clips together

    def encode(self, video: Tensor, draws: Draws) -> Tensor:
        return self.vae.sample(self.vae.encode(video, draws), draws)

    @torch.no_grad()
    def generate(
        self,
        prompts: list[str],
        positions: range,
        seed: int,
        sampling: Sampling,
        conditions: list[Condition] | None = None,
    ) -> Iterator[np.ndarray]:
        """Each loop's new frames, uint8 (B, T, H, W, 3). They depend on the seed and position, not on the batch."""
        device, shape = self.model.rope.freqs.device, (sampling.frames, *sampling.size)
        fps = torch.full((len(prompts),), STILL_FPS if sampling.frames == 1 else sampling.fps, device=device)
        align = sampling.align or self.vae.latent_frames(self.vae.chunk_frames)
        shared, tail = overlap(self.vae, sampling) if sampling.loop > 1 else 0, None
        for loop in range(sampling.loop):
            draws = Draws(seed, "sample", loop, positions, device)
            z = draws.normal(*self.vae.latent_shape(*shape))
            edit, conditioned = torch.ones(len(z), z.shape[2], device=device), tail is not None
            for index, (references, pastes) in enumerate(conditions or []):
                for paste in (paste for paste in pastes if paste.loop == loop):
                    own = Draws(seed, "reference", paste.reference, [positions[index]], device)
                    paste_into(z[index], edit[index], self.encode(references[paste.reference], own)[0], paste, align)
                    conditioned = True
            if tail is not None:
                start = self.encode(tail, draws)
                z[:, :, : start.shape[2]], edit[:, : start.shape[2]] = start, 0

            captions = [sampling.caption(prompt, loop) for prompt in prompts]
            captions += [sampling.negative_prompt] * len(prompts) if sampling.negative_prompt is not None else []
            y, y_mask = (send(part, device) for part in pad_features(self.text_encoder(captions)))
            predict = predictor(self.model, y, y_mask, fps, sampling.size, self.group)
            z = self.objective.sample(
                predict, z, shape, sampling.steps, sampling.guidance, edit if conditioned else None, draws
            )
            video = self.vae.decode(z, sampling.frames)
            yield to_frames(video[:, :, shared:] if loop else video)
            tail = video[:, :, sampling.frames - shared :]

    def previews(self, prompts: list[str], seed: int, sampling: Sampling, batch_size: int) -> list[np.ndarray]:
        batches = [range(len(prompts))[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
        return [clip for b in batches for clip in next(self.generate([prompts[i] for i in b], b, seed, sampling))]
