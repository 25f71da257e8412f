"""Reference cases: inputs, and the outputs that the original programs gave for them in float32 on a CPU.

A case stores no weights. They are rebuilt from each key's name and shape, so a released size costs a few kilobytes.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch

CASES = Path(__file__).parent / "cases"
RANDOM = np.random.RandomState()  # seeding it again is much faster than making another


def fill(key, shape, seed):
    """Never zero, and scaled so that activations stay near one. NumPy keeps RandomState's stream frozen."""
    RANDOM.seed((zlib.crc32(key.encode()) + seed) % 2**32)
    noise = RANDOM.uniform(-(3**0.5), 3**0.5, size=shape)
    values = noise / np.sqrt(np.prod(shape[1:])) if len(shape) >= 2 else 0.1 * noise + key.endswith("weight")
    return torch.from_numpy(np.asarray(values, dtype=np.float32))


class Case:
    def __init__(self, path, device="cpu"):
        with np.load(path) as file:
            self.meta = json.loads(file["meta"].tobytes())
            self.inputs, self.outputs, self.fixed = (
                {key.removeprefix(prefix): torch.from_numpy(file[key]) for key in file.files if key.startswith(prefix)}
                for prefix in ("in.", "out.", "fixed.")
            )
        self.config = self.meta.get("config", {})
        self.device = device
        self.inputs = {key: value.to(device) for key, value in self.inputs.items()}

    def weights(self):
        shapes = self.meta.get("shapes", {})
        return {key: fill(key, shape, self.meta["seed"]) for key, shape in shapes.items()} | self.fixed

    def errors(self, results):
        found = {}
        for key, want in self.outputs.items():
            if not key.startswith("trace."):
                assert results[key].shape == want.shape, key
                found[key] = error(results[key].cpu(), want)
        return found

    def check(self, results):
        for key, value in self.errors(results).items():
            assert value <= self.meta["tolerance"], key


def error(got, want):
    """Relative L2 error."""
    return float(
        (got.detach().double() - want.detach().double()).norm() / want.detach().double().norm().clamp_min(1e-30)
    )


class Given:
    """Stands in for Draws, and hands out a case's noise in order."""

    def __init__(self, noises):
        self.noises = iter(noises)

    def normal(self, *shape):
        noise = next(self.noises)
        assert noise.shape[1:] == shape
        return noise


def write_sharded(weights, folder):
    """The model/ of an Open-Sora training folder."""
    folder.mkdir(parents=True)
    names = {key: f"pytorch_model-0000{index % 2 + 1}.bin" for index, key in enumerate(weights)}
    for name in set(names.values()):
        torch.save({key: value for key, value in weights.items() if names[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
