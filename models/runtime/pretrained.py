"""Reading pretrained weights from a file, a Hugging Face or Open-Sora folder, a hub name or a nanoreel run.

`read_weights` is the entry point. The helpers after it let models/presets/ infer a config from a state dict.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from models.runtime.checkpoint import Checkpoint, find_corrupt_file, read_model
from models.runtime.console import InputError, import_extra, list_some
from models.runtime.files import is_intact
from models.runtime.weights import StateDict, read_file, read_metadata

# File names, in order of preference. Each file may also be split into shards, which an .index.json lists.
SAFE_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")
PICKLED_NAMES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
SUBFOLDERS = (".", "model", "vae")
# The keys under which other training programs nest the state dict in a checkpoint, EMA weights first.
STATE_DICT_KEYS = ("state_dicts", "ema_model", "model_ema", "ema", "state_dict", "model")
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
# These are never taken for an owner on the hub, where a stranger could publish under such a name.
_FOLDER_NAMES = (
    "runs", "run", "checkpoints", "ckpts", "experiments", "logs", "models", "out", "output", "outputs",
    "pretrained_models", "results", "weights",
)  # fmt: skip
_MAX_JSON_BYTES = 16 << 20
# A part of a state-dict key that only this task's model has.
_TASK_MARKERS = {
    "x_embedder.": "dit", "patch_embedding.weight": "dit", "z_proj.": "mar", "middle_block.": "pose",
    "quant_conv.": "vae", ".time_conv.": "vae",
}  # fmt: skip


class ExternalCheckpoint(NamedTuple):
    """Weights that another program wrote, and the config.json beside them."""

    weights: StateDict
    config: dict[str, Any]
    files: tuple[Path, ...] = ()  # which hold the weights


def is_hub_name(name: str) -> bool:
    """Whether `name` has the Hugging Face form owner/model, and is not a path, not even a mistyped one."""
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name):  # The hub allows 96 characters.
        return False
    path = Path(name)
    if os.path.lexists(path) or path.suffix in _FILE_SUFFIXES or path.parent.name in _FOLDER_NAMES:
        return False
    is_beside_a_run = any(path.parent.glob("*/run.lock"))
    return not is_beside_a_run


def exists(name: str) -> bool:
    """Whether there may be weights under this name, without asking the hub."""
    return is_hub_name(name) or Path(name).exists()


def absolute_name(name: str) -> str:
    """A name that finds the same weights from any working directory."""
    if is_hub_name(name):
        return name
    path = Path(name)
    # A link to a file stays, because its target may lack its suffix and its neighbours, as in the hub's cache.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def failure_cause(error: BaseException) -> str:
    """One line on why the hub's client or transformers failed. Both wrap the cause in advice of their own."""
    if type(error).__name__ == "GatedRepoError":
        return "it is gated, so accept its terms on its page on the hub, and log in with `hf auth login`"
    if type(error).__name__ == "RepositoryNotFoundError":
        return "the hub has no such model, or it is private"
    if error.__cause__:
        return failure_cause(error.__cause__)
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _is_not_about_patterns(record: logging.LogRecord) -> bool:
    return "allow_patterns" not in record.getMessage()


@contextmanager
def hub_client(name: str) -> Iterator[Any]:
    """huggingface_hub, with any failure to fetch `name` turned into an InputError that gives its cause."""
    purpose = f"{name} is no path here, and fetching it from the hub"
    hub = import_extra("huggingface_hub", "pretrained", purpose)
    try:
        yield hub
    except Exception as error:  # The hub client passes on the exceptions of its HTTP library.
        raise InputError(
            f"{purpose} into {hub.constants.HF_HUB_CACHE} failed: {failure_cause(error)}"
        ) from None


def download(name: str, patterns: list[str]) -> Path:
    with hub_client(name) as hub:
        # Layouts are told apart by patterns that may match nothing, which deserves no warning and no bar.
        class LateBar(hub.utils.tqdm):  # type: ignore[name-defined]
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"delay": 3})

        logging.getLogger("huggingface_hub._snapshot_download").addFilter(_is_not_about_patterns)
        return Path(hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=LateBar))


def check_exists(name: str) -> None:
    """Refuse a mistyped path or hub name, without downloading any weights."""
    path = Path(name)
    if is_hub_name(name):
        download(name, ["config.json"])  # Unlike a query, this also works offline, from the hub's cache.
    elif not path.exists():
        kind = "file" if path.suffix in _FILE_SUFFIXES else "folder"
        where = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise InputError(f"{name}: no such {kind}{where}")


def weights_file(folder: Path) -> Path | None:
    """The preferred weights file or shard index in a Hugging Face or Open-Sora folder."""
    for subfolder, name, suffix in product(SUBFOLDERS, SAFE_NAMES + PICKLED_NAMES, ("", ".index.json")):
        path = folder / subfolder / (name + suffix)
        if path.is_file():
            return path
    return None


def with_shards(files: tuple[str, ...]) -> list[str]:
    return [*files, *(file.replace(".", "-0*.") for file in files)]


def find_or_download(name: str) -> Path:
    """The local path of `name`. Pickled files are downloaded only if the hub has no safetensors."""
    if not is_hub_name(name):
        check_exists(name)
        return Path(name)
    for files in (SAFE_NAMES, PICKLED_NAMES):
        indexes = [file + ".index.json" for file in files]
        patterns = ["config.json", *with_shards(files), *indexes]
        folder = download(name, patterns + [f"vae/{pattern}" for pattern in patterns])
        if weights_file(folder):
            break
    return folder


def find_part(name: str, *entries: str) -> Path | None:
    """The first of these files or subfolders that a folder or hub name has. No other one is downloaded."""
    for entry in entries:
        folder = download(name, [entry, f"{entry}/*"]) if is_hub_name(name) else Path(name)
        if (folder / entry).exists():
            return folder / entry
    return None


def read_json(path: Path) -> dict[str, Any]:
    return _json_object(path.read_bytes() if path.stat().st_size < _MAX_JSON_BYTES else "", path)


def _json_object(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: expected a JSON object of at most 16 MB")
    return content


def list_shards(index: Path) -> tuple[Path, ...]:
    """The files that a Hugging Face .index.json lists."""
    weight_map = read_json(index).get("weight_map")
    files = weight_map.values() if isinstance(weight_map, dict) else None
    if files is None or not all(isinstance(file, str) and Path(file).name == file for file in files):
        raise InputError(f"{index} needs a weight_map that names files beside it")
    return tuple(map(index.with_name, sorted(set(files))))


def extract_state_dict(content: Any) -> StateDict:
    """The weights inside another program's checkpoint, without DDP's "module." prefix."""
    if not isinstance(content, dict):
        return {}
    for key in STATE_DICT_KEYS:
        if isinstance(content.get(key), dict):
            content = content[key]
    return {str(key).removeprefix("module."): x for key, x in content.items() if isinstance(x, Tensor)}


def check_intact(model_file: Path) -> None:
    """Only nanoreel's own files are checked, because other programs may save without checksums."""
    if not is_intact(model_file):
        raise InputError(
            f"{model_file} is damaged. Relaunching the run that wrote it rebuilds its model.pt from a checkpoint"
        )


def read_weights(name: str) -> Checkpoint | ExternalCheckpoint:
    """Read a file, folder or hub name. Only what nanoreel wrote comes back as a Checkpoint."""
    path = find_or_download(name)
    if path.name == "model.pt" and path.with_name("run.lock").exists():
        path = path.parent
    if (path / "state.json").exists():
        if corrupt := find_corrupt_file(path):
            raise InputError(
                f"{path / corrupt} is missing or damaged: give another checkpoint, or the run folder"
            )
        return read_model(path)
    if (path / "model.pt").exists():
        check_intact(path / "model.pt")
        return read_model(path)
    if path.is_dir():
        file = weights_file(path) or next(path.glob("ema.pt"), None)
        if not file:
            raise InputError(
                f"{name} holds no weights: expected a model.pt, {', '.join(SAFE_NAMES)} or model/ folder"
            )
        path = file
    if re.search(r"-\d{5}-of-0*(?!1\b)[1-9]\d*\.", path.name):
        raise InputError(
            f"{path} is one shard of several: give the folder that has them all, and their index"
        )
    if path.name.endswith(".index.json"):
        files = list_shards(path)
        content: Any = {key: x for file in files for key, x in extract_state_dict(read_file(file)).items()}
    else:
        files = (path,)
        content = read_file(path)
    if isinstance(content, dict) and {"format", "task"} <= content.keys():
        check_intact(path)
        return read_model(path)
    state_dict = extract_state_dict(content)
    if not state_dict:
        raise InputError(f"{path} holds no weights")
    if exported_config := read_metadata(path).get("nanoreel_config"):
        return ExternalCheckpoint(state_dict, _json_object(exported_config, path), files)
    for config_file in (path.with_name("config.json"), path.with_name("model") / "config.json"):
        if config_file.is_file():
            return ExternalCheckpoint(state_dict, read_json(config_file), files)
    return ExternalCheckpoint(state_dict, {}, files)


def detect_task(loaded: Checkpoint | ExternalCheckpoint) -> str:
    """Which trainer this model belongs to. An external checkpoint is recognised by its keys."""
    if not isinstance(loaded, ExternalCheckpoint):
        return loaded["task"]
    for marker, task in _TASK_MARKERS.items():
        if any(marker in key for key in loaded.weights):
            return task
    return "unknown"


def rename_key(key: str, renames: dict[str, str]) -> str:
    """Apply each pattern's replacement in turn."""
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key)
    return key


def layer_indices(keys: StateDict, prefix: str, rest: str = "") -> list[int]:
    """Every n, in order, for which some key starts with f"{prefix}{n}.{rest}"."""
    pattern = re.compile(rf"{re.escape(prefix)}(\d{{1,3}})\.{re.escape(rest)}")
    return sorted({int(match[1]) for key in keys if (match := pattern.match(key))})


@contextmanager
def config_inference_errors(name: str, kind: str, weights: StateDict) -> Iterator[None]:
    """Wrap code that infers a config from a user's weights, so that odd keys or shapes raise InputError."""
    try:
        yield
    except KeyError as error:
        message = f"{name} is not a whole {kind}: {error} is missing. It has {list_some(weights, 3)}"
        raise InputError(message) from None
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{name}: {error}") from None


def infer_mlp_ratio(hidden: int, width: int) -> float:
    """An mlp_ratio for which int(mlp_ratio * width) == hidden, despite floating-point rounding."""
    ratio = hidden / width
    return ratio if int(ratio * width) == hidden else (hidden + 0.5) / width
