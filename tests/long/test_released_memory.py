"""The memory that sampling takes at Open-Sora's released sizes."""

import shutil

import numpy as np
import torch
from safetensors.torch import save_file

from tests.footage import read_frames
from tests.launch import Job
from tests.reference import CASES, Case
from tests.runs import on_call


def test_the_released_sizes_sample_in_12_gb(tmp_path):
    for name, case in {"dit": "stdit-full", "vae": "video_vae-opensora12-full"}.items():
        (tmp_path / name).mkdir()
        shapes, fixed = Case(CASES / f"{case}.npz").meta["shapes"], Case(CASES / f"{case}.npz").fixed
        weights = {key: torch.randn(shape) / np.sqrt(np.prod(shape[1:])) / 4 for key, shape in shapes.items()}
        save_file(weights | fixed, tmp_path / name / "model.safetensors")
    del weights
    peak = on_call("torch.distributed.destroy_process_group", [1], "print(open('/proc/self/status').read())")
    flags = ["--text-encoder", "words", "--prompt", "a cat", "--size", 64, "--frames", 17, "--steps", 2]
    job = Job(
        "sample.py", "--ckpt", tmp_path / "dit", "--vae", tmp_path / "vae", *flags, "--out", tmp_path, before=peak
    )
    assert job.wait(900) == 0, job.output
    gigabytes = int(job.output.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    print(f"peak memory {gigabytes:.1f} GB")
    assert gigabytes < 12 and read_frames(tmp_path / "0000-a-cat.gif").shape == (17, 64, 64, 3)
    for name in ("dit", "vae"):
        shutil.rmtree(tmp_path / name)
