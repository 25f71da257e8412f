"""The door for stored files: each is upgraded to today's format in memory. No other file knows an older one.

Format 1 is that of releases 0.1 and 0.2. Its tables hold values as they were then, and never change.
"""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from models.runtime.config import Layer, convert_assignments
from models.runtime.console import InputError
from models.runtime.weights import read_file

FORMAT = 2


def check_format(content: Any, path: Path) -> None:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by nanoreel")
    version = content["format"]
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, newer than this nanoreel's {FORMAT}: upgrade it")


def upgrade_model(ckpt: Any, path: Path) -> dict[str, Any]:
    """The content of a model.pt, a frozen.pt or a base.pt."""
    check_format(ckpt, path)
    if ckpt["format"] == FORMAT:
        return ckpt
    ckpt = ckpt | {"format": FORMAT, "config": _config_from_1(ckpt["task"], ckpt["config"])}
    if ckpt["config"].get("lora_rank") and not ckpt["config"].get("base") and path.name == "model.pt":
        # It did not keep the adapter that it has merged in, but the run's newest checkpoint has that.
        steps = sorted(path.parent.glob("checkpoints/step-*"), key=lambda step: (len(step.name), step.name))
        for shard in steps[-1].glob("shard-*.pt") if steps else ():
            with suppress(InputError):  # the model itself is whole without it
                ckpt.setdefault("adapter", {}).update(
                    {key: x["ema"] for key, x in read_file(shard).items()}
                )
    return ckpt


def upgrade_state(state: Any, checkpoint: Path) -> dict[str, Any]:
    """The content of a checkpoint's state.json."""
    check_format(state, checkpoint / "state.json")
    return state if state["format"] == FORMAT else _state_from_1(state, checkpoint)


def _config_from_1(task: str, old: Layer) -> Layer:
    keys = "preset model vae text sampling lora_rank lora_prefix base condition prediction pose_map latent_scale"
    config = {key: old[key] for key in keys.split() if key in old}
    if task == "dit":
        objective = dict(old["objective"])
        kind = objective.pop("kind")
        config |= {"objective": kind, kind: objective}
        sampling = config["sampling"] = dict(old["sampling"])
        config["built_in"] = sampling.pop("built_in", False)
        config["frame_masks"] = sampling.pop("masks", False)
        if old["vae"]["kind"] == "pixel":
            config["pixel"] = old["vae"]["settings"]
    if task == "vae":
        vae = config.pop("vae")
        config |= {"kind": vae["kind"], "model": vae["settings"]}
    return config


def _recipe_of_1(task: str, preset: str, is_wan: bool) -> Layer:
    """The settings that format 1 took from the preset at every launch. An unknown preset had tiny's."""
    released = {
        "dit": ("xl", "wan"),
        "mar": ("base", "large", "huge"),
        "pose": ("base", "npu"),
        "vae": ("finetune",),
    }
    is_released = preset in released.get(task, ())
    betas = (0.9, 0.999) if is_released else (0.9, 0.99)
    recipe: Layer = {"adam": {"betas": betas, "eps": 1e-15 if preset == "xl" else 1e-8}}
    recipe |= {"val_samples": 64, "hold_out_small": False}
    if task == "dit":
        recipe |= {"both_orientations": False, "keep_attention": False, "preview_steps": 1000}
        frozen = {"xl": ["y_embedder"], "small": [], "base": [], "wan": [], "wan-tiny": []}
        recipe["frozen"] = [] if is_wan else frozen.get(preset, ["fps_embedder"])
        recipe["muon"] = 5.0 if preset in ("pixel", "wan-tiny") else 0.0
        recipe["previews"] = 2 if preset == "wan" else 8
    if task == "mar":
        low, deviation = (0.7, 0.25) if is_released else (0.05, 0.6)
        recipe["mask_ratio"] = {"low": low, "deviation": deviation}
        recipe["previews"] = 1 if is_released else 8
    return recipe


def _launches_of_1(out: Path, step: int) -> list[list[str]]:
    """The command lines that led to a step, oldest first. Release 0.1 recorded none."""
    commands = {}
    for path in out.glob("launches/step-*/launch.json"):
        try:
            launch = json.loads(path.read_bytes())
            commands[int(path.parent.name.removeprefix("step-"))] = shlex.split(launch["command"])
        except (ValueError, KeyError):
            continue
    return [commands[start] for start in sorted(commands) if start < step]


def _state_from_1(state: Layer, checkpoint: Path) -> Layer:
    frozen = checkpoint / state["frozen"]
    config = upgrade_model(read_file(frozen), frozen)["config"]
    launches = _launches_of_1(checkpoint.resolve().parents[1], state["step"])
    words = [part for launch in launches for word in launch for part in word.split("=", 1)]
    typed = {word.removeprefix("--").replace("-", "_") for word in words if word.startswith("--")}
    typed |= {"precision"} if "dtype" in typed else set()

    # A value of None meant off, or the field's default. The originals' spellings were saved beside ours.
    dropped = (
        "dry_run world_size profile whole_config config data_path ckpt_path bs height checkpoint_dir name"
    )
    old = {name: value for name, value in state["flags"].items() if name not in dropped.split()}
    flags = old | {name: old[name] or False for name in ("grad_checkpoint", "channels_last") if name in old}
    flags["set"] = convert_assignments(shlex.split(old.get("set", "")))
    if "masks" in old:
        flags["masks"] = old["masks"] or ""
    if "lpips" in old:
        flags["lpips"] = shlex.split(old["lpips"] or "")
    if "no_attention" in old:
        flags["attention"] = not flags.pop("no_attention")
    if "flags_from" in typed:
        flags["flags_from"] = words[words.index("--flags-from") + 1]
    flags.setdefault("epochs", None)
    flags |= _recipe_of_1(state["task"], old["preset"], config["model"].get("network") == "wan")

    # What the machine or the length of the run decided was saved like any other flag.
    is_default_precision = old["precision"] == ("fp32" if old["device"] == "cpu" else "bf16")
    if is_default_precision and "precision" not in typed:
        flags["precision"] = None
    if "device" not in typed:
        flags["device"] = None
    chosen = flags.keys() - ({"warmup_steps", "decay_steps"} - typed)

    # A LoRA run's checkpoints shared the config of its first launch.
    if config.get("lora_rank") and not (old.get("buckets") or old.get("mix")):
        config["sampling"]["size"] = tuple(map(int, old["size"].split("x")))
        if config["sampling"]["frames"] > 1:
            config["sampling"]["frames"] = old["frames"]
    return state | {
        "format": FORMAT,
        "script": Path(launches[-1][0]).name if launches else None,
        "cwd": state.get("cwd", "."),
        "flags": flags,
        "chosen": sorted(chosen),
        "original": None,
        "machine": {name: old[name] for name in ("device", "precision")},
        "init_fingerprint": None,
        "epochs": state["step"] * old["epochs"] / old["steps"] if old.get("epochs") else None,
        "config": config,
    }
