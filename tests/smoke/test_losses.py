"""Parts of training that the originals' cases do not reach: our own options, and the trainers' compute_loss."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import train_dit
import train_mar
import train_pose
from models.diffusion import RectifiedFlow, at_timestep
from models.mar import MARConfig, num_masked_tokens
from models.metrics import VAELoss
from models.pose_transfer import PoseTransfer
from models.pose_unet import PoseDiffusion
from models.runtime.muon import MuonAdamW, orthogonalize
from models.runtime.rng import BatchRNG
from models.stdit import STDiTConfig
from models.vae.pixel import PixelConfig, fit_pixels

CPU = torch.device("cpu")


class Spy(nn.Module):
    """A model that keeps its inputs, and answers with a function of them."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, *inputs):
        self.inputs = inputs
        return self.answer(*inputs)


def spec(size, start=0):
    return SimpleNamespace(seed=0, step=1, positions=range(start, start + size), shape=(4, 8, 8))


def rng(count):
    return BatchRNG(0, "test", 0, range(count), torch.device("cpu"))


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


def test_v_prediction_is_the_same_process():
    x, noise, t = torch.rand(2, 3, 4, 4), torch.randn(2, 3, 4, 4), torch.tensor([30, 900])
    objective = PoseDiffusion("v")
    c, x_t = objective.process.at(t, 4), objective.process.add_noise(x, noise, t)
    ideal = torch.cat([c.signal * noise - c.noise * x, -torch.ones_like(x)], dim=1)
    assert all(term.abs().max() < 1e-4 for term in objective.losses(ideal, x, x_t, noise, t))


@pytest.mark.parametrize("frames", [1, 4, 5])
def test_pixels_are_standardised_and_lose_nothing(frames):
    video = torch.rand(4, 3, frames, 6, 8) * 0.4 + torch.tensor([-0.9, 0, 0.5]).view(3, 1, 1, 1)
    pixels = fit_pixels(PixelConfig(), video.split(1))
    latents = pixels.sample(pixels.encode(video, rng(4)), rng(4))
    assert latents.shape[1:] == pixels.latent_shape(frames, 6, 8) == (6, (frames + 1) // 2, 6, 8)
    assert latents.mean().abs() < 0.02 and latents.std().item() == pytest.approx(0.5, abs=0.02)
    torch.testing.assert_close(pixels.decode(latents, frames), video)


def test_the_loss_of_a_clean_prediction():
    x, noise = torch.randn(2, 2, 3, 2, 4, 4)
    t = torch.tensor([200.0, 200.0])
    clean = RectifiedFlow(prediction="clean", loss_power=0.5)
    assert clean.loss(x + 0.3, x, noise, t, None).tolist() == pytest.approx([(0.3**2 + 1e-3) ** 0.5] * 2)

    # At a fixed timestep, it costs what the same mistake costs a network that predicts the velocity.
    velocity = (x + 0.3 - clean.add_noise(x, noise, t, None)) / (t / 1000).view(2, 1, 1, 1, 1)
    plain = RectifiedFlow().loss(velocity, x, noise, t, None)
    torch.testing.assert_close(at_timestep(clean, 200).loss(x + 0.3, x, noise, t, None), plain)


def test_motion_weighs_only_the_error_that_changes_between_generated_frames():
    x, t, flow = torch.zeros(2, 1, 3, 2, 2), torch.zeros(2), RectifiedFlow(prediction="clean", motion_weight=4)
    output = torch.tensor([[9.0, 2, 2], [9, 1, 3]]).view(2, 1, 3, 1, 1).expand_as(x)
    x_mask = torch.tensor([[False, True, True]] * 2)
    assert flow.loss(output, x, x, t, x_mask).tolist() == [4, 5 + 4 * 1]
    assert flow.loss(output[:, :, 1:], x[:, :, 1:], x, t, None).tolist() == [4, 5 + 4 * 1]


def test_the_spread_of_timesteps():
    t = RectifiedFlow(use_timestep_transform=False, shift=3, logit_std=1.3).draw_times(rng(4000), (1, 8, 8))
    logits = (t / 1000).logit()
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((np.log(3), 1.3), abs=0.06)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_evens_out_singular_values_and_leaves_the_rest_to_adamw(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    gradient = u * torch.logspace(0, -1.5, 8) @ v
    core = u.T @ orthogonalize(gradient[None])[0] @ v.T
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25 and (core - core.diag().diag()).norm() < 1e-3

    matrix, ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(3))
    for param in (matrix, ours, theirs):
        param.grad = gradient.clone()
    MuonAdamW([{"params": [ours]}, {"params": [matrix], "muon": 5}], lr=0.01).step()
    torch.optim.AdamW([theirs], lr=0.01).step()
    assert torch.equal(ours, theirs)
    tall = max(1, shape[0] / shape[1]) ** 0.5
    torch.testing.assert_close(matrix.detach(), -0.05 * tall * u @ core @ v, atol=1e-5, rtol=0)


def test_mask_ratios():
    ratios = [num_masked_tokens(10_000, 0.7, 0.25, u) / 10_000 for u in np.arange(1000) / 1000]
    assert (min(ratios), max(ratios), np.mean(ratios)) == pytest.approx((0.7, 1, 0.867), abs=0.002)


def dit_loss(model, latents, masks=""):
    pipe = SimpleNamespace(
        device=CPU, objective=RectifiedFlow(), group=None, config=SimpleNamespace(model=STDiTConfig())
    )
    pipe.encode_conditions = lambda batch, rng: {}
    pipe.encode_batch = lambda batch, rng: (latents, None, None)
    batch = {"spec": spec(len(latents)), "fps": torch.ones(len(latents))}
    return train_dit.compute_loss(model, batch, pipe, train_dit.Args(masks=masks))


def test_conditioning_frames_are_clean_and_left_out_of_the_loss():
    latents = torch.randn(2, 3, 4, 2, 2)
    # The true velocity on noised frames. On a clean frame it is 0, which is wrong.
    model = Spy(lambda noisy, t, *_: (latents - noisy) / (t.view(-1, 1, 1, 1, 1) / 1000))
    loss = dit_loss(model, latents, "image_head=1")
    clean_frames = (model.inputs[0] == latents).all(dim=(0, 1, 3, 4))
    assert clean_frames.tolist() == [True, False, False, False] and loss.max() < 1e-6
    assert model.inputs[6].tolist() == [[False, True, True, True]] * 2


@pytest.mark.parametrize("training, share", [(True, 0.1), (False, 0)])
def test_a_tenth_of_the_captions_are_dropped_in_training_only(training, share):
    model = Spy(lambda noisy, *_: noisy).train(training)
    dit_loss(model, torch.zeros(1000, 1, 1, 1, 1))
    assert model.inputs[7].float().mean().item() == pytest.approx(share, rel=0.3)


def pose_loss(model, photos):
    poses = photos[:, :, :1].expand(-1, -1, 20, -1, -1)
    batch = {"spec": spec(len(photos)), "photos": photos, "poses": poses}
    return train_pose.compute_loss(model, batch, PoseTransfer(None, nn.Linear(1, 1), PoseDiffusion()), None)


@pytest.mark.parametrize("training, share", [(True, 0.1), (False, 0)])
def test_a_tenth_of_the_source_photos_are_dropped_in_training_only(training, share):
    model = Spy(lambda noisy, *_: torch.cat([noisy, noisy], dim=1)).train(training)
    pose_loss(model, torch.full((500, 2, 3, 2, 2), 255, dtype=torch.uint8))
    sources = model.inputs[3]
    assert (sources == 0).float().mean().item() == pytest.approx(share, rel=0.3)


def test_each_photo_of_a_pair_is_the_target_of_the_other():
    def denoise(noisy, pose, t, source):
        """Each photo here is its partner's negative, and has its own brightness as its pose map."""
        assert torch.equal(pose[:, :3] * 2 - 1, -source)
        c = PoseDiffusion().process.at(t, 4)
        return torch.cat([(noisy + c.signal * source) / c.noise + 0.5, torch.zeros_like(noisy)], dim=1)

    photos = torch.tensor([[0, 255], [255, 0]], dtype=torch.uint8).view(2, 2, 1, 1, 1).expand(2, 2, 3, 2, 2)
    excess = pose_loss(Spy(denoise).eval(), photos) - 0.5**2  # which is the variational bound
    assert excess.shape == (2,) and excess.min() > 0 and excess.max() < 0.05


def mar_inputs(tokens, condition="first", training=True, position=0):
    """What train_mar.py gives the network for a clip of 2 frames of 100 tokens."""
    config = SimpleNamespace(condition=condition, model=MARConfig(num_frames=2, positions=100))
    pipe = SimpleNamespace(
        device=CPU, config=config, encode_conditions=lambda batch, rng: {}, encode_batch=lambda batch, rng: tokens
    )
    model = Spy(lambda tokens, cond, masked, *_: torch.zeros(len(masked))).train(training)
    train_mar.compute_loss(model, {"spec": spec(1, position)}, pipe, train_mar.Args())
    return model.inputs


@pytest.mark.parametrize("condition, targets, given", [("first", [0, 1], [0, 0]), ("preceding", [2, 3], [0, 1])])
def test_mars_conditioning_frames(condition, targets, given):
    frames = torch.arange(targets[-1] + 1.0).view(1, -1, 1, 1).expand(1, -1, 100, 3)
    tokens, cond, *_ = mar_inputs(frames, condition)
    assert (tokens[0, :, 0, 0].tolist(), cond[0, :, 0, 0].tolist()) == (targets, given)


def test_mars_validation_spreads_its_mask_ratios():
    masked = [mar_inputs(torch.zeros(1, 2, 100, 3), training=False, position=index)[2] for index in range(64)]
    expected = [2 * num_masked_tokens(100, 0.7, 0.25, (index + 0.5) / 64) for index in range(64)]
    assert [len(indices.unique()) for indices in masked] == expected
