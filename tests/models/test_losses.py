"""Parts of the losses that the originals' cases do not reach: our own options, and the trainers' compute_loss."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import train_dit
import train_pose
from models.diffusion import RectifiedFlow
from models.metrics import VAELoss
from models.pose_unet import PoseDiffusion

CPU = torch.device("cpu")


class Spy(nn.Module):
    """A model that keeps its inputs, and answers with a function of them."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, *inputs):
        self.inputs = inputs
        return self.answer(*inputs)


def spec(size):
    return SimpleNamespace(seed=0, step=1, positions=range(size), shape=(4, 8, 8))


def test_an_error_in_v_counts_the_same_at_every_timestep():
    x, noise, t = torch.rand(2, 3, 4, 4), torch.randn(2, 3, 4, 4), torch.tensor([30, 900])
    objective = PoseDiffusion("v")
    c, x_t = objective.process.at(t, 4), objective.process.add_noise(x, noise, t)
    output = torch.cat([c.signal * noise - c.noise * x + 0.5, torch.zeros_like(x)], dim=1)
    mse, _ = objective.losses(output, x, x_t, noise, t)
    assert mse.tolist() == pytest.approx([0.25, 0.25], rel=1e-4)


@pytest.mark.parametrize("squared, term, error", [(False, "l1", 0.5), (True, "l2", 0.25)])
def test_the_pixel_error(squared, term, error):
    x = torch.zeros(1, 3, 2, 4, 4)
    terms = VAELoss(squared=squared)(x, x + 0.5, None, None)
    assert (terms[term].item(), terms["loss"].item()) == (error, error * x.numel())


def test_conditioning_frames_are_clean_and_left_out_of_the_loss():
    latents = torch.randn(2, 3, 4, 2, 2)
    batch = {"order": spec(2), "moments": latents, "features": [torch.ones(1, 4)] * 2, "fps": torch.ones(2)}
    vae = SimpleNamespace(sample=lambda moments, rng: moments)
    # The true velocity on noised frames. On a clean frame it is 0, which is wrong.
    model = Spy(lambda noisy, t, *_: (latents - noisy) / (t.view(-1, 1, 1, 1, 1) / 1000))
    text_encoder = SimpleNamespace(max_length=1)
    loss = train_dit.compute_loss(model, batch, vae, text_encoder, RectifiedFlow(), 0, {"image_head": 1}, None, CPU)
    clean_frames = (model.inputs[0] == latents).all(dim=(0, 1, 3, 4))
    assert clean_frames.tolist() == [True, False, False, False] and loss.max() < 1e-6


@pytest.mark.parametrize("training, share", [(True, 0.1), (False, 0)])
def test_a_tenth_of_the_source_photos_are_dropped_in_training_only(training, share):
    photos = torch.full((500, 2, 3, 2, 2), 255, dtype=torch.uint8)
    batch = {"order": spec(500), "photos": photos, "poses": torch.zeros(500, 2, 20, 2, 2, dtype=torch.uint8)}
    model = Spy(lambda noisy, *_: torch.cat([noisy, noisy], dim=1)).train(training)
    train_pose.compute_loss(model, batch, PoseDiffusion(), False, CPU)
    sources = model.inputs[3]
    assert (sources == 0).float().mean().item() == pytest.approx(share, rel=0.3)
