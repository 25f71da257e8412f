"""LPIPS (VGG16, version 0.1): a distance between images that follows human judgements. Keys are those of its files."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.messages import InputError
from models.weights import Weights, build, read_file

STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width, convolutions
SHIFT, SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
MIN_SIDE = 16


class LPIPS(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.taps, inputs = nn.Sequential(), {}, 3
        for stage, (width, convolutions) in enumerate(STAGES):
            self.features.extend([nn.MaxPool2d(2)] if stage else [])
            for _ in range(convolutions):
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()])
                inputs = width
            head = nn.Sequential(nn.Identity(), nn.Conv2d(width, 1, 1, bias=False))
            self.add_module(f"lin{stage}", nn.ModuleDict({"model": head}))
            self.taps[len(self.features) - 1] = head

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Images (N, 3 or 1, H, W) in [-1, 1] -> (N)."""
        if min(a.shape[2:]) < MIN_SIDE:
            raise InputError(f"LPIPS needs a --size of at least {MIN_SIDE}")
        shift, scale = (torch.tensor(values, device=a.device)[:, None, None] for values in (SHIFT, SCALE))
        a, b, distance = (a - shift) / scale, (b - shift) / scale, torch.zeros(len(a), device=a.device)
        for index, layer in enumerate(self.features):
            a, b = layer(a), layer(b)
            if index in self.taps:
                unit_a, unit_b = (F.normalize(x.float(), dim=1, eps=1e-10) for x in (a, b))
                distance = distance + self.taps[index]((unit_a - unit_b).square()).float().mean((1, 2, 3))
        return distance


def load_lpips(paths: list[Path]) -> LPIPS:
    """From torchvision's VGG16 and the lpips package's vgg.pth, a folder with both, or a saved LPIPS module."""
    weights: Weights = {}
    suffixes = (".pth", ".pt", ".bin", ".safetensors")
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    files = [file for file in files if file in paths or file.suffix in suffixes]
    for content in map(read_file, files):
        for key, value in content.items() if isinstance(content, dict) else []:
            if torch.is_tensor(value) and not key.startswith(("classifier.", "scaling_layer.", "lins.")):
                weights[re.sub(r"^net\.slice\d\.", "features.", key)] = value
    source = f"--lpips (torchvision's vgg16-397923af.pth and the lpips package's vgg.pth): {' '.join(map(str, paths))}"
    return build(LPIPS, weights, source).requires_grad_(False).eval()
