"""What sample.py is asked for: prompts, each perhaps with reference files and a mask strategy."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from data.buckets import Size
from data.media import Resize, probe, read_window
from data.text_files import MAX_CAPTION
from models.conditioning import Paste, parse_strategy
from models.messages import InputError
from models.prompts import prompt_at

MAX_REFERENCE_PIXELS = 1 << 28  # over all frames, at the size being made: 2,600 frames of 240p


class Request(NamedTuple):
    prompt: str
    references: list[Path]
    pastes: list[Paste]


def for_each(values: list[str] | None, count: int, flag: str) -> list[str]:
    if values and len(values) not in (1, count):
        raise InputError(f"{flag} has {len(values)} values for {count} prompt(s): give one for all, or one for each")
    return (values or [""]) * (count // len(values or [""]))


def make_requests(
    prompts: list[str], references: list[str] | None, strategies: list[str] | None, loops: int
) -> list[Request]:
    """As in Open-Sora, a prompt may end in {"reference_path": "a.png;b.png", "mask_strategy": "0"}."""
    requests, count = [], len(prompts)
    flags = for_each(references, count, "--reference-path"), for_each(strategies, count, "--mask-strategy")
    for prompt, reference, strategy in zip(prompts, *flags, strict=True):
        if len(prompt) > MAX_CAPTION:
            raise InputError(f"a prompt is longer than the limit of {MAX_CAPTION:,} characters")
        if own := re.search(r'\{\s*"(reference_path|mask_strategy)".*', prompt):
            try:
                settings = json.loads(own[0])
            except (ValueError, RecursionError) as error:
                raise InputError(f"the JSON that ends the prompt {prompt[:60]!r} is not valid: {error}") from None
            prompt = prompt[: own.start()].strip()
            reference, strategy = (
                str(settings.get("reference_path", reference)),
                str(settings.get("mask_strategy", strategy)),
            )
        files = [
            Path(name) for name in ([reference] if Path(reference[:255]).is_file() else reference.split(";")) if name
        ]
        if absent := [file for file in files if not file.exists()]:
            raise InputError(f"the reference {absent[0]}: no such file")
        if len(files) > 1 and not strategy:
            raise InputError("several references need a --mask-strategy, such as '0;0,1,0,-1,1' to join two images")
        prompt_at(prompt, 0)  # a mistake in its loops shows now, and not after the model has loaded
        requests.append(Request(prompt, files, parse_strategy(strategy or "0" * len(files), len(files), loops)))
    return requests


def read_reference(path: Path, size: Size) -> Tensor:
    """uint8 (1, 3, T, H, W): all frames, resized and cropped as in training."""
    known = probe(path)
    if known.frames * size[0] * size[1] > MAX_REFERENCE_PIXELS:
        limit = MAX_REFERENCE_PIXELS // (size[0] * size[1])
        raise InputError(f"the reference {path} has {known.frames:,} frames; the limit at this size is {limit:,}")
    return torch.from_numpy(read_window(path, known, range(known.frames), size)).permute(3, 0, 1, 2)[None]


def read_given(path: Path, size: Size, frames: int, resize: Resize) -> Tensor:
    """uint8 (1, 3, frames, H, W): a file's first frame, or its last few, of which the first repeats if it is short."""
    known = probe(path)
    numbers = [max(number, 0) for number in range(known.frames - frames, known.frames)] if frames > 1 else [0]
    return torch.from_numpy(read_window(path, known, numbers, size, resize)).permute(3, 0, 1, 2)[None]
