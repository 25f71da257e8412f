"""Short runs of every script, with the tiny presets."""

import math
from typing import NamedTuple

import torch

from models.runtime.checkpoint import list_checkpoints, read_shards
from tests.gpu.context import record
from tests.launch import INPUTS, logged
from tests.reference import error

PHOTO = INPUTS / "media/cmyk.jpg"
STEPS = 8


class Trainer(NamedTuple):
    script: str
    flags: list  # for a short run
    use: list  # a script and its flags, which the run's folder follows
    buckets: dict | None = None


# Each trainer gets a train- and a compile- check, and takes part in `syncs`.
TRAINERS = {
    "dit": Trainer(
        "train_dit.py",
        flags=["--masks", "image_head=0.5"],
        use=["sample.py", "--prompt", "a red square moving left", "--steps", 4, "--ckpt"],
        buckets={"48x48": {"3": [1, 2], "7": [0.5, 2]}},  # 36 tokens a frame, enough for fused attention
    ),
    "wan": Trainer(
        "train_dit.py",
        flags=["--preset", "wan-tiny", "--size", 64, "--batch-size", 2],
        use=["sample.py", "--prompt", "a red square moving left", "--steps", 4, "--ckpt"],
    ),
    "world": Trainer(
        "train_dit.py",
        flags=["--preset", "world", "--batch-size", 2],
        use=["eval_dit.py", "--predict", "--max-files", 2, "--horizon", 3, "--ckpt"],
    ),
    "mar": Trainer(
        "train_mar.py",
        flags=["--batch-size", 2, "--iterations", 2],
        use=["sample.py", "--image", PHOTO, "--steps", 4, "--ckpt"],
    ),
    "pose": Trainer(
        "train_pose.py",
        flags=["--size", 16, "--batch-size", 2],
        use=["sample.py", "--image", PHOTO, "--pose", INPUTS / "pose.txt", "--steps", 2, "--ckpt"],
    ),
    "vae": Trainer("train_vae.py", flags=["--frames", 2, "--batch-size", 2], use=["eval_vae.py", "--vae"]),
}
# Stills need graphs of their own, and one process could not compile them all in time.
STILLS = TRAINERS["dit"]._replace(buckets={"48x48": {"1": [1, 3]}})
SHARDED = TRAINERS["dit"]._replace(flags=["--shard", "--grad-checkpoint"])


def short_run(context, trainer, name, *flags, **options):
    """Train into the folder `name`, without validation or previews unless `flags` ask for them."""
    common = ["--out", context.folder / name, "--steps", STEPS, "--log-every", 1, "--val-every", 0, "--sample-every", 0]
    if trainer.buckets:
        common += ["--buckets", context.write_json("buckets.json", trainer.buckets)]
    return context.run(trainer.script, *common, *trainer.flags, *flags, **options)


def logged_error(context, name, other, key):
    """The relative error between two runs' curves."""
    return error(*(torch.tensor(logged(context.folder / each, key)) for each in (name, other)))


def train(context, trainer):
    """Train with a loader worker, accumulation, validation and a preview, and then use the weights."""
    flags = ["--workers", 1, "--grad-accum", 2, "--val-every", STEPS, "--sample-every", 0 if context.toy else STEPS]
    watched = short_run(context, trainer, "run", *flags)
    run = context.folder / "run"
    [val_loss] = logged(run, "val_loss")
    record(backend=watched["backend"], loss=logged(run)[-1], val_loss=val_loss)
    assert watched["backend"] == ("gloo" if context.toy else "nccl"), "the wrong backend"
    assert val_loss is not None and math.isfinite(val_loss), "the validation loss is not finite"
    context.run(*trainer.use, run, "--out", context.folder / "used")


def compiled(context, trainer):
    """With --compile --grad-checkpoint, the blocks are compiled and the numbers stay near those of a plain run."""
    graphs = short_run(context, trainer, "compiled", "--compile", "--grad-checkpoint")["graphs"]
    record(graphs=graphs)
    short_run(context, trainer, "eager")
    loss_error = logged_error(context, "compiled", "eager", "loss")
    grad_norm_error = logged_error(context, "compiled", "eager", "grad_norm")
    record(loss_error=loss_error, grad_norm_error=grad_norm_error)
    assert graphs > 0, "nothing was compiled"
    assert loss_error < 0.02 and grad_norm_error < 0.1, "the compiled run differs from the eager one"


def resume(context):
    """A GPU's sums have no fixed order, so the runs need only be close. A lost optimiser state is far off."""
    trainer = TRAINERS["dit"]
    short_run(context, trainer, "resumed", stop_at=3)
    [stopped_at] = list_checkpoints(context.folder / "resumed")
    record(stopped_at=stopped_at)
    assert stopped_at < STEPS, "SIGTERM did not stop the run"
    short_run(context, trainer, "resumed")
    assert f"resuming from step {stopped_at}" in context.log, "the run began anew"
    short_run(context, trainer, "whole")

    errors = {"loss": logged_error(context, "resumed", "whole", "loss")}
    runs = [read_shards(list_checkpoints(context.folder / name)[STEPS]) for name in ("resumed", "whole")]
    for part in ("weight", "ema", "exp_avg", "exp_avg_sq"):
        errors[part] = error(*(torch.cat([run[name][part].flatten() for name in sorted(run)]) for run in runs))
    record(**{f"{name}_error": value for name, value in errors.items()})
    assert all(value < 0.05 for value in errors.values()), "the resumed run differs from the whole one"


def syncs(context):
    """Each trainer waits for the device once in a step. The log names the lines that wait."""
    counts = {}
    for name, trainer in TRAINERS.items():
        places = short_run(context, trainer, name, "--log-every", 0, count_syncs=True)["syncs"]
        counts[name] = max(map(len, places[2:STEPS]))  # the first steps also set things up
        record(**counts)
    assert set(counts.values()) == {1}, "a step must have exactly one sync"


def search(context):
    """The bucket search runs out of memory, and then goes on to time a batch that fits."""
    # A CPU would take long to fill its memory, but it refuses a terabyte at once.
    large = {"16384x16384": {"1024": [1, [1, 2]]}} if context.toy else {"256x256": {"16": [1, [1, 256]]}}
    flags = [] if context.toy else ["--preset", "small", "--memory-margin", 0.9]  # other checks use the rest
    context.search(large | {"16x16": {"2": [1, [1, 3]]}}, "--warmup-steps", 0, "--active-steps", 1, *flags)
    fits = ["seconds" in trial for trial in context.trials()]
    record(trials=len(fits), out_of_memory=fits.count(False))
    assert not all(fits), "no trial ran out of memory"
    assert fits[-1], "the small bucket did not fit after the large one"
