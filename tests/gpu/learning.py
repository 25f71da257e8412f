"""The three tasks learn their built-in sets with the tiny presets, to the pass marks of tests/learn.py.

At toy size they train for two steps, and their scores are reported but not judged.
"""

import numpy as np

from data import figures, shapes
from data.formats.writer import write_clip
from tests.footage import matches_figure, read_frames, write_person
from tests.gpu.context import record
from tests.launch import logged
from tests.learn import one_object_travels

SEED = 4321  # training does not use it


def train_and_sample(context, script, *sample_flags):
    """The 32 samples that `sample_flags` ask for."""
    run = context.folder / "run"
    made = context.folder / "made"
    steps = ["--steps", 2] if context.toy else []
    quiet = ["--val-every", 0, "--sample-every", 0, "--save-every", 0]
    context.run(script, "--out", run, "--workers", 1, *quiet, *steps)
    record(loss=logged(run)[-1])
    context.run("sample.py", "--ckpt", run, "--out", made, "--seed", SEED, "--batch-size", 32, *steps, *sample_flags)
    return [read_frames(path) for path in sorted(made.glob("[0-9]*"))]


def dit(context):
    clips = train_and_sample(context, "train_dit.py", "--prompt", *shapes.CAPTIONS)
    score = shapes.score(clips, shapes.CAPTIONS)
    record(colour=score["colour"], direction=score["direction"])
    assert context.toy or (score["colour"] >= 31 and score["direction"] >= 30), "it needs 31 colours and 30 directions"


def mar(context):
    """From unseen first frames, one object keeps its colour and moves one way."""
    rng = np.random.default_rng(SEED)
    images = [context.folder / f"first/{index}.png" for index in range(len(shapes.KINDS))]
    for path, (colour, shape, direction) in zip(images, shapes.KINDS, strict=True):
        write_clip(path, shapes.draw_clip(shapes.COLOURS[colour], shape, direction, (4, 32, 32), rng)[:1], 10)
    iterations = ["--iterations", 2] if context.toy else []
    clips = train_and_sample(context, "train_mar.py", *iterations, "--image", *images)
    right = sum(one_object_travels(clip, colour) for clip, (colour, *_) in zip(clips, shapes.KINDS, strict=True))
    record(right=right)
    assert context.toy or right >= 28, "it needs 28 of 32"


def pose(context):
    """Unseen figures, in unseen poses."""
    people = [figures.random_figure(np.random.default_rng([SEED, index])) for index in range(32)]
    photos = [context.folder / f"source/{index}.png" for index in range(32)]
    targets = [context.folder / f"target/{index}.json" for index in range(32)]
    for (colours, poses), photo, target in zip(people, photos, targets, strict=True):
        write_person(photo, colours, poses[0], (32, 32))
        write_person(target.with_suffix(".png"), colours, poses[1], (32, 32))
    images = train_and_sample(context, "train_pose.py", "--image", *photos, "--pose", *targets)
    right = sum(
        bool(matches_figure(frames[0], colours, poses[1]))
        for frames, (colours, poses) in zip(images, people, strict=True)
    )
    record(right=right)
    assert context.toy or right >= 26, "it needs 26 of 32"
