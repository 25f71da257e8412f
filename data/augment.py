"""More varied pixels from few clips. It suits autoencoders: captions would no longer be true."""

from typing import Any

import numpy as np

from data.buckets import Shape
from data.loader import Dataset

ZOOMS = (1, 1.5, 2)


class Augmented:
    """A random crop at a random zoom, with flips and a shuffle of the colour channels."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.sizes, self.buckets = dataset, dataset.sizes, dataset.buckets
        self.fingerprint, self.fps, self.caption = dataset.fingerprint, dataset.fps, dataset.caption

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        (frames, height, width), zoom = shape, rng.choice(ZOOMS)
        sample = self.dataset.sample(row, (frames, int(height * zoom), int(width * zoom)), rng)
        video = sample["video"]
        top, left = rng.integers(video.shape[2] - height + 1), rng.integers(video.shape[3] - width + 1)
        video = video[rng.permutation(3).tolist(), :, top : top + height, left : left + width]
        return sample | {"video": video.flip([axis for axis in (2, 3) if rng.random() < 0.5])}
