"""Where settings come from, and which launches continue a run. The parser is called in this process."""

import contextlib
import json
import random
import re
import shutil
import sys

import pytest

from data.cli import originals
from data.cli.launch import read_launch
from models.dit_config import DiTConfig, Sampling
from models.presets.dit import PRESETS, choose_preset
from models.runtime.checkpoint import read_model
from models.runtime.config import plain
from models.runtime.console import InputError
from tests.launch import run
from tests.runs import QUIET
from tests.stored import inside
from train_dit import Args


def merged(*words, script="train_dit.py", start=None):
    """The flags and the model's config of a command line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *map(str, words)])
        launch = read_launch(Args, "", PRESETS, originals.open_sora_training)
    preset = choose_preset(launch.args().preset, start, uses_lora=False)
    args = launch.args(preset["flags"])
    return args, DiTConfig.merged(preset["config"], start, args.config_layer(), args.set)


def refusal(*words, **options):
    with pytest.raises(InputError) as caught:
        merged(*words, **options)
    return str(caught.value)


@pytest.fixture(scope="module")
def stored(tmp_path_factory, clips):
    """A project with a run on `cats`, in the default folder."""
    project = tmp_path_factory.mktemp("project")
    for name in ("cats", "dogs"):
        shutil.copytree(clips, project / name)
    (project / "buckets.json").write_text('{"16x16": {"2": [1, 2]}}')
    flags = ["--data", "cats", "--buckets", "buckets.json", "--lr", 0.01, "--set", "model.depth=1", "adam.eps=1e-6"]
    run("train_dit.py", *flags, *QUIET[:6], "--steps", 1, "--grad-checkpoint", before=inside(project))
    return project


@pytest.fixture(autouse=True)
def project(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "project"))
    shutil.move(stored, tmp_path / "aside")  # the project has moved
    yield tmp_path / "project"
    shutil.move(tmp_path / "aside", stored)


NEW = ("--out", "new")


def test_each_layer_outranks_those_before_it(project):
    assert (merged(*NEW)[0].log_every, merged(*NEW)[0].lr, merged(*NEW, "--lr", 0.5)[0].lr) == (10, 2e-3, 0.5)
    (project / "config.py").write_text("lr = 0.25")
    assert [merged("config.py", *NEW, *flags)[0].lr for flags in ([], ["--lr", 0.5])] == [0.25, 0.5]
    args, config = merged("--set", "rflow.shift=2")
    assert (args.lr, args.adam.eps, args.adam.betas, args.grad_checkpoint) == (0.01, 1e-6, (0.9, 0.99), True)
    assert (config.model.depth, config.rflow.shift) == (1, 2)
    args, _ = merged("--lr", 0.5, "--no-grad-checkpoint", "--buckets", "none")
    assert (args.lr, args.grad_checkpoint, args.buckets) == (0.5, False, None)


def test_the_same_command_and_resume_give_the_same_flags():
    same_command = plain(merged("--data", "cats", "--buckets", "buckets.json", "--steps", 9)[0])
    assert plain(merged("--resume", "runs/dit", "--steps", 9)[0]) == same_command | {"resume": "runs/dit"}


def test_what_the_machine_decided_is_decided_again(project, monkeypatch):
    state = json.loads((project / "runs/dit/checkpoints/step-1/state.json").read_text())
    assert state["machine"]["precision"] in ("fp32", "bf16")
    args, _ = merged("--resume", "runs/dit")
    assert (args.device, args.precision) == (None, None)
    for typed, cores, expected in [([], 2, 2), ([], 64, 8), (["--workers", 6], 2, 6)]:
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
        assert merged(*NEW, "--preset", "xl", *typed)[0].workers == expected


def test_a_typed_flag_wins_over_the_saved_one_that_it_replaces():
    args, _ = merged("--flags-from", "runs/dit", *NEW, "--size", 24)
    assert (args.size, args.buckets, args.data.name, args.lr) == ((24, 24), None, "cats", 0.01)
    assert [merged(*NEW, "--preset", "wan", *flags)[0].fps for flags in ([], ["--frame-interval", 1])] == [16, None]
    args, _ = merged("--flags-from", "runs/dit", *NEW, "--preset", "pixel")
    assert (args.lr, args.muon, args.batch_size) == (0.01, 5, 16)


def test_a_chosen_length_has_no_decay_so_that_it_can_be_extended():
    lengths = [], ["--steps", 50], ["--epochs", 2], ["--steps", 50, "--decay-steps", 7]
    assert [merged(*NEW, *flags)[0].decay_steps for flags in lengths] == [1200, 0, 0, 7]


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--data", "dogs"], "--resume runs/dit --data dogs"),
        (["--data", "none"], "--data was cats"),
        (["--mix", "mix.json"], "--mix was none"),
        (["--init", "someone/model", "--data", "cats"], "--init was none"),
        (["--resume", "runs/dit", "--lora", "absent.safetensors"], "--lora was none"),
        (["--flags-from", "runs/other"], "--flags-from was none"),
    ],
)
def test_another_job_is_refused(words, cause):
    message = refusal(*words)
    assert cause in message and "--out of its own" in message


def test_another_script_is_another_job():
    assert "a run of train_dit.py" in refusal("--resume", "runs/dit", script="mine.py")
    assert merged("--flags-from", "runs/dit", *NEW, script="mine.py")[0].lr == 0.01


def test_the_same_job_from_anywhere(project, monkeypatch):
    assert merged("--resume", "runs/dit", "--data", "dogs")[0].data.name == "dogs"
    monkeypatch.chdir(project / "dogs")
    assert merged("--out", "../runs/dit", "--data", project / "cats")[0].lr == 0.01
    assert merged("--resume", "../runs/dit")[0].data == project / "cats"
    shutil.copytree(project / "cats", "cats")
    assert "another job" in refusal("--out", "../runs/dit", "--data", "cats")
    shutil.rmtree("cats"), shutil.rmtree(project / "cats")
    assert "--data cats, not found" in refusal("--resume", "../runs/dit")


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--size 0", "--size: '0' is not N or HxW"),
        ("--steps 0", "--steps: '0' is not a whole number of 1 or more"),
        ("--steps 5 --epochs 2", "either --steps or --epochs"),
        ("--data cats --mix m.json", "--mix names its own data"),
        ("--stepz 1", "--stepz"),
        ("--workers 1000000000", "from 0 to 256"),
        ("--lr nan", "--lr"),
        ("--encoding zlib", "text encoding"),
        ("--masks head=1", "--masks"),
        ("--resume absent", "--resume"),
        ("--flags-from absent", "--flags-from absent"),
        ("--set model.hiden_size=96", "model.hiden_size: no such setting. The nearest is model.hidden_size"),
        ("--set model.depth=2.5", "whole number"),
        ("--set model.depth=True", "whole number"),
        ("--set model.depth=0", "from 1 to 1,000"),
        ("--set model.depth=1000000", "from 1 to 1,000"),
        ("--set model.depth", "KEY=VALUE"),
        ("--set model=3", "no such setting"),
        ("--set adam=3", "a section"),
        ("--set model.depth=__import__('os').getpid()", "whole number"),
        ("--set model.patch_size=2,2", "3 values"),
        ("--set model.hidden_size=100", "multiple"),
        ("--set model.qk_norm=yes", "True or False"),
        ("--set rflow.sample_method=logitnormal", "logit-normal or uniform"),
        ("--set rflow.shift=-1", "rflow.shift"),
        ("--set rflow.shift=1e999", "a number"),
        ("--set adam.betas=0.9,1", "below 1"),
        ("--set adam.beta=0.9", "nearest is betas"),
        ("--set iddpm.clip=2", "--objective decides"),
        ("--set model.in_channels=4", "--vae decides"),
        ("--set lr=1", "--lr decides"),
        ("--set model.patch_size=2,1,1 --masks image_head=0.5", "model.patch_size of one frame"),
        ("--preset wan --objective iddpm", "rectified flow"),
    ],
)
def test_a_wrong_value_is_refused(words, cause):
    assert cause in refusal(*NEW, *words.split())


def test_stored_weights_fix_the_network_and_nothing_else(project):
    start = read_model(project / "runs/dit")
    assert "which have 4" in refusal(*NEW, "--set", "model.num_heads=8", start=start)
    _, config = merged(*NEW, "--set", "model.depth=1", "model.class_dropout_prob=0.5", "rflow.shift=2", start=start)
    assert (config.model.class_dropout_prob, config.rflow.shift, config.sampling.size) == (0.5, 2, (16, 16))


def test_set_outranks_what_a_flag_brings():
    flags = [*NEW, "--objective", "iddpm"]
    assert [merged(*flags, *more)[1].sampling.steps for more in ([], ["--set", "sampling.steps=7"])] == [100, 7]


def test_python_gets_the_same_checks():
    assert Sampling(size=24, guidance="2").size == (24, 24)
    with pytest.raises(InputError, match=re.escape("steps: 0 is not a whole number")):
        Sampling(steps=0)


def test_any_text_gives_a_setting_or_our_error():
    rng, presets = random.Random(0), repr(PRESETS)
    keys = [
        "model.patch_size",
        "model.mlp_ratio",
        "rflow.shift",
        "adam.betas",
        "adam",
        "frozen",
        "model",
        "a.b.c.d.e",
        "",
    ]
    keys += ["model.depth.x", "frozen.x", "sampling.negative_prompt", "model.network", "text", "by_size"]
    accepted = 0
    for _ in range(150):
        text = "".join(rng.choices(["1", "2", ",", ".", "e", "-", "x", "None", "(", "'", " ", "="], k=rng.randrange(5)))
        with contextlib.suppress(InputError):
            args, config = merged(*NEW, "--set", f"{rng.choice(keys)}={text}")
            assert Args.of(json.loads(json.dumps(plain(args)))) == args and DiTConfig.of(plain(config)) == config
            accepted += 1
    assert 5 < accepted < 100 and repr(PRESETS) == presets
