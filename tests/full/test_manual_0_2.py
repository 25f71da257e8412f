"""The commands and programs of release 0.2's manual still run, at toy size.

tests/stored/manual-0.2 holds them. Commands that differ only in a name are there once, and the manual's tables
of the originals' flags are written out as commands. Change those files only for a break that the changelog lists.
"""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.launch import logged, run
from tests.stored import STORED, frozen, inside, unpack

MANUAL = STORED / "manual-0.2"
SECTIONS = dict(re.findall(r"# (.*)\n((?:.+\n)+)", (MANUAL / "commands.txt").read_text()))
SMALLER = {"xl": "tiny", "base": "tiny", "npu": "tiny", "480p": "144p", "4s": "2"}
SMALLER |= {"8": "4", "64": "16", "256": "64", "20000": "3"}
TRAIN = {"--steps": 2, "--workers": 0, "--sample-every": 0, "--val-every": 0}
SHORT = {  # for the flags that a command leaves out
    "train_dit.py": TRAIN | {"--size": 16, "--frames": 5, "--batch-size": 2},
    "train_mar.py": TRAIN | {"--size": 16, "--frames": 2, "--batch-size": 2},
    "train_pose.py": TRAIN | {"--size": 16, "--batch-size": 2},
    "train_vae.py": TRAIN | {"--size": 16, "--frames": 2, "--batch-size": 2},
    "eval_vae.py": {"--size": 16, "--frames": 2},
    "eval_dit.py": {"--max-files": 2, "--windows": 2},
    "bench_buckets.py": {"--batch-size-end": 3, "--active-steps": 1},
    "sample.py": {"--steps": 2},
}
SHAPE_FLAGS = {"--size", "--frames", "--batch-size"}
GIVES_THE_SHAPE = {"--buckets", "--resume", "--flags-from", "--height", "stage3.py"}
CONFIGS = {
    "buckets.json": '{"16x16": {"1": [1.0, 2], "2": [1.0, 2]}}',
    "stage3.py": 'bucket_config = {"16x16": {2: (1.0, 2)}}\nlr = 1e-4',
    "inference.py": 'model = dict(type="STDiT3-XL/2", from_pretrained="hpcai-tech/OpenSora-STDiT-v3")\nfps = 24',
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("0.2", tmp_path_factory.mktemp("stored"))


@pytest.fixture
def desk(stored, tmp_path):
    """The files that the manual speaks of. Tiny models stand in for the released weights."""
    folders = {
        "my_clips": "few",
        "made": "few",
        "my_people/0": "people/0",
        "my_people/1": "people/1",
        "kl": "kl",
        "runs/trained": "runs/pixel",
        "hpcai-tech/OpenSora-STDiT-v3": "runs/two-ranks",
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": "wan",
    }
    for name, source in folders.items():
        shutil.copytree(stored / source, tmp_path / name)
    for name in ("photo.jpg", "garment.jpg", "person.jpg", "person.json", "waving.json", "sitting.json"):
        shutil.copy(stored / f"people/0/0.{name.partition('.')[2]}", tmp_path / name)
    for name in ("mix.yaml", "my_data.py"):
        shutil.copy(MANUAL / name, tmp_path)
    for name, text in CONFIGS.items():
        (tmp_path / name).write_text(text)
    rows = [f"my_clips/clip{index}x.gif,a card,Ada\n" for index in range(4)]
    (tmp_path / "clips.csv").write_text("path,text,Author\n" + "".join(rows))
    Image.linear_gradient("L").save(tmp_path / "top.png")
    return tmp_path


def at_toy_size(script, flags):
    given = set(flags) | (SHAPE_FLAGS if GIVES_THE_SHAPE & set(flags) else set())
    added = [word for flag, value in SHORT[script].items() if flag not in given for word in (flag, value)]
    return [SMALLER.get(word, word) for word in flags] + added


def value_of(flag, flags):
    return flags[flags.index(flag) + 1]


def follow(section, desk):
    """Run a section's commands, and look for what each should write."""
    for index, line in enumerate(SECTIONS[section].splitlines()):
        launcher, script, *flags = shlex.split(line)
        options = {"ranks": 2 if launcher == "torchrun" else 1, "before": inside(desk)}
        if script == "-m":
            module, *flags = flags
            run(module.replace(".", "/") + ".py", *flags, **options)
            continue
        if "--masks" in flags:  # --loop needs whole pairs of frames of the pixel preset
            flags += ["--frames", "4"]
        flags = at_toy_size(script, flags)
        if script.startswith(("sample", "eval")):
            flags += ["--out", f"results/{index}"]
        run(script, *flags, **options)

        if script == "sample.py":
            assert list(desk.glob(f"results/{index}/0000*")), line
        elif script.startswith("eval"):
            assert (desk / f"results/{index}/metrics.json").exists(), line
        elif script == "bench_buckets.py":
            assert "16x16" in (desk / value_of("-o", flags)).read_text(), line
        elif "--dry-run" not in flags:
            [name] = re.findall(r"--(?:out runs/|resume runs/|name )(\S+)", line)
            out = desk / "runs" / name
            assert logged(out, "step")[-1] == int(value_of("--steps", flags)), line
            assert (out / "model.pt").exists() and (out / "report.html").exists(), line


def test_the_readme_and_the_python_programs(desk, monkeypatch):
    follow("readme", desk)
    monkeypatch.chdir(desk)
    shapes = []
    for program in re.findall("(?s)```python\n(.*?)```", (MANUAL / "python.txt").read_text()):
        names = {}
        exec(program, names)
        shapes.append(names["video"].shape)
    assert shapes == [(2, 4, 16, 16, 3), (1, 2, 16, 16, 3), (1, 1, 16, 16, 3), (1, 3, 4, 32, 32)]


def test_data_runs_and_the_report(desk):
    follow("data and runs", desk)
    assert all(name in (desk / "runs.html").read_text() for name in ("mine", "wide", "deep"))


def test_wan_and_export(desk):
    from safetensors.torch import load_file

    follow("wan", desk)
    assert load_file(desk / "mine.safetensors")["blocks.0.self_attn.q.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("section", ["sampling", "clusters", "originals"])
def test_commands(section, desk):
    follow(section, desk)


def test_python_takes_adapters_and_every_field_of_sampling(stored):
    from data.cli.generate import load_text_to_video

    lora = {str(stored / "runs/adapter/lora.safetensors"): 4.0}
    generate = load_text_to_video(stored / "runs/dit", device="cpu", precision="fp32", lora=lora)
    frames = [np.asarray(Image.open(path)) for path in sorted(stored.glob("expected/adapter/*/*.png"))]
    np.testing.assert_allclose(generate(["card number 1"], steps=3)[0].float(), np.stack(frames), atol=1)

    fields = dict(size=(8, 16), frames=4, fps=8.0, steps=2, guidance=2.0, negative_prompt="a dog", aes=6.5, flow=1.0)
    fields |= dict(camera_motion="pan left", clean=True, loop=2, condition_frame_length=1, align=1, loop_syntax=False)
    assert generate(["a cat"], seed=1, sampler="adams", shift=2.0, **fields).shape == (1, 7, 8, 16, 3)


@pytest.mark.parametrize("script", frozen("flags-0.2"))
def test_every_flag_is_still_in_the_help(script):
    today = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", run(script, "--help")))
    assert set(frozen("flags-0.2")[script].split()) <= today


@pytest.mark.parametrize("command", frozen("settings-0.2"))
def test_every_key_of_set_is_accepted(command, stored, tmp_path):
    settings = frozen("settings-0.2")[command]
    run(*command.split(), "--dry-run", "--out", tmp_path, "--set", *settings, before=inside(stored))
