"""Our numbers against the originals'. PARITY_CASES=DIR runs exactly the cases in DIR."""

import os
from pathlib import Path

import pytest
import torch

from models.rflow import RectifiedFlow, where_frames
from models.stdit import STDiT3, STDiTConfig
from models.text_to_video import predictor
from models.weights import build
from tests.reference import Case, Given

CHOSEN = os.environ.get("PARITY_CASES")
PATHS = sorted(Path(CHOSEN or Path(__file__).with_name("cases")).glob("*.npz"))


def dit_of(case):
    return build(lambda: STDiT3(STDiTConfig(**case.config.get("model", case.config))), case.weights(), "the case")


def conditions(inputs):
    mask = inputs["mask"] != 0 if "mask" in inputs else torch.ones(inputs["y"].shape[::2], dtype=torch.bool)
    return inputs["y"][:, 0], mask, inputs["fps"], (inputs["height"][0].item(), inputs["width"][0].item())


def flow_of(case):
    settings, inputs = case.config["scheduler"], case.inputs
    flow = RectifiedFlow(**{key: settings[key] for key in RectifiedFlow.__dataclass_fields__ if key in settings})
    assert settings.get("num_timesteps", 1000) == 1000
    return flow, tuple(int(inputs[key][0]) for key in ("num_frames", "height", "width"))


def gradients(model):
    return {f"grad.{name}": parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def stdit(case, model=None):
    x, x_mask = case.inputs["x"], case.inputs.get("x_mask")
    out = (model or dit_of(case))(x, case.inputs["timestep"], *conditions(case.inputs), x_mask)
    return {"out": out if x_mask is None else where_frames(x_mask, out, torch.zeros(()))}


def rflow_loss(case):
    inputs, model, (flow, shape) = case.inputs, dit_of(case), flow_of(case)
    x, noise, x_mask, t = inputs["x"], inputs["noise"], inputs.get("x_mask"), flow.times(inputs["u"], shape)
    output = model(flow.add_noise(x, noise, t, x_mask), t, *conditions(inputs), x_mask, inputs["drop"])
    loss = flow.loss(output, x, noise, t, x_mask)
    loss.mean().backward()
    return {"t": t, "loss": loss} | gradients(model)


@torch.no_grad()
def rflow_sample(case):
    inputs, (flow, shape), times = case.inputs, flow_of(case), []
    predict = predictor(dit_of(case), *conditions(inputs))
    steps, guidance = (case.config["scheduler"][key] for key in ("num_sampling_steps", "cfg_scale"))

    def recording(z, t, x_mask):
        times.append(t)
        return predict(z, t, x_mask)

    noise = Given(inputs.get("step_noise", []))
    out = flow.sample(recording, inputs["z"], shape, steps, guidance, inputs.get("frame_mask"), noise)
    return {"out": out, "timesteps": torch.stack(times)}


KINDS = {function.__name__: function for function in (stdit, rflow_loss, rflow_sample)}


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * (p.stem.endswith("-full") and not CHOSEN)) for p in PATHS],
)
def test_case(path):
    case = Case(path)
    assert case.meta["kind"] in KINDS, "a kind of case that this version does not know"
    case.check(KINDS[case.meta["kind"]](case))


def test_there_are_cases():
    assert PATHS
