"""Our own autoencoders, each with its recipe, and the recipe for fine-tuning any other."""

import re
from dataclasses import asdict
from typing import Any

from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.console import InputError, print0
from models.runtime.pretrained import (
    ExternalCheckpoint,
    absolute_name,
    config_inference_errors,
    layer_indices,
    read_weights,
)
from models.runtime.weights import StateDict, build_with_weights, fingerprint
from models.vae.base import Autoencoder
from models.vae.kl import KLAutoencoder, KLConfig
from models.vae.patch import PatchAutoencoder, PatchConfig
from models.vae.tile import TileAutoencoder, TileConfig
from models.vae.video import TemporalConfig, VideoAutoencoder, VideoConfig

# fmt: off
TINY: dict[str, Any] = dict(
    kind="patch", model=dict(stride=8, channels=12, width=64), adam=dict(betas=(0.9, 0.99)),
    flags=dict(size=(32, 32), frames=8, steps=4000, batch_size=8, lr=2e-3, warmup_steps=100, workers=0,
               pixel_loss="l2", latent_noise=0.0, straighten=False),
)
SMALL: dict[str, Any] = TINY | dict(
    model=dict(stride=8, channels=16, width=256),
    flags=TINY["flags"] | dict(size=(128, 128), frames=4, steps=50_000, lr=5e-4, warmup_steps=1000, workers=4),
)
DEMO: dict[str, Any] = TINY | dict(
    kind="tile", model={},
    flags=TINY["flags"] | dict(frames=3, steps=7000, batch_size=12, lr=4e-3, decay_steps=4200, latent_noise=0.14,
                               straighten=True),
)
FINETUNE: dict[str, Any] = dict(  # for the architecture that --init brings, as in Open-Sora 1.2's last stage
    kind=None, adam=dict(betas=(0.9, 0.999)),
    flags=dict(size=(256, 256), frames=17, steps=10_000, batch_size=1, lr=1e-5, warmup_steps=0, decay_steps=0,
               pixel_loss="l1", latent_noise=0.0, straighten=False, workers=4),
)
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "finetune": FINETUNE}
# fmt: on


# Autoencoders from any file: the keys tell the kind, and the shapes nearly all settings.


# LDM's names, and those of older diffusers, to ours.
KEY_RENAMES = {
    r"\.down\.(\d+)\.": r".down_blocks.\1.",
    r"\.block\.(\d+)\.": r".resnets.\1.",
    r"\.attn\.(\d+)\.": r".attentions.\1.",
    r"\.(down|up)sample\.": r".\1samplers.0.",
    r"\.mid\.block_1\.": ".mid_block.resnets.0.",
    r"\.mid\.block_2\.": ".mid_block.resnets.1.",
    r"\.mid\.attn_1\.": ".mid_block.attentions.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"\.norm_out\.": ".conv_norm_out.",
    r"(attentions\.\d+)\.norm\.": r"\1.group_norm.",
    r"(attentions\.\d+)\.([qkv])(uery|ey|alue)?\.": r"\1.to_\2.",
    r"(attentions\.\d+)\.proj_(out|attn)\.": r"\1.to_out.0.",
}
EMBEDDED_PREFIXES = (
    "vae_model.",
    "first_stage_model.",
)  # a UVA checkpoint, and a whole Stable Diffusion one
TRAINING_ONLY = ("loss.", "model_ema.")  # in LDM's checkpoints


def map_keys(weights: StateDict) -> dict[str, str]:
    """{our key: the file's key}. LDM numbers the decoder's levels by resolution, and diffusers by order."""
    top = max(
        (int(match[1]) for key in weights if (match := re.search(r"decoder\.up\.(\d+)\.", key))), default=0
    )
    names = {}
    for key in weights:
        ours = re.sub(r"\.up\.(\d+)\.", lambda match: f".up_blocks.{top - int(match[1])}.", key)
        for pattern, replacement in KEY_RENAMES.items():
            ours = re.sub(pattern, replacement, ours)
        names[ours] = key
    return names


def convert_state_dict(weights: StateDict) -> StateDict:
    """Our keys, and attention weights as matrices rather than 1x1 convolutions."""
    names = map_keys(weights).items()
    return {
        ours: weights[key].flatten(1) if ".to_" in ours and weights[key].dim() == 4 else weights[key]
        for ours, key in names
    }


def check_norm_groups(widths: tuple[int, ...], groups: Any, key: str) -> int:
    if type(groups) is not int or groups < 1 or any(width % groups for width in widths):
        raise InputError(
            f'{groups} norm groups do not divide the widths {widths}: state "{key}" in a config.json beside it'
        )
    return groups


def infer_kl_config(weights: StateDict, config: dict[str, Any], prefix: str = "") -> KLConfig:
    down, up = f"{prefix}encoder.down_blocks.", f"{prefix}decoder.up_blocks."
    channels = len(weights[f"{prefix}post_quant_conv.weight"])
    widths = tuple(
        len(weights[f"{down}{level}.resnets.0.conv1.weight"])
        for level in layer_indices(weights, down) or [0]
    )
    scale = config.get(
        "scaling_factor", 0.2325 if channels == 16 else 0.18215
    )  # kl16's, or Stable Diffusion's
    if type(scale) not in (int, float) or not scale > 0:
        raise InputError(f"the scaling_factor {scale!r} of its config.json is not a positive number")
    return KLConfig(
        widths,
        len(layer_indices(weights, f"{down}0.resnets.")),
        channels,
        check_norm_groups(widths, config.get("norm_num_groups", 32), "norm_num_groups"),
        tuple(layer_indices(weights, down, "attentions")),
        tuple(sorted(len(widths) - 1 - index for index in layer_indices(weights, up, "attentions"))),
        scale,
    )


def infer_video_config(weights: StateDict, config: dict[str, Any]) -> VideoConfig:
    at = "temporal_vae.encoder."
    filters, channels = weights[f"{at}conv_in.conv.weight"].shape[:2]
    levels = layer_indices(weights, f"{at}block_res_blocks.") or [0]
    widths = tuple(len(weights[f"{at}block_res_blocks.{level}.0.conv1.conv.weight"]) for level in levels)
    latent_embed_dim, embed_dim = weights["temporal_vae.post_quant_conv.conv.weight"].shape[:2]
    groups = {"norm_num_groups": config.get("norm_num_groups", config.get("num_groups", 32))}
    temporal = TemporalConfig(
        channels,
        latent_embed_dim,
        embed_dim,
        filters,
        len(layer_indices(weights, f"{at}res_blocks.")),
        tuple(width // filters for width in widths),
        tuple(level in layer_indices(weights, f"{at}conv_blocks.") for level in levels[:-1]),
        check_norm_groups(widths, config.get("num_groups", groups["norm_num_groups"]), "num_groups"),
    )
    chunk = config.get("micro_frame_size", 17)
    if chunk is not None and (type(chunk) is not int or chunk < 1):
        raise InputError(
            f"the micro_frame_size {chunk!r} of its config.json is neither null nor a number of frames"
        )
    return VideoConfig(
        infer_kl_config(weights, groups | {"scaling_factor": 0.18215}, "spatial_vae.module."),
        temporal,
        chunk,
    )


def new_autoencoder(kind: str, settings: dict[str, Any]) -> Autoencoder:
    if kind == "video":
        parts = KLConfig(**settings["spatial"]), TemporalConfig(**settings["temporal"])
        return VideoAutoencoder(VideoConfig(*parts, settings["micro_frame_size"]))
    if kind == "tile":
        return TileAutoencoder(TileConfig(**settings))
    return (
        KLAutoencoder(KLConfig(**settings)) if kind == "kl" else PatchAutoencoder(PatchConfig(**settings))
    )


def read_autoencoder(name: str) -> Checkpoint:
    """In the form of a train_vae.py model.pt, with the file's own keys."""
    found = read_weights(name)
    if not isinstance(found, ExternalCheckpoint):
        if "vae" in found:  # a generative model, which carries its small autoencoder
            return {"task": "vae", "config": found["config"] | {"preset": "tiny"}, "model": found["vae"]}
        check_task(found, "vae", name)
        return found
    prefix = next(
        (prefix for prefix in EMBEDDED_PREFIXES if any(key.startswith(prefix) for key in found.weights)), ""
    )
    weights = {
        key.removeprefix(prefix): value for key, value in found.weights.items() if key.startswith(prefix)
    }
    weights = {key: value for key, value in weights.items() if not key.startswith(TRAINING_ONLY)}
    kind = "video" if any(key.startswith("temporal_vae.") for key in weights) else "kl"
    with config_inference_errors(name, "autoencoder", weights):
        settings = (infer_video_config if kind == "video" else infer_kl_config)(
            convert_state_dict(weights), found.config
        )
    config = {"preset": "finetune", "vae": {"kind": kind, "settings": asdict(settings)}}
    return {"task": "vae", "config": config, "model": weights}


def build_autoencoder(vae_config: dict[str, Any], weights: StateDict, source: object) -> Autoencoder:
    return build_with_weights(
        lambda: new_autoencoder(vae_config["kind"], vae_config["settings"]),
        convert_state_dict(weights),
        source,
    )


def load_autoencoder(name: str) -> Autoencoder:
    saved = read_autoencoder(name)
    vae = build_autoencoder(saved["config"]["vae"], saved["model"], name)
    vae.source = absolute_name(name)
    return vae


def original_keys(ckpt: Checkpoint) -> dict[str, tuple[str, list[int]]]:
    """{our key: the key and shape in the starting file}, so that model.pt can go back to where that came from."""
    weights = ckpt["model"]
    return ckpt.get("original_keys") or {
        ours: (key, [*weights[key].shape]) for ours, key in map_keys(weights).items()
    }


def autoencoder_from_checkpoint(ckpt: Checkpoint, override: str | None) -> Autoencoder:
    """The autoencoder that a generative model was trained with, or the one that --vae names."""
    described = ckpt["config"]["vae"]
    if "vae" in ckpt and not override:
        return build_autoencoder(described, ckpt["vae"], "the saved autoencoder")
    try:
        vae = load_autoencoder(override or described["source"])
    except InputError as error:
        raise (
            error if override else InputError(f"the model's autoencoder: {error}. --vae says where it is")
        ) from None
    if vae.channels != ckpt["config"]["model"].get("in_channels", vae.channels):
        raise InputError(
            f"--vae has {vae.channels} latent channels, but the model takes {ckpt['config']['model']['in_channels']}"
        )
    if described.get("fingerprint") not in (None, fingerprint(vae.state_dict())):
        if not override:
            raise InputError(
                f"the autoencoder {described['source']} has changed since training: give one with --vae"
            )
        print0(f"--vae {override} is not the autoencoder that this model was trained with")
    return vae
