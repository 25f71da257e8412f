"""Checkpoints and model.pt.

    model.pt                 format, task, config, the EMA weights under "model", and a small autoencoder under "vae"
    checkpoints/step-N/
        state.json           the step, the place in the data, the flags and the number of shards
        frozen.pt            like model.pt, but with only the tensors that are not trained
        shard-R.pt           {parameter name: its weight, its EMA and its optimiser state} for rank R's parameters
    base.pt                  with LoRA, the one frozen.pt of all checkpoints

Nothing is keyed by rank, so any number of ranks can resume. All ranks must see the same file system.
"""

import json
import os
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from models.ema import EMA
from models.lora import merged
from models.messages import InputError, say
from models.sharded import split_like, whole
from models.weights import Weights, own_storage, read_file, write_file

FORMAT = 1
KEEP_NEWEST = 3
Saved = dict[str, Any]  # the content of a model.pt


def checkpoints(out: Path) -> dict[int, Path]:
    """The complete checkpoints of a run by step, oldest first."""
    found = [path for path in (out / "checkpoints").glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return dict(sorted((int(path.name[5:]), path) for path in found))


def check_format(content: Any, path: Path) -> None:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by nanoreel")
    if content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}, newer than this nanoreel's {FORMAT}: upgrade it")


def read_state(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / "state.json"
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{path} is missing or damaged") from None
    check_format(state, path)
    return state


def shard_files(checkpoint: Path, state: dict[str, Any]) -> list[Path]:
    return [checkpoint / f"shard-{rank}.pt" for rank in range(state["shards"])]


def read_shards(checkpoint: Path) -> dict[str, Weights]:
    files = shard_files(checkpoint, read_state(checkpoint))
    return {name: entry for file in files for name, entry in read_file(file).items()}


def read_checkpoint(checkpoint: Path, which: str = "ema") -> Saved:
    """A checkpoint in the form of a model.pt, with its "ema" or its training "weight"."""
    saved = read_file(checkpoint / read_state(checkpoint)["frozen"])
    saved["model"] |= {name: entry[which] for name, entry in read_shards(checkpoint).items()}
    if which == "ema":  # for sharing: with any adapters merged, and under the keys that the run started from
        saved["model"] = merged(saved["model"])
        if names := saved.pop("original_keys", None):
            saved["model"] = {key: saved["model"][ours].view(shape) for ours, (key, shape) in names.items()}
    return saved


def read_model(path: Path) -> Saved:
    """From a run folder, one of its checkpoints or a model.pt."""
    if (path / "state.json").exists():
        return read_checkpoint(path)
    if path.is_dir() and not (path / "model.pt").exists():
        raise InputError(f"{path} holds no model.pt: give a run folder that has saved, a checkpoint or a model.pt")
    saved = read_file(path / "model.pt" if path.is_dir() else path)
    check_format(saved, path)
    return saved


def damage(checkpoint: Path) -> str | None:
    """The first file that is missing or fails its checksum."""
    file = checkpoint / "state.json"
    try:
        state = json.loads(file.read_bytes())
        check_format(state, file)
        for file in [checkpoint / state["frozen"], *shard_files(checkpoint, state)]:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip():
                    return file.name
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return file.name
    return None


def find_resume(out: Path) -> Path | None:
    """The newest whole checkpoint, or None for a new run. Damaged ones after it are renamed, not removed."""
    damaged: list[tuple[Path, str]] = []
    for checkpoint in reversed(checkpoints(out).values()):
        if file := damage(checkpoint):
            damaged.append((checkpoint, file))
            continue
        for path, file in damaged:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
            say(f"{path / file} is missing or damaged: falling back to {checkpoint.name}")
        if not (out / "model.pt").exists():
            write_file(checkpoint / "model.partial", read_checkpoint(checkpoint))
            (checkpoint / "model.partial").replace(checkpoint / "model.pt")
        if (checkpoint / "model.pt").exists():  # the last save may have been cut off just before this move
            (checkpoint / "model.pt").replace(out / "model.pt")
        return checkpoint
    if damaged:
        path, file = damaged[0]
        raise InputError(f"{path / file} is missing or damaged, and no earlier checkpoint is whole: use a new --out")
    if (out / "model.pt").exists():
        raise InputError(f"{out} has a model.pt but no checkpoint to resume: use a new --out, with --init {out}")
    return None


def load_optimizer(checkpoint: Path, inner: torch.optim.Optimizer, ema: EMA) -> None:
    """Restore the optimiser state and the EMA of the parameters that this rank owns now."""
    entries, state = read_shards(checkpoint), {}
    names = {id(parameter): name for name, parameter in ema.owned.items()}
    for index, parameter in enumerate(p for group in inner.param_groups for p in group["params"]):
        name = names[id(parameter)]
        entry = {key: split_like(value.clone(), parameter) for key, value in entries[name].items() if key != "weight"}
        ema.averages[name].copy_(entry.pop("ema"))
        state[index] = entry
    # ZeRO's own load_state_dict would keep a second copy of the moments on the device.
    inner.load_state_dict({"state": state, "param_groups": inner.state_dict()["param_groups"]})


def sync(*paths: Path) -> None:
    """Return only when these files or folders would outlast a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def save_checkpoint(
    out: Path,
    state: dict[str, Any],
    about: Saved,
    inner: torch.optim.Optimizer,
    ema: EMA,
    keep_every: int,
    group: dist.ProcessGroup,
) -> None:
    """Every rank calls this. `about` is model.pt without the weights. A kill at any point leaves whole files."""
    rank, partial = dist.get_rank(), out / "checkpoints" / "partial"
    if rank == 0:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    dist.barrier(group)
    shard = {}
    for name, parameter in ema.owned.items():
        entry = {"weight": parameter, "ema": ema.averages[name], **inner.state.get(parameter, {})}
        entry = {key: whole(value) for key, value in entry.items()}
        if ema.owners[name] == rank:
            shard[name] = own_storage(entry)
    rest = {key: whole(value) for key, value in ema.model.state_dict().items() if key not in ema.owners}
    write_file(partial / f"shard-{rank}.pt", shard)
    with ThreadPoolExecutor(1) as background:  # the shard goes to the disk while model.pt is put together
        synced = background.submit(sync, partial / f"shard-{rank}.pt")
        dist.barrier(group)
        if rank == 0:
            frozen = "../../base.pt" if about["config"].get("lora_rank") else "frozen.pt"
            if frozen == "frozen.pt" or not checkpoints(out):
                write_file(partial / frozen, {"format": FORMAT, **about, "model": own_storage(rest)})
            header = {"format": FORMAT, "task": about["task"], "shards": dist.get_world_size(), "frozen": frozen}
            write_file(partial / "state.json", json.dumps(header | state, indent=1))
            latest = {"config": about["config"]}  # base.pt has that of the first launch
            write_file(partial / "model.pt", read_checkpoint(partial) | latest)
            sync(partial / frozen, partial / "state.json", partial / "model.pt", partial)
        synced.result()
    dist.barrier(group)
    if rank == 0:
        complete = partial.rename(partial.with_name(f"step-{state['step']}"))
        sync(complete.parent)
        (complete / "model.pt").replace(out / "model.pt")
        for step, old in list(checkpoints(out).items())[:-KEEP_NEWEST]:
            if not keep_every or step % keep_every:
                shutil.rmtree(old.rename(partial))  # renamed first, so that no half checkpoint keeps its name
    dist.barrier(group)
