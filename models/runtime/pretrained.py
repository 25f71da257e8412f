"""Finding weights in what users have: a file, a Hugging Face or Open-Sora folder, a hub name, or one of our runs."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from models.runtime.checkpoint import Checkpoint, check_format, read_model
from models.runtime.console import InputError, import_extra, list_some
from models.runtime.weights import StateDict, read_file

# In order of preference. Each may also be split into shards, which an .index.json lists.
SAFE_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")
PICKLED_NAMES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
SUBFOLDERS = (".", "model", "vae")
# Where training programs keep the weights in their checkpoints, averaged ones first.
STATE_DICT_KEYS = ("state_dicts", "ema_model", "model_ema", "ema", "state_dict", "model")


class ExternalCheckpoint(NamedTuple):
    """Weights that another program wrote, and the config.json beside them."""

    weights: StateDict
    config: dict[str, Any]


def is_hub_name(name: str) -> bool:
    """owner/model, unless it could be a path."""
    path = Path(name)
    weights_file = path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not path.parent.exists() and not weights_file
    )


def absolute_name(name: str) -> str:
    """The same weights from any working directory."""
    return name if is_hub_name(name) else str(Path(name).resolve())


def download(name: str, patterns: list[str]) -> Path:
    hub = import_extra(
        "huggingface_hub", "pretrained", f"{name} is no path here, and fetching it from the hub"
    )
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client passes on those of its HTTP library
        raise InputError(
            f"{name} is no file or folder, and the hub does not give it ({type(error).__name__})"
        ) from None


def weights_file(folder: Path) -> Path | None:
    names = [name + index for name in (*SAFE_NAMES, *PICKLED_NAMES) for index in ("", ".index.json")]
    return next(
        (path for sub in SUBFOLDERS for name in names if (path := folder / sub / name).is_file()), None
    )


def find_or_download(name: str) -> Path:
    if not is_hub_name(name):
        return Path(name)
    for names in (SAFE_NAMES, PICKLED_NAMES):
        shards, indexes = [n.replace(".", "-0*.") for n in names], [n + ".index.json" for n in names]
        patterns = ["config.json", *names, *shards, *indexes]
        if weights_file(folder := download(name, patterns + [f"vae/{pattern}" for pattern in patterns])):
            break
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size < 1 << 24 else None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: expected a JSON object of at most 16 MB")
    return content


def read_sharded(index: Path) -> StateDict:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(
        isinstance(n, str) and Path(n).name == n for n in names.values()
    ):
        raise InputError(f"{index} needs a weight_map that names files beside it")
    return {
        k: v
        for name in sorted(set(names.values()))
        for k, v in extract_state_dict(read_file(index.with_name(name))).items()
    }


def extract_state_dict(content: Any) -> StateDict:
    for key in STATE_DICT_KEYS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    items = content.items() if isinstance(content, dict) else []
    return {str(key).removeprefix("module."): value for key, value in items if isinstance(value, Tensor)}


def layer_indices(keys: StateDict, prefix: str, rest: str = "") -> list[int]:
    """Each n that has a key starting with `prefix`n.`rest`."""
    pattern = re.compile(rf"{re.escape(prefix)}(\d{{1,3}})\.{re.escape(rest)}")
    return sorted({int(match[1]) for key in keys if (match := pattern.match(key))})


@contextmanager
def config_inference_errors(name: str, kind: str, weights: StateDict) -> Iterator[None]:
    """Around code that reads settings from these weights' shapes, which may be anything."""
    try:
        yield
    except KeyError as error:
        raise InputError(
            f"{name} is not a whole {kind}: {error} is missing. It has {list_some(weights, 3)}"
        ) from None
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{name}: {error}") from None


def infer_mlp_ratio(hidden: int, width: int) -> float:
    """An mlp_ratio that gives back `hidden` when its product with the width is rounded down."""
    return hidden / width if int(hidden / width * width) == hidden else (hidden + 0.5) / width


def read_weights(name: str) -> Checkpoint | ExternalCheckpoint:
    path = find_or_download(name)
    if (path / "model.pt").exists() or (path / "state.json").exists():
        return read_model(path)
    if path.is_dir():
        file = weights_file(path) or next(path.glob("ema.pt"), None)
        if not file:
            raise InputError(
                f"{name} holds no weights: expected a model.pt, {', '.join(SAFE_NAMES)} or model/ folder"
            )
        path = file
    content = read_sharded(path) if path.name.endswith(".index.json") else read_file(path)
    if isinstance(content, dict) and {"format", "task"} <= content.keys():
        check_format(content, path)
        return content
    if not (weights := extract_state_dict(content)):
        raise InputError(f"{path} holds no weights")
    configs = filter(Path.is_file, (path.with_name("config.json"), path.with_name("model") / "config.json"))
    return ExternalCheckpoint(weights, next(map(read_json, configs), {}))


def detect_task(loaded: Checkpoint | ExternalCheckpoint) -> str:
    """Which trainer's model this is. Another program's keys tell."""
    if not isinstance(loaded, ExternalCheckpoint):
        return loaded["task"]
    marks = {"x_embedder.": "dit", "z_proj.": "mar", "middle_block.": "pose", "quant_conv.": "vae"}
    return next(
        (task for mark, task in marks.items() if any(mark in key for key in loaded.weights)), "unknown"
    )
