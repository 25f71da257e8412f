"""MAR from any file. UVA's, its GIF script's and the image MAR's checkpoints come back in the form of our model.pt."""

import math
from dataclasses import asdict, replace

from models.autoencoder import Autoencoder
from models.checkpoint import Saved
from models.mar import MAR, MARConfig
from models.messages import InputError, say, some
from models.pretrained import Foreign, indices, inferring, ratio_of
from models.resume import check_task
from models.weights import Weights, build

SAMPLING = {"fps": 4.0, "respacing": "100", "iterations": 64, "temperature": 0.95, "stretch": True}
HEADS = {(768, 3): 6, (768, 6): 6, (768, 12): 12, (1024, 16): 16, (1280, 20): 16}  # by width and depth
# Video mode never depends on these.
UNUSED = ("action_proj_cond.", "diffactloss.", "diffproploss.")
IMAGE_ONLY: tuple[str, ...] = ("class_emb.", "fake_latent", "mask_token")
IMAGE_ONLY += tuple(f"{part}_pos_embed_l" for part in ("encoder", "decoder", "diffusion"))
VIDEO_ONLY: tuple[str, ...] = ("z_proj_cond.", "proj_cond_x_layer.", "fake_")
VIDEO_ONLY += tuple(part + axis for part in ("", "decoder_", "diffusion_") for axis in ("temporal_", "spatial_"))
VARIANTS = dict(text_="text", history_action="action history", proprioception="robot state", wrist="wrist camera")


def inferred(weights: Weights, heads: int | None) -> MARConfig:
    """Shapes tell all but the number of heads."""
    (width, token_width), depth = weights["z_proj.weight"].shape, len(indices(weights, "encoder_blocks."))
    decoder_width, decoder_depth = len(weights["decoder_embed.weight"]), len(indices(weights, "decoder_blocks."))
    counts = [heads or HEADS.get(size, 0) for size in ((width, depth), (decoder_width, decoder_depth))]
    if not all(counts) or width % counts[0] or decoder_width % counts[1]:
        raise InputError(f"it is no released size: give --num-heads, which must divide {width} and {decoder_width}")
    hidden = len(weights["encoder_blocks.0.mlp.fc1.weight"])
    return MARConfig(
        token_width=token_width,
        encoder_embed_dim=width,
        encoder_depth=depth,
        encoder_num_heads=counts[0],
        decoder_embed_dim=decoder_width,
        decoder_depth=decoder_depth,
        decoder_num_heads=counts[1],
        mlp_ratio=ratio_of(hidden, width),
        diffloss_d=len(indices(weights, "diffloss.net.res_blocks.")),
        diffloss_w=len(weights["diffloss.net.input_proj.weight"]),
    )


def read_mar(found: Saved | Foreign, name: str, heads: int | None) -> Saved:
    """An image MAR is marked "partial". A UVA checkpoint names itself as the source of its autoencoder."""
    if not isinstance(found, Foreign):
        check_task(found, "mar", name)
        return found
    everything = {key.replace("module.", ""): value for key, value in found.weights.items()}
    from_uva = any(key.startswith("model.") for key in everything)
    weights = {k.removeprefix("model."): v for k, v in everything.items() if k.startswith("model.") or not from_uva}
    partial = "class_emb.weight" in weights
    weights = {key: value for key, value in weights.items() if not key.startswith(UNUSED + IMAGE_ONLY * partial)}
    if variants := sorted({label for part, label in VARIANTS.items() if any(part in key for key in weights)}):
        raise InputError(
            f"{name} is UVA's variant with {' and '.join(variants)}; only the plain video model can be used"
        )
    with inferring(name, "MAR", weights):
        settings = inferred(weights, heads or found.config.get("encoder_num_heads"))
        if not partial:
            frames, positions = (weights[f"{axis}_pos_embed"].shape[1] for axis in ("temporal", "spatial"))
            settings = replace(settings, num_frames=frames, positions=positions)
    config = {
        "preset": "base",
        "model": asdict(settings),
        "vae": {"source": name if any(key.startswith("vae_model.") for key in everything) else None},
        "condition": "preceding" if from_uva else "first",
        "sampling": SAMPLING | {"frames": settings.num_frames},
    }
    return {"task": "mar", "config": config, "model": weights, "partial": partial}


def square_size(settings: MARConfig, vae: Autoencoder) -> tuple[int, int]:
    """The size that the original's models, whose grids are square, were trained at."""
    side = math.isqrt(settings.positions) * math.isqrt(settings.token_width // vae.channels) * vae.stride
    return side, side


def build_mar(settings: MARConfig, start: Saved, name: object) -> MAR:
    weights = start["model"]
    if start.get("partial"):
        fresh = {key: value for key, value in MAR(settings).state_dict().items() if key.startswith(VIDEO_ONLY)}
        say(f"{name} is an image MAR, a partial start. It gives {len(weights)} tensors; new are {some(fresh, 12)}")
        weights = weights | fresh
    return build(lambda: MAR(settings), weights, name)
