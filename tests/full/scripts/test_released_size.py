"""What only shows with released models: a mock hub, files larger than RAM, Wan's tokens, and long evaluations."""

import errno
import json
import os
import shutil
import struct
import sys
import tracemalloc
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import safe_open

import eval_dit
from models import distances
from models.presets.wan_encoders import UMT5Encoder
from models.runtime.console import InputError
from models.runtime.pretrained import absolute_name, read_weights
from models.runtime.weights import fingerprint, read_file, read_metadata
from models.text_encoder import T5Encoder
from models.wan import Wan, WanConfig
from tests import wan22_files, wan_files
from tests.calls import sampled
from tests.evaluations import evaluate, write_clips
from tests.footage import noisy_frames, read_frames, write_video
from tests.launch import refuse, run

NAME = "someone/made-up"


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return wan_files.write_layouts(wan_files.pipeline(), tmp_path_factory.mktemp("wan"))


def mock_hub(repo, cache):
    """Replace the hub's client with one that serves the folder `repo`. A launched script calls this."""
    repo, cache = Path(repo), Path(cache)
    files = {str(path.relative_to(repo)): path for path in repo.rglob("*") if path.is_file()}

    def snapshot_download(name, allow_patterns, **_):
        for file, path in files.items():
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, cache / file)
        return cache

    def header(name, file):
        with safe_open(files[file], "np") as opened:
            shapes = {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118
        return SimpleNamespace(tensors={key: SimpleNamespace(shape=shape) for key, shape in shapes.items()})

    listing = [SimpleNamespace(path=file, size=path.stat().st_size) for file, path in files.items()]
    huggingface_hub.snapshot_download = snapshot_download
    huggingface_hub.parse_safetensors_file_metadata = header
    huggingface_hub.list_repo_tree = lambda name, **_: listing
    huggingface_hub.try_to_load_from_cache = lambda name, file: (cache / file).exists()


def with_hub(repo, cache):
    return f"import runpy; runpy.run_path({__file__!r})['mock_hub']({str(repo)!r}, {str(cache)!r})"


@pytest.mark.parametrize(
    "layout, patterns",
    [
        ("diffusers", ["transformer/*.safetensors", "vae/*.safetensors", "text_encoder/*.safetensors"]),
        ("original", ["*.safetensors", "Wan*.pth", "models*.pth"]),
    ],
)
def test_a_dry_run_downloads_no_weights_and_gives_their_sizes(layouts, layout, patterns, clips, tmp_path):
    [repo] = layouts[layout]
    flags = ["--init", NAME, "--data", clips, "--size", 16, "--frames", 5, "--lora-rank", 2, "--dry-run"]
    output = run("train_dit.py", *flags, "--out", tmp_path / "run", before=with_hub(repo, tmp_path / "hub"))
    assert not [path for path in (tmp_path / "hub").rglob("*") if path.suffix in (".safetensors", ".pth")]
    for part, pattern in zip(("transformer", "vae", "text_encoder"), patterns, strict=True):
        size = sum(path.stat().st_size for path in repo.glob(pattern))
        assert f" {size / 1e9:.3g} GB for the {part} of {NAME}\n" in output
    assert "model.hidden_size=30\n" in output and "model.num_heads=3\n" in output and "--lr 0.0001" in output


@pytest.mark.parametrize("layout", ["diffusers", "original"])
def test_two_experts_on_the_hub(layout, clips, tmp_path):
    """A dry run counts both, and a run without previews fetches only its own."""
    [repo] = wan22_files.write_layouts("t2v", tmp_path)[layout]
    hub = with_hub(repo, tmp_path / "hub")
    flags = ["--init", NAME, "--data", clips, "--size", 16, "--frames", 5, "--lora-rank", 2, "--out", tmp_path / "run"]

    def fetched():
        return {path.parent.name for path in (tmp_path / "hub").rglob("*.safetensors")} - {"vae", "text_encoder"}

    assert "give --expert" in refuse("train_dit.py", *flags, before=hub)
    output = run("train_dit.py", *flags, "--expert", "low", "--dry-run", before=hub)
    size = sum(path.stat().st_size for path in repo.glob("*/diffusion*.safetensors") if path.parent.name != "vae")
    assert f" {size / 1e9:.3g} GB for the transformer of {NAME}\n" in output and not fetched()
    assert "rflow.t_range=(0.0, 875.0)" in output and "a card of 24 GB does not need --offload" in output
    run("train_dit.py", *flags, "--expert", "low", "--steps", 1, "--sample-every", 0, "--workers", 0, before=hub)
    assert fetched() == {"transformer_2" if layout == "diffusers" else "low_noise_model"}


def test_a_dry_run_does_not_download_the_other_expert(clips, tmp_path):
    layouts = wan22_files.write_layouts("t2v", tmp_path)
    flags = ["--init", *layouts["single"], "--other-expert", NAME, "--data", clips, "--size", 16, "--frames", 5]
    hub = with_hub(*layouts["diffusers"], tmp_path / "hub")
    output = run("train_dit.py", *flags, "--dry-run", "--out", tmp_path / "run", before=hub)
    assert f"GB for the other_expert of {NAME}" in output and not list((tmp_path / "hub").rglob("*.safetensors"))


@pytest.mark.parametrize(
    "error, cause",
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "No space left on device"),
        (ConnectionError("the network is unreachable"), "the network is unreachable"),
        (GatedRepoError("403 Client Error.", response=mock.MagicMock()), "it is gated"),
        (RepositoryNotFoundError("401 Client Error.", response=mock.MagicMock()), "no such model"),
    ],
)
def test_a_failed_download_gives_its_cause(error, cause, monkeypatch):
    wrapped = LocalEntryNotFoundError("check your connection")
    wrapped.__cause__ = error
    for raised in (error, wrapped):
        monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=raised))
        monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", mock.Mock(side_effect=raised))
        with pytest.raises(InputError, match=cause):
            read_weights(NAME)
        with pytest.raises(InputError, match=cause):
            T5Encoder(NAME, 8, normalize=False).count_tokens("")


def test_a_file_in_the_hubs_shared_blobs_keeps_its_neighbours(tmp_path):
    for folder in ("blobs/ab", "model/blobs", "model/snapshot"):
        (tmp_path / folder).mkdir(parents=True)
    torch.save({"weight": torch.ones(2)}, tmp_path / "blobs/ab/abcd")
    (tmp_path / "model/blobs/1").symlink_to("../../blobs/ab/abcd")
    (tmp_path / "model/snapshot/vae.pth").symlink_to("../blobs/1")
    (tmp_path / "model/snapshot/config.json").write_text('{"groups": 2}')
    assert read_weights(absolute_name(str(tmp_path / "model/snapshot/vae.pth"))).config == {"groups": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reserves memory for a mapping")
def test_a_file_larger_than_ram_loads_and_is_never_written(tmp_path):
    """The file is one hole of a terabyte, which takes no space."""
    size = 1 << 40
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"weight": entry, "__metadata__": {"by": "hand"}}).encode()
    path = tmp_path / "large.safetensors"
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\x07")
    weight = read_file(path)["weight"]
    weight[-2] = 5
    assert weight[-2:].tolist() == [5, 7] and read_file(path)["weight"][-2:].tolist() == [0, 7]
    assert read_metadata(path) == {"by": "hand"}
    path.unlink()


def test_a_mapping_that_fails_is_not_called_damage(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(2)}, tmp_path / "a.pt")
    error = RuntimeError("unable to mmap 9 bytes from file <a.pt>: Cannot allocate memory (12)")
    monkeypatch.setattr(torch.UntypedStorage, "from_file", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match="cannot read .*a.pt .*: Cannot allocate memory"):
        read_file(tmp_path / "a.pt")


@pytest.mark.parametrize("layout", ["diffusers", "original"])
def test_umt5_is_read_for_its_fingerprint_once_until_it_changes(layouts, layout, tmp_path, monkeypatch):
    folder = shutil.copytree(layouts[layout][0], tmp_path / "wan")
    computed = mock.Mock(wraps=fingerprint)
    monkeypatch.setattr("models.runtime.weights.fingerprint", computed)

    def loaded_fingerprint():
        encoder = UMT5Encoder(str(folder), 8)
        encoder.load("fp32")
        assert encoder.fingerprint == fingerprint(encoder.weights)
        return encoder.fingerprint, encoder.weights["encoder.final_layer_norm.weight"].numpy().tobytes()

    first, norm = loaded_fingerprint()
    assert loaded_fingerprint()[0] == first and computed.call_count == 1
    for path in [*folder.glob("text_encoder/*.safetensors"), *folder.glob("models*.pth")]:
        path.write_bytes(path.read_bytes().replace(norm, bytes(len(norm))))
    assert loaded_fingerprint()[0] != first


def test_umt5s_unknown_token_is_3(tmp_path):
    import tokenizers

    vocabulary = [(token, -1.0) for token in ("<pad>", "</s>", "<s>", "<unk>", "▁", "a")]
    tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, unk_id=3)).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    assert UMT5Encoder(str(tmp_path), 8).token_ids("a☃")[-3:] == [5, 3, 1]


def test_wans_cross_attention_has_a_multiple_of_8_keys():
    model = Wan(WanConfig(hidden_size=8, num_heads=2, depth=1, ffn_dim=8, caption_channels=4))
    keys = [model.embed_caption(torch.ones(1, length, 4), None).shape[1] for length in (7, 8, 64, 511, 512)]
    assert keys == [8, 16, 72, 512, 512]


def test_wans_base_and_its_lora_are_scored_on_the_same_windows(layouts, tmp_path):
    (tmp_path / "data").mkdir()
    write_video(tmp_path / "data/a.mp4", noisy_frames(12), rate=24)
    (tmp_path / "data/a.txt").write_text("noise")
    [base] = layouts["diffusers"]
    flags = ["--data", tmp_path / "data", "--size", 16, "--frames", 5, "--steps", 1]
    quiet = ["--workers", 0, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", "--init", base, *flags, *quiet, "--lora-rank", 2, "--lr", 0, "--out", tmp_path / "lora")
    plain, adapted = (
        evaluate(eval_dit, tmp_path / f"eval-{ckpt.name}", "--ckpt", ckpt, *flags, "--num-sample", 2, "--windows", 2)
        for ckpt in (base, tmp_path / "lora")
    )
    assert plain["fps"] == adapted["fps"] == 16 and plain["data_fingerprint"] == adapted["data_fingerprint"]
    assert plain["val_loss_fixed"] == pytest.approx(adapted["val_loss_fixed"])


def test_a_models_own_size_loses_its_spare_pixels_as_in_sample_py(trained, tmp_path):
    """18x21 at a stride of 8 stands for Open-Sora's 240x426."""
    ckpt = torch.load(trained / "model.pt")
    ckpt["config"]["sampling"]["size"] = (18, 21)
    torch.save(ckpt, tmp_path / "odd.pt")
    flags = ["--ckpt", tmp_path / "odd.pt", "--max-files", 1, "--num-sample", 1, "--steps", 3]
    results = evaluate(eval_dit, tmp_path / "eval", *flags)
    [sample] = results["per_clip"]
    [expected] = sampled(tmp_path, "--ckpt", tmp_path / "odd.pt", "--prompt", sample["caption"])
    [made] = (tmp_path / "eval/samples").iterdir()
    assert results["size"] == "16x16" and np.abs(read_frames(made) - expected).mean() < 3
    with pytest.raises(InputError, match="--size 18x21"):
        evaluate(eval_dit, tmp_path / "typed", *flags, "--size", "18x21")


@pytest.mark.parametrize("samples, windows", [(1, 5), (2, 1), (1, 1)])
def test_a_perfect_model_scores_0_with_one_sample_or_one_window_for_each_file(samples, windows):
    generator = torch.Generator().manual_seed(0)
    means = 3 * torch.randn(4, 1, 8, generator=generator, dtype=torch.float64)

    def draw(count, shift=0):
        return [
            [{"frame": x} for x in group] for group in shift + means + torch.randn(4, count, 8, generator=generator)
        ]

    energies = [distances.energy_distance(draw(samples), draw(windows), "frame") for _ in range(200)]
    assert np.mean(energies) == pytest.approx(0, abs=0.03)
    assert distances.energy_distance(draw(samples, shift=4), draw(windows), "frame") > 1


def test_scores_do_not_depend_on_how_many_frames_are_taken_at_once(monkeypatch):
    clip, window = np.random.default_rng(0).integers(0, 256, (2, 7, 8, 12, 3), np.uint8)
    whole = distances.PixelFeatures()(clip), distances.compare_clips(clip, window)
    monkeypatch.setattr(distances, "CHUNK_VALUES", 2 * clip[0].size)
    torch.testing.assert_close((distances.PixelFeatures()(clip), distances.compare_clips(clip, window)), whole)


def test_an_evaluations_memory_does_not_grow_with_its_samples(tmp_path, monkeypatch):
    """It is measured after all samples are gathered, when the true file is scored."""
    clip = np.full((2, 256, 256, 3), 90, np.uint8)
    flags = ["--data", write_clips(tmp_path / "data", [clip]), "--frame-folders", "--size", 256, "--frames", 2]
    held, score_file = [], eval_dit.score_file

    def measured(*arguments):
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        return score_file(*arguments)

    monkeypatch.setattr(eval_dit, "score_file", measured)
    for count in (1, 1, 5):  # the first also imports
        samples = write_clips(tmp_path / f"samples{count}", [clip] * count)
        tracemalloc.start()
        assert evaluate(eval_dit, tmp_path / f"eval{len(held)}", *flags, "--samples", samples)["psnr"] == 100
    assert held[2] - held[1] < clip.nbytes and not list(tmp_path.glob("eval*/.frames"))
