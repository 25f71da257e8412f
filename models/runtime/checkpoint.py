"""Sharded checkpoints: saving, reading and resuming them.

A run folder holds these files:

    model.pt            The file to share, replaced at every save: "format", "task", "config", the EMA
                        weights under "model", and, if the autoencoder is small, its weights under "vae".
    lora.safetensors    With LoRA only, and also replaced at every save: the adapters' EMA weights alone.
    checkpoints/step-N/
        state.json      The step, the position in the data, the flags, the working directory, the gradient
                        scaler's state and the number of shards.
        frozen.pt       Like model.pt, but "model" has only what is not trained: frozen weights and buffers.
        shard-R.pt      Written by rank R: {parameter name: its "weight", its "ema" and its optimiser state}.
        keep            An empty file that protects the checkpoint from being deleted.
    vae-HASH.pt         The autoencoder, if it is too large for model.pt and came from another nanoreel run.
    base.pt             With LoRA only: one frozen.pt for all checkpoints, which then have none of their own.

If the config names a "base", as in LoRA on Wan's released weights, no file holds a copy of those weights.

Only the trained parameters are sharded across ranks. Each is stored whole in exactly one shard, with its EMA
and optimiser state. Rank 0 writes all other files. Entries are keyed by parameter name and never by rank, so
a run can resume with any world size. All ranks must see the same file system. No random state is saved,
because none is needed (see rng.py).
"""

import json
import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from models.lora import merge_lora
from models.runtime import adapters
from models.runtime.console import InputError, list_some, pluralize, print0
from models.runtime.ema import EMA
from models.runtime.weights import (
    StateDict,
    compact_cpu_copy,
    fingerprint,
    is_intact,
    read_file,
    write_file,
)

FORMAT = 1
KEEP_NEWEST = 3  # checkpoints that stay, besides those that --keep-every has kept
# These config entries do not change what the weights mean. A large encoder's "source" path may change on a
# resume, but its fingerprint may not.
IGNORED_ON_RESUME = ("sampling", "source", "latent_scale")
Checkpoint = dict[str, Any]  # the content of a model.pt


# These two serve forks that use fully_shard (docs/forking.md). Ordinary tensors pass through unchanged.


def full_tensor(tensor: Tensor) -> Tensor:
    """All-gather a DTensor. Every rank that holds a slice of it must call this."""
    if isinstance(tensor, DTensor):
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
    return tensor


def shard_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """This rank's slice of a tensor that every rank has read. Scalars, such as Adam's step, stay whole."""
    if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


# Reading. `out` is a run folder, and `checkpoint` is one of its checkpoints/step-N folders.


def list_checkpoints(out: Path) -> dict[int, Path]:
    """The complete checkpoints of a run by step, oldest first."""
    by_step = []
    for path in (out / "checkpoints").glob("step-*"):
        if match := re.fullmatch(r"step-([0-9]+)", path.name):
            by_step.append((int(match[1]), path))
    return dict(sorted(by_step))


def check_format(content: Any, path: Path) -> None:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by nanoreel")
    version = content["format"]
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, newer than this nanoreel's {FORMAT}: upgrade it")


def read_state(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / "state.json"
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{path} is missing or damaged") from None
    check_format(state, path)
    return state


def readable_states(out: Path) -> dict[int, dict[str, Any]]:
    """The state.json of each checkpoint by step, oldest first, leaving out any that is damaged."""
    states = {}
    for step, checkpoint in list_checkpoints(out).items():
        with suppress(InputError):
            states[step] = read_state(checkpoint)
    return states


def frozen_file(checkpoint: Path, state: dict[str, Any]) -> Path:
    """The checkpoint's frozen.pt, or a LoRA run's base.pt."""
    path = checkpoint / state["frozen"]
    return path if path.parent == checkpoint else path.resolve()


def shard_files(checkpoint: Path, state: dict[str, Any]) -> list[Path]:
    return [checkpoint / f"shard-{rank}.pt" for rank in range(state["shards"])]


def read_shards(checkpoint: Path) -> dict[str, StateDict]:
    """The entries of all shards, by parameter name."""
    files = shard_files(checkpoint, read_state(checkpoint))
    return {name: entry for file in files for name, entry in read_file(file).items()}


def read_checkpoint(checkpoint: Path, which: str = "ema") -> Checkpoint:
    """Assemble a checkpoint into the form of a model.pt. `which` is "ema" or the training "weight"."""
    ckpt = read_file(frozen_file(checkpoint, read_state(checkpoint)))
    ckpt.pop("init", None)
    ckpt["model"] |= {name: entry[which] for name, entry in read_shards(checkpoint).items()}
    if which == "ema" and "base" not in ckpt["config"]:
        # EMA weights are for sharing, so LoRA is merged in, and the keys are those the run started from.
        ckpt["model"] = state_dict = merge_lora(ckpt["model"])
        if key_map := ckpt.pop("original_keys", None):
            ckpt["model"] = {key: state_dict[ours].view(shape) for ours, (key, shape) in key_map.items()}
    return ckpt


def kept_vae_file(out: Path, vae_fingerprint: str | None) -> Path:
    return out / f"vae-{vae_fingerprint}.pt"


def with_kept_vae(ckpt: Checkpoint, out: Path) -> Checkpoint:
    """Add the autoencoder that the run folder keeps, if any, as though the checkpoint had embedded it."""
    file = kept_vae_file(out, ckpt.get("config", {}).get("vae", {}).get("fingerprint"))
    return ckpt | {"vae": read_file(file)["model"]} if file.is_file() else ckpt


def read_resumed(checkpoint: Path, task: str) -> Checkpoint:
    """The checkpoint with its training weights, and not their EMA."""
    ckpt = read_checkpoint(checkpoint, "weight")
    check_task(ckpt, task, checkpoint)
    return with_kept_vae(ckpt, checkpoint.parents[1])


def read_model(path: Path) -> Checkpoint:
    """Read the EMA model from a run folder, one of its checkpoints or a model.pt."""
    if (path / "state.json").exists():
        return with_kept_vae(read_checkpoint(path), path / "../..")
    if path.is_dir() and not (path / "model.pt").exists():
        raise InputError(
            f"{path} holds no model.pt: give a run folder that has saved, a checkpoint or a model.pt"
        )
    file = path / "model.pt" if path.is_dir() else path
    ckpt = read_file(file)
    check_format(ckpt, path)
    return with_kept_vae(ckpt, file.parent)


# Saving.


def fsync_paths(*paths: Path) -> None:
    """Return only when these files or folders would survive a loss of power."""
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
    """Write checkpoints/step-N, replace model.pt and delete old checkpoints. All ranks must call this.

    `state` goes into state.json, and `metadata` is model.pt without the model's weights. The files go into
    a folder that is renamed once they are on the disk, so a kill at any point leaves only whole checkpoints.
    """
    rank = dist.get_rank()
    partial = out / "checkpoints" / "partial"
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
    state_dict = {} if "base" in metadata["config"] else ema.model.state_dict()
    frozen = {key: full_tensor(value) for key, value in state_dict.items() if key not in ema.owners}
    shard_file = partial / f"shard-{rank}.pt"
    write_file(shard_file, shard)
    with ThreadPoolExecutor(1) as background:  # The shard is flushed while rank 0 assembles model.pt.
        shard_synced = background.submit(fsync_paths, shard_file)
        dist.barrier(group)
        if rank == 0:
            _write_unsharded_files(out, partial, state, metadata, frozen)
        shard_synced.result()
    dist.barrier(group)

    if rank == 0:
        complete = partial.rename(partial.with_name(f"step-{state['step']}"))
        fsync_paths(complete.parent)
        _publish(complete, out)
        _mark_kept_checkpoints(out, keep_every)
        for old in list(list_checkpoints(out).values())[:-KEEP_NEWEST]:
            if not (old / "keep").exists():
                # It is renamed first, so that a half-deleted checkpoint never has a step's name.
                shutil.rmtree(old.rename(partial))
    dist.barrier(group)


def _publish(checkpoint: Path, out: Path) -> None:
    """Move the files to share from a complete checkpoint into the run folder."""
    for name in (adapters.FILE_NAME, "model.pt"):
        if (checkpoint / name).exists():
            (checkpoint / name).replace(out / name)


def _mark_kept_checkpoints(out: Path, keep_every: int) -> None:
    """Once kept, always kept. Release 0.1 made no marks, so the flags of later checkpoints count too."""
    states = readable_states(out)
    intervals = {keep_every}
    for step, checkpoint in reversed(list_checkpoints(out).items()):
        intervals.add(states.get(step, {}).get("flags", {}).get("keep_every", 0))
        if any(every and step % every == 0 for every in intervals):
            (checkpoint / "keep").touch()


def _write_unsharded_files(
    out: Path, partial: Path, state: dict[str, Any], metadata: Checkpoint, frozen: StateDict
) -> None:
    """Rank 0's part of a save, once all shards are written: the frozen weights, state.json and model.pt."""
    config = metadata["config"]
    uses_lora = config.get("lora_rank")
    init = state.get("flags", {}).get("init")  # base.pt keeps the first launch's
    frozen_name = "../../base.pt" if uses_lora else "frozen.pt"
    if not uses_lora or not list_checkpoints(out):
        content = {"format": FORMAT, **metadata, "model": compact_cpu_copy(frozen)}
        write_file(partial / frozen_name, content | ({"init": init} if uses_lora else {}))
    world_size = dist.get_world_size()
    header = {"format": FORMAT, "task": metadata["task"], "shards": world_size, "frozen": frozen_name}
    header["cwd"] = os.getcwd()  # where the flags' relative paths start
    write_file(partial / "state.json", json.dumps(header | state, indent=1))
    # base.pt has the config of the first launch, and model.pt needs the current one.
    write_file(partial / "model.pt", read_checkpoint(partial) | {"config": config})
    if uses_lora and adapters.can_write_adapters():
        _write_adapter(partial, config, frozen)
    fsync_paths(partial / frozen_name, partial / "state.json", partial / "model.pt", partial)


def _write_adapter(checkpoint: Path, config: dict[str, Any], frozen: StateDict) -> None:
    """The adapters' EMA weights as a file to share, whose header names the base that they were trained on."""
    state = read_state(checkpoint)
    header = {
        "rank": config["lora_rank"],
        "alpha": config["lora_rank"],
        "step": state["step"],
        "base": read_file(frozen_file(checkpoint, state)).get("init") or state.get("flags", {}).get("init"),
        "base_fingerprint": config["base"]["fingerprint"] if "base" in config else fingerprint(frozen),
    }
    ema_weights = {name: entry["ema"] for name, entry in read_shards(checkpoint).items()}
    path = checkpoint / adapters.FILE_NAME
    adapters.write_adapter(path, ema_weights, header, config.get("lora_prefix", ""))
    fsync_paths(path)


# Resuming. The model may never change. Anything else may, and a printed line then says so.


def find_corrupt_file(checkpoint: Path) -> str | None:
    """The name of the checkpoint's first file that is missing or fails its checksum."""
    file = checkpoint / "state.json"
    try:
        state = json.loads(file.read_bytes())
        check_format(state, file)
        for file in [frozen_file(checkpoint, state), *shard_files(checkpoint, state)]:
            if not is_intact(file):
                return file.name
    except InputError:  # A foreign or newer format is not damage.
        raise
    except (OSError, ValueError, KeyError):
        return file.name
    return None


def find_resume(out: Path) -> Path | None:
    """The newest intact checkpoint, or None for a new run. Newer, damaged ones are renamed, not removed."""
    damaged: list[tuple[Path, Path]] = []  # a checkpoint, and its bad file
    for checkpoint in reversed(list_checkpoints(out).values()):
        if name := find_corrupt_file(checkpoint):
            damaged.append((checkpoint, out / name if name == "base.pt" else checkpoint / name))
            continue
        for path, file in damaged:
            renamed = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(renamed, ignore_errors=True)
            path.rename(renamed)
            print0(f"{file} is missing or damaged: falling back to {checkpoint.name}")
        if not is_intact(out / "model.pt"):
            write_file(checkpoint / "model.partial", read_checkpoint(checkpoint))
            (checkpoint / "model.partial").replace(checkpoint / "model.pt")
            print0(f"{out / 'model.pt'} was missing or damaged, and is rebuilt from {checkpoint.name}")
        _publish(checkpoint, out)  # The last save may have been killed just before this.
        return checkpoint
    if damaged:
        _, file = damaged[0]
        raise InputError(
            f"{file} is missing or damaged, and no earlier checkpoint is whole: use a new --out"
        )
    if (out / "model.pt").exists():
        raise InputError(
            f"{out} has a model.pt but no checkpoint to resume: use a new --out, with --init {out}"
        )
    return None


def load_optimizer(checkpoint: Path, optimizer: torch.optim.Optimizer, ema: EMA) -> None:
    """Restore the optimiser state and the EMA of this rank's parameters, whichever rank saved them."""
    entries = read_shards(checkpoint)
    names = {id(parameter): name for name, parameter in ema.owned.items()}
    params = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if frozen := sorted(ema.owners.keys() - entries.keys()):
        raise InputError(
            f"this run began with {list_some(frozen, 2)} frozen: to train more, use a new --out"
        )
    state = {}
    for index, parameter in enumerate(params):
        name = names[id(parameter)]
        entry = {key: value for key, value in entries[name].items() if key != "weight"}
        entry = {key: shard_like(value.clone(), parameter) for key, value in entry.items()}
        ema.averages[name].copy_(entry.pop("ema"))
        state[index] = entry
    # Load into the local optimiser: ZeRO's load_state_dict keeps a second copy of the moments on the device.
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def load_training_state(
    checkpoint: Path,
    new_state: dict[str, Any],
    stream: int,
    optimizer: torch.optim.Optimizer,
    ema: EMA,
    scaler: torch.amp.GradScaler,
) -> tuple[int, tuple[int, int]]:
    """Restore all but the model's weights. Returns the step, and this rank's position in its data."""
    state = read_state(checkpoint)
    position = resume_position(state, new_state, stream)
    load_optimizer(checkpoint, optimizer, ema)
    if state["scaler"]:
        scaler.load_state_dict(state["scaler"])
    return state["step"], position


def config_differences(old: Any, new: Any, name: str = "") -> list[str]:
    """A line for each value that differs between two nested configs, under the keys that both have."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{name} was {old} and is now {new}"]
    lines = []
    for key in new:
        if key in old and key not in IGNORED_ON_RESUME:
            lines += config_differences(old[key], new[key], f"{name}.{key}".lstrip("."))
    return lines


def check_task(ckpt: Checkpoint, task: str, path: object) -> None:
    found = ckpt["task"]
    if found != task:
        raise InputError(f"{path} holds the task '{found}', not '{task}': it is train_{found}.py's")


def check_same_model(old_config: dict[str, Any], config: dict[str, Any], out: object) -> None:
    if diff := config_differences(old_config, config):
        raise InputError(f"{out} cannot resume with another model: {list_some(diff, 4)}. Use a new --out")


def check_resumable(checkpoint: Path, metadata: Checkpoint) -> None:
    stored = read_file(frozen_file(checkpoint, read_state(checkpoint)))
    check_same_model(stored["config"], metadata["config"], checkpoint.parents[1])


def has_finished(checkpoint: Path, steps: int) -> bool:
    """Whether the run has taken all its steps. If so, a line says how to continue it."""
    step = read_state(checkpoint)["step"]
    if step >= steps:
        out = checkpoint.parents[1]
        flags = shlex.join(["--resume", str(out), "--steps", str(2 * step)])
        print0(f"{out} has finished, at {checkpoint.name}. A larger --steps continues it: {flags}")
    return step >= steps


def resume_position(old_state: dict[str, Any], new_state: dict[str, Any], stream: int) -> tuple[int, int]:
    """Print how this launch differs from the saved one, and return (epoch, batches consumed of that epoch).

    `stream` is the index of the dataset that this rank reads.
    """
    print0(f"resuming from step {old_state['step']}")
    for flag, value in new_state["flags"].items():
        old_value = old_state["flags"].get(flag, value)
        old_path = os.path.join(old_state.get("cwd", ""), str(old_value))
        if flag != "out" and value not in (old_value, old_path):
            message = f"--{flag.replace('_', '-')} changed from {old_value} to {value}"
            if flag == "init":
                message += ", but the run continues from its own weights: a new start needs a new --out"
            print0(message)
    for flag in sorted(old_state["flags"].keys() - new_state["flags"].keys()):
        print0(
            f"--{flag.replace('_', '-')} is dropped: it is a flag of another script, which trained this run. "
            "To keep that script's changes, resume with it"
        )

    old_data, new_data = old_state["data"], new_state["data"]
    old_batch = " + ".join(dataset["global_batch"] for dataset in old_data.values())
    new_batch = " + ".join(dataset["global_batch"] for dataset in new_data.values())
    if old_batch != new_batch or old_state["ranks"] != new_state["ranks"]:
        print0(
            f"the global batch was {old_batch} on {pluralize(old_state['ranks'], 'rank')}, "
            f"and is now {new_batch} on {new_state['ranks']}"
        )
    old_fingerprints = {key: dataset.get("fingerprint") for key, dataset in old_data.items()}
    changed = [key for key in new_data if new_data[key]["fingerprint"] != old_fingerprints.get(key)]
    if changed:
        scope = " of what changed" if len(new_data) > 1 else ""
        print0(f"the data or the buckets changed: starting a new epoch{scope}")
    if not all(dataset["exact"] for dataset in new_data.values()):
        print0("a dataset is a stream, which starts again from its beginning: this resume is not exact")

    key = str(stream)
    epoch, batches = old_state["places"].get(key, (-1, 0))
    if key in changed:
        return epoch + 1, 0
    return epoch, batches * old_data[key]["batch_size"] // new_data[key]["batch_size"]
