"""What both evaluators share: how the run read its data, and a folder that no other evaluation's results are in."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist

from data.cli.flags import ClipArgs
from data.cli.launch import locate, saved_flags
from data.cli.log import lock_run_dir
from data.cli.parser import as_typed
from data.clips import file_stamp
from data.dataset import Index
from data.formats.writer import numbered
from models.runtime.checkpoint import newest_state, run_folder
from models.runtime.config import Layer, plain
from models.runtime.console import InputError
from models.runtime.distributed import all_gather_dict, on_rank_zero

LAYOUT_FLAGS = ("root", "caption_column", "frame_folders", "encoding", "camera")


def trained_with(name: str, data: Path | None, flags: tuple[str, ...]) -> Layer:
    """These flags as the run of this model had them, if there is one. --root goes only with that run's data."""
    run = run_folder(name)
    state = newest_state(run)
    if not state:
        return {}
    saved = saved_flags(ClipArgs, state, run)
    own_data = filter(None, (state["flags"]["data"], state["flags"]["val_data"]))
    is_own_data = data and data.resolve() in [Path(locate(path, state, run)).resolve() for path in own_data]
    return {flag: saved[flag] for flag in flags if flag in saved and (flag != "root" or is_own_data)}


def validated_on(name: str) -> Layer:
    """As --data, the files among which this model's run has held some out."""
    run = run_folder(name)
    state = newest_state(run)
    path = state and (state["flags"]["val_data"] or state["flags"]["data"])
    return {"data": Path(locate(path, state, run))} if state and path else {}


def _request(args: Any, weights: list[str | None]) -> str:
    """A hash of the flags, of the files that they name, and of the fingerprints in `weights`."""
    without_effect = ("out", "batch_size", "workers", "device", "offload", "rate_is_stated")
    flags = {name: value for name, value in vars(args).items() if name not in without_effect}
    files = {name: (x.resolve(), file_stamp(x)) for name, x in flags.items() if isinstance(x, Path)}
    return hashlib.sha256(ascii(plain([flags | files, weights])).encode()).hexdigest()[:16]


def open_folder(args: Any, parent: Path, model: str, weights: list[str | None]) -> tuple[Path, Index]:
    """Lock --out, else a folder in `parent` that is named after the model. Every rank calls this.

    Results are replaced only by an identical request. `weights` identifies each network that takes part.
    """
    request = _request(args, weights)

    def is_free(out: Path) -> bool:
        marker = out / "request"
        return not (out / "metrics.json").exists() or (marker.exists() and marker.read_text() == request)

    def choose() -> Path:
        defaults = (parent / name for name in numbered(run_folder(model).name))
        out = args.out or next(filter(is_free, defaults))
        lock_run_dir(out, training=False)
        if not is_free(out):
            raise InputError(f"--out {out} holds another evaluation: give a new folder, or delete that one")
        (out / "request").write_text(request)
        shutil.rmtree(out / "problems", ignore_errors=True)
        return out

    out = on_rank_zero(choose)
    return out, Index(out / "data.jsonl", out / "problems", earlier=out / "data.jsonl")


def describe(args: Any) -> Layer:
    """The flags as metrics.json gives them."""
    flags = plain(args)
    return flags | {name: as_typed(x) if x else None for name, x in flags.items() if isinstance(x, tuple)}


def shard(items: range | list[int]) -> list[int]:
    return list(items[dist.get_rank() :: dist.get_world_size()])


def gather(local: dict[int, Any]) -> list[Any]:
    """The values of all ranks, in the order of their keys."""
    shards = all_gather_dict(dist.get_rank(), local).values()
    merged = {key: value for entries in shards for key, value in entries.items()}
    return [merged[key] for key in sorted(merged)]
