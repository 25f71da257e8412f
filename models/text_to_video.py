"""Prompts to pixels. sample.py and the previews of train_dit.py both come through here."""

import html
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import numpy as np
import torch
from torch import Tensor

from models.compat import keep_old_names
from models.diffusion import Objective, Predict
from models.runtime.console import InputError
from models.runtime.distributed import to_device
from models.runtime.rng import BatchRNG
from models.sequence_parallel import Group
from models.stdit import STILL_FPS, Size, STDiT3
from models.text_encoder import TextEncoder, pad_features
from models.vae.base import Autoencoder, to_frames

# Open-Sora's mask strategies: which latent frames of which reference go where, and how far they may change.


class Paste(NamedTuple):
    """Starts and lengths count latent frames, and negative starts count from the end."""

    loop: int = 0
    reference: int = 0
    source: int = 0
    target: int = 0
    length: int = 1
    edit: float = 0  # 0 keeps the frames, and 1 generates them anew


def parse_mask_strategy(text: str, references: int, loops: int) -> list[Paste]:
    """Pastes separated by semicolons, each `loop,reference,source,target,length,edit` or the first few of those."""
    pastes = []
    for part in filter(str.strip, text.split(";")):
        try:
            values = part.split(",")
            paste = Paste(*map(int, values[:5]), *map(float, values[5:]))  # type: ignore[arg-type]
        except (ValueError, TypeError):
            raise InputError(
                f"--mask-strategy {part!r} is not up to six numbers: {','.join(Paste._fields)}"
            ) from None
        exists = 0 <= paste.loop < loops and 0 <= paste.reference < references
        if not (exists and paste.length > 0 and 0 <= paste.edit <= 1):
            raise InputError(
                f"--mask-strategy {part!r} needs a loop below {loops}, a reference below {references} (the number "
                "of files in --reference-path), a length of 1 or more, and an edit ratio from 0 to 1"
            )
        pastes.append(paste)
    return pastes


def align_start(start: int, frames: int, align: int) -> int:
    """The nearest start of a chunk, but a later one only if that chunk is whole."""
    if not -frames <= start < frames:
        raise InputError(f"--mask-strategy: the start {start} is outside a clip of {frames} latent frames")
    chunk, offset = divmod(start % frames, align)
    return align * (chunk + (offset > align / 2 and (chunk + 2) * align <= frames))


def paste_into(z: Tensor, edit: Tensor, reference: Tensor, paste: Paste, align: int) -> None:
    """Change one sample's latents z (C, T, H, W) and edit ratios (T) in place."""
    source, target = (
        align_start(paste.source, reference.shape[1], align),
        align_start(paste.target, z.shape[1], align),
    )
    length = min(paste.length, reference.shape[1] - source, z.shape[1] - target)
    z[:, target : target + length] = reference[:, source : source + length]
    edit[target : target + length] = paste.edit


# Prompts as Open-Sora's weights expect them: with scores appended, cleaned like its captions, and changing by loop.


CAPTION_REPLACEMENTS = {
    r"<person>": "person",
    r"(https?://|www\.)\S+|\b[\w-]{1,63}\.(com|co|ru|net|org|edu|gov|it)\b\S*": "",  # addresses
    r"</?[a-z][^<>]*>|@\w+": "",  # HTML and @names
    r"[\u31c0-\u9fff]+": "",  # CJK ideographs
    r"[\u058a\u05be\u2010-\u2015\u2e17\u2e3a\u2e3b\u301c\u3030\ufe58\ufe63\uff0d]+": "-",
    r"[`´«»“”¨]": '"',
    r"[‘’]": "'",
    r"\b\d{1,3}(\.\d{1,3}){3}\b|#\d{1,3}\b|#\d{5,}\b|\b\d{6,}\b": "",  # IP addresses and long numbers
    r"(?<!\S)\S+\.(png|jpg|jpeg|bmp|webp|eps|pdf|apk|mp4)\b": "",
    r"\b([a-z]{1,3}\d{3,15}|[a-z]+\d+[a-z]+|\d+[a-z]+\d+)\b": "",  # codes such as jc6640
    r"(worldwide )?(free )?shipping|(free )?download( free)?|\bclick (for|on) \w+|\bpage \d+\b": "",
    r"[#®•©™&@·º½¾¿¡§~()\[\]{}|\\/*]+|\.{2,}|\s\.\s": " ",
    r"(?<=\D[,.])(?=\w)": " ",
}


def clean_caption(text: str) -> str:
    """Plain English prose is only lower-cased."""
    text = unicodedata.normalize("NFC", html.unescape(unquote_plus(text))).lower()
    for pattern, replacement in CAPTION_REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    if len(re.findall("[-_]", text)) > 3:  # words joined as in a file name
        text = re.sub("[-_]", " ", text)
    return " ".join(text.split())


def append_scores(prompt: str, aes: float | None, flow: float | None, camera_motion: str | None) -> str:
    """A score that the prompt already states is not added again."""
    numbers = {"aesthetic score": aes, "motion score": flow}
    scores = {name: f"{value:.1f}" for name, value in numbers.items() if value} | {
        "camera motion": camera_motion
    }
    return prompt + "".join(
        f" {name}: {value}." for name, value in scores.items() if value and f"{name}:" not in prompt
    )


def prompt_for_loop(prompt: str, loop: int) -> str:
    """In |0|a cat|2|a dog, the cat is for loops 0 and 1, and the dog from loop 2 on."""
    if not prompt.startswith("|0|"):
        return prompt
    parts = re.split(r"\|([0-9]{1,9})\|", prompt)[1:]
    starts = [int(start) for start in parts[::2]]
    if starts != sorted(set(starts)):
        raise InputError(f"the loops of the prompt {prompt[:60]!r} must rise, as in |0|a cat|2|a dog")
    return parts[1::2][sum(start <= loop for start in starts) - 1].strip()


Condition = tuple[
    list[Tensor], list[Paste]
]  # one prompt's reference clips (1, 3, T, H, W), and what to do with them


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
    align: int | None = (
        None  # starts are rounded to multiples of this; by default to the autoencoder's chunks
    )

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Sampling":
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def caption(self, prompt: str, loop: int) -> str:
        text = append_scores(prompt_for_loop(prompt, loop), self.aes, self.flow, self.camera_motion)
        return clean_caption(clean_caption(text)) if self.clean else text


def guided_predictor(
    model: STDiT3, y: Tensor, y_mask: Tensor, fps: Tensor, size: Size, group: Group | None = None
) -> Predict:
    """Runs both sides of guidance as one batch. y holds B captions, and then B negative ones if there are any."""
    drop = None
    if len(y) == len(fps):
        drop = torch.arange(2 * len(y), device=y.device) >= len(y)
        y, y_mask = torch.cat([y, y]), torch.cat([y_mask, y_mask])

    def predict(z: Tensor, t: Tensor, x_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        x_mask = None if x_mask is None else torch.cat([x_mask, x_mask])
        text, null = model(
            torch.cat([z, z]), t.repeat(2), y, y_mask, fps.repeat(2), size, x_mask, drop, group
        ).chunk(2)
        return text, null

    return predict


def loop_overlap_frames(vae: Autoencoder, sampling: Sampling) -> int:
    """The pixel frames that a loop shares with the one before: one chunk, or a quarter if there are no chunks."""
    chunk, frames = vae.chunk_frames, sampling.frames
    per_chunk = vae.latent_frames(chunk)
    latents = sampling.condition_frame_length or (
        per_chunk if chunk > 1 else max(1, vae.latent_frames(frames) // 4)
    )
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

    def encode(self, video: Tensor, draws: BatchRNG) -> Tensor:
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
        fps = torch.full(
            (len(prompts),), STILL_FPS if sampling.frames == 1 else sampling.fps, device=device
        )
        align = sampling.align or self.vae.latent_frames(self.vae.chunk_frames)
        shared, tail = loop_overlap_frames(self.vae, sampling) if sampling.loop > 1 else 0, None
        for loop in range(sampling.loop):
            draws = BatchRNG(seed, "sample", loop, positions, device)
            z = draws.normal(*self.vae.latent_shape(*shape))
            edit, conditioned = torch.ones(len(z), z.shape[2], device=device), tail is not None
            for index, (references, pastes) in enumerate(conditions or []):
                for paste in (paste for paste in pastes if paste.loop == loop):
                    own = BatchRNG(seed, "reference", paste.reference, [positions[index]], device)
                    paste_into(
                        z[index],
                        edit[index],
                        self.encode(references[paste.reference], own)[0],
                        paste,
                        align,
                    )
                    conditioned = True
            if tail is not None:
                start = self.encode(tail, draws)
                z[:, :, : start.shape[2]], edit[:, : start.shape[2]] = start, 0

            captions = [sampling.caption(prompt, loop) for prompt in prompts]
            captions += (
                [sampling.negative_prompt] * len(prompts) if sampling.negative_prompt is not None else []
            )
            y, y_mask = (to_device(part, device) for part in pad_features(self.text_encoder(captions)))
            predict = guided_predictor(self.model, y, y_mask, fps, sampling.size, self.group)
            z = self.objective.sample(
                predict, z, shape, sampling.steps, sampling.guidance, edit if conditioned else None, draws
            )
            video = self.vae.decode(z, sampling.frames)
            yield to_frames(video[:, :, shared:] if loop else video)
            tail = video[:, :, sampling.frames - shared :]

    def previews(
        self, prompts: list[str], seed: int, sampling: Sampling, batch_size: int
    ) -> list[np.ndarray]:
        batches = [
            range(len(prompts))[start : start + batch_size] for start in range(0, len(prompts), batch_size)
        ]
        return [
            clip
            for b in batches
            for clip in next(self.generate([prompts[i] for i in b], b, seed, sampling))
        ]


keep_old_names(__name__)  # release 0.1's names still import from here
