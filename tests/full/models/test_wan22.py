"""Wan 2.2's networks against diffusers, its experts' timesteps and names, and scaled fp8 files."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from models.diffusion import RectifiedFlow, fixed_timestep_objectives
from models.dit_config import DiTConfig
from models.presets.dit import read_dit
from models.presets.vae import build_autoencoder, load_autoencoder
from models.presets.wan import original_key
from models.presets.wan_encoders import read_wan_vae
from models.presets.wan_experts import expert_in_name
from models.runtime.console import InputError
from models.runtime.pretrained import ExternalCheckpoint
from models.runtime.rng import BatchRNG
from models.runtime.weights import build_with_weights
from models.vae.wan22 import Wan22VAEConfig
from models.wan import Wan
from tests import wan22_files, wan_files
from tests.reference import error


@pytest.mark.parametrize("frames", [1, 5, 17])
def test_the_autoencoder(frames, tmp_path):
    theirs = wan22_files.autoencoder(base_dim=6, decoder_base_dim=10, num_res_blocks=1)
    theirs.save_pretrained(tmp_path)
    ours = load_autoencoder(str(tmp_path))
    mean, std = (torch.tensor(values).view(48, 1, 1, 1) for values in (Wan22VAEConfig.mean, Wan22VAEConfig.std))
    video = torch.rand(2, 3, frames, 32, 48) * 2 - 1
    with torch.no_grad():
        z = theirs.encode(video).latent_dist.mean
        latents = ours.sample(ours.encode(video, None), None)
        assert latents.shape[1:] == ours.latent_shape(frames, 32, 48)
        assert error(latents, (z - mean) / std) < 1e-5
        assert error(ours.decode(latents, frames).clamp(-1, 1), theirs.decode(z).sample) < 1e-4


def test_conditioning_frames_have_timestep_zero():
    theirs = wan_files.transformer(channels=48)
    ckpt = read_dit("/made-up", ExternalCheckpoint(theirs.state_dict(), dict(theirs.config)))
    ours = build_with_weights(lambda: Wan(DiTConfig.of(ckpt["config"]).model), ckpt["model"], "made-up")
    x, t, y = torch.randn(2, 48, 3, 4, 6), torch.tensor([312.5, 870.0]), torch.randn(2, 512, 24)
    x_mask = torch.tensor([[False, True, True], [True, True, False]])
    expected = theirs(x, (t[:, None] * x_mask).repeat_interleave(6, dim=1), y).sample
    output = -ours(x, t, y, x_mask=x_mask)
    assert error(output, expected) < 1e-4 < error(-ours(x, t, y), expected)
    direction = torch.randn_like(x)
    (output * direction).sum().backward()
    (expected * direction).sum().backward()
    for key, parameter in theirs.named_parameters():
        torch.testing.assert_close(ours.get_parameter(original_key(key)).grad, parameter.grad, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "sizes, expert, preset, count",
    [
        (dict(num_attention_heads=24, ffn_dim=14336, num_layers=30, in_channels=48, out_channels=48), None, "5b", 5.0),
        ({}, "low", "a14b", 14.288),
        (dict(in_channels=36), "high", "a14b-i2v", 14.289),
    ],
)
def test_the_keys_and_shapes_of_released_transformers(sizes, expert, preset, count):
    import diffusers

    with torch.device("meta"):
        theirs = diffusers.WanTransformer3DModel(**sizes).state_dict()
    headers = {key: torch.zeros(()).expand(value.shape) for key, value in theirs.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("models.presets.wan.fingerprint", lambda weights: "")  # which would copy each matrix
        ckpt = read_dit("/made-up", ExternalCheckpoint(headers, {}), expert)
    with torch.device("meta"):
        ours = Wan(DiTConfig.of(ckpt["config"]).model).state_dict()
    assert {key: x.shape for key, x in ours.items()} == {key: x.shape for key, x in ckpt["model"].items()}
    assert ckpt["config"]["preset"] == f"wan-{preset}" and round(sum(map(torch.numel, ours.values())) / 1e9, 3) == count


def test_the_keys_and_shapes_of_the_released_autoencoder():
    import diffusers

    with torch.device("meta"):
        theirs = diffusers.AutoencoderKLWan(**wan22_files.VAE_5B, base_dim=160, decoder_base_dim=256).state_dict()
    settings, weights = read_wan_vae(ExternalCheckpoint(theirs, {}), "vae")
    assert settings == asdict(Wan22VAEConfig())
    assert {"encoder.downsamples.1.downsamples.2.time_conv.bias", "decoder.upsamples.2.upsamples.3.resample.1.bias"} < {
        *weights
    }
    ours = build_autoencoder({"config": {"kind": "wan22", "model": settings}, "model": weights, "name": "vae"})
    assert sum(map(torch.numel, ours.parameters())) == 704_688_668


@pytest.mark.parametrize("method", ["logit-normal", "uniform"])
@pytest.mark.parametrize("low, high", [(0, 875), (875, 1000), (300, 900)])
def test_an_experts_timesteps_are_those_of_the_whole_that_fall_in_its_range(method, low, high):
    def draw(seed, count, t_range):
        flow = RectifiedFlow(method, use_timestep_transform=False, shift=5, logit_std=1.2, t_range=t_range)
        return flow.draw_times(BatchRNG(seed, "loss", 0, range(count), torch.device("cpu")), (1, 1, 1))

    ours, whole = draw(0, 3000, (low, high)), draw(1, 9000, (0, 1000))
    assert low <= ours.min() and ours.max() <= high
    levels = torch.linspace(0.1, 0.9, 9)
    quantiles = whole[(whole >= low) & (whole < high)].quantile(levels)
    assert ((ours[:, None] < quantiles).float().mean(0) - levels).abs().max() < 0.04


def test_an_expert_is_validated_only_on_its_own_timesteps():
    ranges = ((0, 900), (900, 1000))
    assert [list(fixed_timestep_objectives(RectifiedFlow(t_range=x))) for x in ranges] == [[100, 300, 500, 700], [900]]


@pytest.mark.parametrize(
    "name, expert",
    [
        ("wan2.2_i2v_high_noise_14B_fp8_scaled.safetensors", "high"),
        ("Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ.safetensors", "low"),
        ("low_poly_HighNoise.safetensors", "high"),
        ("high_noise_tests/cat_low_noise.safetensors", "low"),
        ("low_noise_model/diffusion_pytorch_model.safetensors", "low"),
        ("low_poly.safetensors", None),
        ("LOW_VRAM/wan2.1_t2v_14B.safetensors", None),
        ("yellow_noise_SLOW.safetensors", None),
        ("high_noise_and_low_noise.safetensors", None),
    ],
)
def test_names(name, expert):
    assert expert_in_name(Path(name)) == expert


def quant(name):
    return torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)


Q = "blocks.0.self_attn.q"


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({f"{Q}.comfy_quant": quant("nvfp4")}, "quantised as nvfp4"),
        ({f"{Q}.comfy_quant": quant("mxfp8"), f"{Q}.weight_scale": torch.ones(30, 1)}, "quantised as mxfp8:"),
        ({f"{Q}.weight_scale_2": torch.ones(())}, "NVFP4"),
        ({f"{Q}.weight.quant_state.bitsandbytes__nf4": torch.ones(9)}, "bitsandbytes"),
        ({f"{Q}.weight": torch.ones(30, 30, dtype=torch.int8), f"{Q}.weight_scale": torch.ones(())}, "as int8"),
        ({f"{Q}.weight_scale": torch.ones(30, 1)}, "several scales"),
    ],
)
def test_other_quantised_formats_are_refused_by_name(changes, cause, tmp_path):
    save_file(wan_files.original_transformer(wan_files.transformer()) | changes, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=cause):
        read_dit(str(tmp_path / "a.safetensors"))


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "wan.gguf").write_bytes(b"GGUF\x03" + bytes(99))
    with pytest.raises(InputError, match="a GGUF file"):
        read_dit(str(tmp_path / "wan.gguf"))
