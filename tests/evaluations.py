"""Calling the evaluators in this process, and clips to give them."""

import json

import numpy as np
import torch.distributed as dist
from PIL import Image, ImageFilter

from data.cli.parser import Parser
from data.formats.writer import write_clip
from models.runtime.console import at_exit


def call(script, *flags):
    """`script` is the module eval_dit or eval_vae. A mistake raises InputError."""
    try:
        with at_exit:
            script.main(Parser(None, script.Args).typed([str(flag) for flag in flags]))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def metrics(out):
    """The figures and the protocol, without what only says where they were written."""
    return json.loads((out / "metrics.json").read_text().replace(str(out), "OUT"))


def evaluate(script, out, *flags):
    call(script, "--out", out, *flags)
    return metrics(out)


def write_clips(folder, clips):
    """As folders of PNG frames, which lose nothing."""
    for index, clip in enumerate(clips):
        write_clip(folder / f"clip{index:02}", clip, 10)
    return folder


def blurred(clip, rng):
    return np.stack([Image.fromarray(frame).filter(ImageFilter.GaussianBlur(len(frame) / 32)) for frame in clip])


# Each way to spoil a clip, and the kind of distance that must show it.
DAMAGE = {
    "blurred": (blurred, "frame"),
    "frozen": (lambda clip, rng: clip[:1].repeat(len(clip), 0), "motion"),
    "shuffled": (lambda clip, rng: rng.permutation(clip), "motion"),
}
