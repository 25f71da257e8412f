"""What the README and docs/ tell a reader to do: their commands, their links and the recipes for forks."""

import re
import shlex
import shutil

import pytest
from PIL import Image

from models.runtime.checkpoint import read_model
from tests import wan22_files
from tests.episodes import episode_folder
from tests.footage import gif_folder, people_folder, read_frames
from tests.launch import ROOT, logged, refuse, run
from tests.recipes import fork, python_blocks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "CHANGELOG.md", ROOT / "tests/README.md"]
TRAIN = "--preset tiny --decay-steps 0 --size 16 --batch-size 2 --workers 0 --sample-every 0 --val-every 0"
SHORT = {  # appended to a command, where the last of two equal flags counts
    "train_dit.py": f"{TRAIN} --frames 2",
    "train_mar.py": f"{TRAIN} --frames 2",
    "train_pose.py": TRAIN,
    "train_vae.py": f"{TRAIN} --frames 2",
    "eval_vae.py": "--size 16 --frames 2",
    "eval_dit.py": "--size 16 --frames 2 --max-files 2",
    "bench_buckets.py": "--preset tiny --batch-size-end 3 --active-steps 1",
    "sample.py": "--steps 2",
}
SMALLER = {"480p": "144p", "4s": "2", "model.hidden_size=768": "model.hidden_size=48", "model.depth=8": "model.depth=1"}


def commands(page):
    """Each command that runs a script, in a block or in backticks, as its number of ranks and its words."""
    text = page.read_text().replace("\\\n", " ")
    for launcher, rest in re.findall(r"(?m)(?:^|`|^srun )(python|torchrun [^`\n]*?) +(\w+\.py[^`\n]*)", text):
        yield 1 if launcher == "python" else 2, shlex.split(rest, comments=True)


@pytest.fixture
def desk(tmp_path, trained):
    """The files that the pages speak of. A tiny run stands in for the released weights."""
    clips = gif_folder(tmp_path / "my_clips", clips=3, stills=1, frames=8)
    (tmp_path / "clips.csv").write_text("path,text\n" + "".join(f"{p},a card\n" for p in clips.glob("*.gif")))
    person = people_folder(tmp_path / "my_people", people=2) / "0"
    for name in ("photo.jpg", "garment.jpg", "person.jpg", "person.json", "waving.json", "sitting.json"):
        shutil.copy(person / f"0.{name.partition('.')[2]}", tmp_path / name)
    Image.linear_gradient("L").save(tmp_path / "top.png")
    for name in ("buckets.json", "found.json"):
        (tmp_path / name).write_text('{"16x16": {"1": [1.0, 2], "2": [1.0, 2]}}')
    (tmp_path / "stage3.py").write_text('bucket_config = {"16x16": {2: (1.0, 2)}}')
    shutil.copytree(trained, tmp_path / "hpcai-tech/OpenSora-STDiT-v3")
    shutil.copytree(trained, tmp_path / "Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    shutil.copytree(trained, tmp_path / "Wan-AI/Wan2.2-TI2V-5B-Diffusers")
    shutil.copytree(trained, tmp_path / "runs/trained")
    shutil.copytree(clips, tmp_path / "made")
    shutil.copytree(clips, tmp_path / "new_clips")
    shutil.copytree(episode_folder(tmp_path / "episodes", frames=8), tmp_path / "new_episodes")
    shutil.copy(tmp_path / "episodes/000.action.npy", tmp_path / "plan.npy")
    shutil.copy(tmp_path / "top.png", tmp_path / "first.png")
    return tmp_path


WITH_COMMANDS = [page for page in PAGES[:-2] if any(commands(page)) and page.name != "forking.md"]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_commands(page, desk):
    if page.name == "wan.md":
        wan22_files.pipeline("i2v").save_pretrained(desk / "Wan-AI/Wan2.2-I2V-A14B-Diffusers")
    for index, (ranks, (script, *flags)) in enumerate(commands(page)):
        experts = ["--preset", "wan-a14b-i2v", "--frames", 5, "--fps", 10] if "--expert" in flags else []
        small_preset = [word for flag in flags if flag in ("pixel", "wan-tiny", "world") for word in ("--preset", flag)]
        flags = [SMALLER.get(flag, flag) for flag in flags] + SHORT[script].split() + small_preset + experts
        if script.startswith("train"):  # a page may name one run twice
            flags += ["--steps", 1 + index]
        output = run(script, *flags, ranks=ranks, before=f"import os; os.chdir({str(desk)!r})")
        last_words = "validation on " if "--dry-run" in flags else "Report: |the samples are in|Wrote "
        assert re.search(last_words, output), output
    if page.name == "wan.md":
        small = "height=32, width=64, num_frames=5, num_inference_steps=4"
        program = re.sub("height=.*num_inference_steps=40", small, *python_blocks(page.name))
        (desk / "use.py").write_text(program)
        run(desk / "use.py", before=f"import os; os.chdir({str(desk)!r})")
        assert read_frames(desk / "waves.mp4").shape == (5, 32, 64, 3)
    if page.name == "world.md":
        (desk / "plan.py").write_text(
            python_blocks(page.name)[0] + "\nassert (frame.int() - video[0, 3]).abs().max() <= 1"
        )
        run(desk / "plan.py", before=f"import os; os.chdir({str(desk)!r})")


def test_every_script_has_a_command_in_the_readme():
    assert {words[0] for _, words in commands(PAGES[0])} == {path.name for path in ROOT.glob("[a-z]*.py")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


SMALL = "--size 16 --frames 2 --batch-size 2 --warmup-steps 0 --log-every 1 --val-every 0 --sample-every 0".split()


def test_another_loss(tmp_path):
    """Huber's loss is at most half the squared error, and near that while most errors are small."""
    run("train_dit.py", "--out", tmp_path / "plain", *SMALL, "--steps", 1)
    run(fork("Another loss", tmp_path), "--out", tmp_path / "huber", *SMALL, "--steps", 1)
    assert 0.2 < logged(tmp_path / "huber")[0] / logged(tmp_path / "plain")[0] < 0.5


def test_a_new_flag_and_a_second_loss(tmp_path):
    flags = [*SMALL, "--steps", 1, "--val-every", 1, "--grad-accum", 2]
    run("train_dit.py", "--out", tmp_path / "plain", *flags)
    run(fork("A new flag", tmp_path), "--out", tmp_path / "edges", *flags, "--edge-weight", 3)
    [plain] = logged(tmp_path / "plain")
    [total], [edges] = (logged(tmp_path / "edges", key) for key in ("loss", "edge_loss"))
    assert edges > 0.01 and total == pytest.approx(plain + 3 * edges, rel=1e-5)
    assert "edge_loss" in (tmp_path / "edges/report.html").read_text()
    assert "a run of mine.py" in refuse("train_dit.py", "--resume", tmp_path / "edges", "--steps", 2)


def test_another_dataset_class(tmp_path):
    script = fork("Another dataset class", tmp_path)
    for out, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        run(script, "--out", tmp_path / out, *SMALL, "--steps", steps, "--sample-every", 4, ranks=2)
    assert logged(tmp_path / "whole") == logged(tmp_path / "resumed")
    assert read_frames(tmp_path / "whole/samples/step-4/0000-a-fade-to-black.gif").shape == (4, 32, 32, 3)


def test_another_network(tmp_path):
    """Its setting is typed, stored and resumed, and the page's commands sample and score it."""
    script, here = fork("Another network", tmp_path), f"import os; os.chdir({str(tmp_path)!r})"
    script.write_text(script.read_text().replace("int = 128)", "int = 128, unstorable=nn.GELU)"))
    (_, (_, *train)), *uses = commands(ROOT / "docs/forking.md")
    run(script, *train, *SMALL, "--steps", 1, before=here)
    run(script, "--resume", "runs/gated", "--steps", 2, before=here)
    assert read_model(tmp_path / "runs/gated")["model"]["temporal_blocks.1.mlp.out.weight"].shape == (96, 96)
    assert not logged(tmp_path / "runs/gated", "flops_per_second")
    for _, (name, *flags) in uses:
        assert re.search("Report: |the samples are in", run(name, *flags, *SHORT[name].split(), before=here))
    again = [script, "--resume", "runs/gated", "--steps", 3]
    assert "which have 96" in refuse(*again, "--set", "fork.hidden=64", before=here)
    assert "fork.hidden: 'wide' is not a whole number" in refuse(*again, "--set", "fork.hidden=wide", before=here)
    script.write_text(
        script.read_text().replace("hidden: int = 128", "wide: int = 96").replace("size, hidden)", "size, wide)")
    )
    assert "fork.hidden, which GatedSTDiT lacks" in refuse(*again, before=here)


def test_a_new_condition(tmp_path, trained):
    """It starts as the old model, reads its column through the cache, and is sampled by the page's own lines."""
    script, clips = fork("A new condition", tmp_path), gif_folder(tmp_path / "clips", clips=4)

    def losses(script, out, radii, *flags):
        rows = "".join(f"clip{index}x.gif,a card,{radius}\n" for index, radius in enumerate(radii))
        (clips / "list.csv").write_text("path,text,Radius\n" + rows)
        data = ["--data", clips / "list.csv", "--cache", tmp_path / "cache", "--init", trained, "--lr", 0.02]
        run(script, "--out", tmp_path / out, *SMALL, *data, "--steps", 3, *flags)
        return logged(tmp_path / out)

    plain, flat = losses("train_dit.py", "plain", [5] * 4), losses(script, "flat", [5] * 4)
    varied = losses(script, "runs/radius", [2, 4, 6, 8], "--sample-every", 3)
    assert plain[0] == flat[0] == varied[0] and flat[2] != varied[2]
    assert "mine:RadiusSTDiT" in refuse("train_dit.py", "--init", tmp_path / "flat", "--out", tmp_path / "strict")

    assert "would freeze" in refuse(script, "--init", trained, "--lora-rank", 2, "--out", tmp_path / "lora", *SMALL)

    # The command that the run prints last works, from its folder and from another.
    for cwd, name in ((tmp_path, "mine:RadiusSTDiT"), (clips, "../mine.py:RadiusSTDiT")):
        here = f"import os; os.chdir({str(cwd)!r})"
        output = run(script, "--resume", tmp_path / "flat", "--steps", 4 + len(name) // 20, before=here)
        _, sample, *flags = shlex.split(output.splitlines()[-1].removeprefix("Try it: "))
        assert name in flags and "the samples are in" in run(cwd / sample, *flags, "--steps", 2, before=here)
    assert "--network mine:RadiusSTDiT" in refuse(
        "sample.py", "--ckpt", tmp_path / "flat", "--prompt", "a", before=here
    )

    [lines] = python_blocks("forking.md")
    same_noise = "a, b = (generate(['a card'], extra={'radius': torch.tensor([r])}) for r in (2.0, 8.0))"
    (tmp_path / "use.py").write_text(f"{lines}\n{same_noise}\nassert not torch.equal(a, b)")
    run(tmp_path / "use.py", before=f"import os, sys; os.chdir({str(tmp_path)!r}); sys.path.insert(0, os.getcwd())")
