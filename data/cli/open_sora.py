"""Open-Sora's configs and command line, read as our flags. A config is parsed, never executed.

Every key either becomes a flag, through one of the tables below, or is named as having no effect.
"""

import argparse
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from data.formats.parsers import read_settings
from models.presets.open_sora import VAE as OPEN_SORA_VAE
from models.runtime.checkpoint import readable_states
from models.runtime.console import InputError, print0
from models.runtime.pretrained import is_hub_name

# A table maps a dotted key to a flag, to one of --set's keys, or to a function that gives the flags.
Table = Mapping[str, str | Callable[[Any], list[str]]]


def same_names(names: str) -> dict[str, str]:
    """Map each of these config keys to the flag of the same name: log_every to --log-every."""
    return {name: "--" + name.replace("_", "-") for name in names.split()}


def _load_flags(path: str) -> list[str]:
    """Open-Sora's `load` continues a run. Its own checkpoints can give only their weights."""
    if readable_states(Path(path)):
        return [f"--resume={path}"]
    print0(f"{path} is not a nanoreel run, so its weights start a new one, without their optimiser state")
    return [f"--init={path}"]


# Release 0.1 read only these keys, and the runs that it began, which lack `whole_config`, still do.
OPEN_SORA_SHARED_KEYS = {
    "seed": "--seed",
    "batch_size": "--batch-size",
    "dtype": "--precision",
    "vae.from_pretrained": "--vae",
    "text_encoder.from_pretrained": "--text-encoder",
}
OPEN_SORA_TRAINING_KEYS = OPEN_SORA_SHARED_KEYS | {
    "model.from_pretrained": "--init",
    "dataset.data_path": "--data",
    "dataset.frame_interval": "--frame-interval",
    "bucket_config": "--buckets",
    "mask_ratios": "--masks",
    "scheduler.type": "--objective",
    "num_workers": "--workers",
    "ckpt_every": "--save-every",
    "outputs": "--out",
    **same_names("lr warmup_steps ema_decay grad_clip log_every sp_size"),
}
OPEN_SORA_SAMPLING_KEYS = OPEN_SORA_SHARED_KEYS | {
    "model.from_pretrained": "--ckpt",
    "scheduler.num_sampling_steps": "--steps",
    "scheduler.cfg_scale": "--guidance",
    **same_names("resolution aspect_ratio num_frames fps save_dir prompt_path loop condition_frame_length"),
    **same_names("align aes flow"),
}

_MODEL_KEYS: Table = {
    "model.freeze_y_embedder": lambda frozen: ["--set=frozen=" + ("y_embedder" if frozen else "")],
    "model.qk_norm": "model.qk_norm",
    "model.input_sq_size": "model.input_sq_size",
    "model.class_dropout_prob": "model.class_dropout_prob",
    "text_encoder.model_max_length": "model.model_max_length",
    "grad_checkpoint": "--grad-checkpoint",
}
TRAINING: Table = {
    **OPEN_SORA_TRAINING_KEYS,
    **_MODEL_KEYS,
    **same_names("epochs weight_decay wandb"),
    "adam_eps": "adam.eps",
    "scheduler.sample_method": "rflow.sample_method",
    "scheduler.use_timestep_transform": "rflow.use_timestep_transform",
    "scheduler.transform_scale": "rflow.transform_scale",
    "dataset.image_size": "--size",
    "dataset.num_frames": "--frames",
    "load": _load_flags,
}
SAMPLING: Table = {
    **OPEN_SORA_SAMPLING_KEYS,
    **same_names("camera_motion num_sample sample_name"),
    "image_size": "--resolution",  # which, unlike --size, may leave spare pixels, as 240x426 does
    "prompt": lambda texts: [f"--prompt={text}" for text in ([texts] if isinstance(texts, str) else texts)],
}
_SEARCH_KEYS = (
    "seed dtype vae.from_pretrained text_encoder.from_pretrained model.from_pretrained mask_ratios"
)
SEARCH: Table = {
    **{key: TRAINING[key] for key in [*_SEARCH_KEYS.split(), "scheduler.type", "sp_size"]},
    **_MODEL_KEYS,
    "bucket_config": lambda _: [],  # bench_buckets.py reads it from the file
    "base": lambda base: [f"--base-resolution={base[0]}", f"--base-frames={base[1]}"],
    "base_step_time": "--step-time",
}

# What Open-Sora's scripts use where a config says nothing.
# fmt: off
_DEFAULTS = {
    "seed": 1024, "num_workers": 4, "lr": 1e-4, "adam_eps": 1e-8, "warmup_steps": 0, "grad_clip": 0,
    "ema_decay": 0.9999, "epochs": 1000, "log_every": 1, "ckpt_every": 0, "mask_ratios": {},
    "grad_checkpoint": False, "model.freeze_y_embedder": False, "aes": 0, "align": 1,
    "condition_frame_length": 5, "scheduler.cfg_scale": 4.0,
}
_RFLOW_DEFAULTS = {
    "scheduler.sample_method": "uniform", "scheduler.use_timestep_transform": False,
    "scheduler.num_sampling_steps": 10,
}
# fmt: on
# Open-Sora's flags that we lack, and how many values each takes. As there, they act as config keys.
_FLAGS = {
    **dict.fromkeys("flash-attn layernorm-kernel load resolution verbose watermark llm-refine".split(), 1),
    **dict.fromkeys("start-index end-index prompt-generator save-fps frame-interval".split(), 1),
    **dict.fromkeys("start-from-scratch prompt-as-path".split(), 0),
    "image-size": 2,
}
_SECTIONS = ("dataset", "model", "vae", "text_encoder", "scheduler")


def parse_with_config(parser: argparse.ArgumentParser, known: Table) -> argparse.Namespace:
    """Parse the command line, whose flags override those of the Open-Sora config that it may name."""
    config, words = _take_open_sora_flags(parser)
    typed = parser.parse_args(words)
    path = typed.config if known is not SEARCH or typed.config.suffix == ".py" else None
    if not path and not config:
        return typed
    source = path or "Open-Sora's command line"
    if path:
        config = _read_config(path, known) | config
        _check_config(config, typed)

    if known is TRAINING:
        out = typed.resume or parser.parse_args([f"--out={config.get('outputs', typed.out)}", *words]).out
        if not all(state.get("flags", {}).get("whole_config") for state in readable_states(out).values()):
            known = OPEN_SORA_TRAINING_KEYS
    values = config
    if "model.type" in config and known in (TRAINING, SAMPLING, SEARCH):  # a fragment takes no defaults
        values = _DEFAULTS | (_RFLOW_DEFAULTS if config.get("scheduler.type") == "rflow" else {}) | config

    used = (known.keys() & values.keys()) - _overruled(config, typed, known)
    flags = [flag for key in known if key in used for flag in _to_flags(known[key], values[key], path)]
    args = parser.parse_args([*flags, *words])
    if known is TRAINING:
        args.whole_config = True  # saved with the flags
    if flags:
        print0(f"{source} is read as {shlex.join(flags)}")
    if unused := [key for key in config if key not in used]:
        print0(f"in {source}, these have no effect: {', '.join(unused)}")
    return args


def _take_open_sora_flags(parser: argparse.ArgumentParser) -> tuple[dict[str, Any], list[str]]:
    """Split the command line into the flags that only Open-Sora has, as config keys, and the other words."""
    words: list[str] = []
    for word in sys.argv[1:]:
        if words[-1:] == ["--wandb"] and word.lower() in ("true", "false"):
            words[-1] = "--wandb" if word.lower() == "true" else "--no-wandb"
        else:
            words.append(word)
    theirs = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    theirs.error = parser.error  # type: ignore[method-assign]
    for name, count in _FLAGS.items():
        if f"--{name}" not in parser._option_string_actions:
            options: dict[int, Any] = {0: {"action": "store_true"}, 1: {}, 2: {"nargs": 2}}
            theirs.add_argument(f"--{name}", **options[count])
    taken, words = theirs.parse_known_args(words)
    return vars(taken), words


def _read_config(path: Path, known: Table) -> dict[str, Any]:
    """The config's values by dotted key, less those that are None."""
    names = {key.partition(".")[0] for key in known} | {"load_video_features", "load_text_features"}
    content = read_settings(path, tuple(names), list_others=True)
    config: dict[str, Any] = {}
    for name, value in content.items() if isinstance(content, dict) else ():
        is_section = name in _SECTIONS and isinstance(value, dict)
        config |= {f"{name}.{key}": x for key, x in value.items()} if is_section else {name: value}
    config = {key: value for key, value in config.items() if value not in (None, [None, None])}
    if not config.keys() & known.keys():
        raise InputError(f"{path} has none of the settings of an Open-Sora config")
    return config


def _given_weights(typed: argparse.Namespace) -> bool:
    return any(getattr(typed, name, None) for name in ("init", "ckpt_path", "ckpt"))


def _check_config(config: dict[str, Any], typed: argparse.Namespace) -> None:
    """Refuse a config that cannot be honoured, and say so if its model is replaced."""
    path = typed.config
    if config.get("load_video_features") or config.get("load_text_features"):
        raise InputError(
            f"{path} trains on precomputed features: use a config that reads videos, with --cache"
        )
    kind = config.get("model.type", "STDiT3-XL/2")
    if kind != "STDiT3-XL/2":
        if "model.from_pretrained" in config and not _given_weights(typed):
            raise InputError(
                f"{path} names weights of {kind}, but only STDiT3's load: give those with --ckpt-path"
            )
        print0(
            f"{path} names the model {kind}, and STDiT3 takes its place. It has separate spatial and temporal "
            f"blocks, and so other sizes and keys: its weights will not load as {kind}"
        )
    vae = str(config.get("vae.from_pretrained", OPEN_SORA_VAE))
    is_missing = not typed.vae and not is_hub_name(vae) and not Path(vae).exists()
    if is_missing and config.get("vae.type") == "OpenSoraVAE_V1_2":
        raise InputError(
            f"{path} names the VAE {vae}, which is not here: its public copy is --vae {OPEN_SORA_VAE}"
        )


def _overruled(config: dict[str, Any], typed: argparse.Namespace, known: Table) -> set[str]:
    """The keys that another key or a flag leaves without effect."""
    keys = set()
    if _given_weights(typed) or config.keys() & {"model.from_pretrained", "load"}:  # they fix the shapes
        keys |= {"model.qk_norm", "text_encoder.model_max_length"}
    if "bucket_config" in config:
        keys |= {"dataset.image_size", "dataset.num_frames"}
    if (getattr(typed, "objective", None) or config.get("scheduler.type")) == "iddpm":
        keys |= {key for key, flag in known.items() if str(flag).startswith("rflow.")}
    if getattr(typed, "prompt", None) or getattr(typed, "prompts", None):
        keys.add("prompt")
    if getattr(typed, "steps", None):
        keys.add("epochs")
    return keys


def _to_flags(flag: str | Callable[[Any], list[str]], value: Any, path: Path | None) -> list[str]:
    if callable(flag):
        try:
            return flag(value)
        except (TypeError, IndexError, KeyError):
            raise InputError(f"{path}: {str(value)[:60]} is not a value that Open-Sora takes") from None
    if not flag.startswith("--"):
        return [f"--set={flag}={value}"]
    if isinstance(value, bool):
        return [flag if value else f"--no-{flag[2:]}"]
    if flag == "--buckets" and isinstance(value, dict):
        value = path  # the config is itself a valid bucket file
    elif isinstance(value, dict):
        value = ",".join(f"{key}={entry}" for key, entry in value.items())
    elif isinstance(value, list):
        value = "x".join(map(str, value))
    return [f"{flag}={value}"]
