"""Telling apart the two experts of Wan 2.2's A14B models, which have the same keys and shapes, and their adapters."""

import re
from pathlib import Path

from models.runtime.checkpoint import Checkpoint, expert_of
from models.runtime.config import Layer
from models.runtime.console import InputError
from models.runtime.pretrained import absolute_name, find_part, read_json

OTHER = {"high": "low", "low": "high"}
FOLDERS = {"high": ("transformer", "high_noise_model"), "low": ("transformer_2", "low_noise_model")}
# As in wan2.2_t2v_high_noise_14B and Wan2_2-T2V-A14B-HIGH_fp8. A small "low" alone may be part of "low_poly".
_NAMED = re.compile(r"(?<![A-Za-z])(?:(?i:high|low)(?=[_ -]?(?i:noise))|(?:HIGH|LOW)(?![A-Za-z]))")
_SWAPS = {"high": "low", "High": "Low", "HIGH": "LOW", "low": "high", "Low": "High", "LOW": "HIGH"}


def pipeline_index(name: str) -> Layer:
    """The model_index.json of a diffusers folder or hub name, else nothing."""
    file = find_part(name, "model_index.json")
    return read_json(file) if file else {}


def has_experts(name: str) -> bool:
    """Whether this is a whole A14B model, in diffusers' layout or the original's."""
    configs = (f"{folder}/config.json" for _, folder in FOLDERS.values())
    return bool(pipeline_index(name).get("boundary_ratio") or find_part(name, *configs))


def expert_in_name(path: Path) -> str | None:
    """The expert that a file's name gives, else a folder such as low_noise_model, unless it gives both."""
    words = _NAMED.findall(path.name) or _NAMED.findall(path.parent.name.lower())
    experts = {word.lower() for word in words}
    return experts.pop() if len(experts) == 1 else None


def identify(name: str, given: str | None) -> Layer | None:
    """Which expert these weights are, and where the other should be. `given` is --expert."""
    source = absolute_name(name)
    if has_experts(name):
        return {"name": given or "high", "source": source}
    if pipeline_index(name):  # of one transformer
        return None
    path = Path(source)
    named = expert_in_name(path)
    swapped = _NAMED.sub(lambda word: _SWAPS.get(word[0], word[0]), f"{path.parent.name}/{path.name}")
    beside = path.with_name(swapped.partition("/")[2])
    other = beside if beside != path and beside.exists() else path.parent.parent / swapped
    for folder in (path, path.parent):
        for expert, names in FOLDERS.items():
            if folder.name in names and has_experts(str(folder.parent)):
                named, other = expert, folder.parent
    return {"name": named or given, "source": str(other) if named else None} if named or given else None


def check_expert(ckpt: Checkpoint | None, wanted: str | None) -> None:
    """For --expert, or with None for --other-expert: these weights must be that expert, or either."""
    own = ckpt and expert_of(ckpt["config"])
    if not (ckpt and own):
        raise InputError("--expert and --other-expert are for Wan 2.2's A14B. A lone file needs --expert")
    if wanted not in (None, own):
        raise InputError(
            f"{ckpt['name']} is the {own}-noise expert. The {wanted}-noise one is another file or run"
        )
