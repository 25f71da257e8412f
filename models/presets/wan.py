"""Wan's presets, and reading its transformer from diffusers' layout, the original's or a single file."""

from dataclasses import asdict, replace
from typing import Any

from models.presets import wan_experts
from models.presets.wan_encoders import VAE_FILES
from models.runtime.adapters import base_weights
from models.runtime.checkpoint import Checkpoint, expert_of, sourced_parts
from models.runtime.config import Fraction, Layer, convert_field, merge
from models.runtime.console import InputError, require
from models.runtime.fp8 import read_scales
from models.runtime.pretrained import (
    ExternalCheckpoint,
    absolute_name,
    config_inference_errors,
    find_part,
    is_hub_name,
    layer_indices,
    read_json,
    read_weights,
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

# The keys are those of presets/dit.py, and "lora_flags" outrank "flags" in a LoRA run.
# fmt: off
WAN: Layer = dict(
    config=dict(
        model=dict(network="wan"),
        vae=dict(source=HUB_NAME, kind="wan"),
        text=dict(source=HUB_NAME, kind="umt5"),
        rflow=dict(use_timestep_transform=False, shift=2.0),
        sampling=dict(size=(480, 832), frames=81, fps=16.0, steps=50, guidance=5.0, sampler="unipc", shift=5.0,
                      negative_prompt=NEGATIVE_PROMPT),
        lora_prefix="diffusion_model.",  # as ComfyUI expects
    ),
    flags=dict(size=(480, 832), frames=81, fps=16.0, steps=2000, batch_size=1, lr=1e-5, warmup_steps=100,
               workers=4, grad_checkpoint=True, adam=dict(betas=(0.9, 0.999)), both_orientations=True,
               val_samples=16, previews=2, preview_steps=20),
    lora_flags=dict(lr=1e-4),
)
WAN_5B = merge(WAN, dict(  # Wan 2.2's TI2V-5B
    config=dict(
        vae=dict(source="Wan-AI/Wan2.2-TI2V-5B-Diffusers", kind="wan22"),
        rflow=dict(shift=5.0),
        sampling=dict(size=(704, 1280), frames=121, fps=24.0, condition_frame_length=1),
        frame_masks=True,
    ),
    flags=dict(size=(704, 1280), frames=121, fps=24.0, masks="image_head=0.5"),
    needs_init=True,
))
WAN_A14B = merge(WAN, dict(needs_init=True, config=dict(
    expert=dict(boundary=875.0),
    rflow=dict(shift=5.0),
    sampling=dict(steps=40, shift=12.0, guidance=4.0, low_noise_guidance=3.0),
)))
WAN_A14B_I2V = merge(WAN_A14B, dict(config=dict(
    expert=dict(boundary=900.0),
    sampling=dict(shift=5.0, guidance=3.5, low_noise_guidance=None, condition_frame_length=1),
    frame_masks=True,
)))
WAN_TINY: Layer = dict(  # the same network, from nothing, with encoders that need no download
    config=dict(
        # A patch spans 8 frames, because a short run does not learn the order of frames from RoPE alone.
        model=dict(network="wan", hidden_size=128, depth=2, num_heads=4, ffn_dim=192, patch_size=(8, 1, 1),
                   caption_channels=64, model_max_length=16),
        vae=dict(source="patch"),
        text=dict(source="words", normalize=True),
        rflow=dict(use_timestep_transform=False, shift=4.0),
        sampling=dict(steps=20, guidance=3.0, sampler="unipc", shift=4.0, negative_prompt=""),
        lora_prefix="diffusion_model.",
    ),
    flags=dict(size=(32, 32), frames=8, steps=2400, batch_size=24, lr=2e-3, warmup_steps=100, decay_steps=800,
               workers=0, muon=5.0),
)
PRESETS = {"wan": WAN, "wan-5b": WAN_5B, "wan-a14b": WAN_A14B, "wan-a14b-i2v": WAN_A14B_I2V, "wan-tiny": WAN_TINY}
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


def original_key(key: str) -> str:
    return rename_key(key, KEY_RENAMES)


def is_wan_key(key: str) -> bool:
    return original_key(key).startswith(("patch_embedding.", "blocks.0.self_attn."))


def find_transformer(name: str, expert: str | None = None) -> str:
    """The transformer's folder if `name` is a whole Wan model that has one, and otherwise `name` itself."""
    if wan_experts.has_experts(name):
        folder = find_part(name, *wan_experts.FOLDERS[expert or "high"])
        require(folder, f"{name} lacks its {expert or 'high'}-noise expert")
        return str(folder)
    is_wan = str(wan_experts.pipeline_index(name).get("_class_name")).startswith("Wan")
    return str(find_part(name, "transformer") or name) if is_wan else name


def transformer_weights(loaded: ExternalCheckpoint, name: str) -> StateDict:
    """Under the original's keys. They stay memory-mapped, in their own dtype."""
    weights = {original_key(key): value for key, value in loaded.weights.items()}
    with config_inference_errors(name, "Wan transformer", weights):
        require(not any("vace" in key for key in weights), "it is a VACE model, which is not supported")
        require(
            not any("img_emb" in key or "image_embedder" in key for key in weights),
            "it is an image-to-video model with CLIP, as in Wan 2.1, which is not supported: use Wan 2.2's",
        )
        return read_scales(weights, loaded.files, blocks="blocks.")


def infer_config(weights: StateDict, stated: dict[str, Any]) -> WanConfig:
    """The shapes give all but the number of heads, which `stated`, a config.json, must give unless d is 128."""
    width, inputs, pt, ph, pw = weights["patch_embedding.weight"].shape
    channels = len(weights["head.head.weight"]) // (pt * ph * pw)
    require(
        inputs in (channels, 2 * channels + 4),
        f"no supported Wan has {inputs} channels in and {channels} out",
    )
    heads = stated.get("num_heads") or stated.get("num_attention_heads") or width / 128
    if heads % 1 or width % (2 * heads):
        raise InputError(
            f'the heads of a width of {width} are unknown: state "num_heads" in a config.json beside it'
        )
    config = WanConfig(
        in_channels=channels,
        image_channels=inputs - channels,
        frame_timesteps=inputs == channels == 48,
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


def read_wan(loaded: ExternalCheckpoint, name: str, expert: str | None = None) -> Checkpoint:
    """Convert released weights to the form of our model.pt. `expert` is --expert."""
    weights = transformer_weights(loaded, name)
    with config_inference_errors(name, "Wan transformer", weights):
        model = infer_config(weights, loaded.config)
    source = absolute_name(name)
    found: Layer = {"model": asdict(model), "base": {"source": source, "fingerprint": fingerprint(weights)}}
    if is_hub_name(name) or find_part(name, "vae", *VAE_FILES):
        found |= {"vae": {"source": source}, "text": {"source": source}}

    identity = None if model.frame_timesteps else wan_experts.identify(name, expert)
    if identity:  # the shift in diffusers' folders is not the one that these were made for
        preset = "wan-a14b-i2v" if model.image_channels else "wan-a14b"
        stated = wan_experts.pipeline_index(name).get("boundary_ratio")
        boundary = 1000 * convert_field("boundary_ratio", Fraction, stated or 0)
        boundary = boundary or PRESETS[preset]["config"]["expert"]["boundary"]
        t_range = (boundary, 1000) if identity["name"] == "high" else (0, boundary)
        found |= {"expert": identity | {"boundary": boundary}, "rflow": {"t_range": t_range}}
    else:
        require(
            not model.image_channels, f"{name} is one of two experts: say which with --expert high or low"
        )
        require(not expert, f"--expert: {name} is a whole model, and not one of Wan 2.2's two experts")
        preset = "wan-5b" if model.frame_timesteps else "wan"
        found["sampling"] = stated_shift(name)
    return {
        "task": "dit",
        "config": merge(PRESETS[preset]["config"], found, {"preset": preset}),
        "model": weights,
    }


def with_moved_base(ckpt: Checkpoint, name: str | None) -> Checkpoint:
    """A LoRA run's checkpoint, with its base and the encoders in that folder at the place that --base names."""
    base = ckpt["config"].get("base")
    if not name or (not base and ckpt.get("resumed")):
        return ckpt
    require(base and not base_weights(ckpt["model"]), f"--base: {ckpt['name']} has all its weights")
    parts = [key for key, part in sourced_parts(ckpt["config"]).items() if part["source"] == base["source"]]
    moved = {key: {"source": absolute_name(name)} for key in parts}
    return ckpt | {"config": merge(ckpt["config"], moved)}


def with_base_weights(ckpt: Checkpoint) -> StateDict:
    """All of a checkpoint's weights. A LoRA run on released ones stores only its adapters, and names the base."""
    base = ckpt["config"].get("base")
    if not base or base_weights(ckpt["model"]):
        return ckpt["model"]
    try:
        loaded = read_weights(find_transformer(base["source"], expert_of(ckpt["config"])))
        weights = {}
        if isinstance(loaded, ExternalCheckpoint):
            weights = transformer_weights(loaded, base["source"])
        if fingerprint(weights) != base["fingerprint"]:
            raise InputError(f"{base['source']} holds other weights than those that it was trained on")
    except InputError as error:
        raise InputError(
            f"this LoRA run needs its base model: {error}. "
            "Say where it is with --base. To resume, you can also give the base as --init"
        ) from None
    return weights | ckpt["model"]
