"""Stable Diffusion's released VAE, which is downloaded."""

import numpy as np
import pytest
import torch

from data.formats.media import probe, read_window
from models.presets.vae import load_autoencoder
from models.runtime.rng import BatchRNG
from tests.launch import REAL
from tests.reference import error

RNG = BatchRNG(0, "test", 0, [0], torch.device("cpu"))


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared")
@torch.no_grad()
def test_stable_diffusions_released_vae_on_real_clips():
    from diffusers import AutoencoderKL

    name = "stabilityai/sd-vae-ft-ema"
    ours, theirs = load_autoencoder(name), AutoencoderKL.from_pretrained(name)
    paths = [REAL / file for file in ("bigbuckbunny.mp4", "cockatoo.mp4", "newtonscradle.gif", "tree.avi")]
    frames = np.concatenate([read_window(path, probe(path), [9], (192, 256)) for path in paths])
    x = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1
    posterior = theirs.encode(x).latent_dist
    decoded = ours.decode(posterior.mean[:, :, None] * 0.18215, 1)[:, :, 0]
    errors = (
        error(ours.encode(x[:, :, None], RNG)[:, :, 0], posterior.parameters),
        error(decoded, theirs.decode(posterior.mean).sample),
    )
    assert max(errors) < 1e-4, errors
    patch_means = torch.nn.functional.avg_pool2d(x, 8).repeat_interleave(8, 2).repeat_interleave(8, 3)
    assert error(decoded, x) < error(patch_means, x)  # trained weights keep more than a thumbnail does
