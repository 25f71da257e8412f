"""The second-order sampler, and the work that sampling leaves out."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from models.diffusion import RectifiedFlow, adams
from models.layers import compile_block, reuse_outputs
from models.runtime.console import InputError
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import WordEncoder
from models.text_to_video import Sampling, TextToVideo, caption_layers, guided_predictor
from models.vae.pixel import PixelConfig, fit_pixels
from models.wan import Wan, WanConfig

SIZES = dict(in_channels=3, hidden_size=24, depth=2, num_heads=2, caption_channels=8)
SHAPE = (3, 4, 4)


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return model.requires_grad_(False)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return result, counter.get_total_flops()


@pytest.mark.parametrize("prediction", ["velocity", "clean"])
def test_adams_is_of_second_order(prediction):
    """For data that is normal with a deviation of 0.5, the flow takes the noise z to 0.5 z."""

    def predict(z, t, _):
        s = t.item() / 1000
        clean = (1 - s) * 0.25 * z / ((1 - s) ** 2 * 0.25 + s**2)
        output = clean if prediction == "clean" else (clean - z) / s
        return output + 1, output + 2  # which a guidance of 2 takes to the output

    flow = RectifiedFlow(use_timestep_transform=False, shift=4, prediction=prediction)
    z = torch.ones(1, 1, *SHAPE, dtype=torch.float64)
    coarse, fine = ((adams(flow, predict, z, SHAPE, steps, 2, None) - 0.5).abs().max() for steps in (40, 80))
    assert math.log2(coarse / fine) > 1.8 and fine < 1e-3
    kept = adams(flow, predict, z, SHAPE, 80, 2, torch.tensor([[0.0, 1, 1]]))
    assert kept[0, 0, :, 0, 0].tolist() == pytest.approx([1, 0.5, 0.5], abs=1e-3)
    with pytest.raises(InputError, match="--sampler adams takes only the edit ratios 0 and 1"):
        adams(flow, predict, z, SHAPE, 2, 2, torch.tensor([[0.5, 1, 1]]))


@pytest.mark.parametrize("negative_prompt", [False, True])
@pytest.mark.parametrize("network, config", [(STDiT3, STDiTConfig(**SIZES)), (Wan, WanConfig(**SIZES, ffn_dim=8))])
def test_guidance_shares_its_start(network, config, negative_prompt):
    """A subclass gets both branches whole, so it is the reference."""
    ours, forked = randomised(network(config)), randomised(type("Forked", (network,), {})(config))
    forked.load_state_dict(ours.state_dict())
    y, z, one = torch.randn(1 + negative_prompt, 5, 8), torch.randn(1, 3, *SHAPE), torch.ones(1)
    x_mask = torch.tensor([[False, True, True]]) if network is STDiT3 else None
    (outputs, shared), (expected, whole) = (
        flops(lambda model=model: guided_predictor(model, y, None, one, (32, 32))(z, 600 * one, x_mask))
        for model in (ours, forked)
    )
    torch.testing.assert_close(outputs, expected)
    assert not torch.allclose(*outputs, atol=1e-3) and shared < 0.92 * whole


def test_captions_are_projected_once_and_guidance_of_one_runs_one_branch():
    model, calls = randomised(STDiT3(STDiTConfig(**SIZES))), []
    pixels = fit_pixels(PixelConfig(frames=1), [torch.randn(1, 3, *SHAPE) / 4])
    pipeline = TextToVideo(model, pixels, WordEncoder(8, 16), RectifiedFlow())
    model.temporal_blocks[1].cross_attn.kv_linear.register_forward_hook(lambda _, __, kv: calls.append(kv))

    def generate(prompt, guidance):
        calls.clear()
        return next(pipeline.generate([prompt], range(1), 0, Sampling((4, 4), 3, 8.0, 4, guidance))).astype(int)

    guided = generate("a cat", 1 + 1e-6)
    assert len(calls) == 4 and all(kv is calls[0] for kv in calls) and len(calls[0]) == 2
    assert abs(generate("a cat", 1) - guided).max() <= 1 and len(calls[0]) == 1
    assert abs(generate("a dog", 1) - guided).max() > 1
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.slow
def test_reusing_captions_does_not_compile_again_for_each_preview(monkeypatch):
    graphs, compile, counts = [], torch.compile, []
    options = dict(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda *inputs, **given: compile(*inputs, **given, **options))
    model, one = randomised(STDiT3(STDiTConfig(**SIZES))), torch.ones(1)
    compile_block(model.temporal_blocks[0], dynamic=True)
    for _ in range(3):
        with reuse_outputs(caption_layers(model)):
            guided_predictor(model, torch.randn(1, 5, 8), None, one, (32, 32))(torch.randn(1, 3, *SHAPE), one, None)
        counts.append(len(graphs))
    assert counts == [1, 1, 1]
