"""Wan's transformer, autoencoder and adapters against diffusers, on made-up weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

from models.diffusion import RectifiedFlow, unipc
from models.dit_config import DiTConfig
from models.forks import build_network
from models.lora import add_lora
from models.presets.dit import read_dit, with_adapters, with_trainable_adapter
from models.presets.vae import build_autoencoder, load_autoencoder
from models.presets.wan import original_key
from models.presets.wan_encoders import read_wan_vae
from models.runtime.adapters import merge_lora
from models.runtime.console import InputError
from models.runtime.distributed import autocast, cast_frozen
from models.runtime.pretrained import ExternalCheckpoint
from models.vae.wan import WanVAEConfig
from models.wan import Wan, WanConfig
from tests import wan_files
from tests.bench.measure import memory_mb
from tests.reference import error

CPU = torch.device("cpu")


def as_checkpoint(theirs):
    return read_dit("/made-up", ExternalCheckpoint(theirs.state_dict(), dict(theirs.config)))


def build(ckpt):
    return build_network(Wan, None, DiTConfig.of(ckpt["config"]), ckpt, None, keep_dtype=True)


def adapted(ckpt, file, scale):
    return merge_lora(with_adapters(ckpt, [(file, scale)]))


@pytest.mark.parametrize(
    "sizes, latents",
    [
        ({}, (3, 4, 6)),
        (dict(heads=1, head_width=26, depth=1, channels=5), (1, 2, 10)),
        (dict(head_width=12), (2, 6, 2)),
    ],
)
def test_outputs_and_gradients(sizes, latents, monkeypatch):
    monkeypatch.setattr("models.wan.MLP_TOKENS", 13)
    theirs = wan_files.transformer(**sizes)
    ours = build({**(ckpt := as_checkpoint(theirs)), "model": {k: x.clone() for k, x in ckpt["model"].items()}})
    x, t = torch.randn(2, ours.config.in_channels, *latents), torch.tensor([12.5, 870.0])
    y = torch.randn(2, 7, 24) * (torch.arange(7) < torch.tensor([[7], [3]]))[..., None]
    expected, output = theirs(x, t, torch.nn.functional.pad(y, (0, 0, 0, 505))).sample, -ours(x, t, y)
    assert error(output, expected) < 1e-4
    direction = torch.randn_like(x)
    (output * direction).sum().backward()
    (expected * direction).sum().backward()
    for key, parameter in theirs.named_parameters():
        torch.testing.assert_close(ours.get_parameter(original_key(key)).grad, parameter.grad, atol=2e-3, rtol=1e-3)


def test_a_dropped_caption_is_the_empty_one():
    ours = build(as_checkpoint(wan_files.transformer()))
    ours.empty_caption = torch.randn(1, 24)
    x, t, y = torch.randn(2, 16, 1, 2, 2), torch.tensor([500.0, 500.0]), torch.randn(2, 4, 24)
    dropped = ours(x, t, y, drop=torch.tensor([False, True]))
    torch.testing.assert_close(dropped[:1], ours(x[:1], t[:1], y[:1]))
    torch.testing.assert_close(dropped[1:], ours(x[1:], t[1:], ours.empty_caption[None]))


@pytest.mark.parametrize(
    "width, ffn, heads, depth, count", [(1536, 8960, 12, 30, 1.419), (5120, 13824, 40, 40, 14.288)]
)
def test_the_keys_and_shapes_of_released_models(width, ffn, heads, depth, count):
    import diffusers

    with torch.device("meta"):
        theirs = diffusers.WanTransformer3DModel(num_attention_heads=heads, ffn_dim=ffn, num_layers=depth)
        ours = Wan(WanConfig(hidden_size=width, ffn_dim=ffn, num_heads=heads, depth=depth))
        vae_weights = diffusers.AutoencoderKLWan().state_dict()
    shapes = {original_key(key): x.shape for key, x in theirs.state_dict().items()}
    assert shapes == {key: x.shape for key, x in ours.state_dict().items()}
    assert round(sum(x.numel() for x in ours.parameters()) / 1e9, 3) == count
    settings, weights = read_wan_vae(ExternalCheckpoint(vae_weights, {}), "vae")
    assert WanVAEConfig(**settings) == WanVAEConfig()
    build_autoencoder({"config": {"kind": "wan", "model": settings}, "model": weights, "name": "vae"})


@pytest.mark.parametrize("frames", [1, 5, 33])
def test_the_autoencoder(frames, tmp_path):
    mean, std = torch.linspace(-3, 4, 6), torch.linspace(0.3, 5, 6)
    theirs = wan_files.autoencoder(
        base_dim=6,
        z_dim=6,
        dim_mult=[1, 2, 3, 3],
        num_res_blocks=1,
        latents_mean=mean.tolist(),
        latents_std=std.tolist(),
    )
    theirs.save_pretrained(tmp_path)
    ours = load_autoencoder(str(tmp_path))
    video = torch.rand(2, 3, frames, 16, 24) * 2 - 1
    with torch.no_grad():
        z = theirs.encode(video).latent_dist.mean
        latents = ours.sample(ours.encode(video, None), None)
        assert error(latents, (z - mean.view(6, 1, 1, 1)) / std.view(6, 1, 1, 1)) < 1e-4
        assert error(ours.decode(latents, frames).clamp(-1, 1), theirs.decode(z).sample) < 1e-4
        with autocast(CPU, "fp16"):
            assert torch.equal(ours.sample(ours.encode(video, None), None), latents)


@pytest.mark.parametrize("steps", [1, 2, 3, 20])
def test_unipc(steps):
    import diffusers

    def velocity(z, t):
        return torch.sin(3 * z + t / 200) - z

    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5)
    scheduler.set_timesteps(steps)
    expected = z = torch.randn(1, 2, 3, 4, 4)
    for t in scheduler.timesteps:
        expected = scheduler.step(-velocity(expected, t), t, expected).prev_sample
    flow = RectifiedFlow(use_timestep_transform=False, shift=5)
    assert error(unipc(flow, lambda z, t, _: [velocity(z, t)] * 2, z, (3, 4, 4), steps, 1, None), expected) < 1e-4
    kept = unipc(flow, lambda z, t, _: [velocity(z, t)] * 2, z, (3, 4, 4), steps, 1, torch.tensor([[0.0, 1, 1]]))
    torch.testing.assert_close(kept, torch.cat([z[:, :, :1], expected[:, :, 1:]], 2), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def base():
    return as_checkpoint(wan_files.transformer())


# Rank 2, on some layers only. Each layer has the original's name and diffusers'.
LAYERS = {
    ("blocks.0.self_attn.q", "blocks.0.attn1.to_q"): (30, 30),
    ("blocks.1.cross_attn.o", "blocks.1.attn2.to_out.0"): (30, 30),
    ("blocks.1.ffn.0", "blocks.1.ffn.net.0.proj"): (44, 30),
    ("head.head", "proj_out"): (64, 30),
}
generator = torch.Generator().manual_seed(0)
FACTORS = {
    names: (torch.randn(2, columns, generator=generator), torch.randn(rows, 2, generator=generator))
    for names, (rows, columns) in LAYERS.items()
}
SPELLINGS = {  # the layer's name, its two matrices, and where an alpha of 6 is kept
    "ours": ("diffusion_model.{0}", "lora_A.weight", "lora_B.weight", None),
    "diffusers": ("transformer.{1}", "lora_A.weight", "lora_B.weight", None),
    "diffusers with alpha": ("transformer.{1}", "lora_A.weight", "lora_B.weight", "header"),
    "DiffSynth": ("{0}", "lora_A.default.weight", "lora_B.default.weight", None),
    "ComfyUI": ("diffusion_model.{0}", "lora_down.weight", "lora_up.weight", "key"),
    "kohya": ("lora_unet_{2}", "lora_down.weight", "lora_up.weight", "key"),
}


def write_adapter(path, spelling="ours", **more):
    pattern, down, up, alpha = SPELLINGS[spelling]
    tensors = {}
    for names, (a, b) in FACTORS.items():
        layer = pattern.format(*names, names[0].replace(".", "_"))
        tensors |= {f"{layer}.{down}": a, f"{layer}.{up}": b / 3 if alpha else b}
        if alpha == "key":
            tensors[f"{layer}.alpha"] = torch.tensor(6)
    settings = {"transformer.lora_alpha": 6, "transformer.r": 2} if alpha == "header" else {}
    save_file(tensors | more, path, {"lora_adapter_metadata": json.dumps(settings)})
    return str(path)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_adapter_in_every_spelling(base, spelling, tmp_path):
    file = write_adapter(tmp_path / "a.safetensors", spelling)
    changes = {f"{layer}.weight": 0.5 * b @ a for (layer, _), (a, b) in FACTORS.items()}
    expected = {key: weight + changes.get(key, 0) for key, weight in base["model"].items()}
    torch.testing.assert_close(adapted(base, file, 0.5), expected)


@pytest.mark.parametrize("rank", [2, 5])
def test_training_on_from_an_adapter_starts_at_its_output(base, rank, tmp_path):
    file = write_adapter(tmp_path / "a.safetensors", "kohya")
    model = build(base)
    add_lora(model, model.blocks(), rank, with_trainable_adapter(base, file))
    assert sum(name.endswith("lora_a") for name, _ in model.named_parameters()) == 2 * 10 + 1
    torch.testing.assert_close(merge_lora(model.state_dict()), adapted(base, file, 1))


def test_whole_differences_are_applied_or_refused_but_never_dropped(base, tmp_path):
    targets = {"blocks.0.norm3.diff": "blocks.0.norm3.weight", "head.head.diff_b": "head.head.bias"}
    targets["blocks.1.diff_m"] = "blocks.1.modulation"
    ones = {f"diffusion_model.{key}": torch.ones_like(base["model"][target]) for key, target in targets.items()}
    file = write_adapter(tmp_path / "a.safetensors", **ones)
    merged = adapted(base, file, 2)
    for target in targets.values():
        torch.testing.assert_close(merged[target], base["model"][target] + 2)
    with pytest.raises(InputError, match="also changes .* outright"):
        with_trainable_adapter(base, file)


def test_an_adapter_for_another_size_gets_one_line_with_both(tmp_path):
    narrow = as_checkpoint(wan_files.transformer(heads=2, depth=1))
    with pytest.raises(InputError, match="another size: its blocks.0.self_attn.q.weight is 30x30, not 20x20$"):
        adapted(narrow, write_adapter(tmp_path / "a.safetensors"), 1)


@pytest.mark.parametrize(
    "name, changes, cause",
    [
        ("a.safetensors", {"img_emb.proj.0.weight": (1,)}, "image-to-video"),
        ("a.safetensors", {"vace_blocks.0.modulation": (1,)}, "VACE"),
        ("a.safetensors", {"patch_embedding.weight": (30, 48, 1, 2, 2)}, "48 channels in and 16 out"),
        ("diffusion_pytorch_model-00002-of-00006.safetensors", {}, "one shard of several"),
        ("a.safetensors", {}, '"num_heads" in a config.json'),
    ],
)
def test_other_models_are_refused_by_name(base, name, changes, cause, tmp_path):
    save_file(base["model"] | {key: torch.ones(shape) for key, shape in changes.items()}, tmp_path / name)
    with pytest.raises(InputError, match=cause):
        read_dit(str(tmp_path / name))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_frozen_weights_get_no_float32_copy(dtype, tmp_path):
    theirs = wan_files.transformer(heads=1, head_width=128, depth=1)
    save_file(
        {key: x.to(dtype) for key, x in wan_files.original_transformer(theirs).items()}, tmp_path / "a.safetensors"
    )
    ckpt = read_dit(str(tmp_path / "a.safetensors"))
    model = build(ckpt)
    assert model.blocks[0].ffn[0].weight.data_ptr() == ckpt["model"]["blocks.0.ffn.0.weight"].data_ptr()
    add_lora(model, model.blocks(), 2, {})
    cast_frozen(model, "bf16")
    assert model.blocks[0].ffn[0].weight.dtype == torch.bfloat16
    x, t, y = torch.randn(1, 16, 2, 4, 4), torch.tensor([300.0]), torch.randn(1, 512, 24)
    with autocast(CPU, "bf16"):
        output = model(x, t, y)
    assert error(-output, theirs.to(dtype).float()(x, t, y).sample) < 0.06


def test_loading_a_large_file_takes_no_host_memory_of_its_own(tmp_path):
    with torch.device("meta"):
        shapes = Wan(WanConfig(hidden_size=512, num_heads=4, depth=24, ffn_dim=2048)).state_dict()
    save_file({key: torch.ones(x.shape, dtype=torch.bfloat16) for key, x in shapes.items()}, tmp_path / "a.safetensors")
    before = memory_mb("RssAnon")
    model = build(read_dit(str(tmp_path / "a.safetensors")))
    add_lora(model, model.blocks(), 2, {})
    cast_frozen(model, "bf16")
    assert memory_mb("RssAnon") - before < 0.25 * (tmp_path / "a.safetensors").stat().st_size / 2**20
