"""The pose model's loss and its guided samplers. sample.py and the previews of train_pose.py both come through here."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from models.draws import Draws
from models.gaussian import Gaussian
from models.pose_unet import PoseUNet


@dataclass(frozen=True)
class PoseSampling:
    sampler: str = "ddim"  # or "ddpm", which always clips
    steps: int = 50
    guidance: float = 2.0
    clip: bool = False


@dataclass(frozen=True)
class PoseDiffusion:
    # The network predicts the "noise", as released, or "v" = sqrt(a) noise - sqrt(1 - a) x, which keeps colours
    # from drifting in a briefly trained model.
    prediction: str = "noise"

    @cached_property
    def process(self) -> Gaussian:
        return Gaussian("linear")

    def as_noise(self, output: Tensor, x_t: Tensor, t: Tensor, process: Gaussian) -> Tensor:
        if self.prediction == "noise":
            return output
        c, (v, variance) = process.at(t, 4), output.chunk(2, dim=1)
        return torch.cat([c.signal * v + c.noise * x_t, variance], dim=1)

    def losses(self, output: Tensor, x: Tensor, x_t: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's squared error and variational term (B)."""
        mse, vb = self.process.losses(self.as_noise(output, x_t, t, self.process), x, x_t, noise, t)
        if self.prediction == "v":
            c = self.process.at(t, 4)
            mse = (output[:, : x.shape[1]] - (c.signal * noise - c.noise * x)).square()
        return mse.mean((1, 2, 3)), vb.mean((1, 2, 3))

    @torch.no_grad()
    def sample(
        self,
        model: PoseUNet,
        source: Tensor,
        pose: Tensor,
        sampling: PoseSampling,
        draws: Draws,
        edit: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """(B, 3, H, W), not clamped. `edit` is a reference image, and a mask that is 1 where it is to be redrawn."""
        ddim = sampling.sampler == "ddim"
        process = Gaussian("linear", respacing=f"{'even' * ddim}{sampling.steps}")
        textures = model.textures(torch.cat([source, torch.zeros_like(source[:1])]))  # one null source serves all
        textures = [torch.cat([kv[:-1], kv[-1:].expand_as(kv[:-1])]) for kv in textures]
        x = draws.normal(*source.shape[1:])
        for step in reversed(range(process.steps)):
            t = torch.full((1,), step, device=x.device)
            given, null = model.denoise(x, pose, process.timesteps(t), textures).chunk(2)  # both with the pose
            output = self.as_noise(torch.lerp(null, given, sampling.guidance), x, t, process)
            if ddim:
                x = process.ddim(output, x, t, z=x, clip=sampling.clip)  # at eta = 0, z has no effect
            else:
                x = process.ddpm(output, x, t, draws.normal(*x.shape[1:]), clip=1)
            if edit and (ddim or step):  # noised to the step just left, as the original has it
                reference, mask = edit
                x = torch.lerp(process.add_noise(reference, draws.normal(*x.shape[1:]), t), x, mask)
        return x
