"""Rollouts: a model continues given frames, one segment after another, from its own last frames."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from models.conditioning import Paste
from models.dit_config import Sampling
from models.frames_to_video import FramesToVideo
from models.runtime.console import require
from models.text_to_video import TextToVideo
from models.vae.base import to_video


def segment_frames(pipe: TextToVideo | FramesToVideo, sampling: Sampling | None = None) -> tuple[int, int]:
    """How many frames a segment is given, and how many it adds."""
    if isinstance(pipe, FramesToVideo):
        given = pipe.given_frames
        length = pipe.config.model.num_frames * (2 if pipe.config.condition == "preceding" else 1)
    elif pipe.config.kind == "next_frame":  # its longer clips only train it on its own frames
        return 1, 1
    else:
        length = (sampling or pipe.config.sampling).frames
        given = pipe.vae.last_frames(length)[0] + 1  # those of the first latent frame
    return given, length - given


def rollout(
    pipe: TextToVideo | FramesToVideo,
    given: np.ndarray,  # uint8 (B, G, H, W, 3). If a segment takes more, the first frame has stood still
    frames: np.ndarray,  # (B, N), the numbers of the given frames and of all that are to follow
    actions: Sequence[ArrayLike] | None,  # for each clip, the rows after its first frame
    prompts: list[str],
    positions: range,
    seed: int,
    sampling: Sampling | None = None,
) -> Iterator[np.ndarray]:
    """Yield each segment's new frames, as uint8 (B, T, H, W, 3).

    Segment k has the seed `seed` + k, and starts from frames of 8 bits, so a caller can go step by step.
    """
    num_given, num_new = segment_frames(pipe, sampling)
    require(num_new, "this model's clips are all given frames, so it predicts none: it needs more --frames")
    missing = num_given - given.shape[1]
    recent = np.concatenate([given[:, :1]] * missing + [given], axis=1)
    frames = np.pad(frames - frames[:, :1], ((0, 0), (missing, 0)))
    num_frames = frames.shape[1]
    # The last segment may overrun. Time goes on at the same rate there, and the last action is held.
    frames = np.pad(frames, ((0, 0), (0, num_new)), "reflect", reflect_type="odd")

    for segment, start in enumerate(range(0, num_frames - num_given, num_new)):
        video = to_video(torch.from_numpy(recent).permute(0, 4, 1, 2, 3), pipe.device)
        if isinstance(pipe, FramesToVideo):
            clips = pipe.generate(video, positions, seed + segment)
        else:
            window = frames[:, start : start + num_given + num_new]
            rows = [
                np.asarray(own).take(range(numbers[0], numbers[-1]), axis=0, mode="clip")
                for own, numbers in zip(actions or [], window, strict=False)
            ]
            extra = pipe.encode_actions({"actions": rows, "frames": window})
            conditions = [([clip[None]], [Paste()]) for clip in video]
            settings = replace(
                sampling or pipe.config.sampling,
                size=given.shape[2:4],
                frames=window.shape[1],
                loop_syntax=False,
            )
            clips = next(pipe.generate(prompts, positions, seed + segment, settings, conditions, **extra))
        new = clips[:, -num_new:]
        yield new[:, : num_frames - num_given - start]
        recent = np.concatenate([recent, new], axis=1)[:, -num_given:]
