"""train_vae.py's presets, and loading a VAE from a nanoreel, diffusers, LDM, UVA or Open-Sora checkpoint.

For an external checkpoint, the keys tell the kind of VAE, and the tensor shapes nearly all of its config.
"""

import re
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from models.presets.settings import apply_settings, require
from models.presets.wan_encoders import VAE_FILE, is_wan_vae, read_wan_vae
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.console import InputError, print0
from models.runtime.pretrained import (
    ExternalCheckpoint,
    absolute_name,
    config_inference_errors,
    find_part,
    layer_indices,
    read_weights,
    rename_key,
)
from models.runtime.weights import StateDict, build_with_weights, fingerprint
from models.vae.base import Autoencoder
from models.vae.kl import KLAutoencoder, KLConfig
from models.vae.patch import PatchAutoencoder, PatchConfig
from models.vae.pixel import PixelConfig, Pixels
from models.vae.tile import TileAutoencoder, TileConfig
from models.vae.video import TemporalConfig, VideoAutoencoder, VideoConfig
from models.vae.wan import WanAutoencoder, WanVAEConfig

# A preset has the kind of autoencoder, its config ("model"), Adam's settings and defaults for the flags.
# fmt: off
TINY: dict[str, Any] = dict(
    kind="patch",
    model=dict(stride=8, channels=12, width=64),
    adam=dict(betas=(0.9, 0.99)),
    flags=dict(size=(32, 32), frames=8, steps=4000, batch_size=8, lr=2e-3, warmup_steps=100, workers=0,
               pixel_loss="l2", latent_noise=0.0, straighten=False),
)
SMALL: dict[str, Any] = TINY | dict(
    model=dict(stride=8, channels=16, width=256),
    flags=TINY["flags"] | dict(size=(128, 128), frames=4, steps=50_000, lr=5e-4, warmup_steps=1000,
                               workers=4),
)
DEMO: dict[str, Any] = TINY | dict(
    kind="tile",
    model={},
    flags=TINY["flags"] | dict(frames=3, steps=7000, batch_size=12, lr=4e-3, decay_steps=4200,
                               latent_noise=0.14, straighten=True),
)
# This fine-tunes whichever architecture --init brings, with the recipe of Open-Sora 1.2's last stage.
FINETUNE: dict[str, Any] = dict(
    kind=None,
    adam=dict(betas=(0.9, 0.999)),
    flags=dict(size=(256, 256), frames=17, steps=10_000, batch_size=1, lr=1e-5, warmup_steps=0,
               decay_steps=0, pixel_loss="l1", latent_noise=0.0, straighten=False, workers=4),
)
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "finetune": FINETUNE}
# fmt: on

# These patterns rename the state-dict keys of LDM and of older diffusers releases to ours.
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
# The VAE's prefix inside a UVA checkpoint, and inside a whole Stable Diffusion checkpoint.
EMBEDDED_PREFIXES = ("vae_model.", "first_stage_model.")
TRAINING_ONLY = ("loss.", "model_ema.")  # LDM's checkpoints have these prefixes besides the VAE's weights.
# The latent scaling factors of Stable Diffusion's VAE and of MAR's kl16, which shapes cannot reveal.
_SD_SCALE = 0.18215
_KL16_SCALE = 0.2325


def map_keys(weights: StateDict) -> dict[str, str]:
    """Return {our key: the file's key}."""
    # LDM numbers the decoder's levels from full resolution, and diffusers in the order in which they run.
    matches = [re.search(r"decoder\.up\.(\d+)\.", key) for key in weights]
    last_level = max((int(match[1]) for match in matches if match), default=0)
    key_map = {}
    for key in weights:
        ours = re.sub(r"\.up\.(\d+)\.", lambda match: f".up_blocks.{last_level - int(match[1])}.", key)
        key_map[rename_key(ours, KEY_RENAMES)] = key
    return key_map


def convert_state_dict(weights: StateDict) -> StateDict:
    """Rename the keys to ours, and turn LDM's 1x1 attention convolutions into matrices."""
    state_dict = {}
    for ours, key in map_keys(weights).items():
        is_attention_conv = ".to_" in ours and weights[key].dim() == 4
        state_dict[ours] = weights[key].flatten(1) if is_attention_conv else weights[key]
    return state_dict


def original_keys(ckpt: Checkpoint) -> dict[str, tuple[str, list[int]]]:
    """{our key: (key, shape) in the --init file}, so that model.pt loads wherever that file does."""
    if ckpt.get("original_keys"):
        return ckpt["original_keys"]
    state_dict = ckpt["model"]
    return {ours: (key, list(state_dict[key].shape)) for ours, key in map_keys(state_dict).items()}


def check_norm_groups(widths: tuple[int, ...], groups: Any, key: str) -> int:
    """Return `groups` if it divides every width. `key` is its name in config.json."""
    if type(groups) is not int or groups < 1 or any(width % groups for width in widths):
        raise InputError(
            f"{groups} norm groups do not divide the widths {widths}: "
            f'state "{key}" in a config.json beside it'
        )
    return groups


def infer_kl_config(weights: StateDict, config: dict[str, Any], prefix: str = "") -> KLConfig:
    """Infer an image VAE's config from its shapes. `config`, its config.json, gives the groups and scale."""
    down = f"{prefix}encoder.down_blocks."
    up = f"{prefix}decoder.up_blocks."
    channels = len(weights[f"{prefix}post_quant_conv.weight"])
    levels = layer_indices(weights, down) or [0]  # With no levels, level 0's key is reported as missing.
    widths = tuple(len(weights[f"{down}{level}.resnets.0.conv1.weight"]) for level in levels)
    scale = config.get("scaling_factor", _KL16_SCALE if channels == 16 else _SD_SCALE)
    if type(scale) not in (int, float) or not scale > 0:
        raise InputError(f"the scaling_factor {scale!r} of its config.json is not a positive number")
    decoder_attention = [len(widths) - 1 - index for index in layer_indices(weights, up, "attentions")]
    return KLConfig(
        widths=widths,
        res_blocks=len(layer_indices(weights, f"{down}0.resnets.")),
        latent_channels=channels,
        groups=check_norm_groups(widths, config.get("norm_num_groups", 32), "norm_num_groups"),
        encoder_attention=tuple(layer_indices(weights, down, "attentions")),
        decoder_attention=tuple(sorted(decoder_attention)),
        scale=scale,
    )


def infer_video_config(weights: StateDict, config: dict[str, Any]) -> VideoConfig:
    """The same for Open-Sora's video VAE. Its config.json gives the groups and the frames per chunk."""
    encoder = "temporal_vae.encoder."
    blocks = f"{encoder}block_res_blocks."
    filters, channels = weights[f"{encoder}conv_in.conv.weight"].shape[:2]
    levels = layer_indices(weights, blocks) or [0]
    widths = tuple(len(weights[f"{blocks}{level}.0.conv1.conv.weight"]) for level in levels)
    latent_embed_dim, embed_dim = weights["temporal_vae.post_quant_conv.conv.weight"].shape[:2]
    downsampled_levels = layer_indices(weights, f"{encoder}conv_blocks.")
    # If config.json states only one of the two group counts, that one serves both VAEs.
    spatial_groups = config.get("norm_num_groups", config.get("num_groups", 32))
    temporal_groups = config.get("num_groups", spatial_groups)
    temporal = TemporalConfig(
        in_out_channels=channels,
        latent_embed_dim=latent_embed_dim,
        embed_dim=embed_dim,
        filters=filters,
        num_res_blocks=len(layer_indices(weights, f"{encoder}res_blocks.")),
        channel_multipliers=tuple(width // filters for width in widths),
        temporal_downsample=tuple(level in downsampled_levels for level in levels[:-1]),
        num_groups=check_norm_groups(widths, temporal_groups, "num_groups"),
    )
    chunk = config.get("micro_frame_size", 17)
    if chunk is not None and (type(chunk) is not int or chunk < 1):
        raise InputError(
            f"the micro_frame_size {chunk!r} of its config.json is neither null nor a number of frames"
        )
    spatial_config = {"norm_num_groups": spatial_groups, "scaling_factor": _SD_SCALE}
    spatial = infer_kl_config(weights, spatial_config, prefix="spatial_vae.module.")
    return VideoConfig(spatial, temporal, micro_frame_size=chunk)


def new_autoencoder(kind: str, settings: dict[str, Any]) -> Autoencoder:
    """Build a randomly initialised autoencoder. `settings` holds the fields of its config dataclass."""
    if kind == "video":
        spatial = KLConfig(**settings["spatial"])
        temporal = TemporalConfig(**settings["temporal"])
        return VideoAutoencoder(VideoConfig(spatial, temporal, settings["micro_frame_size"]))
    if kind == "tile":
        return TileAutoencoder(TileConfig(**settings))
    if kind == "wan":
        return WanAutoencoder(WanVAEConfig(**settings))
    if kind == "pixel":
        return Pixels(PixelConfig(**settings))
    if kind == "kl":
        return KLAutoencoder(KLConfig(**settings))
    return PatchAutoencoder(PatchConfig(**settings))


def configure(
    preset: dict[str, Any], ckpt: Checkpoint | None, assignments: list[str], show: bool = False
) -> dict[str, Any]:
    """Apply --set to the preset, and to the checkpoint's config, which outranks it."""
    kind = ckpt["config"]["vae"]["kind"] if ckpt else preset["kind"]
    if kind in ("wan", "pixel"):
        raise InputError(f"--init: the {kind} autoencoder cannot be trained here, only used")
    if kind not in ("patch", "tile"):
        return apply_settings(preset, assignments, {}, {}, {"kind": "--preset", "model": "--init"}, show)
    stored = {"model": ckpt["config"]["vae"]["settings"]} if ckpt else {}
    classes: dict[str, type] = {"model": PatchConfig if kind == "patch" else TileConfig}
    preset = apply_settings(
        {"model": {}} | preset, assignments, classes, stored, {"kind": "--preset"}, show
    )
    model = classes["model"](**preset["model"])
    if kind == "tile":
        require(model.stride % model.patch == 0, "model.stride must be a multiple of model.patch")
    else:
        require(model.channels <= 3 * model.stride**2, "model.channels must be at most a patch's values")
        require(model.deviation, "model.deviation must be above 0")
    return preset


def read_autoencoder(name: str, saved_config: dict[str, Any] | None = None) -> Checkpoint:
    """Read any VAE checkpoint into the form of train_vae.py's model.pt, keeping the file's own keys.

    `saved_config` is a generative model's entry for its VAE. If these are the same weights, its settings
    hold, since the config.json that gave them may be gone: the hub's cache keeps it apart from the weights.
    """
    ckpt = read_weights(str(find_part(name, VAE_FILE) or name))
    if not isinstance(ckpt, ExternalCheckpoint):
        if "vae" in ckpt:  # This is a generative model that carries its small autoencoder.
            config = ckpt["config"] | {"preset": "tiny"}
            return {"format": ckpt["format"], "task": "vae", "config": config, "model": ckpt["vae"]}
        check_task(ckpt, "vae", name)
        return ckpt
    weights = ckpt.weights
    if is_wan_vae(weights):
        settings, weights = read_wan_vae(ckpt, name)
        if saved_config and saved_config.get("fingerprint") == fingerprint(weights):
            settings = saved_config["settings"]
        config = {"preset": "finetune", "vae": {"kind": "wan", "settings": settings}}
        return {"task": "vae", "config": config, "model": weights}
    for prefix in EMBEDDED_PREFIXES:
        if any(key.startswith(prefix) for key in weights):
            weights = {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
            break
    weights = {key: value for key, value in weights.items() if not key.startswith(TRAINING_ONLY)}
    kind = "video" if any(key.startswith("temporal_vae.") for key in weights) else "kl"
    infer_config = infer_video_config if kind == "video" else infer_kl_config
    with config_inference_errors(name, "autoencoder", weights):
        state_dict = convert_state_dict(weights)
        if saved_config and saved_config.get("fingerprint") == fingerprint(state_dict):
            settings = saved_config["settings"]
        else:
            settings = asdict(infer_config(state_dict, ckpt.config))
    vae_config: dict[str, Any] = {"kind": kind, "settings": settings}
    if ckpt.config.get("force_upcast") is False:
        vae_config["force_upcast"] = False
    return {"task": "vae", "config": {"preset": "finetune", "vae": vae_config}, "model": weights}


def build_autoencoder(vae_config: dict[str, Any], weights: StateDict, source: object) -> Autoencoder:
    vae = build_with_weights(
        lambda: new_autoencoder(vae_config["kind"], vae_config["settings"]),
        weights if vae_config["kind"] == "wan" else convert_state_dict(weights),
        source,
    )
    for module in vae.modules():
        if isinstance(module, KLAutoencoder):
            module.force_upcast = vae_config.get("force_upcast", True)
    return vae


def load_autoencoder(name: str, saved_config: dict[str, Any] | None = None) -> Autoencoder:
    ckpt = read_autoencoder(name, saved_config)
    vae = build_autoencoder(ckpt["config"]["vae"], ckpt["model"], name)
    vae.source = absolute_name(name)
    if "format" in ckpt:
        vae.run_fingerprint = fingerprint(ckpt["model"])
    return vae


def autoencoder_from_checkpoint(
    ckpt: Checkpoint, override: str | None, resuming: bool = False
) -> Autoencoder:
    """The autoencoder that a generative model was trained with, or the one that `override` (--vae) names."""
    vae_config = ckpt["config"]["vae"]
    if "vae" in ckpt and override and resuming:
        override = _vae_flag_on_resume(ckpt, override)
    if "vae" in ckpt and not override:
        vae = build_autoencoder(vae_config, ckpt["vae"], "the saved autoencoder")
        vae.source = vae_config.get("source")
        vae.run_fingerprint = fingerprint(ckpt["vae"])
        return vae
    try:
        vae = load_autoencoder(override or vae_config["source"], vae_config)
    except InputError as error:
        if override:
            raise
        raise InputError(f"the model's autoencoder: {error}. --vae says where it is") from None
    in_channels = ckpt["config"]["model"].get("in_channels", vae.channels)
    if vae.channels != in_channels:
        raise InputError(f"--vae has {vae.channels} latent channels, but the model takes {in_channels}")
    if vae_config.get("fingerprint") not in (None, fingerprint(vae.state_dict())):
        if not override:
            raise InputError(
                f"the autoencoder {vae_config['source']} has changed since training: give one with --vae"
            )
        print0(f"--vae {override} is not the autoencoder that this model was trained with")
    return vae


def _vae_flag_on_resume(ckpt: Checkpoint, override: str) -> str | None:
    """--vae, unless it has changed or moved, in which case the run's own copy takes its place."""
    vae_config = ckpt["config"]["vae"]
    with suppress(InputError):
        if fingerprint(load_autoencoder(override, vae_config).state_dict()) == vae_config["fingerprint"]:
            return override
    print0(
        f"--vae {override} has changed or moved, so the run continues with its own copy of the autoencoder"
    )
    return None
