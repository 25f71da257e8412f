"""What sample.py is asked for: prompts, each perhaps with reference files and a mask strategy."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from data.text_files import MAX_CAPTION
from models.conditioning import Paste, parse_strategy
from models.messages import InputError
from models.prompts import prompt_at


class Request(NamedTuple):
    prompt: str
    references: list[Path]
    pastes: list[Paste]


def for_each(values: list[str] | None, count: int, flag: str) -> list[str]:
    if values and len(values) not in (1, count):
        raise InputError(f"{flag} has {len(values)} values for {count} sample(s): give one for all, or one for each")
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
            reference = str(settings.get("reference_path", reference))
            strategy = str(settings.get("mask_strategy", strategy))
        names = [reference] if Path(reference[:255]).is_file() else reference.split(";")  # a name may hold a ";"
        files = [Path(name) for name in names if name]
        if absent := [file for file in files if not file.exists()]:
            raise InputError(f"the reference {absent[0]}: no such file")
        if len(files) > 1 and not strategy:
            raise InputError("several references need a --mask-strategy, such as '0;0,1,0,-1,1' to join two images")
        prompt_at(prompt, 0)  # a mistake in its loops shows now, and not after the model has loaded
        requests.append(Request(prompt, files, parse_strategy(strategy or "0" * len(files), len(files), loops)))
    return requests
