"""What a dry run learns of the hub's weights without downloading them: their sizes and their shapes."""

from fnmatch import fnmatch
from itertools import product
from pathlib import PurePosixPath

import torch

from models.runtime.console import InputError
from models.runtime.pretrained import (
    PICKLED_NAMES,
    SAFE_NAMES,
    ExternalCheckpoint,
    find_part,
    hub_client,
    is_hub_name,
    read_json,
    with_shards,
)

# A part is a subfolder of a diffusers pipeline, or one of these files in Wan's own layout, or the whole model.
PART_FILES = {"vae": ["*_VAE.pth"], "text_encoder": ["models_t5_*.pth"]}


def list_weights(name: str, part: str) -> dict[str, int]:
    """The sizes in bytes of the files that hold this part of a model on the hub."""
    with hub_client(name) as hub:
        listing = list(hub.list_repo_tree(name, recursive=True))
    is_network = part not in PART_FILES
    folders = ("transformer*/", "*_noise_model/") if is_network else (f"{part}/",)  # with both experts
    layouts = product((*folders, ""), (SAFE_NAMES, PICKLED_NAMES))
    choices = [[folder + pattern for pattern in with_shards(names)] for folder, names in layouts]
    for patterns in (PART_FILES.get(part, []), *choices):
        if files := [file for file in listing if any(fnmatch(file.path, each) for each in patterns)]:
            return {file.path: file.size for file in files}
    raise InputError(f"{name} holds no weights that could be its {part}")


def missing_bytes(name: str, part: str) -> int:
    """How much of this part is not yet in the hub's cache on this machine."""
    files = list_weights(name, part)
    with hub_client(name) as hub:
        return sum(size for file, size in files.items() if not hub.try_to_load_from_cache(name, file))


def describe_download(name: str, part: str) -> str:
    """What is left to download of this part, or nothing. A dry run needs neither the network nor the extras."""
    try:
        size = missing_bytes(name, part) if is_hub_name(name) else 0
    except InputError as error:
        return f"an unknown size for the {part}: {error}"
    return f"{size / 1e9:.3g} GB for the {part} of {name}" if size else ""


def read_headers(name: str, part: str) -> ExternalCheckpoint | None:
    """A model's config.json, and zeros of its weights' shapes, or None if reading it downloads no weights."""
    try:
        if not (is_hub_name(name) and missing_bytes(name, part)):
            return None
    except InputError:  # Then a download fails too, and says why, unless the cache has it all.
        return None
    files = list(list_weights(name, part))
    if not files[0].endswith(".safetensors"):
        raise InputError(
            f"a dry run cannot see inside {name}'s {files[0]}: `hf download {name}` fetches it"
        )
    with hub_client(name) as hub:
        headers = [hub.parse_safetensors_file_metadata(name, file).tensors for file in files]
    weights = {key: torch.zeros(()).expand(x.shape) for header in headers for key, x in header.items()}
    config_file = find_part(name, str(PurePosixPath(files[0]).with_name("config.json")))
    return ExternalCheckpoint(weights, read_json(config_file) if config_file else {})
