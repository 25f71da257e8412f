"""Wan 2.1's presets, and reading its transformer from diffusers' layout, the original's or a single file."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from models.diffusion import RectifiedFlow
from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError
from models.runtime.pretrained import (
    ExternalCheckpoint,
    absolute_name,
    config_inference_errors,
    find_part,
    is_hub_name,
    layer_indices,
    read_json,
    read_weights,
    refuse_scaled_fp8,
    rename_key,
)
from models.runtime.weights import StateDict, fingerprint
from models.wan import WanConfig

HUB_NAME = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"  # the encoders' default source; 14B has the same ones
NEGATIVE_PROMPT = (  # the released one
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，"
    "形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)

# The keys are those of presets/dit.py. `lora_flags` replace `flags` in a LoRA run, `lora_prefix` starts the
# keys of lora.safetensors as ComfyUI expects, and `previews` is the number of clips in a preview.
# fmt: off
WAN: dict[str, Any] = dict(
    model=dict(network="wan"),
    vae=dict(source=HUB_NAME, kind="wan"),
    text=dict(source=HUB_NAME, normalize=False, kind="umt5"),
    rflow=dict(use_timestep_transform=False, shift=2.0),
    iddpm={},
    sampling=dict(steps=50, guidance=5.0, sampler="unipc", shift=5.0, negative_prompt=NEGATIVE_PROMPT),
    adam=dict(betas=(0.9, 0.999), eps=1e-8),
    frozen=[],
    lora_prefix="diffusion_model.",
    previews=2,
    flags=dict(size=(480, 832), frames=81, fps=16.0, steps=2000, batch_size=1, lr=1e-5, warmup_steps=100,
               decay_steps=0, workers=4, grad_checkpoint=True),
    lora_flags=dict(lr=1e-4),
)
WAN_TINY: dict[str, Any] = dict(  # the same network, from nothing, with encoders that need no download
    # A patch spans 8 frames, because a short run does not learn the order of frames from RoPE alone.
    model=dict(network="wan", hidden_size=128, depth=2, num_heads=4, ffn_dim=192, patch_size=(8, 1, 1),
               caption_channels=64, model_max_length=16),
    vae=dict(source="patch"),
    text=dict(source="words", normalize=True),
    rflow=dict(use_timestep_transform=False, shift=4.0),
    iddpm={},
    sampling=dict(steps=20, guidance=3.0, sampler="unipc", shift=4.0, negative_prompt=""),
    adam=dict(betas=(0.9, 0.99), eps=1e-8),
    muon=5.0,
    frozen=[],
    lora_prefix="diffusion_model.",
    flags=dict(size=(32, 32), frames=8, steps=2400, batch_size=24, lr=2e-3, warmup_steps=100, workers=0),
)
# fmt: on

# From diffusers' names, or those of a file for ComfyUI, to the original's.
KEY_RENAMES = {
    r"^(model\.)?diffusion_model\.": "",
    r"^condition_embedder\.(time|text)_embedder\.linear_1\b": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2\b": r"\1_embedding.2",
    r"^condition_embedder\.time_proj\b": "time_projection.1",
    r"^proj_out\b": "head.head",
    r"^scale_shift_table$": "head.modulation",
    r"\.scale_shift_table$": ".modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0\b": ".o",
    r"\.to_([qkv])\b": r".\1",
    r"\.ffn\.net\.0\.proj\b": ".ffn.0",
    r"\.ffn\.net\.2\b": ".ffn.2",
    r"\.norm2\b": ".norm3",  # the one norm with weights
}
ONLY_2_1 = "Only Wan 2.1's text-to-video models are supported"


def original_key(key: str) -> str:
    return rename_key(key, KEY_RENAMES)


def is_wan_key(key: str) -> bool:
    return original_key(key).startswith(("patch_embedding.", "blocks.0.self_attn."))


def find_transformer(name: str) -> str:
    """The transformer's folder if `name` is a Wan pipeline of diffusers, and otherwise `name` itself."""
    index_file = find_part(name, "model_index.json", "high_noise_model/config.json")
    if not index_file:
        return name
    index = read_json(index_file)
    if (
        index_file.name == "config.json"
        or index.get("boundary_ratio")
        or any(index.get("transformer_2") or [])
    ):
        raise InputError(f"{name} has the two experts of Wan 2.2. {ONLY_2_1}")
    if not str(index.get("_class_name")).startswith("Wan"):
        return name
    return str(find_part(name, "transformer") or name)


def refuse_other_models(weights: StateDict, name: str) -> None:
    refuse_scaled_fp8(weights, name)
    channels = weights["patch_embedding.weight"].shape[1]
    if any("vace" in key for key in weights):
        raise InputError(f"{name} is a VACE model. {ONLY_2_1}")
    if channels == 36 or any("img_emb" in key or "image_embedder" in key for key in weights):
        raise InputError(f"{name} is an image-to-video model. {ONLY_2_1}")
    if channels == 48:
        raise InputError(f"{name} is Wan 2.2's 5B model. {ONLY_2_1}")
    # An expert has the keys and shapes of Wan 2.1's 14B, so only its name gives it away.
    if re.search(r"(high|low)[_-]?noise|transformer_2", "/".join(Path(name).parts[-2:]), re.IGNORECASE):
        raise InputError(f"{name} is one of the two experts of Wan 2.2. {ONLY_2_1}")


def infer_config(weights: StateDict, stated: dict[str, Any]) -> WanConfig:
    """The shapes give all but the number of heads, which `stated`, a config.json, must give unless d is 128."""
    width, channels, pt, ph, pw = weights["patch_embedding.weight"].shape
    heads = stated.get("num_heads") or stated.get("num_attention_heads") or width / 128
    if heads % 1 or width % (2 * heads):
        raise InputError(
            f'the heads of a width of {width} are unknown: state "num_heads" in a config.json beside it'
        )
    config = WanConfig(
        in_channels=channels,
        patch_size=(pt, ph, pw),
        hidden_size=width,
        depth=len(layer_indices(weights, "blocks.")),
        num_heads=int(heads),
        ffn_dim=len(weights["blocks.0.ffn.0.weight"]),
        freq_dim=weights["time_embedding.0.weight"].shape[1],
        caption_channels=weights["text_embedding.0.weight"].shape[1],
    )
    text_length = stated.get("text_len", config.model_max_length)
    if type(text_length) is not int or not 0 < text_length <= 65536:
        raise InputError(f"its config.json gives text_len as {text_length!r}")
    return replace(config, model_max_length=text_length)


def stated_shift(name: str) -> dict[str, float]:
    """The sampling shift in a diffusers folder's scheduler config, if there is one."""
    path = find_part(name, "scheduler/scheduler_config.json")
    scheduler = read_json(path) if path else {}
    shift = scheduler.get("shift" if "Euler" in str(scheduler.get("_class_name")) else "flow_shift")
    if shift is not None and not (type(shift) in (int, float) and 0 < shift < 1000):
        raise InputError(f"{path} gives the shift as {shift!r}")
    return {"shift": float(shift)} if shift else {}


def read_wan(loaded: ExternalCheckpoint, name: str) -> Checkpoint:
    """Convert released weights to the form of our model.pt. They stay memory-mapped, in their own dtype."""
    weights = {original_key(key): value for key, value in loaded.weights.items()}
    with config_inference_errors(name, "Wan transformer", weights):
        refuse_other_models(weights, name)
        model_config = infer_config(weights, loaded.config)
    source = absolute_name(name)
    has_encoders = is_hub_name(name) or find_part(name, "vae", "Wan2.1_VAE.pth")
    encoders = {"source": source if has_encoders else HUB_NAME}
    config = {
        "preset": "wan",
        "model": asdict(model_config),
        "objective": {"kind": "rflow", **asdict(RectifiedFlow(**WAN["rflow"]))},
        "vae": WAN["vae"] | encoders,
        "text": WAN["text"] | encoders,
        "sampling": WAN["sampling"] | stated_shift(name) | {"masks": False, "built_in": False},
        "lora_prefix": WAN["lora_prefix"],
        "base": {"source": source, "fingerprint": fingerprint(weights)},
    }
    config["sampling"] |= {key: WAN["flags"][key] for key in ("size", "frames", "fps")}
    return {"task": "dit", "config": config, "model": weights}


def with_base_weights(ckpt: Checkpoint, moved_to: str | None = None) -> Checkpoint:
    """A LoRA run on released weights stores only its adapters, and names the base. Read that too.

    `moved_to` is where to look if the base is no longer at its path.
    """
    base = ckpt["config"].get("base")
    if not base:
        return ckpt
    is_in_place = is_hub_name(base["source"]) or Path(base["source"]).exists()
    source = moved_to if moved_to and not is_in_place else base["source"]
    try:
        loaded = read_weights(find_transformer(source))
        stored = loaded.weights if isinstance(loaded, ExternalCheckpoint) else {}
        weights = {original_key(key): value for key, value in stored.items()}
        if fingerprint(weights) != base["fingerprint"]:
            raise InputError(f"{source} holds other weights than those that it was trained on")
    except InputError as error:
        raise InputError(
            f"this LoRA run needs its base model: {error}. "
            "To resume, give the base as --init. To sample, give it as --ckpt and the run as --lora"
        ) from None
    config = ckpt["config"] | {"base": base | {"source": absolute_name(source)}}
    return ckpt | {"config": config, "model": weights | ckpt["model"]}
