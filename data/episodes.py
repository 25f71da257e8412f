"""Episodes of a dataset: the statistics of their actions, and a model's rollouts beside the true frames."""

from dataclasses import replace

import numpy as np
import torch

from data.dataset import Batch, Dataset, spread
from data.loader import load_batch
from data.sampler import BatchSpec
from models.dit_config import DiTConfig, Sampling
from models.frames_to_video import FramesToVideo
from models.rollout import rollout, segment_frames
from models.runtime.config import plain
from models.runtime.console import InputError, require
from models.runtime.distributed import moved_to
from models.text_to_video import TextToVideo
from models.vae.base import to_frames, to_video
from models.wan import WanConfig

HORIZON = 12  # the frames that previews predict, and by default evaluations


def with_actions(config: DiTConfig, datasets: list[Dataset]) -> DiTConfig:
    """The config of a model that takes these datasets' actions. Trained weights keep their statistics."""
    if isinstance(config.model, WanConfig):
        raise InputError("--use-actions: Wan takes no actions")
    config.check_frame_masks("--use-actions")
    parts = []
    for dataset in datasets:
        for row in np.unique(spread(256) * len(dataset.sizes) // 1).astype(int).tolist():
            window = dataset.actions(row, np.array(dataset.listed_frames(row, dataset.sizes[row, 0], 0)))
            require(window, "--use-actions needs clips with files of actions, and a dataset class has none")
            parts.append(window["actions"])
    rows = np.concatenate(parts, dtype=float)
    size = config.model.action_size or rows.shape[1]
    require(
        rows.shape[1] == size, f"the model's actions have {size} numbers, and the data's {rows.shape[1]}"
    )
    statistics = {
        "mean": rows.mean(0).tolist(),
        "std": np.where(rows.std(0) > 1e-6, rows.std(0), 1).tolist(),
    }
    first_row, frame_step = datasets[0].action_layout()
    actions = (plain(config.actions) or statistics) | {"first_row": first_row, "frame_step": frame_step}
    return config.changed({"model": {"action_size": size}, "actions": actions})


def true_frames(batch: Batch) -> np.ndarray:
    return to_frames(to_video(batch["video"], torch.device("cpu")))


def predict(
    pipe: TextToVideo | FramesToVideo,
    batch: Batch,
    positions: range,
    seed: int,
    sampling: Sampling | None = None,
) -> np.ndarray:
    """A batch's clips as uint8 (B, T, H, W, 3), with the model's frames in place of all but the given ones."""
    num_given, _ = segment_frames(pipe, sampling)
    given = true_frames(batch)[:, :num_given]
    frames, actions = batch["frames"].numpy(), batch.get("actions")
    segments = rollout(pipe, given, frames, actions, list(batch["text"]), positions, seed, sampling)
    return np.concatenate([given, *segments], axis=1)


def preview_rollouts(
    pipe: TextToVideo, dataset: Dataset, count: int, seed: int
) -> tuple[list[np.ndarray], list[str], list[np.ndarray | None]]:
    """The predictions, captions and truths of a few clips, if the model takes frames. This rank works alone."""
    num_given, num_new = segment_frames(pipe)
    if not (pipe.config.frame_masks and num_new):
        return [], [], []
    batches = []
    for row in np.flatnonzero(dataset.sizes[:, 0] > num_given)[:count].tolist():
        length = min(num_given + max(num_new, HORIZON), int(dataset.sizes[row, 0]))
        shape = (length, *pipe.config.sampling.size)
        spec = BatchSpec([row], shape, seed=0, step=0, positions=range(row, row + 1), place=(0, 0))
        batches.append(load_batch(dataset.pixels, spec))
    with moved_to(pipe.vae, pipe.device):  # --cache keeps it on the CPU
        clips = [
            predict(replace(pipe, group=None), batch, batch["spec"].positions, seed)[0] for batch in batches
        ]
    captions = [f"predicted, true: {batch['text'][0]}".rstrip(": ") for batch in batches]
    return clips, captions, [true_frames(batch)[0] for batch in batches]
