"""The text-to-video sampling pipeline, which sample.py and the previews of train_dit.py both use.

In order: prompt cleaning, conditioning on reference images and clips (Open-Sora's mask strategies),
classifier-free guidance, and `TextToVideo`, which denoises the latents and decodes them with the VAE.
A long video is made in loops: clips that each continue from the last frames of the one before.
"""

import html
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import numpy as np
import torch
from torch import Tensor, nn

from models.compat import keep_old_names
from models.diffusion import FLOW_SAMPLERS, MULTISTEP_SAMPLERS, Objective, Predict, RectifiedFlow
from models.layers import reuse_outputs
from models.runtime.console import InputError
from models.runtime.distributed import moved_to
from models.runtime.rng import BatchRNG
from models.sequence_parallel import Group
from models.stdit import STILL_FPS, Size, STDiT3
from models.text_encoder import TextEncoder, batch_features
from models.vae.base import Autoencoder, to_frames
from models.wan import Wan

Network = STDiT3 | Wan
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
    """Clean a prompt as Open-Sora cleaned its training captions. Plain English prose is only lower-cased."""
    text = unicodedata.normalize("NFC", html.unescape(unquote_plus(text))).lower()
    for pattern, replacement in CAPTION_REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    if len(re.findall("[-_]", text)) > 3:  # words joined as in a file name
        text = re.sub("[-_]", " ", text)
    return " ".join(text.split())


def append_scores(prompt: str, aes: float | None, flow: float | None, camera_motion: str | None) -> str:
    """Append the scores that end Open-Sora's training captions, except any that the prompt states."""
    caption = prompt
    if aes and "aesthetic score:" not in prompt:
        caption += f" aesthetic score: {aes:.1f}."
    if flow and "motion score:" not in prompt:
        caption += f" motion score: {flow:.1f}."
    if camera_motion and "camera motion:" not in prompt:
        caption += f" camera motion: {camera_motion}."
    return caption


def prompt_for_loop(prompt: str, loop: int) -> str:
    """The prompt "|0|a cat|2|a dog" gives "a cat" for loops 0 and 1, and "a dog" from loop 2 on."""
    if not prompt.startswith("|0|"):
        return prompt
    parts = re.split(r"\|([0-9]{1,9})\|", prompt)[1:]
    starts = [int(start) for start in parts[::2]]
    if starts != sorted(set(starts)):
        raise InputError(f"the loops of the prompt {prompt[:60]!r} must rise, as in |0|a cat|2|a dog")
    started = [text for start, text in zip(starts, parts[1::2], strict=True) if start <= loop]
    return started[-1].strip()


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


@dataclass(frozen=True)
class Sampling:
    size: Size
    frames: int
    fps: float
    steps: int
    guidance: float  # the classifier-free guidance scale
    negative_prompt: str | None = None  # replaces the null caption in the unconditional branch
    aes: float | None = None  # the aesthetic score to append to the prompt
    flow: float | None = None  # the motion score to append
    camera_motion: str | None = None
    clean: bool = False  # apply clean_caption twice, as Open-Sora does
    loop: int = 1  # the number of clips, each of which continues the one before
    condition_frame_length: int | None = None  # the latent frames that consecutive loops share
    align: int | None = None  # pastes start at multiples of this; by default, at the VAE's chunks
    loop_syntax: bool = True  # whether "|0|a cat|2|a dog" changes the prompt between loops, or is only text
    sampler: str | None = None  # for rectified flow: "euler", which is the default, "adams" or "unipc"
    shift: float | None = None  # replaces the objective's timestep shift

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Sampling":
        """Build from a dict, ignoring keys that are not fields."""
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def caption(self, prompt: str, loop: int) -> str:
        text = prompt_for_loop(prompt, loop) if self.loop_syntax else prompt
        text = append_scores(text, self.aes, self.flow, self.camera_motion)
        return clean_caption(clean_caption(text)) if self.clean else text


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


def loop_overlap_frames(vae: Autoencoder, sampling: Sampling) -> int:
    """The pixel frames that a loop shares with the one before.

    The default is one chunk of the VAE, or a quarter of the clip if the VAE has no chunks.
    """
    chunk = vae.chunk_frames
    chunk_latents = vae.latent_frames(chunk)
    clip_latents = vae.latent_frames(sampling.frames)
    default = chunk_latents if chunk > 1 else max(1, clip_latents // 4)
    overlap = sampling.condition_frame_length or default  # in latent frames
    if sampling.frames % chunk or overlap % chunk_latents or overlap >= clip_latents:
        raise InputError(
            f"--loop needs --frames to be a multiple of {chunk}, and --condition-frame-length ({overlap}) "
            f"to be a multiple of {chunk_latents} below the clip's {clip_latents} latent frames"
        )
    return max(count for count in range(1, sampling.frames) if vae.latent_frames(count) <= overlap)


@dataclass
class TextToVideo:
    model: Network
    vae: Autoencoder
    text_encoder: TextEncoder
    objective: Objective
    group: Group | None = None  # sequence-parallel ranks, which generate the same clips together

    def encode(self, video: Tensor, draws: BatchRNG) -> Tensor:
        """Pixels (B, 3, T, H, W) -> scaled latents, sampled from the VAE's posterior."""
        return self.vae.sample(self.vae.encode(video, draws), draws)

    def encode_empty_caption(self, device: torch.device) -> None:
        """STDiT learns its null caption, but Wan's is the empty one, which the text encoder must supply."""
        if isinstance(self.model, Wan):
            with moved_to(self.text_encoder, device):
                [self.model.empty_caption] = self.text_encoder([""])

    def denoise(
        self, predict: Predict, z: Tensor, sampling: Sampling, edit: Tensor | None, rng: BatchRNG
    ) -> Tensor:
        objective, shape = self.objective, (sampling.frames, *sampling.size)
        if sampling.sampler not in (None, *FLOW_SAMPLERS):
            raise InputError(f"--sampler is euler, adams or unipc for this model, not {sampling.sampler}")
        if isinstance(objective, RectifiedFlow):
            objective = replace(objective, shift=sampling.shift or objective.shift)
            if sampling.sampler in MULTISTEP_SAMPLERS:
                solve = MULTISTEP_SAMPLERS[sampling.sampler]
                return solve(objective, predict, z, shape, sampling.steps, sampling.guidance, edit)
        elif sampling.sampler or sampling.shift:
            raise InputError(
                "--sampler and --shift are for rectified flow, and this model was trained with DDPM"
            )
        return objective.sample(predict, z, shape, sampling.steps, sampling.guidance, edit, rng)

    @torch.no_grad()
    def generate(
        self,
        prompts: list[str],
        positions: range,
        seed: int,
        sampling: Sampling,
        conditions: list[Condition] | None = None,
        **extra: Tensor,
    ) -> Iterator[np.ndarray]:
        """Yield each loop's new frames as uint8 (B, T, H, W, 3).

        `positions` numbers the prompts. A clip depends on the seed and its position, not on the batch.
        `extra` goes to the network: further conditions (B, ...) that a forked one takes.
        """
        device = next(self.model.parameters()).device
        shape = (sampling.frames, *sampling.size)
        frame_rate = STILL_FPS if sampling.frames == 1 else sampling.fps
        fps = torch.full((len(prompts),), frame_rate, device=device)
        align = sampling.align or self.vae.latent_frames(self.vae.chunk_frames)
        overlap = loop_overlap_frames(self.vae, sampling) if sampling.loop > 1 else 0
        guided = sampling.guidance != 1
        predictor = guided_predictor if guided else unguided_predictor
        tail = None  # the last `overlap` pixel frames of the previous loop
        for loop in range(sampling.loop):
            rng = BatchRNG(seed, "sample", loop, positions, device)
            z = rng.normal(*self.vae.latent_shape(*shape))  # (B, C, T, H, W)

            # Conditioning frames replace the noise: first the references, then the previous loop's tail.
            edit = torch.ones(len(z), z.shape[2], device=device)  # (B, T)
            conditioned = False
            for index, (references, pastes) in enumerate(conditions or []):
                for paste in pastes:
                    if paste.loop == loop:
                        paste_rng = BatchRNG(seed, "reference", paste.reference, [positions[index]], device)
                        reference = self.encode(references[paste.reference], paste_rng)[0]
                        paste_into(z[index], edit[index], reference, paste, align)
                        conditioned = True
            if tail is not None:
                tail_latents = self.encode(tail, rng)
                z[:, :, : tail_latents.shape[2]] = tail_latents
                edit[:, : tail_latents.shape[2]] = 0
                conditioned = True

            captions = [sampling.caption(prompt, loop) for prompt in prompts]
            if guided and sampling.negative_prompt is not None:
                captions += [sampling.negative_prompt] * len(prompts)
            with moved_to(self.text_encoder, device):  # a large one may wait on the CPU between batches
                features = self.text_encoder(captions)
            y, y_mask = batch_features(features, self.text_encoder.max_length, device)

            predict = predictor(self.model, y, y_mask, fps, sampling.size, self.group, **extra)
            with reuse_outputs(caption_layers(self.model)):
                z = self.denoise(predict, z, sampling, edit if conditioned else None, rng)
            video = self.vae.decode(z, sampling.frames)  # (B, 3, frames, height, width)
            yield to_frames(video if loop == 0 else video[:, :, overlap:])
            tail = video[:, :, sampling.frames - overlap :]

    def previews(
        self, prompts: list[str], seed: int, sampling: Sampling, batch_size: int, loop_syntax: bool = False
    ) -> list[np.ndarray]:
        """The first loop's clip for each prompt, as uint8 (T, H, W, 3).

        The prompts are only text, as the data's captions are. Set `loop_syntax` for those that a user wrote.
        """
        sampling = replace(sampling, loop_syntax=loop_syntax)
        clips: list[np.ndarray] = []
        for start in range(0, len(prompts), batch_size):
            batch = prompts[start : start + batch_size]
            positions = range(start, start + len(batch))
            clips.extend(next(self.generate(batch, positions, seed, sampling)))
        return clips


keep_old_names(__name__)  # release 0.1's names still import from here
