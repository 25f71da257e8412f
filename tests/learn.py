"""python -m tests.learn [CHECK ...]: does it learn, and does a run outlive kills? Each check takes minutes.

Runs go to runs/learn and are reused while they are there. docs/performance.md records the figures.
"""

import json
import random
import shutil
import subprocess
import sys
import time

import numpy as np
from PIL import Image

from data import shapes
from data.media import Resize, read_frames
from tests.footage import gif_folder
from tests.launch import REAL, ROOT, Job, logged, run, torchrun
from tests.test_contract import TRAINERS, Trainer, assert_same_run

RUNS = ROOT / "runs" / "learn"
REAL_CAPTIONS = {
    "bigbuckbunny.mp4": "a big cartoon rabbit stretches on a grassy hill",
    "cockatoo.mp4": "a white cockatoo looks into the camera",
    "newtonscradle.gif": "a newton's cradle swings on a book",
    "realshort.mp4": "a potted plant stands at a window",
    "tree.avi": "a green tree seen through glass",
}


def script(name, *flags):
    """Runs a script as a user would, on all cores. Returns the seconds that it took."""
    began = time.perf_counter()
    subprocess.run([sys.executable, name, *map(str, flags)], cwd=ROOT, check=True)
    return round(time.perf_counter() - began)


def generate(out, prompts, *flags):
    shutil.rmtree(out / "made", ignore_errors=True)
    asked = [part for prompt in prompts for part in ("--prompt", prompt)]
    script("sample.py", "--ckpt", out, "--out", out / "made", "--seed", 4321, "--batch-size", 8, *asked, *flags)
    return [read_frames(path) for path in sorted((out / "made").iterdir())]


def demo():
    seconds = script("train_dit.py", "--out", RUNS / "demo")
    score = shapes.score(generate(RUNS / "demo", shapes.CAPTIONS), shapes.CAPTIONS)
    return score["colour"] >= 31 and score["direction"] >= 30 and seconds <= 345, score | {"seconds": seconds}


def real_folder(name, names):
    folder = RUNS / name
    folder.mkdir(parents=True, exist_ok=True)
    for file in names:
        if not (folder / file).exists():
            (folder / file).symlink_to(REAL / file)
        (folder / file).with_suffix(".txt").write_text(REAL_CAPTIONS[file])
    return folder


def thumbnails(frames):
    return np.stack([Resize()(Image.fromarray(frame), (8, 8), False) for frame in frames]) / 255


def real():
    """Each caption's sample must be nearer to its own clip than to the other four."""
    out, began = RUNS / "real", time.perf_counter()
    assert torchrun(2, "train_dit.py", "--data", real_folder("real-clips", REAL_CAPTIONS), "--out", out).wait() == 0
    seconds, losses = round(time.perf_counter() - began), logged(out, "val_loss")
    clips = [thumbnails(read_frames(REAL / name)) for name in REAL_CAPTIONS]
    made = [thumbnails(clip) for clip in generate(out, REAL_CAPTIONS.values())]
    errors = np.array([[np.square(sample[:, None] - clip).mean() for clip in clips] for sample in made])
    right = int((errors.argmin(1) == range(5)).sum())
    figures = {
        "nearest": right,
        "val_loss": (losses[0], losses[-1]),
        "seconds": seconds,
        "mse": errors.round(3).tolist(),
    }
    return right == 5 and losses[-1] < losses[0] and seconds <= 600, figures


def soak():
    """30 SIGKILLs at random moments, to one rank or to both, in a run that saves at every other step."""
    rng, folder = random.Random(0), RUNS / "soak"
    shutil.rmtree(folder, ignore_errors=True)
    clips, cut_saves = gif_folder(folder / "clips", clips=9, stills=4), 0
    for name in TRAINERS:
        trainer, out = Trainer(name, clips), folder / name / "killed"
        flags = [*trainer.hard_flags(folder), "--steps", 150, "--save-every", 2]
        for _ in range(30):
            job = Job(*trainer.command(out, *flags), ranks=2)
            while "training" not in job.output and rng.random() > 0.002:  # now and then during the start-up
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.6))
            assert all(rank.is_alive() for rank in job.ranks), job.output
            rng.choice([job, *job.ranks]).kill()
            job.wait()
            cut_saves += (out / "checkpoints" / "partial").exists()
        for target in (out, out.with_name("whole")):
            run(*trainer.command(target, *flags), ranks=2)
        assert_same_run(out, out.with_name("whole"))
    return True, {"kills": 30 * len(TRAINERS), "in_a_save": cut_saves}


def psnr_of(name, *flags):
    script("eval_vae.py", "--out", RUNS / name, *flags)
    return round(json.loads((RUNS / name / "metrics.json").read_text())["psnr"], 2)


def vae():
    seconds = script("train_vae.py", "--out", RUNS / "vae")
    pca, trained = psnr_of("vae-pca"), psnr_of("vae-trained", "--vae", RUNS / "vae")
    return trained >= pca + 6 and seconds <= 180, {"pca": pca, "trained": trained, "seconds": seconds}


def vae_real():
    """Trained on four clips and scored on the fifth. One step at a rate of zero leaves the PCA fit."""
    four = real_folder("four-clips", [name for name in REAL_CAPTIONS if name != "realshort.mp4"])
    script("train_vae.py", "--data", four, "--out", RUNS / "vae-four-pca", "--steps", 1, "--lr", 0, "--no-augment")
    seconds = script("train_vae.py", "--data", four, "--out", RUNS / "vae-four")
    fifth = ["--data", REAL / "realshort.mp4", "--frames", 32]
    pca, trained = (psnr_of(f"{name}-fifth", "--vae", RUNS / name, *fifth) for name in ("vae-four-pca", "vae-four"))
    script("train_dit.py", "--data", four, "--vae", RUNS / "vae-four", "--out", RUNS / "on-vae-four", "--steps", 20)
    assert generate(RUNS / "on-vae-four", ["a tree"])[0].shape == (8, 32, 32, 3)
    return trained >= pca, {"pca": pca, "trained": trained, "seconds": seconds}


CHECKS = {check.__name__: check for check in (demo, real, soak, vae, vae_real)}

if __name__ == "__main__":
    failed = False
    for name in sys.argv[1:] or CHECKS:
        if "real" in name and not REAL.exists():
            print(f"{name}: skipped, for the real clips are not part of the repository")
            continue
        passed, figures = CHECKS[name]()
        failed |= not passed
        print(f"{name}: {'passed' if passed else 'FAILED'} {figures}", flush=True)
    sys.exit(failed)
