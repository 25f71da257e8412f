"""train_vae.py's presets, and loading a VAE from a nanoreel, diffusers, LDM, UVA or Open-Sora checkpoint.

For an external checkpoint, the keys tell the kind of VAE, and the tensor shapes nearly all of its config.
"""

import re
from dataclasses import asdict
from typing import Any

from models.presets.wan_encoders import VAE_FILES, is_wan_vae, read_wan_vae
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.config import Layer, merge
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
from models.vae.base import Autoencoder, VAEConfig
from models.vae.kl import KLAutoencoder, KLConfig
from models.vae.patch import PatchAutoencoder
from models.vae.pixel import Pixels
from models.vae.tile import TileAutoencoder
from models.vae.video import TemporalConfig, VideoAutoencoder, VideoConfig
from models.vae.wan import WanAutoencoder
from models.vae.wan22 import Wan22Autoencoder

WAN_KINDS = {cls.kind: cls for cls in (WanAutoencoder, Wan22Autoencoder)}
KINDS: dict[str, Any] = WAN_KINDS | {
    cls.kind: cls for cls in (PatchAutoencoder, TileAutoencoder, Pixels, KLAutoencoder, VideoAutoencoder)
}
FITTED = ("patch", "pixel")  # the autoencoders that a new generative model fits to its data

# "config" has the fields of train_vae.py's AutoencoderConfig, and "flags" has those of its Args.
# fmt: off
TINY: Layer = dict(
    config=dict(kind="patch", model=dict(stride=8, channels=12, width=64)),
    flags=dict(size=(32, 32), frames=8, steps=4000, batch_size=8, lr=2e-3, warmup_steps=100, decay_steps=1333,
               workers=0, pixel_loss="l2", latent_noise=0.0, straighten=False),
)
SMALL = merge(TINY, dict(
    config=dict(model=dict(channels=16, width=256)),
    flags=dict(size=(128, 128), frames=4, steps=50_000, lr=5e-4, warmup_steps=1000, decay_steps=16_666,
               workers=4),
))
DEMO: Layer = dict(
    config=dict(kind="tile", model={}),
    flags=TINY["flags"] | dict(frames=3, steps=7000, batch_size=12, lr=4e-3, decay_steps=4200,
                               latent_noise=0.14, straighten=True),
)
FINETUNE: Layer = dict(  # whichever architecture --init brings, with the recipe of Open-Sora 1.2's last stage
    config={},
    flags=dict(size=(256, 256), frames=17, steps=10_000, batch_size=1, lr=1e-5, workers=4,
               adam=dict(betas=(0.9, 0.999))),
)
# fmt: on
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "finetune": FINETUNE}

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


def new_autoencoder(kind: str, settings: Any) -> Autoencoder:
    """Build a randomly initialised autoencoder. `settings` is its config, or has the fields of it."""
    return KINDS[kind](KINDS[kind].config_class.of(settings))


def read_autoencoder(
    name: str, saved_config: dict[str, Any] | None = None, loaded: ExternalCheckpoint | None = None
) -> Checkpoint:
    """Read any VAE checkpoint into the form of train_vae.py's model.pt, keeping the file's own keys.

    `saved_config` is a generative model's entry for its VAE. If these are the same weights, its settings
    hold, since the config.json that gave them may be gone: the hub's cache keeps it apart from the weights.
    """
    ckpt = loaded or read_weights(str(find_part(name, *VAE_FILES) or name))
    if not isinstance(ckpt, ExternalCheckpoint):
        if "vae" in ckpt:  # This is a generative model that carries its small autoencoder.
            entry, sampling = ckpt["config"]["vae"], ckpt["config"]["sampling"]
            config = {"preset": "tiny", "kind": entry["kind"], "model": entry["settings"]}
            config["sampling"] = {"size": sampling["size"], "frames": sampling["frames"]}
            ckpt = {"format": ckpt["format"], "task": "vae", "config": config, "model": ckpt["vae"]}
        check_task(ckpt, "vae", name)
        return ckpt | {"name": name}
    weights = ckpt.weights
    if is_wan_vae(weights):
        settings, weights = read_wan_vae(ckpt, name)
        if saved_config and saved_config.get("fingerprint") == fingerprint(weights):
            settings = saved_config["settings"]
        kind = "wan22" if "decoder_widths" in settings else "wan"
        config = {"preset": "finetune", "kind": kind, "model": settings, "sampling": {}}
        return {"task": "vae", "config": config, "model": weights, "name": name}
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
    config = {"preset": "finetune", "kind": kind, "model": settings, "sampling": {}}
    force_upcast = ckpt.config.get("force_upcast") is not False
    return {"task": "vae", "config": config, "model": weights, "name": name, "force_upcast": force_upcast}


def build_autoencoder(ckpt: Checkpoint) -> Autoencoder:
    """From what `read_autoencoder` gives."""
    kind, settings = ckpt["config"]["kind"], ckpt["config"]["model"]
    weights = ckpt["model"] if kind in WAN_KINDS else convert_state_dict(ckpt["model"])
    vae = build_with_weights(lambda: new_autoencoder(kind, settings), weights, ckpt["name"])
    for module in vae.modules():
        if isinstance(module, KLAutoencoder):
            module.force_upcast = ckpt.get("force_upcast", True)
    return vae


def load_autoencoder(name: str, saved_config: dict[str, Any] | None = None) -> Autoencoder:
    ckpt = read_autoencoder(name, saved_config)
    vae = build_autoencoder(ckpt)
    vae.source = absolute_name(name)
    if "format" in ckpt:
        vae.run_fingerprint = fingerprint(ckpt["model"])
    return vae


def autoencoder_for(entry: VAEConfig, start: Checkpoint | None) -> Autoencoder:
    """The autoencoder of a generative model's config. An entry without a fingerprint is a flag's or a preset's."""
    stored = start["config"]["vae"] if start else {}
    is_models_own = entry.fingerprint or entry.source in FITTED
    if start and "vae" in start and (is_models_own or start.get("resumed")):
        if not is_models_own and not _has_fingerprint(str(entry.source), stored):
            print0(
                f"--vae {entry.source} has changed or moved, so the run continues with its own copy of it"
            )
        config = {"kind": stored["kind"], "model": stored["settings"]}
        vae = build_autoencoder({"config": config, "model": start["vae"], "name": "the saved autoencoder"})
        vae.source = stored.get("source")
        vae.run_fingerprint = fingerprint(start["vae"])
        return vae

    try:
        vae = load_autoencoder(str(entry.source), stored)
    except InputError as error:
        raise InputError(f"the model's autoencoder: {error}. --vae says where it is") from None
    if stored.get("fingerprint") not in (None, fingerprint(vae.state_dict())):
        if entry.fingerprint:
            raise InputError(
                f"the autoencoder {entry.source} has changed since training: give one with --vae"
            )
        print0(f"--vae {entry.source} is not the autoencoder that this model was trained with")
    return vae


def _has_fingerprint(name: str, stored: Layer) -> bool:
    try:
        return fingerprint(load_autoencoder(name, stored).state_dict()) == stored["fingerprint"]
    except InputError:
        return False
