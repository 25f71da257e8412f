"""Sharded checkpoints: saving, reading and resuming them.

A run folder holds these files:

    model.pt            The file to share, replaced at every save: "format", "task", "config", the EMA
                        weights under "model", and, if the autoencoder is small, its weights under "vae".
                        If LoRA is merged into the weights, its factors are under "adapter".
    sources.json        By fingerprint, the paths of the encoders and the base, which model.pt leaves out.
    lora.safetensors    With LoRA only: a copy of the newest checkpoint's, the adapters' EMA weights alone.
                        That of an expert of Wan 2.2 is lora_high_noise or lora_low_noise.safetensors.
    checkpoints/step-N/
        state.json      The step, the position in the data, the job (the script, its flags and its working
                        directory), the model's config, the gradient scaler's state and the number of shards.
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
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from models.runtime import adapters
from models.runtime.config import Layer, flattened, plain
from models.runtime.console import InputError, list_some, pluralize, print0, require
from models.runtime.ema import EMA
from models.runtime.files import fsync_paths, is_intact, replace_text, replacing, write_file
from models.runtime.migrate import FORMAT, check_format, upgrade_model, upgrade_state
from models.runtime.sharding import copy_like, full_tensor
from models.runtime.weights import StateDict, compact_cpu_copy, fingerprint, read_file

KEEP_NEWEST = 3  # checkpoints that stay, besides those that --keep-every has kept
# These config entries do not change what the weights mean. A large encoder's "source" path may change on a
# resume, but its fingerprint may not. A fork may rename its network, whose weights are still checked by name.
IGNORED_ON_RESUME = {"sampling", "source", "latent_scale", "built_in", "frame_masks", "network"}
# The content of a model.pt. One that has been read also has a "name", by which messages call it.
Checkpoint = dict[str, Any]


# Reading. `out` is a run folder, and `checkpoint` is one of its checkpoints/step-N folders.


def list_checkpoints(out: Path) -> dict[int, Path]:
    """The complete checkpoints of a run by step, oldest first."""
    by_step = []
    for path in (out / "checkpoints").glob("step-*"):
        if match := re.fullmatch(r"step-([0-9]+)", path.name):
            by_step.append((int(match[1]), path))
    return dict(sorted(by_step))


def read_state(checkpoint: Path) -> dict[str, Any]:
    path = checkpoint / "state.json"
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{path} is missing or damaged") from None
    return upgrade_state(state, checkpoint)


def newest_state(out: Path) -> dict[str, Any] | None:
    """The state.json of the run's newest checkpoint that has a readable one."""
    for checkpoint in reversed(list_checkpoints(out).values()):
        with suppress(InputError):
            return read_state(checkpoint)
    return None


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
    state = read_state(checkpoint)
    file = frozen_file(checkpoint, state)
    ckpt = upgrade_model(read_file(file), file) | {"config": plain(state["config"])}
    ckpt.pop("init", None)
    ckpt["model"] |= {name: entry[which] for name, entry in read_shards(checkpoint).items()}
    if which == "ema" and not ckpt["config"].get("base"):
        # EMA weights are for sharing, so LoRA is merged in, and the keys are those the run started from.
        if factors := adapters.lora_weights(ckpt["model"]):
            ckpt["adapter"] = factors
        ckpt["model"] = state_dict = adapters.merge_lora(ckpt["model"])
        if key_map := ckpt.pop("original_keys", None):
            ckpt["model"] = {key: state_dict[ours].view(shape) for ours, (key, shape) in key_map.items()}
    return ckpt


def expert_of(config: Layer) -> str | None:
    return (config.get("expert") or {}).get("name")


def read_adapter(path: Path) -> tuple[StateDict, dict[str, str]]:
    """The tensors and header of lora.safetensors, from the shards of a checkpoint or of a run's newest."""
    *_, checkpoint = path, *list_checkpoints(path).values()
    state = read_state(checkpoint) if (checkpoint / "state.json").exists() else {"config": {}}
    config = state["config"]
    require(
        config.get("lora_rank"), f"{path} is no LoRA run or checkpoint of one, and has no single adapter"
    )
    frozen = read_file(frozen_file(checkpoint, state))
    header = {
        "rank": config["lora_rank"],
        "alpha": config["lora_rank"],
        "step": state["step"],
        "base": without_folder(frozen.get("init") or state["flags"]["init"] or ""),
        "base_fingerprint": (config.get("base") or {}).get("fingerprint") or fingerprint(frozen["model"]),
    }
    if expert := expert_of(config):
        header["expert"] = expert
    factors = {name: entry["ema"] for name, entry in read_shards(checkpoint).items()}
    tensors = adapters.peft_keys(factors, config.get("lora_prefix", ""))
    return tensors, {key: str(value) for key, value in header.items()}


def run_folder(name: str) -> Path:
    """The run of a run folder, of a checkpoint in it or of their files to share. Anything else is its own."""
    path = Path(name).resolve()
    path = path.parent if path.name in ("model.pt", *adapters.FILE_NAMES.values()) else path
    return path.parents[1] if (path / "state.json").exists() else path


def without_folder(name: str) -> str:
    """A name for a file to share. A path on this machine becomes one in the reader's working directory."""
    return f"./{Path(name).name}" if os.path.isabs(name) else name


def sourced_parts(config: Layer) -> dict[str, Layer]:
    """The sections that name weights elsewhere: the encoders, the base and the other expert."""
    return {name: part for name, part in config.items() if isinstance(part, dict) and part.get("source")}


def shareable(config: Layer) -> Layer:
    parts = sourced_parts(config).items()
    return config | {name: part | {"source": without_folder(part["source"])} for name, part in parts}


def kept_vae_file(out: Path, vae_fingerprint: str | None) -> Path:
    return out / f"vae-{vae_fingerprint}.pt"


def with_kept_vae(ckpt: Checkpoint, out: Path) -> Checkpoint:
    """Add the autoencoder that the run folder keeps, if any, as though the checkpoint had embedded it."""
    file = kept_vae_file(out, ckpt["config"].get("vae", {}).get("fingerprint"))
    return ckpt | {"vae": read_file(file)["model"]} if file.is_file() else ckpt


def read_resumed(checkpoint: Path, task: str) -> Checkpoint:
    """The checkpoint with its training weights, and not their EMA."""
    ckpt = read_checkpoint(checkpoint, "weight")
    check_task(ckpt, task, checkpoint)
    return with_kept_vae(ckpt, checkpoint.parents[1]) | {"name": str(checkpoint), "resumed": True}


def read_model(path: Path) -> Checkpoint:
    """Read the EMA model from a run folder, one of its checkpoints or a model.pt."""
    if (path / "state.json").exists():
        return with_kept_vae(read_checkpoint(path), path / "../..")
    if path.is_dir() and not (path / "model.pt").exists():
        raise InputError(
            f"{path} holds no model.pt: give a run folder that has saved, a checkpoint or a model.pt"
        )
    file = path / "model.pt" if path.is_dir() else path
    ckpt = upgrade_model(read_file(file), file)
    out = file.resolve().parent
    with suppress(OSError, ValueError):  # outside its run folder, the names stay as they are
        sources = json.loads((out / "sources.json").read_bytes())
        for name, part in sourced_parts(ckpt["config"]).items():
            part["source"] = sources.get(part.get("fingerprint", name), part["source"])
    return with_kept_vae(ckpt, out)


# Saving.


def save_checkpoint(
    out: Path,
    state: dict[str, Any],
    metadata: Checkpoint,
    optimizer: torch.optim.Optimizer,
    ema: EMA,
    keep: bool,  # for good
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
    state_dict = {} if metadata["config"].get("base") else ema.model.state_dict()
    frozen = {}
    for key in (key for key in state_dict if key not in ema.owners):
        whole = full_tensor(state_dict[key])
        if rank == 0:
            frozen[key] = whole.cpu()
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
        if keep:
            (partial / "keep").touch()
        complete = partial.rename(partial.with_name(f"step-{state['step']}"))
        fsync_paths(complete.parent)
        _publish(complete, out)
        keep_multiples(out, state["flags"]["keep_every"])
        for old in list(list_checkpoints(out).values())[:-KEEP_NEWEST]:
            if not (old / "keep").exists():
                # It is renamed first, so that a half-deleted checkpoint never has a step's name.
                shutil.rmtree(old.rename(partial))
    dist.barrier(group)


def _publish(checkpoint: Path, out: Path) -> None:
    """Put a complete checkpoint's files to share into the run folder, unless they are there."""
    config = read_state(checkpoint)["config"]
    is_new = (checkpoint / "model.pt").exists()
    adapter_name = adapters.FILE_NAMES[expert_of(config)]
    for file in (checkpoint / adapter_name, out / adapter_name):
        if config.get("lora_rank") and (is_new or not file.exists()):
            adapters.write_adapter(file, *read_adapter(checkpoint))
            fsync_paths(file)
    if is_new:
        sources = {
            part.get("fingerprint", name): part["source"] for name, part in sourced_parts(config).items()
        }
        if any(map(os.path.isabs, sources.values())):
            replace_text(out / "sources.json", json.dumps(sources, indent=1))
        (checkpoint / "model.pt").replace(out / "model.pt")


def _write_model(checkpoint: Path) -> None:
    ckpt = read_checkpoint(checkpoint)
    with replacing(checkpoint / "model.pt") as partial:
        write_file(partial, ckpt | {"config": shareable(ckpt["config"])})


def keep_multiples(out: Path, every: int) -> None:
    """Protect the checkpoints at multiples of this step for good, whatever later launches ask for."""
    for step, checkpoint in list_checkpoints(out).items():
        if every and step % every == 0:
            (checkpoint / "keep").touch()


def _write_unsharded_files(
    out: Path, partial: Path, state: dict[str, Any], metadata: Checkpoint, frozen: StateDict
) -> None:
    """Rank 0's part of a save, once all shards are written: the frozen weights, state.json and model.pt."""
    config = metadata["config"]
    uses_lora = config.get("lora_rank")
    init = state["flags"]["init"]  # base.pt keeps the first launch's
    frozen_name = "../../base.pt" if uses_lora else "frozen.pt"
    if not uses_lora or not list_checkpoints(out):
        content = {"format": FORMAT, **metadata, "model": compact_cpu_copy(frozen)}
        write_file(partial / frozen_name, content | ({"init": init} if uses_lora else {}))
    world_size = dist.get_world_size()
    header = {"format": FORMAT, "task": metadata["task"], "shards": world_size, "frozen": frozen_name}
    write_file(partial / "state.json", json.dumps(header | state | {"config": config}, indent=1))
    _write_model(partial)
    fsync_paths(partial / frozen_name, partial / "state.json", partial / "model.pt", partial)


# Resuming. The model may never change. The ranks, the batch size and the data may.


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
            _write_model(checkpoint)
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
    if different := sorted(ema.owners.keys() ^ entries.keys()):
        raise InputError(
            f"this run began with other weights frozen, and {list_some(different, 2)} would change sides: "
            "use a new --out, with --init"
        )
    state = {}
    for index, parameter in enumerate(params):
        name = names[id(parameter)]
        entry = {key: value for key, value in entries[name].items() if key != "weight"}
        entry = {key: copy_like(value, parameter) for key, value in entry.items()}
        ema.averages[name].copy_(entry.pop("ema"))
        state[index] = entry
    # Load into the local optimiser: ZeRO's load_state_dict keeps a second copy of the moments on the device.
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def check_task(ckpt: Checkpoint, task: str, path: object) -> None:
    found = ckpt["task"]
    if found != task:
        raise InputError(f"{path} holds the task '{found}', not '{task}': it is train_{found}.py's")


def check_same_model(old_config: Layer, config: Layer, out: Path) -> None:
    old, new = flattened(plain(old_config)), flattened(config)
    keys = [key for key in new if key in old and IGNORED_ON_RESUME.isdisjoint(key.split("."))]
    if diff := [f"{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]]:
        raise InputError(f"{out} cannot resume with another model: {list_some(diff, 4)}. Use a new --out")


def resume_position(old_state: dict[str, Any], new_state: dict[str, Any], stream: int) -> tuple[int, int]:
    """Print how this launch's data differs from the saved run's, and return (epoch, batches consumed of that epoch).

    `stream` is the index of the dataset that this rank reads.
    """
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
