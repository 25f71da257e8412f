"""Text-to-video presets, and building a run's network, VAE, text encoder and objective from them.

A preset is a model size with a training recipe that suits it. In the `choose_*` functions, a command-line
flag (`override`) outranks the checkpoint that the run starts from, which outranks the preset.
open_sora.py and wan.py read released weights.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.compat import keep_old_names
from models.diffusion import FLOW_SAMPLERS, IDDPM, Objective, RectifiedFlow, make_objective
from models.lora import base_weights, merge_lora
from models.presets import open_sora, wan
from models.presets.settings import apply_settings, require
from models.presets.vae import autoencoder_from_checkpoint, load_autoencoder
from models.presets.wan_encoders import UMT5Encoder
from models.runtime.adapters import apply_adapters, with_trainable_adapter
from models.runtime.checkpoint import Checkpoint, check_task, read_resumed
from models.runtime.console import InputError, list_some, print0
from models.runtime.distributed import freeze
from models.runtime.pretrained import (
    ExternalCheckpoint,
    check_exists,
    is_hub_name,
    read_weights,
)
from models.runtime.weights import build_with_weights
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import T5Encoder, TextEncoder, WordEncoder
from models.text_to_video import Network, TextToVideo
from models.vae.base import Autoencoder, Grid
from models.vae.patch import PatchAutoencoder, PatchConfig, fit_pca_autoencoder
from models.vae.pixel import PixelConfig, Pixels, fit_pixels
from models.wan import NO_FRAME_MASKS, Wan, WanConfig

FITTED = ("patch", "pixel")  # the autoencoders that a new run fits to its data

# `model`, `pixel`, `rflow` and `iddpm` hold fields of STDiTConfig, PixelConfig, RectifiedFlow and IDDPM.
# With `muon`, that optimiser trains the matrices, at that multiple of --lr. `frozen` names the submodules that
# are not trained, and `flags` holds defaults for the flags of train_dit.py.
# fmt: off
TINY: dict[str, Any] = dict(
    model=dict(hidden_size=64, depth=2, num_heads=4, patch_size=(1, 1, 1), caption_channels=64,
               pred_sigma=False, frame_embedding=True),
    vae=dict(source="patch"),
    text=dict(source="words", normalize=True),
    rflow=dict(use_timestep_transform=False, shift=4.0),
    iddpm=dict(guided_channels=None, schedule="cosine", clip=4.0),
    sampling=dict(steps=20, guidance=3.0),
    adam=dict(betas=(0.9, 0.99), eps=1e-8),
    frozen=["fps_embedder"],  # with few clips, the model would tell them apart by fps and ignore the caption
    flags=dict(size=(32, 32), frames=8, steps=3600, batch_size=8, lr=2e-3, warmup_steps=100, workers=0),
)
DEMO: dict[str, Any] = TINY | dict(
    vae=dict(source="runs/demo-vae"),  # made by train_vae.py --preset demo; it gives one token per frame
    rflow=dict(use_timestep_transform=False, shift=0.8),
    sampling=dict(steps=20, guidance=1.5),
    flags=TINY["flags"] | dict(steps=2400, batch_size=32, lr=5e-3, decay_steps=1200),
)
PIXEL: dict[str, Any] = TINY | dict(  # `fit_to_size` decides the settings that are None
    model=TINY["model"] | dict(hidden_size=96, mlp_ratio=2.0, head_width=256, position_grid=4,
                               patch_size=None, input_pool=None),
    vae=dict(source="pixel"),
    pixel={},
    rflow=dict(use_timestep_transform=False, shift=None, logit_std=1.3, prediction="clean",
               motion_weight=4.0, loss_power=0.1, eta=0.9),
    sampling=dict(steps=20, guidance=1.5),
    muon=5.0,
    flags=TINY["flags"] | dict(steps=2400, batch_size=16, decay_steps=1000),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | dict(hidden_size=384, depth=6, num_heads=6, patch_size=(1, 2, 2),
                               caption_channels=512),
    sampling=dict(steps=30, guidance=4.0),
    frozen=[],
    flags=dict(size=(128, 128), frames=16, steps=50_000, batch_size=16, lr=3e-4, warmup_steps=1000,
               workers=4),
)
BASE = SMALL | dict(
    model=SMALL["model"] | dict(hidden_size=768, depth=12, num_heads=12, caption_channels=768),
    flags=SMALL["flags"] | dict(size=(256, 256), steps=200_000, batch_size=4, lr=2e-4),
)
XL: dict[str, Any] = dict(  # the last training stage of Open-Sora 1.2
    model={},
    vae=dict(source=open_sora.VAE),
    text=dict(source=open_sora.TEXT_ENCODER, normalize=False),
    rflow={},
    iddpm={},
    sampling=dict(steps=30, guidance=7.0),
    adam=dict(betas=(0.9, 0.999), eps=1e-15),
    frozen=["y_embedder"],
    flags=dict(size=(256, 256), frames=51, steps=30_000, batch_size=1, lr=1e-4, warmup_steps=1000,
               workers=8, decay_steps=0, grad_checkpoint=True,
               masks="random=0.01,interpolate=0.002,quarter_random=0.002,quarter_head=0.002,"
                     "quarter_tail=0.002,quarter_head_tail=0.002,image_head=0.22,image_tail=0.005,"
                     "image_head_tail=0.005"),
)
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "base": BASE, "xl": XL}
PRESETS |= {"pixel": PIXEL, "wan": wan.WAN, "wan-tiny": wan.WAN_TINY}
# fmt: on


ModelConfig = STDiTConfig | WanConfig


def is_wan(config: dict[str, Any]) -> bool:
    """Whether a preset or a checkpoint's config is for Wan's network, and not STDiT."""
    return config["model"].get("network") == "wan"


def network_config(config: dict[str, Any]) -> ModelConfig:
    return WanConfig(**config["model"]) if is_wan(config) else STDiTConfig(**config["model"])


def new_network(model_config: ModelConfig) -> Network:
    return Wan(model_config) if isinstance(model_config, WanConfig) else STDiT3(model_config)


def shape_grid(config: dict[str, Any]) -> Grid:
    """Wan's VAE takes 1 + 4n frames and has a stride of 8, and its patches are 2 x 2."""
    return Grid(frames=4, side=16) if config["vae"].get("kind") == "wan" else Grid()


def check_frame_masks(config: dict[str, Any], flags: str) -> None:
    if is_wan(config):
        raise InputError(f"{flags}: {NO_FRAME_MASKS}")
    patch_size = config["model"].get("patch_size")
    if patch_size and patch_size[0] > 1:
        raise InputError(f"{flags}: conditioning frames need a model.patch_size of one frame, as in 1,2,2")


def configure(
    preset: dict[str, Any],
    ckpt: Checkpoint | None,
    assignments: list[str],
    objective: str | None = None,
    text_encoder: str | None = None,
    show: bool = False,
) -> dict[str, Any]:
    """Apply --set to the preset, and to the checkpoint's config, which outranks it."""
    stored = {}
    kind = objective or "rflow"
    if ckpt:
        config = ckpt["config"]
        stored = {name: config[name] for name in ("model", "text", "sampling")}
        stored[config["objective"]["kind"]] = config["objective"]
        kind = objective or config["objective"]["kind"]
        if is_wan(config) != is_wan(preset):
            preset = preset | {"frozen": []}  # it names the other network's submodules
    fixed = {"vae": "--vae", "model.in_channels": "--vae", "text.source": "--text-encoder"}
    fixed |= {"model.network": "--preset", "text.kind": "--preset", "lora_flags": "--lr"}
    uses_wan = is_wan(preset | stored)
    if uses_wan and kind != "rflow":
        raise InputError("--objective iddpm is for STDiT: Wan trains with rectified flow")
    fixed["iddpm" if kind == "rflow" else "rflow"] = f"--objective {kind}"
    if ckpt and ckpt["config"]["vae"].get("kind") == "pixel":
        stored["pixel"] = dict(ckpt["config"]["vae"]["settings"])
    uses_words = (text_encoder or (preset | stored)["text"]["source"]) == "words"
    fixed["text.normalize" if uses_words else "model.caption_channels"] = "--text-encoder"
    classes: dict[str, type] = {"pixel": PixelConfig, "rflow": RectifiedFlow, "iddpm": IDDPM}
    classes["model"] = WanConfig if uses_wan else STDiTConfig
    preset = apply_settings({"muon": 0.0} | preset, assignments, classes, stored, fixed, show)
    if assignments:
        _check_settings(preset)
    if ckpt and "pixel" in stored:
        require(preset["pixel"] == ckpt["config"]["vae"]["settings"], "pixel: the checkpoint decides this")
    return preset


def fit_to_size(preset: dict[str, Any], vae: Autoencoder, side: int) -> dict[str, Any]:
    """Decide the settings that the preset leaves as None. `side` is the shortest side of any bucket.

    A patch is a quarter of that side, rounded to a multiple of 4 from 4 to 32, and the network sees it as
    4 x 4 means. The more values a patch has, the more noise it takes to hide it, so the shift grows with them.
    """
    model, rflow = dict(preset["model"]), dict(preset["rflow"])
    if None not in (model.get("patch_size", 1), model.get("input_pool", 1), rflow.get("shift", 1)):
        return preset
    patch = 4 * min(max(round(side / vae.stride / 16), 1), 8)
    model["patch_size"] = pt, ph, pw = model["patch_size"] or (1, patch, patch)
    model["input_pool"] = model["input_pool"] or (math.gcd(ph, pw) // 4 if ph % 4 == pw % 4 == 0 else 1)
    rflow["shift"] = rflow.get("shift") or round(3.3 * (vae.channels * pt * ph * pw / 384) ** 0.75, 1)
    print0(
        f"for a side of {side} pixels: model.patch_size={pt},{ph},{pw} model.input_pool={model['input_pool']} "
        f"rflow.shift={rflow['shift']}"
    )
    preset = preset | {"model": model, "rflow": rflow}
    _check_settings(preset)
    return preset


_CHOICES = {
    ("sampling", "sampler"): FLOW_SAMPLERS,
    ("rflow", "sample_method"): ("logit-normal", "uniform"),
    ("rflow", "prediction"): ("velocity", "clean"),
    ("iddpm", "schedule"): ("linear", "cosine"),
}


def _check_settings(preset: dict[str, Any]) -> None:
    if None in (preset["model"].get("patch_size", 1), preset["model"].get("input_pool", 1)):
        return  # until `fit_to_size` has decided them
    model = network_config(preset)
    width = f"model.hidden_size ({model.hidden_size})"
    require(
        model.hidden_size % (2 * model.num_heads) == 0,
        f"{width} must be a multiple of twice model.num_heads",
    )
    require(min(model.patch_size) > 0, "model.patch_size must be 1 or more on each axis")
    require(model.class_dropout_prob <= 1, "model.class_dropout_prob must be from 0 to 1")
    if isinstance(model, STDiTConfig):
        require(model.hidden_size % 4 == 0, f"{width} must be a multiple of 4")
        pool_divides = math.gcd(*model.patch_size[1:]) % model.input_pool == 0
        require(pool_divides, "model.input_pool must divide the height and the width of model.patch_size")
        require(model.mlp_ratio * model.input_sq_size, "model.mlp_ratio and input_sq_size must be above 0")
    else:
        require(model.freq_dim % 2 == 0, "model.freq_dim must be even")

    for (section, key), words in _CHOICES.items():
        choices = f"{', '.join(words[:-1])} or {words[-1]}"
        require(preset[section].get(key, words[0]) in words, f"{section}.{key} is {choices}")
    for key in ("shift", "transform_scale", "loss_power"):
        require(preset["rflow"].get(key) != 0, f"rflow.{key} must be above 0")
    require(preset["rflow"].get("eta", 0) <= 1, "rflow.eta must be from 0 to 1")
    require(preset.get("pixel", {}).get("deviation") != 0, "pixel.deviation must be above 0")

    with torch.device("meta"):
        modules = dict(new_network(model).named_modules())
    parts = [name for name in modules if name and "." not in name]
    for name in preset["frozen"]:
        require(name in modules, f"frozen: the model has no {name}. It has {list_some(parts, 12)}")


def choose_autoencoder(
    override: str | None, ckpt: Checkpoint | None, preset: dict[str, Any], resuming: bool = False
) -> Autoencoder | None:
    """Returns None if the caller must fit a new one to the data, with `fit_autoencoder`."""
    if ckpt:
        if override in FITTED and "vae" in ckpt:
            override = None  # keep the autoencoder that is stored in the checkpoint
        return autoencoder_from_checkpoint(ckpt, override, resuming)
    name = override or preset["vae"]["source"]
    return None if name in FITTED else load_autoencoder(name)


def fit_autoencoder(
    override: str | None, preset: dict[str, Any], videos: Iterable[Tensor] | None
) -> Autoencoder:
    """The patch autoencoder or plain pixels, fitted to these clips. With None, only its shapes are right."""
    if (override or preset["vae"]["source"]) == "pixel":
        config = PixelConfig(**preset.get("pixel", {}))
        return fit_pixels(config, videos) if videos else Pixels(config)
    return fit_pca_autoencoder(PatchConfig(), videos) if videos else PatchAutoencoder(PatchConfig())


def choose_objective(override: str | None, ckpt: Checkpoint | None, preset: dict[str, Any]) -> Objective:
    if ckpt and override in (None, ckpt["config"]["objective"]["kind"]):
        return make_objective(**ckpt["config"]["objective"])
    kind = override or "rflow"
    return make_objective(kind, **preset[kind])


def choose_model_config(
    ckpt: Checkpoint | None,
    preset: dict[str, Any],
    vae: Autoencoder,
    text_encoder: TextEncoder,
    objective: Objective,
) -> ModelConfig:
    """The checkpoint's config, or else the preset's with the channels of the VAE and the text encoder."""
    needs_variance = objective.kind == "iddpm"
    if ckpt:
        if needs_variance and not ckpt["config"]["model"]["pred_sigma"]:
            raise InputError(
                "--objective iddpm needs a model that predicts a variance, and these weights do not"
            )
        return network_config(ckpt["config"])
    config = replace(network_config(preset), in_channels=vae.channels, caption_channels=text_encoder.width)
    if needs_variance and isinstance(config, STDiTConfig):
        config = replace(config, pred_sigma=True)
    return config


def choose_text_encoder(config: dict[str, Any], override: str | None) -> TextEncoder:
    """The text encoder that --text-encoder names, or else the one in `config`. It is not loaded yet."""
    name = override or config["text"]["source"]
    model_config = network_config(config)
    if name == "words":
        return WordEncoder(model_config.caption_channels, model_config.model_max_length)
    if config["text"].get("kind") == "umt5":
        return UMT5Encoder(name, model_config.model_max_length)
    return T5Encoder(name, model_config.model_max_length, config["text"]["normalize"])


def load_text_encoder(
    encoder: TextEncoder, precision: str, ckpt: Checkpoint | None, override: str | None
) -> None:
    """Load the text encoder's weights, and check its width and fingerprint against the checkpoint."""
    encoder.load(precision)
    if not ckpt:
        return
    width = ckpt["config"]["model"]["caption_channels"]
    if encoder.width != width:
        raise InputError(
            f"--text-encoder {encoder.source} has {encoder.width} channels, but the model takes {width}"
        )
    if ckpt["config"]["text"].get("fingerprint") not in (None, encoder.fingerprint):
        if not override:
            raise InputError(
                f"the text encoder {encoder.source} has changed since training: give --text-encoder"
            )
        print0(f"--text-encoder {override} is not the one that this model was trained with")


def needs_download(config: dict[str, Any], vae: str | None, text_encoder: TextEncoder) -> bool:
    """Whether an encoder is on the hub. A dry run then checks only the names, for T5-XXL takes 19 GB."""
    names = {vae or config["vae"].get("source", "patch"), text_encoder.source} - {*FITTED, "words"}
    hub_names = sorted(filter(is_hub_name, names))
    if hub_names:
        for name in names - {open_sora.VAE, open_sora.TEXT_ENCODER, wan.HUB_NAME}:
            check_exists(name)
        print0(f"a dry run does not download {list_some(hub_names)}, so it builds no model")
    return bool(hub_names)


def read_dit(loaded: Checkpoint | ExternalCheckpoint, name: str) -> Checkpoint:
    """Return one of our checkpoints as it is, or convert Open-Sora's or Wan's to our format, with its recipe."""
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "dit", name)
        return wan.with_base_weights(loaded)
    if not any("x_embedder." in key for key in loaded.weights) and any(map(wan.is_wan_key, loaded.weights)):
        return wan.read_wan(loaded, name)
    return open_sora.read_open_sora(loaded, name)


def load_dit(name: str) -> Checkpoint:
    """Read a file, folder, run or hub name."""
    return read_dit(read_weights(wan.find_transformer(name)), name)


def layer_renamer(ckpt: Checkpoint) -> Callable[[str], str]:
    """What takes other trainers' names of layers to this network's."""
    return wan.original_key if is_wan(ckpt["config"]) else str


def merge_adapters(
    ckpt: Checkpoint, precision: str, names: list[str] | None = None, scales: list[float] | None = None
) -> None:
    """Add the checkpoint's own adapters, if it has any apart, and those in these files to its weights."""
    # A float32 copy of Wan's 14B would take 57 GB, and the matrices are about to be cast anyway.
    dtype = torch.bfloat16 if precision == "bf16" and is_wan(ckpt["config"]) else torch.float32
    ckpt["model"] = merge_lora(ckpt["model"], dtype)
    if names:
        ckpt["model"] = apply_adapters(ckpt["model"], names, scales or [1.0], layer_renamer(ckpt), dtype)


def load_start(name: str, adapter: str | None) -> Checkpoint:
    """The weights of --init, with those of --lora beside them."""
    ckpt = load_dit(name)
    if adapter:
        ckpt["model"] = with_trainable_adapter(ckpt["model"], adapter, layer_renamer(ckpt))
    return ckpt


def load_resumed(checkpoint: Path, init: str | None) -> Checkpoint:
    """A run's training weights. `init` says where a base that the run only names has moved to."""
    return wan.with_base_weights(read_resumed(checkpoint, "dit"), init)


def lora_config(base_config: dict[str, Any], rank: int) -> dict[str, Any]:
    """What a run's config says of LoRA. If the base is named, as Wan's is, the run saves no copy of it."""
    inherited = ("lora_prefix", "base") if rank else ("lora_prefix",)
    return {"lora_rank": rank} | {key: base_config[key] for key in inherited if key in base_config}


def build_dit(
    model_config: ModelConfig,
    ckpt: Checkpoint,
    name: object,
    network: Callable[[Any], Network] = new_network,
    new: tuple[str, ...] = (),
) -> Network:
    """The network with a checkpoint's weights, less any LoRA adapters. Errors call the checkpoint `name`.

    A fork gives its subclass as `network`, and names in `new` the submodules that a checkpoint may lack.
    """
    weights = base_weights(ckpt["model"])
    return build_with_weights(
        lambda: network(model_config), weights, name, new, keep_dtype=isinstance(model_config, WanConfig)
    )


def build_text_to_video(
    ckpt: Checkpoint,
    name: str,
    device: torch.device,
    precision: str = "fp32",
    vae: str | None = None,
    text_encoder: str | None = None,
    network: Callable[[Any], Network] = new_network,
) -> TextToVideo:
    """A checkpoint's networks, frozen. `vae` and `text_encoder` name other encoders than the checkpoint's.

    The text encoder stays on the CPU, and visits the device only while it encodes.
    """
    config = ckpt["config"]
    autoencoder = autoencoder_from_checkpoint(ckpt, vae)
    encoder = choose_text_encoder(config, text_encoder)
    load_text_encoder(encoder, precision, ckpt, text_encoder)
    merge_adapters(ckpt, precision)
    model = build_dit(network_config(config), ckpt, name, network)
    freeze(autoencoder, autoencoder.working_precision(precision), device)
    freeze(model, precision, device)
    return TextToVideo(model, autoencoder, encoder, make_objective(**config["objective"]))


keep_old_names(__name__)  # names that have moved still import from here
