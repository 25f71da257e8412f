"""Finding and reading weights: damaged files, paths and hub names, and other programs' pickles."""

import shutil
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from data.cache import read_entry, write_entry
from models.runtime.console import InputError
from models.runtime.files import is_intact
from models.runtime.pretrained import absolute_name, check_exists, read_weights
from models.runtime.weights import read_file
from tests.footage import gif_folder
from tests.launch import INPUTS, logged, run
from tests.runs import zero_some


def test_a_damaged_model_is_refused(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    weight = read_weights(str(out))["model"]["final_layer.linear.weight"].clone()
    assert is_intact(out / "model.pt") and not is_intact(out / "absent.pt")
    zero_some(out / "model.pt", weight)
    for path in (out, out / "model.pt", shutil.copy(out / "model.pt", tmp_path / "shared.pt")):
        with pytest.raises(InputError, match=r"\.pt is damaged. Relaunching"):
            read_weights(str(path))
    (out / "model.pt").write_bytes(b"PK cut short")
    with pytest.raises(InputError, match="model.pt is damaged. Relaunching"):
        read_weights(str(out / "model.pt"))
    zero_some(out / "checkpoints/step-12/shard-0.pt", weight)
    with pytest.raises(InputError, match="shard-0.pt is missing or damaged"):
        read_weights(str(out / "checkpoints/step-12"))


def test_damaged_cache_entries_are_made_again(tmp_path):
    flags = ["train_dit.py", "--data", gif_folder(tmp_path / "data", clips=2, frames=2), "--cache", tmp_path / "cache"]
    flags += ["--size", 16, "--frames", 2, "--batch-size", 2, "--steps", 2, "--log-every", 1, "--sample-every", 0]
    flags += ["--preset", "tiny"]
    run(*flags, "--out", tmp_path / "first")
    for kind, key in (("latents", "moments"), ("text", "features")):
        path = next(tmp_path.glob(f"cache/{kind}/*/*.pt"))
        zero_some(path, read_entry(path)[key])
    assert " 2 entries added" in run(*flags, "--out", tmp_path / "second")
    assert logged(tmp_path / "first") == logged(tmp_path / "second")


def test_an_entry_damaged_during_training_is_not_used(tmp_path):
    moments = torch.rand(64)
    write_entry(tmp_path / "entry.pt", {"moments": moments})
    zero_some(tmp_path / "entry.pt", moments)
    with pytest.raises(InputError, match="damaged"):
        read_entry(tmp_path / "entry.pt")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub that has one model, and an empty working directory. Returns the requests made."""
    requests = []
    torch.save({"weight": torch.ones(2)}, tmp_path / "pytorch_model.bin")

    def snapshot_download(name, allow_patterns, **_):
        requests.append((name, allow_patterns))
        if name != "google/flan-t5-small":
            raise LookupError("not on this mock hub")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return requests


@pytest.mark.parametrize("function", [read_weights, check_exists])
def test_a_mistyped_path_does_not_ask_the_hub(hub, function):
    Path("mine/first").mkdir(parents=True)
    Path("mine/first/run.lock").touch()
    for name in ("runs/x", "outputs/x", "mine/frist", "./a/b", "a/b/c", "x"):
        with pytest.raises(InputError, match=f"{name}: no such folder in .*here"):
            function(name)
    with pytest.raises(InputError, match="no such file"):
        function("a/model.pt")
    assert hub == []


def test_only_the_whole_path_hides_a_hub_name(hub):
    name = "google/flan-t5-small"
    Path("google").mkdir()
    assert absolute_name(name) == name and read_weights(name).weights["weight"].tolist() == [1, 1]
    Path(name).mkdir()
    torch.save({"weight": torch.zeros(2)}, f"{name}/pytorch_model.bin")
    assert Path(absolute_name(name)).is_absolute() and read_weights(name).weights["weight"].tolist() == [0, 0]


def test_a_file_in_the_hubs_cache_keeps_its_neighbours(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    torch.save({"weight": torch.ones(2)}, tmp_path / "blobs/1")
    (tmp_path / "blobs/2").write_text('{"weight_map": {"weight": "part.bin"}}')
    index = tmp_path / "snapshot/pytorch_model.bin.index.json"
    index.symlink_to("../blobs/2")
    index.with_name("part.bin").symlink_to("../blobs/1")
    assert read_weights(absolute_name(str(index))).weights["weight"].tolist() == [1, 1]


def test_checking_a_name_downloads_no_weights(hub):
    check_exists(".")
    check_exists("google/flan-t5-small")
    with pytest.raises(InputError, match="google/flan-t5-smal is no path here, .*: not on this mock hub"):
        check_exists("google/flan-t5-smal")
    assert [patterns for _, patterns in hub] == [["config.json"]] * 2


def test_pidms_own_config_classes():
    """The file was written with PIDM's and tensorfn's classes, around a stand-in network."""
    content, weights = read_file(INPUTS / "pidm_conf.pt"), read_weights(str(INPUTS / "pidm_conf.pt")).weights
    assert len(weights) == 2 and all(torch.equal(weights[key], value) for key, value in content["ema"].items())


class Settings(dict):
    pass


class OrderedSettings(OrderedDict):
    pass


class Layers(list):
    pass


class Touch:
    """Pickles as a call that would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.path))


def test_subclasses_of_dict_and_list_load_and_nothing_runs(tmp_path):
    settings = Settings(layers=Layers([1, Layers([2]), Layers()]), inner=OrderedSettings(a=1), empty=Settings())
    settings.frozen = True
    others = [defaultdict(list, a=[1]), defaultdict(dict), deque([1]), np.ones(2), Touch(tmp_path / "ran")]
    torch.save(Settings(ema=Settings(weight=torch.ones(2)), conf=settings, others=others), tmp_path / "last.pt")
    assert read_file(tmp_path / "last.pt")["conf"] == {"layers": [1, [2], []], "inner": {"a": 1}, "empty": {}}
    assert read_weights(str(tmp_path / "last.pt")).weights["weight"].tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()
