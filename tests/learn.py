"""python -m tests.learn [CHECK ...]: does it learn, and does a run outlive kills? Each check takes minutes.

Runs go to runs/learn and are reused while they are there. docs/performance.md records the figures.
"""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import torch
from PIL import Image

from data import figures, shapes
from data.cli.generate import load_frames_to_video, load_text_to_video
from data.formats.media import Resize, probe, read_window
from data.formats.writer import write_clip
from models.forks import import_network
from models.runtime.checkpoint import read_model, read_shards
from tests.footage import matches_figure, read_frames, write_person
from tests.launch import REAL, ROOT, logged, torchrun
from tests.recipes import fork
from tests.soak import soak

RUNS = ROOT / "runs" / "learn"
PUSHT = REAL.with_name("pusht")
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
    return [read_frames(path) for path in sorted(out.glob("made/[0-9]*"))]


def evaluate(name, out, *flags):
    shutil.rmtree(out, ignore_errors=True)  # it may hold the scores of a run that has since been trained anew
    script(name, "--out", out, *flags)
    return json.loads((out / "metrics.json").read_text())


def demo():
    """What `make demo` runs, on two seeds. Each score is the mean over three sampling seeds."""
    scores = []
    for seed in (0, 1):
        out, flags = RUNS / f"demo-{seed}", ["--preset", "pixel", "--steps", 1400, "--decay-steps", 700]
        seconds = script("train_dit.py", *flags, "--seed", seed, "--out", out)
        draws = [shapes.score(generate(out, shapes.CAPTIONS, "--seed", n), shapes.CAPTIONS) for n in (4321, 1, 2)]
        scores.append({key: sum(draw[key] for draw in draws) / 3 for key in draws[0]} | {"seconds": seconds})
    return all(map(is_good_demo, scores)), scores


def is_good_demo(score):
    return score["colour"] >= 31 and score["direction"] >= 30 and score["shape"] >= 26 and score["seconds"] <= 345


def tile_demo():
    """The `demo` presets, which first train an autoencoder that suits the shapes."""
    seconds = script("train_vae.py", "--preset", "demo", "--out", RUNS / "demo-vae")
    score = trained_score("demo", "--preset", "demo", "--vae", RUNS / "demo-vae")
    score["seconds"] += seconds
    return is_good_demo(score), score


def pixel_real():
    """Samples must be nearer to a true window than a still is, and move as that window does."""
    out, data = RUNS / "pixel-real", ["--data", real_folder("real-clips", REAL_CAPTIONS)]
    seconds = script("train_dit.py", "--preset", "pixel", *data, "--size", 64, "--frame-interval", 2, "--out", out)
    metrics = evaluate("eval_dit.py", RUNS / "pixel-real-eval", "--ckpt", out, *data)
    figures = {key: round(metrics[key], 2) for key in ("psnr", "control_psnr", "motion_cosine")}
    is_good = figures["psnr"] >= figures["control_psnr"] + 3.5 and figures["motion_cosine"] >= 0.5
    return is_good and seconds <= 600, figures | {"seconds": seconds}


def condition():
    """The recipe of docs/forking.md: the radius of a sample must follow the number that it is given."""
    base, out = RUNS / "pixel-0", RUNS / "radius"
    script("train_dit.py", "--preset", "pixel", "--out", base)
    mine = fork("A new condition", RUNS)
    os.environ["PYTHONPATH"] = str(ROOT)
    seconds = script(mine, "--init", base, "--steps", 400, "--decay-steps", 200, "--out", out)
    generate = load_text_to_video(out, network=import_network(f"{mine}:RadiusSTDiT"))
    circles, radii = [caption for caption in shapes.CAPTIONS if "circle" in caption], {}
    for radius in (4.0, 5.0, 6.0):
        clips = generate(circles, extra={"radius": torch.full((len(circles),), radius)}).numpy()
        areas = (np.linalg.norm(clips - shapes.BACKGROUND, axis=-1) > 100).sum((2, 3)).mean(1)
        radii[radius] = round(float(np.sqrt(areas / np.pi).mean()), 2)
    return all(abs(seen - given) < 0.5 for given, seen in radii.items()), {"radii": radii, "seconds": seconds}


def tiny():
    score = trained_score("tiny")
    return score["colour"] >= 31 and score["direction"] >= 30 and score["seconds"] <= 345, score


@torch.no_grad()
def solver():
    """On a trained model, 18 steps of Adams-Bashforth must be as near to the exact path as 30 of Euler."""
    script("train_dit.py", "--out", RUNS / "tiny")
    generate = load_text_to_video(RUNS / "tiny")
    exact = generate(shapes.CAPTIONS[::2], steps=500).float()
    errors = {}
    for sampler, steps in [("euler", 30), ("euler", 18), ("unipc", 18), ("adams", 18), ("adams", 12)]:
        clips = generate(shapes.CAPTIONS[::2], steps=steps, sampler=sampler)
        rms_errors = (clips - exact).flatten(1).square().mean(1).sqrt()  # in 8-bit levels
        errors[f"{sampler}-{steps}"] = np.percentile(rms_errors, [25, 50, 75]).round(2).tolist()
    return errors["adams-18"][1] <= errors["euler-30"][1], errors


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


def nearest_errors(made, clips):
    """The mean squared error between each sample's thumbnails and each clip's, at the clip's nearest window.

    A mean over all windows would not do: by it, most true windows of the cockatoo are nearer to other clips.
    """
    length, clips = len(made[0]), [thumbnails(clip) for clip in clips]
    windows = [np.stack([clip[start : start + length] for start in range(len(clip) - length + 1)]) for clip in clips]
    return np.array([[np.square(thumbnails(m) - each).mean((1, 2, 3, 4)).min() for each in windows] for m in made])


def real():
    """Each caption's sample must be nearer to its own clip than to the other four."""
    out, began = RUNS / "real", time.perf_counter()
    data = real_folder("real-clips", REAL_CAPTIONS)
    assert torchrun(2, "train_dit.py", "--preset", "tiny", "--data", data, "--out", out).wait() == 0
    seconds, losses = round(time.perf_counter() - began), logged(out, "val_loss")
    errors = nearest_errors(generate(out, REAL_CAPTIONS.values()), [read_frames(REAL / name) for name in REAL_CAPTIONS])
    right = int((errors.argmin(1) == range(5)).sum())
    figures = {
        "nearest": right,
        "val_loss": (losses[0], losses[-1]),
        "seconds": seconds,
        "mse": errors.round(3).tolist(),
    }
    return right == 5 and losses[-1] < losses[0] and seconds <= 600, figures


def psnr_of(name, *flags):
    return round(evaluate("eval_vae.py", RUNS / name, *flags)["psnr"], 2)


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
    flags = ["--preset", "tiny", "--data", four, "--vae", RUNS / "vae-four", "--steps", 20]
    script("train_dit.py", *flags, "--out", RUNS / "on-vae-four")
    assert generate(RUNS / "on-vae-four", ["a tree"])[0].shape == (8, 32, 32, 3)
    return trained >= pca, {"pca": pca, "trained": trained, "seconds": seconds}


def trained_score(name, *flags):
    seconds = script("train_dit.py", "--out", RUNS / name, *flags)
    return shapes.score(generate(RUNS / name, shapes.CAPTIONS), shapes.CAPTIONS) | {"seconds": seconds}


def t5():
    score = trained_score("t5", "--text-encoder", "google/flan-t5-small", "--cache", RUNS / "t5-cache")
    return score["colour"] >= 31 and score["direction"] >= 30, score


def iddpm():
    score = trained_score("iddpm", "--objective", "iddpm")
    return score["colour"] >= 28, score


def image_to_video():
    """From unseen first frames: the frame is kept, and its object moves as the prompt says without a jump."""
    out, rng = RUNS / "masks", np.random.default_rng(4321)
    script("train_dit.py", "--out", out, "--masks", "image_head=0.5")
    firsts = [shapes.draw_clip(shapes.COLOURS[colour], *rest, (8, 32, 32), rng)[:1] for colour, *rest in shapes.KINDS]
    for index, frame in enumerate(firsts):
        write_clip(out / f"first/{index}.png", frame, 10)
    clips, right = generate(out, shapes.CAPTIONS, "--image", *(out / f"first/{i}.png" for i in range(32))), 0
    for clip, first, (colour, _, direction) in zip(clips, firsts, shapes.KINDS, strict=True):
        seen, places = shapes.classify_clip(clip), [np.argwhere(f.max(-1) > 110).mean(0) for f in (first[0], *clip)]
        moves = np.linalg.norm(np.diff(places, axis=0), axis=1)
        right += (seen["colour"], seen["direction"]) == (colour, direction) and moves[0] < 1 and moves.max() < 4.5
    return right >= 28, {"right": int(right)}


def wan():
    score = trained_score("wan-tiny", "--preset", "wan-tiny")
    return score["colour"] >= 31 and score["direction"] >= 30, score


def wan_lora():
    return lora("wan-tiny")


def lora(preset="tiny"):
    """Adapters teach the model purple, which it has never seen."""
    out, purple, rng = RUNS / f"{preset}-lora", (190, 70, 220), np.random.default_rng(0)
    script("train_dit.py", "--preset", preset, "--out", RUNS / preset)
    colours = shapes.COLOURS | {"purple": purple}
    for index, (colour, shape, direction) in enumerate(shapes.KINDS * 8 * (not (RUNS / "purple").exists())):
        colour = "purple" if index // 32 % 2 else colour
        write_clip(
            RUNS / f"purple/{index}x.gif", shapes.draw_clip(colours[colour], shape, direction, (8, 32, 32), rng), 10
        )
        (RUNS / f"purple/{index}x.txt").write_text(f"a {colour} {shape} moving {direction}")
    flags = ["--init", RUNS / preset, "--lora-rank", 4, "--steps", 600, "--decay-steps", 200, "--sample-every", 0]
    seconds = script("train_dit.py", "--data", RUNS / "purple", "--out", out, *flags)
    prompts = [f"a purple {shape} moving {direction}" for _, shape, direction in shapes.KINDS]
    before, after = (
        sum(shapes.classify_clip(clip, colours)["colour"] == "purple" for clip in generate(folder, prompts))
        for folder in (RUNS / preset, out)
    )
    adapters = sum(entry["weight"].numel() for entry in read_shards(out / "checkpoints/step-600").values())
    share = round(adapters / sum(p.numel() for k, p in read_model(out)["model"].items() if "y_embedding" not in k), 3)
    return after >= 28 and before <= 4 and share < 0.1, {
        "before": before,
        "after": after,
        "share": share,
        "seconds": seconds,
    }


def animated(out, firsts):
    for index, frame in enumerate(firsts):
        write_clip(out / f"first/{index}.png", frame[None], 10)
    return generate(out, [], "--image", *(out / f"first/{index}.png" for index in range(len(firsts))))


def one_object_travels(clip, colour):
    """It keeps its colour, stays in one piece, and goes one way at half the data's speed or more."""
    seen, places = shapes.classify_clip(clip), [np.argwhere(frame.max(-1) > 110) for frame in clip]
    if (
        seen["colour"] != colour
        or not seen["direction"]
        or not all(len(p) and np.ptp(p, axis=0).max() < 16 for p in places)
    ):
        return False
    return bool((np.diff([p.mean(0) for p in places], axis=0) @ shapes.DIRECTIONS[seen["direction"]] > 0).all())


def mar():
    rng, seconds = np.random.default_rng(4321), script("train_mar.py", "--out", RUNS / "mar")
    truth = [shapes.draw_clip(shapes.COLOURS[colour], *rest, (4, 32, 32), rng) for colour, *rest in shapes.KINDS]
    sets = {"right": animated(RUNS / "mar", [clip[0] for clip in truth]), "true": truth}
    sets["repeated"] = [clip[[0] * 4] for clip in truth]
    colours = [colour for colour, *_ in shapes.KINDS]
    score = {name: sum(map(one_object_travels, clips, colours)) for name, clips in sets.items()}
    return score["right"] >= 28 and score["repeated"] == 0 and seconds <= 600, score | {"seconds": seconds}


def mar_real():
    out, clips = RUNS / "mar-real", [read_frames(REAL / name) for name in REAL_CAPTIONS]
    script("train_mar.py", "--data", real_folder("real-clips", REAL_CAPTIONS), "--out", out, "--steps", 1500)
    errors = nearest_errors([clip[1:] for clip in animated(out, [clip[0] for clip in clips])], clips)
    return (right := int((errors.argmin(1) == range(5)).sum())) == 5, {
        "nearest": right,
        "mse": errors.round(3).tolist(),
    }


def world_real():
    """On two seeds, held-out episodes must beat the faded frame, and be worse with other episodes' actions."""
    scores = []
    for seed in (0, 1):
        out, data = RUNS / f"world-{seed}", ["--data", PUSHT / "train", "--size", 32, "--frame-interval", 2]
        seconds = script("train_dit.py", "--preset", "world", *data, "--seed", seed, "--out", out)
        flags = ["--ckpt", out, "--predict", "--data", PUSHT / "val"]
        metrics = evaluate("eval_dit.py", RUNS / f"world-eval-{seed}", *flags)
        swapped = metrics["psnr_above_other_actions"]["12"]
        scores.append(metrics["psnr_above_control"] | {"swapped": swapped, "seconds": seconds})
    return all(s["3"] >= 4 and s["12"] >= 2.5 and s["swapped"] >= 2 and s["seconds"] <= 720 for s in scores), scores


def mar_real_picture():
    script("train_mar.py", "--data", PUSHT / "train", "--out", RUNS / "mar-pusht")
    files = sorted(PUSHT.glob("val/*.mp4"))
    given = np.concatenate([read_window(file, probe(file), [0], (32, 32)) for file in files])
    made = load_frames_to_video(RUNS / "mar-pusht")(files)[:, 0].numpy()
    psnr = -10 * np.log10(np.square(made / 255 - given / 255).mean())
    return psnr >= 35, {"psnr": round(psnr, 1)}


def pose():
    """Unseen figures in unseen poses; and, as a control, each drawn from another figure's photo."""
    out, seconds = RUNS / "pose", script("train_pose.py", "--out", RUNS / "pose")
    people = [figures.random_figure(np.random.default_rng([4321, index])) for index in range(32)]
    for index, (colours, poses) in enumerate(people):
        for name, joints in zip(("source", "target"), poses, strict=True):
            write_person(out / f"{name}/{index}.png", colours, joints, (32, 32))
    photos, targets = ([out / pattern.format(i) for i in range(32)] for pattern in ("source/{}.png", "target/{}.json"))
    sets = {
        "copied": [read_frames(photo) for photo in photos],
        "another's": generate(out, [], "--image", *photos[1:], photos[0], "--pose", *targets),
        "right": generate(out, [], "--image", *photos, "--pose", *targets),
    }
    score = {
        name: sum(
            matches_figure(frames[0], colours, poses[1]) for frames, (colours, poses) in zip(made, people, strict=True)
        )
        for name, made in sets.items()
    }
    return score["right"] >= 26 and max(score["copied"], score["another's"]) < 8 and seconds <= 600, score | {
        "seconds": seconds
    }


TEXT_TO_VIDEO = (demo, pixel_real, condition, tiny, solver, real, t5, image_to_video, iddpm, lora, tile_demo)
PREDICTION = (world_real, mar, mar_real, mar_real_picture)
CHECKS = {check.__name__: check for check in (*TEXT_TO_VIDEO, wan, wan_lora, *PREDICTION, pose, vae, vae_real, soak)}

if __name__ == "__main__":
    failed = False
    for name in sys.argv[1:] or CHECKS:
        if "real" in name and not REAL.exists():
            print(f"{name}: skipped, for the real clips are not part of the repository")
            continue
        passed, results = CHECKS[name]()
        failed |= not passed
        print(f"{name}: {'passed' if passed else 'FAILED'} {results}", flush=True)
    sys.exit(failed)
