"""The interface that all autoencoders share. Clips are (B, 3, T, H, W) in [-1, 1]."""

from typing import Any

from torch import Tensor, nn

from models.draws import Draws
from models.messages import InputError


def mean_and_logvar(moments: Tensor) -> tuple[Tensor, Tensor]:
    mean, logvar = moments.float().chunk(2, dim=1)
    return mean, logvar.clamp(-30, 20)


class Autoencoder(nn.Module):
    """encode -> moments; sample -> the scaled latents that a generative model sees; decode -> a clip."""

    kind: str
    config: Any  # a dataclass that rebuilds the network
    channels: int
    stride: int
    has_posterior = True  # moments are a mean and a log-variance; otherwise they are the latent itself
    scale: float | Tensor  # latent = (z - shift) * scale
    shift: float | Tensor = 0.0

    def encode(self, video: Tensor, draws: Draws) -> Tensor:
        raise NotImplementedError

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        """Unscaled latents -> a clip of `frames` frames, not clamped."""
        raise NotImplementedError

    def latent_frames(self, frames: int) -> int:
        return frames

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        if min(height, width) < self.stride:
            raise InputError(f"the size {height}x{width} is below the autoencoder's stride of {self.stride} pixels")
        return self.channels, self.latent_frames(frames), height // self.stride, width // self.stride

    def posterior_sample(self, moments: Tensor, draws: Draws) -> Tensor:
        if not self.has_posterior:
            return moments.float()
        mean, logvar = mean_and_logvar(moments)
        return mean + (logvar / 2).exp() * draws.normal(*mean.shape[1:])

    def sample(self, moments: Tensor, draws: Draws) -> Tensor:
        return (self.posterior_sample(moments, draws) - self.shift) * self.scale

    def decode(self, latents: Tensor, frames: int) -> Tensor:
        return self.reconstruct(latents / self.scale + self.shift, frames).float()


def check_size(size: tuple[int, int], stride: int) -> None:
    """Refuse a --size that would come back from the autoencoder as another size."""
    if size[0] % stride or size[1] % stride:
        nearest = "x".join(str(max(1, round(side / stride)) * stride) for side in size)
        raise InputError(
            f"--size {size[0]}x{size[1]}: both sides must be multiples of {stride}, the autoencoder's stride; "
            f"the nearest is {nearest}"
        )
