"""What releases 0.1 and 0.2 stored opens in another folder, and their runs go on with the releases' own numbers.

The fixtures are in tests/stored. A wrong data fingerprint starts a new epoch, so the losses check those too.
"""

import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.launch import Job, run
from tests.stored import entry_name, entry_names, fill_until, inside, unpack
from tests.stored.runs import RELEASES, assert_continues

RUNS = [(release, name) for release, stored in RELEASES.items() for name in stored["runs"]]
SAME_COMMAND = ("dit", "pose", "pixel", "wan", "open-sora", "epochs", "lora", "continued")
# The run names this base by its absolute path, which has moved.
TYPED_AGAIN = {"wan": ["--init", "wan", "--vae", "wan", "--text-encoder", "wan"]}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {release: unpack(release, tmp_path_factory.mktemp("stored")) for release in RELEASES}


@pytest.fixture
def project(originals, release, tmp_path):
    return shutil.copytree(originals[release], tmp_path / "project")


# The same command is tried where it holds something that today's flags would read otherwise.
@pytest.mark.parametrize("release, name", [run for run in RUNS if run[1] in SAME_COMMAND])
def test_the_same_command_continues_a_run(project, release, name):
    assert_continues(project, release, name, shlex.split(RELEASES[release]["runs"][name]["command"]))


@pytest.mark.parametrize("release, name", RUNS)
def test_resume_continues_a_run(project, release, name):
    script = RELEASES[release]["runs"][name]["command"].split()[0]
    assert_continues(project, release, name, [script, "--resume", f"runs/{name}", *TYPED_AGAIN.get(name, [])])


def pixels(folder):
    return np.stack([np.asarray(Image.open(path).convert("RGB"), float) for path in sorted(folder.rglob("*.png"))])


@pytest.mark.parametrize("release, name", [run for run in RUNS if RELEASES[run[0]]["runs"][run[1]]["use"]])
def test_a_model_gives_the_same_samples_or_scores(project, release, name):
    script, *flags = shlex.split(RELEASES[release]["runs"][name]["use"])
    run(script, *flags, "--out", "used", before=inside(project))
    folders = project / "used", project / "expected" / name
    if script == "sample.py":
        np.testing.assert_allclose(*map(pixels, folders), atol=1)
    else:
        got, want = (json.loads((folder / "metrics.json").read_text()) for folder in folders)
        for key in ("psnr", "ssim"):
            assert got[key] == pytest.approx(want[key], rel=1e-4), key


@pytest.mark.parametrize("release", RELEASES)
def test_the_cache_of_the_built_in_set_keeps_its_names(project, release):
    stored, cache = RELEASES[release]["built_in"], project / "cache/built-in"
    names = set(map(entry_name, stored["keys"]))
    job = Job(*shlex.split(stored["command"]), "--steps", 1, before=inside(project))
    fill_until(job, lambda: names <= entry_names(cache))
    assert names and names <= entry_names(cache), job.output
