"""The samplers against exact solutions, and the work that sampling leaves out."""

import math

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from models.conditioning import guided_predictor
from models.diffusion import IDDPM, RectifiedFlow, adams, unipc
from models.dit_config import DiTConfig
from models.gaussian import GaussianDiffusion, space_timesteps
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import WordEncoder
from models.text_to_video import TextToVideo
from models.vae.pixel import PixelConfig, fit_pixels
from models.wan import Wan, WanConfig
from tests.parity import mar_sample
from tests.reference import CASES, Case

SIZES = dict(in_channels=3, hidden_size=24, depth=2, num_heads=2, caption_channels=8)
SHAPE = (3, 4, 4)
CPU = torch.device("cpu")


def rng(count):
    return BatchRNG(0, "test", 0, range(count), CPU)


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return model.requires_grad_(False)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return result, counter.get_total_flops()


def gaussian_flow(prediction):
    """For data that is normal with a deviation of 0.5, the flow takes the noise z to 0.5 z."""

    def predict(z, t, _):
        s = t.item() / 1000
        clean = (1 - s) * 0.25 * z / ((1 - s) ** 2 * 0.25 + s**2)
        output = clean if prediction == "clean" else (clean - z) / s
        return output + 1, output + 2  # which a guidance of 2 takes to the output

    return RectifiedFlow(use_timestep_transform=False, shift=4, prediction=prediction), predict


@pytest.mark.parametrize("prediction", ["velocity", "clean"])
def test_unipc_is_far_more_accurate_than_euler(prediction):
    """It starts just short of pure noise, as diffusers' does, so its error does not fall to 0."""
    flow, predict = gaussian_flow(prediction)
    z = torch.ones(1, 1, *SHAPE, dtype=torch.float64)
    assert (unipc(flow, predict, z, SHAPE, 40, 2, None) - 0.5).abs().max() < 2e-3
    assert (flow.sample(predict, z, SHAPE, 40, 2, None, rng(1)) - 0.5).abs().max() > 2e-2


@pytest.mark.parametrize("prediction", ["velocity", "clean"])
def test_adams_is_of_second_order(prediction):
    flow, predict = gaussian_flow(prediction)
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


@pytest.fixture
def pipeline():
    encoders = dict(vae={"source": "pixel"}, text={"source": "words"})
    config = DiTConfig(preset="tiny", model=SIZES, sampling=dict(size=4, frames=3, steps=4), **encoders)
    model = randomised(STDiT3(config.model))
    pixels = fit_pixels(PixelConfig(frames=1), [torch.randn(1, 3, *SHAPE) / 4])
    return TextToVideo(config, model, pixels, WordEncoder(8, 16), RectifiedFlow())


def test_captions_are_projected_once_and_guidance_of_one_runs_one_branch(pipeline):
    model, calls = pipeline.model, []
    model.temporal_blocks[1].cross_attn.kv_linear.register_forward_hook(lambda _, __, kv: calls.append(kv))

    def generate(prompt, guidance):
        calls.clear()
        sampling = pipeline.config.sampling_with({"guidance": guidance})
        return next(pipeline.generate([prompt], range(1), 0, sampling)).astype(int)

    guided = generate("a cat", 1 + 1e-6)
    assert len(calls) == 4 and all(kv is calls[0] for kv in calls) and len(calls[0]) == 2
    assert abs(generate("a cat", 1) - guided).max() <= 1 and len(calls[0]) == 1
    assert abs(generate("a dog", 1) - guided).max() > 1
    assert not any("forward" in vars(layer) for layer in model.modules())


CAPTIONS = ["|0|a|2|b|1|c", "|0|a|2|b", 'a cat {"reference_path": "absent.png"}', 'a dog {"mask_strategy"']


@pytest.mark.parametrize("prompts, loop_syntax, encoded", [(CAPTIONS, False, CAPTIONS), (["|0|a|2|b"], True, ["a"])])
def test_a_previews_caption_is_only_text(pipeline, prompts, loop_syntax, encoded):
    seen = []
    pipeline.text_encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    assert len(pipeline.previews(prompts, 0, 3, loop_syntax)) == len(prompts) and seen == encoded


@pytest.mark.parametrize("prediction", ["velocity", "clean"])
@pytest.mark.parametrize("eta", [0, 0.3])
def test_the_sampler_recovers_gaussian_data_from_its_exact_denoiser(prediction, eta):
    mean, deviation = 1.5, 0.5

    def predict(z, t, x_mask):
        s = t[0] / 1000
        clean = mean + (1 - s) * deviation**2 / ((1 - s) ** 2 * deviation**2 + s**2) * (z - (1 - s) * mean)
        return [clean if prediction == "clean" else (clean - z) / s] * 2

    flow, draws = RectifiedFlow(use_timestep_transform=False, prediction=prediction, eta=eta), rng(1)
    start = draws.normal(1, 1, 100, 100)
    made = flow.sample(predict, start, (1, 100, 100), 200, 1, None, draws)
    assert (made.mean().item(), made.std().item()) == pytest.approx((mean, deviation), abs=0.03)
    assert (np.corrcoef(start.flatten(), made.flatten())[0, 1] > 0.99) == (eta == 0)


def test_the_iddpm_sampler_finds_the_data_and_keeps_given_frames():
    """With the ideal network for data that is always 0.7."""
    process, masks = GaussianDiffusion(), []

    def predict(z, t, x_mask):
        masks.append(x_mask[0].tolist())
        c = process.at(t.long(), 5)
        output = torch.cat([(z - 0.7 * c.signal) / c.noise, torch.zeros_like(z)], dim=1)
        return output, output

    z, edit = torch.randn(1, 4, 3, 2, 2), torch.tensor([[0, 0.5, 1]])
    out = IDDPM().sample(predict, z, (3, 16, 16), 10, 7.0, edit, BatchRNG(0, "", 0, [0], CPU))
    assert torch.equal(out[:, :, 0], z[:, :, 0]) and (out[:, :, 1:] - 0.7).abs().max() < 1e-3
    assert masks == [[False, False, True]] * 5 + [[False, True, True]] * 5
    assert (
        space_timesteps("ddim50", 1000)[-1] == 980
        and space_timesteps("21", 1000) != np.linspace(0, 999, 21).round().tolist()
    )


def test_sampling_mar_in_bounded_batches_changes_nothing(monkeypatch):
    monkeypatch.setattr("models.mar.MAX_MODULATION_NUMEL", 10_000)
    case = Case(CASES / "mar_sample-tiny.npz")
    case.check(mar_sample(case))
