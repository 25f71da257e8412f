"""The presets of train_mar.py, and reading the checkpoints of UVA, of its script for GIFs and of the image MAR.

"config" has the fields of FramesToVideoConfig. "flags" has those of the script's Args.
"""

from dataclasses import asdict, replace
from typing import Any

from models.mar import MARConfig
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.config import Layer, merge
from models.runtime.console import InputError
from models.runtime.pretrained import (
    ExternalCheckpoint,
    config_inference_errors,
    infer_mlp_ratio,
    layer_indices,
    read_weights,
)
from models.runtime.weights import StateDict

KL16 = "pretrained_models/vae/kl16.ckpt"  # where the GIF script looks for MAR's KL-16 VAE


def model_size(width: int, depth: int, num_heads: int, head_depth: int, head_width: int) -> dict[str, Any]:
    """MARConfig fields for an encoder and a decoder of the same size, and for the diffusion head."""
    encoder = dict(encoder_embed_dim=width, encoder_depth=depth, encoder_num_heads=num_heads)
    decoder = dict(decoder_embed_dim=width, decoder_depth=depth, decoder_num_heads=num_heads)
    return encoder | decoder | dict(diffloss_d=head_depth, diffloss_w=head_width)


# fmt: off
TINY: Layer = dict(
    config=dict(
        model=model_size(64, 2, 4, 2, 64) | dict(attn_dropout=0.0, proj_dropout=0.0, position_deviation=0.5,
                                                 frames_share_mask=False),
        vae=dict(source="patch"),
        # The "100" respacing starts at t = 999, where a briefly trained diffusion head blows up.
        sampling=dict(respacing="even25", temperature=0.7, stretch=False),
    ),
    flags=dict(size=(32, 32), frames=4, steps=6000, batch_size=16, lr=2e-3, warmup_steps=100, decay_steps=2000,
               weight_decay=0.0, grad_clip=1.0, ema_decay=0.99, noise_draws=2, window="random", workers=0,
               sample_every=3000, save_every=500, previews=8,
               mask_ratio=dict(low=0.05, deviation=0.6)),  # late iterations, with few masked tokens, train too
)
SMALL = merge(TINY, dict(
    config=dict(model=model_size(384, 4, 6, 3, 512)),
    flags=dict(size=(128, 128), steps=50_000, lr=3e-4, warmup_steps=1000, decay_steps=16_666, workers=4),
))
BASE: Layer = dict(  # the GIF script's recipe: a constant learning rate, no gradient clipping and no EMA
    config=dict(model=model_size(768, 12, 12, 6, 1024), vae=dict(source=KL16), sampling={}),
    flags=dict(size=(256, 256), frames=4, steps=10_000, batch_size=4, lr=1e-4, weight_decay=0.01, grad_clip=0.0,
               ema_decay=0.0, workers=4, sample_every=100, save_every=1000, adam=dict(betas=(0.9, 0.999))),
)
# fmt: on
LARGE = merge(BASE, dict(config=dict(model=model_size(1024, 16, 16, 8, 1280))))
HUGE = merge(BASE, dict(config=dict(model=model_size(1280, 20, 16, 12, 1536))))
PRESETS = dict(tiny=TINY, small=SMALL, base=BASE, large=LARGE, huge=HUGE)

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


def read_mar(
    name: str, loaded: Checkpoint | ExternalCheckpoint | None = None, num_heads: int | None = None
) -> Checkpoint:
    """An image MAR is marked "partial". A UVA checkpoint that holds a VAE names itself as its source."""
    loaded = loaded or read_weights(name)
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "mar", name)
        return loaded | {"name": name}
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
        "sampling": {"frames": model_config.num_frames},
    }
    return {"task": "mar", "config": config, "model": weights, "partial": is_image_mar, "name": name}
