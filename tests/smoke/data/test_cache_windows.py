"""What a cache holds: windows that cover the footage, made with the right settings."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from data.cache import Cache, CachedDataset
from data.formats.probe import Stride
from data.formats.writer import write_clip
from data.sampler import Epoch
from models.runtime.console import InputError
from models.vae.base import to_video
from models.vae.patch import PatchAutoencoder, PatchConfig
from models.vae.pixel import PixelConfig, Pixels
from tests.datasets import scanned
from tests.footage import card

SHAPE = (4, 16, 16)


def filled(dataset, folder, vae):
    dataset = CachedDataset(dataset, Cache(folder, None, "weights", None, "fp32"))
    return dataset, dataset.fill(vae, None, workers=2, rank=0, ranks=1)


def first_moments(dataset):
    return dataset.sample(0, SHAPE, np.random.default_rng(0))["moments"]


@pytest.mark.parametrize("interval, windows", [(1, [2, 7]), (2, [1, 4])])
def test_an_epoch_sees_all_the_footage_once(tmp_path, interval, windows):
    for name, frames in [("a", 8), ("b", 27)]:
        write_clip(tmp_path / f"data/{name}.gif", np.stack([card(k, 16, 16) for k in range(frames)]), 10)
    train, val, _ = scanned(tmp_path / "data", tmp_path / "out", by_window=True, stride=Stride(interval))
    assert val is train and len(Epoch(train.sizes, train.buckets, seed=0, epoch=0)) == sum(windows) // 2
    dataset, added = filled(train, tmp_path / "cache", Pixels(PixelConfig()))
    seen = {"a": [], "b": []}
    for row in range(len(dataset.sizes)):
        frames = dataset.sample(row, SHAPE, np.random.default_rng(0))["frames"].tolist()
        seen[Path(dataset.row(row)["path"]).stem].append(frames)
    assert [len(each) for each in seen.values()] == windows and added == sum(windows)
    long = np.unique(seen["b"])
    assert (long[0], long[-1]) == (0, 26) and np.diff(long).max() <= interval


def test_the_same_weights_with_other_settings_have_their_own_entries(clips, tmp_path):
    train, _, _ = scanned(clips / "clip0x.gif", tmp_path / "out", first_frames=True)
    video = to_video(train.window(0, SHAPE, 0)["video"][None], torch.device("cpu"))
    pairs, singles = Pixels(PixelConfig(frames=2)), Pixels(PixelConfig(frames=1))
    cache = tmp_path / "cache"
    filled(train, cache, pairs)
    [entry] = cache.glob("latents/*/*.pt")
    assert torch.load(entry)["video"].dtype == torch.uint8
    torch.save({"format": 1, "moments": pairs.encode(video, None)[0], "fps": 10.0}, entry)  # as release 0.2 did
    for vae, want in [(pairs, 0), (singles, 1), (pairs, 0), (singles, 0)]:
        dataset, added = filled(train, cache, vae)
        assert added == want and torch.equal(first_moments(dataset), vae.encode(video, None)[0])

    coders = [PatchAutoencoder(PatchConfig(width=width)) for width in (2, 4)]  # their latents have one shape
    for vae, want in zip(2 * coders, [1, 1, 0, 0], strict=True):
        dataset, added = filled(train, tmp_path / "other", vae)
        assert added == want
        torch.testing.assert_close(first_moments(dataset), vae.encode(video, None)[0])


def test_a_full_disk_is_one_line_and_leaves_no_file(clips, tmp_path, monkeypatch):
    def write_bytes(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train, _, _ = scanned(clips / "clip0x.gif", tmp_path / "out")
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(InputError, match=r"^--cache: cannot write .*/latents/.*\.pt: No space left on device.*$"):
        filled(train, tmp_path / "cache", Pixels(PixelConfig()))
    assert not list(tmp_path.glob("cache/*/*/*"))
