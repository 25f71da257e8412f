"""The cache, and the keys and fingerprints that stored runs and caches depend on."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from data import records as scanning
from data.cache import Cache, CachedDataset, check_cache
from data.clips import AugmentedDataset
from data.formats.media import Resize
from data.formats.probe import Stride
from data.formats.writer import write_clip
from data.loader import DataShard, load_batch
from data.previews import preview_videos, true_clips
from data.sampler import fixed_batch_specs
from models.runtime.console import InputError
from models.text_encoder import WordEncoder
from models.vae.base import to_video
from models.vae.pixel import PixelConfig, Pixels
from tests.datasets import manifest, scanned
from tests.footage import card, gif_folder
from tests.launch import INPUTS
from tests.runs import zero_some

VAE = Pixels(PixelConfig())
ENCODER = WordEncoder(8, 8)


def encode(pixels):
    return VAE.encode(to_video(pixels, torch.device("cpu")), None).detach()


def cached(dataset, folder):
    dataset = CachedDataset(dataset, Cache(folder, 3, "vae", "words", "fp32"))
    dataset.fill(VAE, ENCODER, workers=0, rank=0, ranks=1)
    dataset.memory = 0
    return dataset


def forget_frames(cache):
    """Make the entries as release 0.2 wrote them."""
    for file in cache.glob("latents/*/*.pt"):
        entry = torch.load(file)
        assert entry["format"] == 1
        moments = entry["moments"] if "moments" in entry else encode(entry["video"][None])[0]
        torch.save({"format": 1, "moments": moments, "fps": entry["fps"]}, file)


def test_a_batch_says_which_frames_it_holds(tmp_path, monkeypatch):
    write_clip(tmp_path / "a.gif", np.stack([card(k) for k in range(24)]), 10)
    path = manifest(tmp_path, {"path": "a.gif", "text": "a card", "cut": [5, 24], "mood": "calm"})
    train, _, _ = scanned(path, tmp_path / "out", stride=Stride(2))
    specs = fixed_batch_specs(train.sizes, train.buckets, 32)
    for batch in (load_batch(train, spec) for spec in specs):
        shown = ((batch["video"][:, 0, :, 12, 12] - 16) / 8).round().long()  # the card's grey is its number
        assert torch.equal(batch["frames"], shown) and batch["columns"][0]["mood"] == "calm"

    def frames_by_moments(dataset):
        batches = [load_batch(dataset, spec) for spec in specs]
        assert all(batch["columns"][0]["mood"] == "calm" for batch in batches)
        return {batch["moments"][0].sum().item(): batch["frames"][0].tolist() for batch in batches}

    dataset = cached(train, tmp_path / "cache")
    monkeypatch.setattr("data.clips.read_window", None)
    found = frames_by_moments(dataset)
    assert [found[key] for key in sorted(found)] == [[7, 9, 11, 13], [11, 13, 15, 17], [15, 17, 19, 21]]
    forget_frames(tmp_path / "cache")
    assert frames_by_moments(dataset) == found


def test_a_full_cache_opens_no_file_of_a_trusted_manifest(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "TRUST_ABOVE", 0)
    path = manifest(tmp_path, {"path": f"{clips}/clip0x.gif", "num_frames": 6, "height": 48, "width": 64})
    train, _, _ = scanned(path, tmp_path / "out")
    cached(train, tmp_path / "cache")
    monkeypatch.setattr("data.clips.cached_probe", None)
    monkeypatch.setattr("data.clips.read_window", None)
    for _ in range(2):
        dataset = cached(train, tmp_path / "cache")
        samples = [dataset.sample(0, (4, 16, 16), np.random.default_rng(seed)) for seed in range(12)]
        windows = sorted({(sample["moments"].sum().item(), *sample["frames"].tolist()) for sample in samples})
        assert [window[1:] for window in windows] == [(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)]
        forget_frames(tmp_path / "cache")


def test_previews_see_the_pixels_behind_a_cache(clips, tmp_path):
    train, _, _ = scanned(clips, tmp_path / "out")
    both = (train, cached(train, tmp_path / "cache"))
    torch.testing.assert_close(*(preview_videos(dataset, 3, torch.device("cpu")) for dataset in both))
    plain, behind = (true_clips(dataset, ["number 0"], (4, 16, 16))[0] for dataset in both)
    assert plain.shape == (4, 16, 16, 3) and np.array_equal(plain, behind)


def test_a_dataset_without_keys_cannot_be_cached(tmp_path):
    train, val, _ = scanned(None, tmp_path)
    check_cache(DataShard(train, val, 0, 1, 1), tmp_path)
    with pytest.raises(InputError, match="--cache cannot tell"):
        check_cache(DataShard(AugmentedDataset(train), val, 0, 1, 1), tmp_path)


@pytest.mark.parametrize(
    "source, text, fingerprint",
    [
        ({}, "Stride(interval=1, fps=None) Resize(antialias=True, stretch=False) False", "74978382164eb1f7"),
        (
            {"stride": Stride(2), "resize": Resize(antialias=False, stretch=True), "first_frames": True},
            "Stride(interval=2, fps=None) Resize(antialias=False, stretch=True) True",
            "20464910978d5e68",
        ),
        (
            {"stride": Stride(fps=7.5)},
            "Stride(interval=1, fps=7.5) Resize(antialias=True, stretch=False) False",
            "62a38f4e7899df2b",
        ),
    ],
)
def test_stored_keys_and_fingerprints_stay_the_same(tmp_path, source, text, fingerprint):
    file = gif_folder(tmp_path / "data", clips=2) / "clip0x.gif"
    train, _, _ = scanned(file.parent, tmp_path / "out", frames=2, **source)
    assert train.key(0) == f"'{file}' [{file.stat().st_size}, {file.stat().st_mtime_ns}] {text}"
    assert train.fingerprint == fingerprint


def test_stored_names_of_cache_entries_stay_the_same(tmp_path):
    train, _, _ = scanned(None, tmp_path, frames=2)
    cache = Cache(tmp_path, 4, "vae", "words-8 300 False", "fp32")
    latents = CachedDataset(train, cache).latent_path(3, (2, 16, 16), 0.5)
    assert latents == tmp_path / "latents/b3/b3a65fdda58f4bf065f3e6005696e696.pt"
    assert cache.text_path("a café") == tmp_path / "text/26/26dd7fe6e45b846f4f25489e862ef4cd.pt"
    assert train.fingerprint == "shapes 16384 481ac01a30eaf931"


def test_keys_tell_segments_apart_and_stay_the_same_for_whole_files(tmp_path):
    file = gif_folder(tmp_path, clips=1) / "clip0x.gif"

    def keys(**segment):
        train, _, _ = scanned(manifest(tmp_path, {"path": file.name, "text": "a", **segment}), tmp_path / "out")
        return train.key(0), train.fingerprint

    assert keys()[1] == "4f941e8693d04287"
    assert keys(cut=[0, 6], crop=[0, 64, 0, 48]) == keys(cut=None, crop=[None] * 4) == keys()
    parts = [keys(cut=[0, 4]), keys(cut=[1, 5]), keys(crop=[0, 8, 0, 8]), keys(crop=[1, 9, 0, 8])]
    assert len({key for pair in parts for key in pair}) == 8


def test_a_cached_sample_is_that_of_its_file_and_caption(tmp_path):
    """Two files have one name. Each has room for one window, so the cache holds all that training can see."""
    for number, folder in enumerate(["lift", "push"]):
        write_clip(
            tmp_path / f"data/{folder}/0.gif", np.stack([card(9 * number + k) for k in range(4)]), 5 + 5 * number
        )
        (tmp_path / f"data/{folder}/0.txt").write_text(f"a {folder}")
    train, _, _ = scanned(tmp_path / "data", tmp_path / "out")
    [spec] = fixed_batch_specs(train.sizes, train.buckets, 2)
    want, found = load_batch(train, spec), load_batch(cached(train, tmp_path / "cache"), spec)
    assert torch.equal(found["moments"], encode(want["video"]))
    assert found["text"] == want["text"] and found["fps"].tolist() == want["fps"].tolist() != [5, 5]
    torch.testing.assert_close(found["features"], ENCODER(want["text"]), rtol=0, atol=0)


def test_only_what_changed_or_is_damaged_is_made_again(tmp_path):
    data = gif_folder(tmp_path / "data", clips=3, frames=4)

    def added(rank=0, ranks=1, frames=4, **changes):
        train, _, _ = scanned(data, tmp_path / "out", frames=frames)
        cache = replace(Cache(tmp_path / "cache", 3, "vae", "words", "fp32"), **changes)
        return CachedDataset(train, cache).fill(VAE, ENCODER, workers=0, rank=rank, ranks=ranks)

    assert [added(0, 2), added(1, 2), added()] == [4, 2, 0]
    for kind in ("latents", "text"):
        next(tmp_path.glob(f"cache/{kind}/*/*.pt")).write_text("cut short")
        assert added() == 1
    (data / "clip0x.txt").write_text("another caption")
    assert added() == 1
    shutil.copy(INPUTS / "media/animated.webp", data / "clip1x.gif")  # 8 frames: room for three windows
    assert added() == 3
    assert [added(vae="other"), added(text="other"), added(precision="bf16"), added(frames=3)] == [5, 3, 8, 7]


def test_an_entry_that_is_damaged_in_mid_run_is_not_trained_on(clips, tmp_path):
    train, _, _ = scanned(clips / "clip0x.gif", tmp_path / "out", first_frames=True)
    dataset = cached(train, tmp_path / "cache")
    path = dataset.latent_path(0, (4, 16, 16), 0.0)
    zero_some(path, torch.load(path)["video"])
    with pytest.raises(InputError, match="missing or damaged"):
        dataset.sample(0, (4, 16, 16), np.random.default_rng(0))
    assert not path.exists()
