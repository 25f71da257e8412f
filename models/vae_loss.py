"""Open-Sora's autoencoder loss. Clips are (B, C, T, H, W)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.autoencoder import mean_and_logvar
from models.lpips import LPIPS


@dataclass(frozen=True)
class VAELoss:
    kl_weight: float = 1e-6
    perceptual_weight: float = 0.1
    reduction: str = "clip"  # the error is summed over a "clip", as in the original's evaluation, or a "frame"
    logvar: float = 0.0
    squared: bool = False  # not in the original: the squared error in place of the absolute one

    def elements(self, x: Tensor) -> int:
        return x[0].numel() // (1 if self.reduction == "clip" else x.shape[2])

    def __call__(self, x: Tensor, y: Tensor, moments: Tensor | None, lpips: LPIPS | None) -> dict[str, Tensor]:
        """The loss of each clip and its parts, (B) in float32. Without `lpips`, that term is left out."""
        difference = x.float() - y.float()
        error = (difference.square() if self.squared else difference.abs()).flatten(1).mean(1)
        parts = {"l2" if self.squared else "l1": error, "kl": torch.zeros_like(error)}
        if lpips:
            parts["lpips"] = torch.stack([lpips(a, b) for a, b in zip(x.unbind(2), y.unbind(2), strict=True)]).mean(0)
            error = error + self.perceptual_weight * parts["lpips"]
        if moments is not None:
            mean, logvar = mean_and_logvar(moments)
            parts["kl"] = 0.5 * (mean.square() + logvar.exp() - 1 - logvar).flatten(1).sum(1)
        nll = self.elements(x) * (error / math.exp(self.logvar) + self.logvar)
        return {"loss": nll + self.kl_weight * parts["kl"], "nll": nll} | parts
