"""An Open-Sora config in a command line. It is read, never run, and its settings become flags."""

import argparse
import shlex
import sys

from data.bucket_file import read_settings
from models.messages import InputError, say


def same_names(names: str) -> dict[str, str]:
    return {name: "--" + name.replace("_", "-") for name in names.split()}


SHARED = {
    "seed": "--seed",
    "batch_size": "--batch-size",
    "dtype": "--precision",
    "vae.from_pretrained": "--vae",
    "text_encoder.from_pretrained": "--text-encoder",
}
TRAINING = SHARED | {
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
SAMPLING = SHARED | {
    "model.from_pretrained": "--ckpt",
    "scheduler.num_sampling_steps": "--steps",
    "scheduler.cfg_scale": "--guidance",
    **same_names("resolution aspect_ratio num_frames fps save_dir prompt_path loop condition_frame_length"),
    **same_names("align aes flow"),
}


def parse_with_config(parser: argparse.ArgumentParser, known: dict[str, str]) -> argparse.Namespace:
    """Flags on the command line override the config's. Its settings that are not `known` have no effect."""
    args = parser.parse_args()
    if not args.config:
        return args
    settings, flags = read_settings(args.config, tuple(name.partition(".")[0] for name in known)), []
    for name, flag in known.items():
        value = settings
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, dict):
            value = args.config if flag == "--buckets" else ",".join(f"{key}={entry}" for key, entry in value.items())
        if value is not None:
            flags.append(f"{flag}={value}")
    if not flags:
        raise InputError(f"{args.config} has none of the settings of an Open-Sora config")
    args = parser.parse_args([*flags, *sys.argv[1:]])
    say(f"{args.config} is read as {shlex.join(flags)}")
    return args
