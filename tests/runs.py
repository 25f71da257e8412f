"""Small runs of each trainer, comparing run folders, and code for `before` that makes things go wrong."""

import json
import shutil
import subprocess

import torch

from models.runtime.checkpoint import list_checkpoints, read_model, read_shards
from tests.footage import gif_folder, people_folder, read_frames
from tests.launch import ROOT, logged, run

POSE = ROOT / "tests/inputs/pose.txt"
TRAINERS = {
    "train_dit.py": dict(
        small=["--preset", "tiny", "--size", 16, "--frames", 2],
        buckets={"16x16": {"1": [1, 2], "4": [0.7, 1]}, "8x16": {"2": [1, 2]}},
        other_model=["--preset", "small"],
        use=lambda out: ["sample.py", "--ckpt", out, "--prompt", "a card", "--steps", 2],
    ),
    "train_mar.py": dict(
        small=["--size", 16, "--frames", 2, "--iterations", 2, "--set", "previews=1", "sampling.respacing=even2"],
        other_model=["--condition", "preceding"],
        use=lambda out: ["sample.py", "--ckpt", out, "--image", ROOT / "tests/inputs/media/cmyk.jpg", "--steps", 4],
    ),
    "train_pose.py": dict(
        # At its own rate, so short a warm-up makes rounding errors grow.
        small=["--size", "16x12", "--lr", 5e-4, "--set", "sampling.steps=1", "model.attention_levels=1"],
        make_data=people_folder,
        other_model=["--prediction", "noise"],
        use=lambda out: ["sample.py", "--ckpt", out, "--image", ROOT / "tests/inputs/media/cmyk.jpg", "--pose", POSE],
    ),
    "train_vae.py": dict(
        small=["--size", 16, "--frames", 2, "--set", "hold_out_small=False"],
        other_model=["--preset", "small"],
        use=lambda out: ["eval_vae.py", "--vae", out],
    ),
}
QUIET = ["--log-every", 1, "--sample-every", 0, "--val-every", 0, "--warmup-steps", 2, "--batch-size", 2]


class Trainer:
    buckets = None

    def __init__(self, script, folder):
        self.script = script
        vars(self).update(TRAINERS[script])
        self.clips = self.make_data(folder)

    def make_data(self, folder):
        return gif_folder(folder, clips=9, stills=4)

    def command(self, out, *flags):
        return [self.script, "--data", self.clips, "--out", out, *self.small, *QUIET, *flags]

    def without_stills(self, folder):
        """Data of one bucket, whose global batches do not depend on the number of ranks."""
        return shutil.copytree(self.clips, folder / "data", ignore=shutil.ignore_patterns("*.png"))

    def hard_flags(self, folder):
        """Workers, accumulation and, if the trainer has them, buckets."""
        (folder / "buckets.json").write_text(json.dumps(self.buckets))
        return ["--workers", 1, "--grad-accum", 2, *(["--buckets", folder / "buckets.json"] * bool(self.buckets))]


def assert_same_run(a, b):
    assert logged(a, "step") == logged(b, "step") and logged(a) == logged(b)
    assert_equal(*(read_shards(max(list_checkpoints(out).items())[1]) for out in (a, b)))
    assert_equal(read_model(a)["model"], read_model(b)["model"])


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_call(target, numbers, action, ranks=(0,)):
    """Code for `before`: on these calls of a function, on these ranks, first run `action`, which may change `args`."""
    module = ".".join(part for part in target.split(".")[:-1] if part.islower())
    return (
        f"import os, signal, time, torch, {module}\n"
        f"def wrapped(*args, calls=[], original={target}, **options):\n"
        f"    calls.append(0)\n"
        f"    if RANK in {ranks} and len(calls) in {numbers}: {action}\n"
        f"    return original(*args, **options)\n"
        f"{target} = wrapped\n"
    )


def at_steps(steps, action, ranks=(0,)):
    """In the backward pass of these steps. One throw-away pass comes before the first."""
    return on_call("torch.Tensor.backward", [step + 1 for step in steps], action, ranks)


KILL = "os.kill(os.getpid(), signal.SIGKILL)"
POISON = "args = (args[0] * float('nan'),)"


SAVE_GRADIENTS = "torch.save([p.grad.clone() for p in args[0]], {path!r} + str(RANK))"  # as they reach clipping


def processes_of(out):
    found = subprocess.run(["ps", "-eo", "pid=,stat=,args=", "-ww"], capture_output=True, text=True, check=True).stdout
    return [int(line.split()[0]) for line in found.splitlines() if str(out) in line and line.split()[1][0] != "Z"]


def zero_some(path, tensor):
    """Zero the first bytes of this tensor in the file."""
    content, values = path.read_bytes(), tensor.numpy().tobytes()
    assert any(values[:16]) and values in content
    path.write_bytes(content.replace(values, bytes(16) + values[16:], 1))


def made(tmp_path, *flags, **options):
    out = tmp_path / f"made{len(list(tmp_path.glob('made*')))}"
    run("sample.py", "--out", out, "--format", "png", "--steps", 3, *flags, **options)
    return [read_frames(path).astype(int) for path in sorted(out.glob("0*"))]
