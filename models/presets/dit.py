"""The presets of train_dit.py, and reading a text-to-video model from any file that holds one.

"config" has the fields of DiTConfig in models/dit_config.py. "flags" has those of the script's Args.
open_sora.py and wan.py read released weights.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from models.presets import find_preset, open_sora, wan, wan_experts
from models.runtime import adapters, checkpoint
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.config import Layer, convert_field, merge, number, plain
from models.runtime.console import InputError, list_some, print0, require
from models.runtime.migrate import upgrade_model
from models.runtime.pretrained import ExternalCheckpoint, absolute_name, read_weights
from models.runtime.weights import StateDict, fingerprint

EXPORTED_VAE = "nanoreel_vae."  # starts the keys of a small autoencoder in an exported file
Scale = Annotated[float, number(float, -100, 100)]  # of an adapter

FIRST_FRAME = "image_head=1"  # as --masks: it is always given

# fmt: off
TINY: Layer = dict(
    config=dict(
        model=dict(hidden_size=64, depth=2, num_heads=4, patch_size=(1, 1, 1), caption_channels=64,
                   pred_sigma=False, frame_embedding=True),
        vae=dict(source="patch"),
        text=dict(source="words", normalize=True),
        rflow=dict(use_timestep_transform=False, shift=4.0),
        iddpm=dict(guided_channels=None, schedule="cosine", clip=4.0),
        sampling=dict(steps=20, guidance=3.0),
    ),
    flags=dict(size=(32, 32), frames=8, steps=3600, batch_size=8, lr=2e-3, warmup_steps=100, decay_steps=1200,
               workers=0,
               frozen=["fps_embedder"]),  # or the model would tell few clips apart by fps, and ignore captions
)
DEMO = merge(TINY, dict(
    config=dict(
        vae=dict(source="runs/demo-vae"),  # made by train_vae.py --preset demo; it gives one token per frame
        rflow=dict(shift=0.8),
        sampling=dict(guidance=1.5),
    ),
    flags=dict(steps=2400, batch_size=32, lr=5e-3, decay_steps=1200),
))
PIXEL = merge(TINY, dict(
    config=dict(
        model=dict(hidden_size=96, mlp_ratio=2.0, head_width=256, position_grid=4),
        vae=dict(source="pixel"),
        rflow=dict(logit_std=1.3, prediction="clean", motion_weight=4.0, loss_power=0.1, eta=0.9),
        sampling=dict(guidance=1.5),
        by_size=["model.patch_size", "model.input_pool", "rflow.shift"],  # see DiTConfig.fitted_to_size
    ),
    flags=dict(steps=2400, batch_size=16, decay_steps=1000, muon=5.0),
))
WORLD: Layer = dict(
    config=dict(
        model=dict(network="next_frame"),
        vae=dict(source="pixel"),
        pixel=dict(frames=1),
        text=TINY["config"]["text"],
        rflow=dict(use_timestep_transform=False, shift=12.0, prediction="clean", loss_power=0.5),
        sampling=dict(steps=4, guidance=1.0),
        by_size=["model.patch_size"],
    ),
    flags=dict(size=(32, 32), frames=3, steps=6500, batch_size=12, lr=2e-3, warmup_steps=100, decay_steps=4000,
               weight_decay=0.5, muon=5.0, workers=0, use_actions=True, masks=FIRST_FRAME),
)
SMALL = merge(TINY, dict(
    config=dict(
        model=dict(hidden_size=384, depth=6, num_heads=6, patch_size=(1, 2, 2), caption_channels=512),
        sampling=dict(steps=30, guidance=4.0),
    ),
    flags=dict(size=(128, 128), frames=16, steps=50_000, batch_size=16, lr=3e-4, warmup_steps=1000,
               decay_steps=16_666, workers=4, frozen=[]),
))
BASE = merge(SMALL, dict(
    config=dict(model=dict(hidden_size=768, depth=12, num_heads=12, caption_channels=768)),
    flags=dict(size=(256, 256), steps=200_000, batch_size=4, lr=2e-4, decay_steps=66_666),
))
XL: Layer = dict(  # the last training stage of Open-Sora 1.2, whose sizes are the dataclasses' defaults
    config=dict(
        model={},
        vae=dict(source=open_sora.VAE),
        text=dict(source=open_sora.TEXT_ENCODER),
        sampling=dict(steps=30, guidance=7.0),
    ),
    flags=dict(size=(256, 256), frames=51, steps=30_000, batch_size=1, lr=1e-4, warmup_steps=1000, workers=8,
               grad_checkpoint=True, adam=dict(betas=(0.9, 0.999), eps=1e-15), frozen=["y_embedder"],
               masks="random=0.01,interpolate=0.002,quarter_random=0.002,quarter_head=0.002,"
                     "quarter_tail=0.002,quarter_head_tail=0.002,image_head=0.22,image_tail=0.005,"
                     "image_head_tail=0.005"),
)
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "base": BASE, "xl": XL, "pixel": PIXEL, "world": WORLD,
           **wan.PRESETS}
# fmt: on


def network_kind(config: Layer) -> str:
    return config["model"].get("network", "stdit")


def choose_preset(
    name: str | None,
    start: Checkpoint | None,
    uses_lora: bool,
    default: str = "tiny",
    use_actions: bool = False,
) -> Layer:
    """`find_preset`, with the flags that suit these weights and this way of training them."""
    preset = find_preset(PRESETS, name, start, default)
    require(start or not preset.get("needs_init"), f"--preset {name} is for released weights: give --init")
    if uses_lora:
        preset = merge(preset, {"flags": preset.get("lora_flags", {})})
    if use_actions or (start and start["config"].get("actions")):
        preset = merge({"flags": {"use_actions": True, "masks": FIRST_FRAME}}, preset)
    if start and network_kind(start["config"]) != network_kind(preset["config"]):
        preset = merge(preset, {"flags": {"frozen": []}})  # it names the other network's submodules
    return preset


def read_dit(
    name: str,
    loaded: Checkpoint | ExternalCheckpoint | None = None,  # its content, if already read
    expert: str | None = None,
    base: str | None = None,  # where a LoRA run's base is now
) -> Checkpoint:
    """A file, folder, run or hub name in the form of our model.pt."""
    loaded = loaded or read_weights(wan.find_transformer(name, expert))
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "dit", name)
        ckpt = loaded
    elif "task" in loaded.config and "config" in loaded.config:
        ckpt = _read_exported(loaded, name)
    elif any(map(wan.is_wan_key, loaded.weights)) and not any(
        "x_embedder." in key for key in loaded.weights
    ):
        ckpt = wan.read_wan(loaded, name, expert)
    else:
        ckpt = open_sora.read_open_sora(loaded, name)
    if expert:
        wan_experts.check_expert(ckpt | {"name": name}, expert)
    return wan.with_moved_base(ckpt | {"name": name}, base)


def read_init(expert: str | None, name: str, loaded: ExternalCheckpoint | None = None) -> Checkpoint:
    """`read_dit` for training, in which nothing may choose an expert but the user."""
    advice = "give --expert high, and then low with another --out"
    require(
        expert or not wan_experts.has_experts(name),
        f"{name} has two experts, and a run trains one: {advice}",
    )
    return read_dit(name, loaded, expert)


def _read_exported(loaded: ExternalCheckpoint, name: str) -> Checkpoint:
    """A file of data/cli/export.py, whose header is a model.pt without the weights."""
    ckpt: Checkpoint = upgrade_model(plain(loaded.config), Path(name)) | {"name": name, "model": {}}
    for key, value in loaded.weights.items():
        part = "vae" if key.startswith(EXPORTED_VAE) else "model"
        ckpt.setdefault(part, {})[key.removeprefix(EXPORTED_VAE)] = value
    if network_kind(ckpt["config"]) == "wan" and ckpt["config"]["vae"].get("source"):
        ckpt["config"]["base"] = {"source": absolute_name(name), "fingerprint": fingerprint(ckpt["model"])}
    return ckpt


def adapter_content(name: str) -> tuple[StateDict, dict[str, str]]:
    """The tensors and the header of the adapter of a file, a folder, a run or a checkpoint."""
    file = adapters.find_adapter(Path(name))
    return adapters.read_adapter_file(file) if file else checkpoint.read_adapter(Path(name))


def read_adapter(name: str, ckpt: Checkpoint) -> adapters.Adapter:
    """That adapter, fitted to the weights of `ckpt`."""
    rename = wan.original_key if network_kind(ckpt["config"]) == "wan" else str
    return adapters.fit_adapter(name, *adapter_content(name), adapters.base_weights(ckpt["model"]), rename)


def _own_factors(ckpt: Checkpoint) -> StateDict:
    return adapters.lora_weights(ckpt["model"]) or ckpt.get("adapter", {})


def _is_own(adapter: adapters.Adapter, name: str, ckpt: Checkpoint) -> bool:
    """Whether an adapter is a copy of the model's own, or is in the same run."""
    own, run = _own_factors(ckpt), checkpoint.run_folder(ckpt["name"])
    is_same_run = checkpoint.list_checkpoints(run) and checkpoint.run_folder(name) == run
    return bool(own and (is_same_run or fingerprint(adapter.factors) == fingerprint(own)))


def with_adapters(ckpt: Checkpoint, lora: Iterable[tuple[str, float]]) -> StateDict:
    """All weights of a model, and beside them its own adapter and these, each at its scale.

    An adapter of the model's own run takes the place of the one that it has, so that none counts twice.
    """
    weights = wan.with_base_weights(ckpt)
    base = adapters.base_weights(weights)
    own = _own_factors(ckpt)
    scaled = []
    keeps_own = True
    for name, scale in lora:
        adapter = read_adapter(name, ckpt | {"model": base})
        if _is_own(adapter, name, ckpt):
            keeps_own = False
        elif adapter.base and adapter.base != fingerprint(base):
            print0(f"{name} was trained on other weights than these")
        scaled.append((adapter, convert_field("--lora-scale", Scale, scale)))
    if "adapter" in ckpt:  # it is merged in, and bf16 would round a weak one away
        base = adapters.merge_lora(base | own, scale=-1)
    return adapters.stack_adapters(base | own if keeps_own else base, scaled)


def with_trainable_adapter(ckpt: Checkpoint, name: str) -> StateDict:
    """The model's weights with the adapter's factors beside them, as lora.py's `add_lora` takes them."""
    adapter = read_adapter(name, ckpt)
    if adapters.lora_weights(ckpt["model"]) or _is_own(adapter, name, ckpt):
        raise InputError("--init is a LoRA run, which has an adapter already: leave out --lora")
    changed = list_some(adapter.differences, 2)
    require(
        not changed, f"--lora {name} also changes {changed} outright: it can be sampled, but not trained on"
    )
    return ckpt["model"] | adapter.factors
