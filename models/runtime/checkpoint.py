"""An exponential moving average of the weights, sharded like the optimiser state."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from models.lora import merge_lora
from models.runtime.console import InputError, list_some, pluralize, print0
from models.runtime.weights import StateDict, compact_cpu_copy, read_file, write_file


class EMA:
    """Each rank averages the parameters that its optimiser `inner` updates, so all ranks together hold one copy."""

    def __init__(self, model: nn.Module, inner: torch.optim.Optimizer, decay: float) -> None:
        self.model, self.decay = model, decay
        updated = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
        self.owned = {name: p for name, p in model.named_parameters() if id(p) in updated}
        self.averages = {name: p.detach().clone() for name, p in self.owned.items()}
        names: list[list[str]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(names, list(self.owned))
        # Who saves each parameter. Under fully_shard every rank has a part of each, and they take turns.
        self.shared = all(owned == names[0] for owned in names)
        self.owners = {name: rank for rank, owned in enumerate(names) for name in owned}
        if self.shared:
            self.owners = {name: index % len(names) for index, name in enumerate(self.owned)}

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(
            self.decay, step / (step + 9)
        )  # a short run would otherwise average in its random start
        if self.owned:
            torch._foreach_lerp_(list(self.averages.values()), list(self.owned.values()), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights. Every rank takes part, and no extra copy is made."""
        self.swap()
        yield
        self.swap()

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Inside, the model has the EMA weights, is in eval mode and records no gradients. All ranks enter."""
        with self.applied(), torch.no_grad():
            self.model.eval()
            yield
            self.model.train()

    @torch.no_grad()
    def swap(self) -> None:
        for name, parameter in self.owned.items():
            weight = parameter.clone()
            parameter.copy_(self.averages[name])
            self.averages[name] = weight
        if not self.shared:
            for name, owner in self.owners.items():
                dist.broadcast(self.model.get_parameter(name).detach(), owner)


# Tensors that `fully_shard` has split among the ranks (docs/forking.md). Ordinary ones pass through unchanged.


def full_tensor(tensor: Tensor) -> Tensor:
    """All ranks that hold a part must call this."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def shard_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank has read. Scalars, such as Adam's step count, stay whole."""
    if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


# Checkpoints and model.pt.
#
#     model.pt                 format, task, config, the EMA weights under "model", and a small autoencoder under "vae"
#     checkpoints/step-N/
#         state.json           the step, the place in the data, the flags and the number of shards
#         frozen.pt            like model.pt, but with only the tensors that are not trained
#         shard-R.pt           {parameter name: its weight, its EMA and its optimiser state} for rank R's parameters
#     base.pt                  with LoRA, the one frozen.pt of all checkpoints
#
# Nothing is keyed by rank, so any number of ranks can resume. All ranks must see the same file system.


FORMAT = 1
KEEP_NEWEST = 3
Checkpoint = dict[str, Any]  # the content of a model.pt


def list_checkpoints(out: Path) -> dict[int, Path]:
    """The complete checkpoints of a run by step, oldest first."""
    found = [
        path for path in (out / "checkpoints").glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)
    ]
    return dict(sorted((int(path.name[5:]), path) for path in found))


def check_format(content: Any, path: Path) -> None:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by nanoreel")
    if content["format"] > FORMAT:
        raise InputError(
            f"{path} has format {content['format']}, newer than this nanoreel's {FORMAT}: upgrade it"
        )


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


def read_shards(checkpoint: Path) -> dict[str, StateDict]:
    files = shard_files(checkpoint, read_state(checkpoint))
    return {name: entry for file in files for name, entry in read_file(file).items()}


def read_checkpoint(checkpoint: Path, which: str = "ema") -> Checkpoint:
    """A checkpoint in the form of a model.pt, with its "ema" or its training "weight"."""
    saved = read_file(checkpoint / read_state(checkpoint)["frozen"])
    saved["model"] |= {name: entry[which] for name, entry in read_shards(checkpoint).items()}
    if (
        which == "ema"
    ):  # for sharing: with any adapters merged, and under the keys that the run started from
        saved["model"] = merge_lora(saved["model"])
        if names := saved.pop("original_keys", None):
            saved["model"] = {key: saved["model"][ours].view(shape) for ours, (key, shape) in names.items()}
    return saved


def read_model(path: Path) -> Checkpoint:
    """From a run folder, one of its checkpoints or a model.pt."""
    if (path / "state.json").exists():
        return read_checkpoint(path)
    if path.is_dir() and not (path / "model.pt").exists():
        raise InputError(
            f"{path} holds no model.pt: give a run folder that has saved, a checkpoint or a model.pt"
        )
    saved = read_file(path / "model.pt" if path.is_dir() else path)
    check_format(saved, path)
    return saved


def find_corrupt_file(checkpoint: Path) -> str | None:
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
    for checkpoint in reversed(list_checkpoints(out).values()):
        if file := find_corrupt_file(checkpoint):
            damaged.append((checkpoint, file))
            continue
        for path, file in damaged:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
            print0(f"{path / file} is missing or damaged: falling back to {checkpoint.name}")
        if not (out / "model.pt").exists():
            write_file(checkpoint / "model.partial", read_checkpoint(checkpoint))
            (checkpoint / "model.partial").replace(checkpoint / "model.pt")
        if (checkpoint / "model.pt").exists():  # the last save may have been cut off just before this move
            (checkpoint / "model.pt").replace(out / "model.pt")
        return checkpoint
    if damaged:
        path, file = damaged[0]
        raise InputError(
            f"{path / file} is missing or damaged, and no earlier checkpoint is whole: use a new --out"
        )
    if (out / "model.pt").exists():
        raise InputError(
            f"{out} has a model.pt but no checkpoint to resume: use a new --out, with --init {out}"
        )
    return None


def load_optimizer(checkpoint: Path, optimizer: torch.optim.Optimizer, ema: EMA) -> None:
    """Restore the optimiser state and the EMA of the parameters that this rank owns now."""
    entries, state = read_shards(checkpoint), {}
    names = {id(parameter): name for name, parameter in ema.owned.items()}
    for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        name = names[id(parameter)]
        entry = {
            key: shard_like(value.clone(), parameter)
            for key, value in entries[name].items()
            if key != "weight"
        }
        ema.averages[name].copy_(entry.pop("ema"))
        state[index] = entry
    # ZeRO's own load_state_dict would keep a second copy of the moments on the device.
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def fsync_paths(*paths: Path) -> None:
    """Return only when these files or folders would outlast a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def save_checkpoint(
    out: Path,
    state: dict[str, Any],
    metadata: Checkpoint,
    optimizer: torch.optim.Optimizer,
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
        entry = {"weight": parameter, "ema": ema.averages[name], **optimizer.state.get(parameter, {})}
        entry = {key: full_tensor(value) for key, value in entry.items()}
        if ema.owners[name] == rank:
            shard[name] = compact_cpu_copy(entry)
    rest = {
        key: full_tensor(value) for key, value in ema.model.state_dict().items() if key not in ema.owners
    }
    write_file(partial / f"shard-{rank}.pt", shard)
    with ThreadPoolExecutor(1) as background:  # the shard goes to the disk while model.pt is put together
        synced = background.submit(fsync_paths, partial / f"shard-{rank}.pt")
        dist.barrier(group)
        if rank == 0:
            frozen = "../../base.pt" if metadata["config"].get("lora_rank") else "frozen.pt"
            if frozen == "frozen.pt" or not list_checkpoints(out):
                write_file(
                    partial / frozen, {"format": FORMAT, **metadata, "model": compact_cpu_copy(rest)}
                )
            header = {
                "format": FORMAT,
                "task": metadata["task"],
                "shards": dist.get_world_size(),
                "frozen": frozen,
            }
            write_file(partial / "state.json", json.dumps(header | state, indent=1))
            latest = {"config": metadata["config"]}  # base.pt has that of the first launch
            write_file(partial / "model.pt", read_checkpoint(partial) | latest)
            fsync_paths(partial / frozen, partial / "state.json", partial / "model.pt", partial)
        synced.result()
    dist.barrier(group)
    if rank == 0:
        complete = partial.rename(partial.with_name(f"step-{state['step']}"))
        fsync_paths(complete.parent)
        (complete / "model.pt").replace(out / "model.pt")
        for step, old in list(list_checkpoints(out).items())[:-KEEP_NEWEST]:
            if not keep_every or step % keep_every:
                shutil.rmtree(
                    old.rename(partial)
                )  # renamed first, so that no half checkpoint keeps its name
    dist.barrier(group)


# What a resume may change: never the model, and anything else with a line that says so.


# Entries of a config that do not change what the weights mean. A large encoder may move; its fingerprint may not.
IGNORED_ON_RESUME = ("sampling", "source", "latent_scale")


def config_differences(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [key for key in new if key in old and key not in IGNORED_ON_RESUME]
        return [
            line
            for key in keys
            for line in config_differences(old[key], new[key], f"{name}.{key}".lstrip("."))
        ]
    return [] if old == new else [f"{name} was {old} and is now {new}"]


def check_task(ckpt: Checkpoint, task: str, path: object) -> None:
    if ckpt["task"] != task:
        raise InputError(
            f"{path} holds the task '{ckpt['task']}', not '{task}': it is train_{ckpt['task']}.py's"
        )


def check_same_model(old_config: dict[str, Any], config: dict[str, Any], out: object) -> None:
    if changed := config_differences(old_config, config):
        raise InputError(
            f"{out} cannot resume with another model: {list_some(changed, 4)}. Use a new --out"
        )


def resume_position(old_state: dict[str, Any], new_state: dict[str, Any], stream: int) -> tuple[int, int]:
    """Say how this launch differs from the saved one. Returns this stream's epoch, and the batches consumed of it."""
    print0(f"resuming from step {old_state['step']}")
    for flag, value in new_state["flags"].items():
        if flag != "out" and old_state["flags"].get(flag, value) != value:
            moot = ", but the run continues from its own weights: a new start needs a new --out" * (
                flag == "init"
            )
            print0(f"--{flag.replace('_', '-')} changed from {old_state['flags'][flag]} to {value}{moot}")
    was, now = (
        " + ".join(data["global_batch"] for data in state["data"].values())
        for state in (old_state, new_state)
    )
    if (was, old_state["ranks"]) != (now, new_state["ranks"]):
        print0(
            f"the global batch was {was} on {pluralize(old_state['ranks'], 'rank')}, and is now {now} on {new_state['ranks']}"
        )
    changed = [
        key
        for key, data in new_state["data"].items()
        if data["fingerprint"] != old_state["data"].get(key, {}).get("fingerprint")
    ]
    if changed:
        print0(
            "the data or the buckets changed: starting a new epoch"
            + " of what changed" * (len(new_state["data"]) > 1)
        )
    if not all(data["exact"] for data in new_state["data"].values()):
        print0("a dataset is a stream, which starts again from its beginning: this resume is not exact")
    key = str(stream)
    epoch, batches = old_state["places"].get(key, (-1, 0))
    if key in changed:
        return epoch + 1, 0
    return epoch, batches * old_state["data"][key]["batch_size"] // new_state["data"][key]["batch_size"]
