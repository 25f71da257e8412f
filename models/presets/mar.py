"""MAR's presets (model size and training recipe), the choice of its VAE, and loading its checkpoints.

Checkpoints of UVA, of the script that trains it on GIFs and of the image MAR are converted to the form of
our model.pt.
"""

import math
import re
from dataclasses import asdict, replace
from typing import Any

from models.mar import MAR, MARConfig
from models.presets.settings import apply_settings, require
from models.presets.vae import autoencoder_from_checkpoint, load_autoencoder
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.console import InputError, list_some, print0
from models.runtime.pretrained import (
    ExternalCheckpoint,
    config_inference_errors,
    infer_mlp_ratio,
    layer_indices,
)
from models.runtime.weights import StateDict, build_with_weights
from models.vae.base import Autoencoder
from models.vae.video import VideoAutoencoder

UVA_SAMPLING = {"fps": 4.0, "respacing": "100", "iterations": 64, "temperature": 0.95, "stretch": True}
KL16 = "pretrained_models/vae/kl16.ckpt"  # where the GIF script looks for MAR's KL-16 VAE


def model_size(width: int, depth: int, num_heads: int, head_depth: int, head_width: int) -> dict[str, Any]:
    """MARConfig fields for an encoder and a decoder of the same size, and for the diffusion head."""
    encoder = dict(encoder_embed_dim=width, encoder_depth=depth, encoder_num_heads=num_heads)
    decoder = dict(decoder_embed_dim=width, decoder_depth=depth, decoder_num_heads=num_heads)
    return encoder | decoder | dict(diffloss_d=head_depth, diffloss_w=head_width)


# fmt: off
TINY: dict[str, Any] = dict(
    model=model_size(64, 2, 4, 2, 64) | dict(attn_dropout=0.0, proj_dropout=0.0, position_deviation=0.5,
                                             frames_share_mask=False),
    vae="patch",
    previews=8,
    adam=dict(betas=(0.9, 0.99)),
    mask_ratio=dict(low=0.05, deviation=0.6),  # late iterations, with few masked tokens, need training too
    # The "100" respacing starts at t = 999, where a briefly trained diffusion head blows up.
    sampling=dict(respacing="even25", iterations=64, temperature=0.7),
    flags=dict(size=(32, 32), frames=4, steps=6000, batch_size=16, lr=2e-3, warmup_steps=100,
               weight_decay=0.0, grad_clip=1.0, ema_decay=0.99, noise_draws=2, window="random",
               stretch=False, workers=0, sample_every=3000, save_every=500),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | model_size(384, 4, 6, 3, 512),
    flags=TINY["flags"] | dict(size=(128, 128), steps=50_000, lr=3e-4, warmup_steps=1000, workers=4),
)
# The GIF script's recipe: a constant learning rate, no gradient clipping and no EMA.
BASE: dict[str, Any] = dict(
    model=model_size(768, 12, 12, 6, 1024),
    vae=KL16,
    previews=1,
    adam=dict(betas=(0.9, 0.999)),
    mask_ratio=dict(low=0.7, deviation=0.25),
    sampling=UVA_SAMPLING,
    flags=dict(size=(256, 256), frames=4, steps=10_000, batch_size=4, lr=1e-4, warmup_steps=0,
               decay_steps=0, weight_decay=0.01, grad_clip=0.0, ema_decay=0.0, noise_draws=1,
               window="first", stretch=True, workers=4, sample_every=100, save_every=1000),
)
# fmt: on
LARGE = BASE | dict(model=model_size(1024, 16, 16, 8, 1280))
HUGE = BASE | dict(model=model_size(1280, 20, 16, 12, 1536))
PRESETS: dict[str, dict[str, Any]] = dict(tiny=TINY, small=SMALL, base=BASE, large=LARGE, huge=HUGE)


def embedded_autoencoder(ckpt: Checkpoint) -> Autoencoder | None:
    """The VAE inside a UVA checkpoint, or None if it is missing or incomplete."""
    source = ckpt["config"]["vae"]["source"]
    try:
        return load_autoencoder(source) if source else None
    except InputError as error:
        print0(f"not using the checkpoint's own autoencoder: {error}")
        return None


def configure(
    preset: dict[str, Any], ckpt: Checkpoint | None, assignments: list[str], show: bool = False
) -> dict[str, Any]:
    """Apply --set to the preset, and to the checkpoint's config, which outranks it."""
    stored = {name: ckpt["config"][name] for name in ("model", "sampling")} if ckpt else {}
    fixed = {"vae": "--vae", "model.token_width": "--vae", "model.num_frames": "--frames"}
    fixed |= {"model.positions": "--size", "sampling.iterations": "--iterations"}
    fixed |= {f"sampling.{name}": f"--{name}" for name in ("size", "frames", "fps", "stretch")}
    preset = apply_settings(preset, assignments, {"model": MARConfig}, stored, fixed, show)
    model = asdict(MARConfig(**preset["model"]))
    for part in ("encoder", "decoder"):
        divides = model[f"{part}_embed_dim"] % model[f"{part}_num_heads"] == 0
        require(divides, f"model.{part}_embed_dim must be a multiple of model.{part}_num_heads")
    require(max(model["attn_dropout"], model["proj_dropout"]) < 1, "a dropout must be below 1")
    require(preset["mask_ratio"]["low"] <= 1, "mask_ratio.low must be from 0 to 1")
    require(preset["mask_ratio"]["deviation"] * model["mlp_ratio"], "a deviation or ratio must be above 0")
    is_spacing = re.fullmatch(r"((ddim|even)?[1-9][0-9]{0,3})?", preset["sampling"]["respacing"])
    require(is_spacing, "sampling.respacing is a number of steps, as in 100, even25 or ddim25")
    return preset


def choose_autoencoder(
    override: str | None, ckpt: Checkpoint | None, fallback: str | None, resuming: bool = False
) -> Autoencoder | None:
    """The VAE of --vae (`override`), else the checkpoint's, else the preset's (`fallback`).

    Returns None if the caller is to fit a new patch autoencoder.
    """
    if ckpt and "fingerprint" in ckpt["config"]["vae"]:  # one of our own checkpoints
        if override == "patch" and "vae" in ckpt:
            override = None  # keep the patch autoencoder that the checkpoint holds
        return autoencoder_from_checkpoint(ckpt, override, resuming)
    if ckpt and not override and (embedded := embedded_autoencoder(ckpt)):
        return embedded
    name = override or fallback
    if not name:
        raise InputError("these weights bring no whole autoencoder: give --vae, such as MAR's kl16.ckpt")
    if name == "patch":
        return None
    try:
        return load_autoencoder(name)
    except InputError as error:
        raise InputError(f"--vae {error}") from None


def image_stage(vae: Autoencoder) -> Autoencoder:
    """MAR encodes frame by frame, or the frames to predict would leak into the conditioning latents."""
    if vae.kind in ("wan", "pixel"):
        raise InputError(
            f"--vae: MAR needs latents for each frame, and the {vae.kind} autoencoder joins frames"
        )
    if not isinstance(vae, VideoAutoencoder):
        return vae
    print0("of this video autoencoder, only the image stage is used")
    return vae.images


# The number of attention heads of each released (width, depth).
RELEASED_NUM_HEADS = {(768, 3): 6, (768, 6): 6, (768, 12): 12, (1024, 16): 16, (1280, 20): 16}
# Prefixes of state-dict keys. UVA's video mode never depends on the unused ones.
UNUSED_KEYS = ("action_proj_cond.", "diffactloss.", "diffproploss.")
IMAGE_ONLY_KEYS: tuple[str, ...] = (
    "class_emb.", "fake_latent", "mask_token",
    "encoder_pos_embed_l", "decoder_pos_embed_l", "diffusion_pos_embed_l",
)  # fmt: skip
VIDEO_ONLY_KEYS: tuple[str, ...] = (
    "z_proj_cond.", "proj_cond_x_layer.", "fake_", "temporal_", "spatial_",
    "decoder_temporal_", "decoder_spatial_", "diffusion_temporal_", "diffusion_spatial_",
)  # fmt: skip
# A part of a key, and the extra input of the UVA variant that has such keys.
UNSUPPORTED_VARIANTS = dict(
    text_="text", history_action="action history", proprioception="robot state", wrist="wrist camera"
)


def infer_config(weights: StateDict, num_heads: int | None) -> MARConfig:
    """Read the sizes from the weights' shapes, which tell everything but the number of attention heads."""
    encoder_width, token_width = weights["z_proj.weight"].shape
    encoder_depth = len(layer_indices(weights, "encoder_blocks."))
    decoder_width = len(weights["decoder_embed.weight"])
    decoder_depth = len(layer_indices(weights, "decoder_blocks."))
    encoder_heads = num_heads or RELEASED_NUM_HEADS.get((encoder_width, encoder_depth), 0)
    decoder_heads = num_heads or RELEASED_NUM_HEADS.get((decoder_width, decoder_depth), 0)
    heads_known = encoder_heads and decoder_heads
    if not heads_known or encoder_width % encoder_heads or decoder_width % decoder_heads:
        widths = f"{encoder_width} and {decoder_width}"
        raise InputError(f"it is no released size: give --num-heads, which must divide {widths}")
    mlp_width = len(weights["encoder_blocks.0.mlp.fc1.weight"])
    return MARConfig(
        token_width=token_width,
        encoder_embed_dim=encoder_width,
        encoder_depth=encoder_depth,
        encoder_num_heads=encoder_heads,
        decoder_embed_dim=decoder_width,
        decoder_depth=decoder_depth,
        decoder_num_heads=decoder_heads,
        mlp_ratio=infer_mlp_ratio(mlp_width, encoder_width),
        diffloss_d=len(layer_indices(weights, "diffloss.net.res_blocks.")),
        diffloss_w=len(weights["diffloss.net.input_proj.weight"]),
    )


def read_mar(loaded: Checkpoint | ExternalCheckpoint, name: str, num_heads: int | None) -> Checkpoint:
    """An image MAR is marked "partial". A UVA checkpoint that holds a VAE names itself as its source."""
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "mar", name)
        return loaded
    weights = {key.replace("module.", ""): value for key, value in loaded.weights.items()}
    has_vae = any(key.startswith("vae_model.") for key in weights)
    from_uva = any(key.startswith("model.") for key in weights)
    if from_uva:
        weights = {k.removeprefix("model."): v for k, v in weights.items() if k.startswith("model.")}
    is_image_mar = "class_emb.weight" in weights
    dropped = UNUSED_KEYS + IMAGE_ONLY_KEYS if is_image_mar else UNUSED_KEYS
    weights = {key: value for key, value in weights.items() if not key.startswith(dropped)}

    variant_parts = [part for part in UNSUPPORTED_VARIANTS if any(part in key for key in weights)]
    if variant_parts:
        labels = " and ".join(sorted(UNSUPPORTED_VARIANTS[part] for part in variant_parts))
        raise InputError(f"{name} is UVA's variant with {labels}; only the plain video model can be used")
    with config_inference_errors(name, "MAR", weights):
        model_config = infer_config(weights, num_heads or loaded.config.get("encoder_num_heads"))
        if not is_image_mar:
            num_frames = weights["temporal_pos_embed"].shape[1]
            positions = weights["spatial_pos_embed"].shape[1]
            model_config = replace(model_config, num_frames=num_frames, positions=positions)
    config = {
        "preset": "base",
        "model": asdict(model_config),
        "vae": {"source": name if has_vae else None},
        "condition": "preceding" if from_uva else "first",
        "sampling": UVA_SAMPLING | {"frames": model_config.num_frames},
    }
    return {"task": "mar", "config": config, "model": weights, "partial": is_image_mar}


def square_size(settings: MARConfig, vae: Autoencoder) -> tuple[int, int]:
    """The frame size in pixels that an original checkpoint was trained at. Their token grids are square."""
    patch = math.isqrt(settings.token_width // vae.channels)
    side = math.isqrt(settings.positions) * patch * vae.stride
    return side, side


def build_mar(settings: MARConfig, ckpt: Checkpoint, name: object) -> MAR:
    """A MAR with the checkpoint's weights. Those that an image MAR lacks are freshly initialised."""
    weights = ckpt["model"]
    if ckpt.get("partial"):
        fresh = {k: v for k, v in MAR(settings).state_dict().items() if k.startswith(VIDEO_ONLY_KEYS)}
        print0(
            f"{name} is an image MAR, a partial start. "
            f"It gives {len(weights)} tensors; new are {list_some(fresh, 12)}"
        )
        weights = weights | fresh
    return build_with_weights(lambda: MAR(settings), weights, name)
