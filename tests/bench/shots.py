"""data.cli.split on recordings that are assembled from the real clips."""

import random
import time

import numpy as np

from data.cli.split import Args, split
from tests.bench.measure import in_a_new_process, memory_mb
from tests.launch import REAL, lines
from tests.recordings import compare, faded, framed, pan, real, record

NAMES = ("bigbuckbunny.mp4", "cockatoo.mp4", "realshort.mp4", "newtonscradle.gif", "tree.avi")
SKIPPED = {"skipped": "the real clips are not part of the repository"}


def random_recording(path, clips, rng):
    """Eight shots, no two in a row from one clip. Returns the picture's box, and what `compare` expects."""
    height, width = size = rng.choice([(360, 640), (240, 320), (480, 270)])
    bar = rng.randrange(12, 50)
    whole = (0, width, 0, height)
    box = rng.choice([whole, (0, width, bar, height - bar), (bar, width - bar, 0, height), (0, width, bar, height)])
    shots, fades, name = [], [], None
    for _ in range(8):
        name = rng.choice([other for other in NAMES if other != name])
        length = rng.randint(30, min(70, len(clips[name])))
        first = rng.randint(0, len(clips[name]) - length)
        frames = clips[name][first : first + length]
        frames = pan(frames[0], length, rng.randint(10, 50), 480) if rng.random() < 0.15 else frames
        gain = rng.choice([1, 1, 1, 0.4])
        fades.append((rng.choice([0, 0, 0, 8]), 0))
        shots.append(framed([(frame * gain).astype(np.uint8) for frame in frames], size, box))
    for index, (fade, _) in enumerate(fades):  # through one black frame, with which the shot begins
        if fade and index:
            shots[index - 1] = faded(shots[index - 1], fade_out=fade)
            fades[index - 1] = (fades[index - 1][0], fade)
        shots[index] = [np.zeros_like(shots[index][0])] * bool(fade) + faded(shots[index], fade)
    cuts = record(path, shots, crf=rng.choice([18, 23, 30]))
    return whole, [(cut, box, fade) for cut, fade in zip(cuts, fades, strict=True)]


def accuracy(folder, seed=7):
    """The detector's constants were chosen on other recordings of the same clips."""
    if not REAL.exists():
        return SKIPPED
    clips, rng = {name: real(name) for name in NAMES}, random.Random(seed)
    figures = {"shots": 0, "written": 0, "found": 0, "border_error": 0}
    for number in range(12):
        whole, expected = random_recording(folder / f"{number}.mp4", clips, rng)
        split(folder / f"{number}.mp4", Args(out=folder / "clips.jsonl", min_seconds=0.4))
        found = [(row["cut"], row["crop"] or whole) for row in lines(folder / "clips.jsonl")]
        matched, error = compare(found, expected)
        if matched < len(expected) or len(found) > matched or error > 4:
            print(found, expected, sep="\n")
        figures["shots"] += len(expected)
        figures["written"] += len(found)
        figures["found"] += matched
        figures["border_error"] = max(figures["border_error"], error)
    return figures


def timed_split(path):
    began = time.perf_counter()
    split(path, Args(out=path.with_suffix(".jsonl")))
    return time.perf_counter() - began, memory_mb("VmHWM")


def growth(folder):
    """One recording of 360p, and one ten times as long."""
    if not REAL.exists():
        return SKIPPED
    shots = [framed(real(name), (360, 640)) for name in NAMES]
    for laps in (1, 10):
        [*_, (_, frames)] = record(folder / f"{laps}.mp4", shots * laps)
    (short, short_mb), (long, long_mb) = (in_a_new_process(timed_split, folder / f"{laps}.mp4") for laps in (1, 10))
    return {"frames_per_second": frames / long, "time_ratio": long / short, "memory_ratio": long_mb / short_mb}
