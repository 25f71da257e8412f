"""The sizes of the masked autoregressive model, each with its recipe."""

import math
from dataclasses import asdict, replace
from typing import Any

from models.mar import MAR, MARConfig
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

KL16 = "pretrained_models/vae/kl16.ckpt"  # where the original script looks


def model_size(width: int, depth: int, num_heads: int, head_depth: int, head_width: int) -> dict[str, Any]:
    stack = {"embed_dim": width, "depth": depth, "num_heads": num_heads}
    stacks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    return stacks | {"diffloss_d": head_depth, "diffloss_w": head_width}


# fmt: off
TINY: dict[str, Any] = dict(
    model=model_size(64, 2, 4, 2, 64) | dict(attn_dropout=0.0, proj_dropout=0.0, position_deviation=0.5,
                                         frames_share_mask=False),
    vae="patch", previews=8, adam=dict(betas=(0.9, 0.99)),
    mask_ratio=dict(low=0.05, deviation=0.6),  # late iterations, which hide little, need training too
    # The "100" spacing starts at t = 999, where a briefly trained head blows up.
    sampling=dict(respacing="even25", iterations=64, temperature=0.7),
    flags=dict(size=(32, 32), frames=4, steps=6000, batch_size=16, lr=2e-3, warmup_steps=100, weight_decay=0.0,
               grad_clip=1.0, ema_decay=0.99, noise_draws=2, window="random", stretch=False, workers=0,
               sample_every=3000, save_every=500),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | model_size(384, 4, 6, 3, 512),
    flags=TINY["flags"] | dict(size=(128, 128), steps=50_000, lr=3e-4, warmup_steps=1000, workers=4),
)
BASE: dict[str, Any] = dict(  # the recipe of the GIF script: a constant rate, and neither clipping nor an average
    model=model_size(768, 12, 12, 6, 1024), vae=KL16, previews=1, adam=dict(betas=(0.9, 0.999)),
    mask_ratio=dict(low=0.7, deviation=0.25), sampling=UVA_SAMPLING,
    flags=dict(size=(256, 256), frames=4, steps=10_000, batch_size=4, lr=1e-4, warmup_steps=0, decay_steps=0,
               weight_decay=0.01, grad_clip=0.0, ema_decay=0.0, noise_draws=1, window="first", stretch=True, workers=4,
               sample_every=100, save_every=1000),
)
LARGE = BASE | dict(model=model_size(1024, 16, 16, 8, 1280))
HUGE = BASE | dict(model=model_size(1280, 20, 16, 12, 1536))
PRESETS: dict[str, dict[str, Any]] = {"tiny": TINY, "small": SMALL, "base": BASE, "large": LARGE, "huge": HUGE}
# fmt: on


# MAR's autoencoder. A flag outranks what the starting weights bring, and they outrank the preset.


def embedded_autoencoder(ckpt: Checkpoint) -> Autoencoder | None:
    """That of a UVA checkpoint, if it is whole."""
    try:
        return load_autoencoder(source) if (source := ckpt["config"]["vae"]["source"]) else None
    except InputError as error:
        print0(f"not using the checkpoint's own autoencoder: {error}")
        return None


def choose_autoencoder(
    override: str | None, ckpt: Checkpoint | None, fallback: str | None
) -> Autoencoder | None:
    """--vae, or that of the starting weights, or the fallback. None asks for a new patch autoencoder."""
    if ckpt and "fingerprint" in ckpt["config"]["vae"]:
        vae = autoencoder_from_checkpoint(ckpt, None if override == "patch" and "vae" in ckpt else override)
    elif not override and ckpt and (inside := embedded_autoencoder(ckpt)):
        vae = inside
    elif not (name := override or fallback):
        raise InputError("these weights bring no whole autoencoder: give --vae, such as MAR's kl16.ckpt")
    elif name == "patch":
        return None
    else:
        try:
            vae = load_autoencoder(name)
        except InputError as error:
            raise InputError(f"--vae {error}") from None
    return vae


def image_stage(vae: Autoencoder) -> Autoencoder:
    """MAR's frames must be coded apart, or the given one would hold something of those to predict."""
    if not isinstance(vae, VideoAutoencoder):
        return vae
    print0("of this video autoencoder, only the image stage is used")
    return vae.images


# MAR from any file. UVA's, its GIF script's and the image MAR's checkpoints come back in the form of our model.pt.

RELEASED_NUM_HEADS = {
    (768, 3): 6,
    (768, 6): 6,
    (768, 12): 12,
    (1024, 16): 16,
    (1280, 20): 16,
}  # by width and depth
# Video mode never depends on these.
UNUSED_KEYS = ("action_proj_cond.", "diffactloss.", "diffproploss.")
IMAGE_ONLY_KEYS: tuple[str, ...] = ("class_emb.", "fake_latent", "mask_token")
IMAGE_ONLY_KEYS += tuple(f"{part}_pos_embed_l" for part in ("encoder", "decoder", "diffusion"))
VIDEO_ONLY_KEYS: tuple[str, ...] = ("z_proj_cond.", "proj_cond_x_layer.", "fake_")
VIDEO_ONLY_KEYS += tuple(
    part + axis for part in ("", "decoder_", "diffusion_") for axis in ("temporal_", "spatial_")
)
UNSUPPORTED_VARIANTS = dict(
    text_="text", history_action="action history", proprioception="robot state", wrist="wrist camera"
)


def infer_config(weights: StateDict, num_heads: int | None) -> MARConfig:
    """Shapes tell all but the number of heads."""
    (width, token_width), depth = (
        weights["z_proj.weight"].shape,
        len(layer_indices(weights, "encoder_blocks.")),
    )
    decoder_width, decoder_depth = (
        len(weights["decoder_embed.weight"]),
        len(layer_indices(weights, "decoder_blocks.")),
    )
    counts = [
        num_heads or RELEASED_NUM_HEADS.get(size, 0)
        for size in ((width, depth), (decoder_width, decoder_depth))
    ]
    if not all(counts) or width % counts[0] or decoder_width % counts[1]:
        raise InputError(
            f"it is no released size: give --num-heads, which must divide {width} and {decoder_width}"
        )
    hidden = len(weights["encoder_blocks.0.mlp.fc1.weight"])
    return MARConfig(
        token_width=token_width,
        encoder_embed_dim=width,
        encoder_depth=depth,
        encoder_num_heads=counts[0],
        decoder_embed_dim=decoder_width,
        decoder_depth=decoder_depth,
        decoder_num_heads=counts[1],
        mlp_ratio=infer_mlp_ratio(hidden, width),
        diffloss_d=len(layer_indices(weights, "diffloss.net.res_blocks.")),
        diffloss_w=len(weights["diffloss.net.input_proj.weight"]),
    )


def read_mar(loaded: Checkpoint | ExternalCheckpoint, name: str, num_heads: int | None) -> Checkpoint:
    """An image MAR is marked "partial". A UVA checkpoint names itself as the source of its autoencoder."""
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "mar", name)
        return loaded
    everything = {key.replace("module.", ""): value for key, value in loaded.weights.items()}
    from_uva = any(key.startswith("model.") for key in everything)
    weights = {
        k.removeprefix("model."): v for k, v in everything.items() if k.startswith("model.") or not from_uva
    }
    partial = "class_emb.weight" in weights
    weights = {
        key: value
        for key, value in weights.items()
        if not key.startswith(UNUSED_KEYS + IMAGE_ONLY_KEYS * partial)
    }
    if variants := sorted(
        {label for part, label in UNSUPPORTED_VARIANTS.items() if any(part in key for key in weights)}
    ):
        raise InputError(
            f"{name} is UVA's variant with {' and '.join(variants)}; only the plain video model can be used"
        )
    with config_inference_errors(name, "MAR", weights):
        settings = infer_config(weights, num_heads or loaded.config.get("encoder_num_heads"))
        if not partial:
            frames, positions = (weights[f"{axis}_pos_embed"].shape[1] for axis in ("temporal", "spatial"))
            settings = replace(settings, num_frames=frames, positions=positions)
    config = {
        "preset": "base",
        "model": asdict(settings),
        "vae": {"source": name if any(key.startswith("vae_model.") for key in everything) else None},
        "condition": "preceding" if from_uva else "first",
        "sampling": UVA_SAMPLING | {"frames": settings.num_frames},
    }
    return {"task": "mar", "config": config, "model": weights, "partial": partial}


def square_size(settings: MARConfig, vae: Autoencoder) -> tuple[int, int]:
    """The size that the original's models, whose grids are square, were trained at."""
    side = math.isqrt(settings.positions) * math.isqrt(settings.token_width // vae.channels) * vae.stride
    return side, side


def build_mar(settings: MARConfig, ckpt: Checkpoint, name: object) -> MAR:
    weights = ckpt["model"]
    if ckpt.get("partial"):
        fresh = {
            key: value
            for key, value in MAR(settings).state_dict().items()
            if key.startswith(VIDEO_ONLY_KEYS)
        }
        print0(
            f"{name} is an image MAR, a partial start. It gives {len(weights)} tensors; new are {list_some(fresh, 12)}"
        )
        weights = weights | fresh
    return build_with_weights(lambda: MAR(settings), weights, name)
