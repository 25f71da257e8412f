"""With numbered frames: each action meets its own frame, and none is lost."""

import numpy as np
import pytest
import torch

from data.buckets import single_size_buckets
from data.cache import Cache, CachedDataset
from data.formats.probe import Stride
from data.shapes import BACKGROUND, SteeredShapes
from models.actions import ActionConfig
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG, make_generator
from models.vae.patch import PatchAutoencoder, PatchConfig
from models.vae.pixel import PixelConfig, Pixels
from models.vae.video import VideoAutoencoder, VideoConfig
from models.vae.wan import WanAutoencoder, WanVAEConfig
from tests.datasets import manifest, scanned
from tests.episodes import assert_aligned, episode_folder, numbered_actions, numbers_in
from tests.launch import lines


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    return episode_folder(tmp_path_factory.mktemp("episodes"))


@pytest.mark.parametrize("stride", [Stride(), Stride(3), Stride(fps=3), Stride(fps=25)], ids=str)
@pytest.mark.parametrize("cut", [False, True])
def test_rows_follow_the_window_and_the_cache(episodes, tmp_path, stride, cut):
    rows = [{"path": str(path), "cut": [7, 27]} for path in sorted(episodes.glob("*.gif"))]
    dataset, *_ = scanned(manifest(tmp_path, *rows) if cut else episodes, tmp_path, stride=stride, actions=True)
    cached = CachedDataset(dataset, Cache(tmp_path / "cache", 3, "vae", None, "fp32"))
    cached.fill(Pixels(PixelConfig(1)), None, 0, 0, 1)
    for draw in range(12):
        sample = dataset.sample(draw % 3, (4, 16, 16), make_generator(0, "test", draw))
        assert_aligned(sample["video"], sample["actions"])
        assert numbers_in(sample["video"]).tolist() == [[k, draw % 3] for k in sample["frames"]]
        sample = cached.sample(draw % 3, (4, 16, 16), make_generator(0, "test", draw))
        assert_aligned((sample["moments"] + 1) * 127.5, sample["actions"])


def test_slots_hold_every_row_once_at_its_latent_frame():
    config = ActionConfig(mean=(1, 0), std=(2, 1), first_row=1, frame_step=1)
    rng = np.random.default_rng(0)
    for _ in range(50):
        frames = rng.integers(4, size=(3, 7)).cumsum(1)
        last_frames = Pixels(PixelConfig(int(rng.integers(1, 5)))).last_frames(7)
        rows = [numbered_actions(0, 30)[own[0] + 1 : own[-1] + 1] for own in frames]
        for own, slots in zip(frames, config.slots(rows, frames, last_frames)[..., 0] * 2 + 1, strict=True):
            ends = [own[0], *own[last_frames]]
            for start, end, slot in zip(ends, ends[1:], slots, strict=False):
                assert slot[~slot.isnan()].tolist() == list(range(end, start, -1))


@pytest.mark.parametrize("kind", ["patch", "pixel", "video", "wan"])
@torch.no_grad()
def test_a_latent_frame_is_the_first_to_hold_its_frames(kind):
    """The autoencoders themselves say where a frame goes: a change to it first shows in that latent frame."""
    torch.manual_seed(0)
    vae = small_vae(kind)
    frames = 9 if kind == "wan" else 11
    video = torch.rand(1, 3, frames, 16, 16).repeat(frames + 1, 1, 1, 1, 1)
    video[range(frames), :, range(frames)] *= -1
    latents = vae.encode(video, BatchRNG(0, "test", 0, [0] * len(video), torch.device("cpu")))
    changes = (latents[:-1] - latents[-1]).abs().amax((1, 3, 4))  # (frames, latent frames)
    first_changed = (changes > 1e-4 * changes.max()).int().argmax(1)
    assert first_changed.tolist() == np.searchsorted(vae.last_frames(frames), range(frames)).tolist()


def small_vae(kind):
    if kind == "video":
        spatial = {"widths": (4,), "res_blocks": 1, "groups": 1}
        temporal = {"filters": 4, "num_res_blocks": 1, "num_groups": 1}
        vae = VideoAutoencoder(VideoConfig.of({"spatial": spatial, "temporal": temporal, "micro_frame_size": 6}))
        for module in vae.temporal_vae.modules():  # their statistics span the chunk, so they look ahead
            for name, child in module.named_children():
                if isinstance(child, torch.nn.GroupNorm):
                    setattr(module, name, torch.nn.Identity())
        return vae
    if kind == "wan":
        return WanAutoencoder(WanVAEConfig(widths=(4, 4, 4, 4), res_blocks=1))
    return Pixels(PixelConfig(3)) if kind == "pixel" else PatchAutoencoder(PatchConfig())


@pytest.mark.parametrize(
    ("first_row", "frame_step", "frames"),
    [(1, 2, [0, 2, 4, 6, 8]), (0, 2, [0, 2, 4, 6, 8, 10]), (1, 10 / 3, [0, 3, 6]), (0, 10 / 3, [0, 3, 6, 10])],
)
def test_a_file_is_rolled_out_at_the_training_rate(first_row, frame_step, frames):
    config = ActionConfig(mean=(0, 0), std=(1, 1), first_row=first_row, frame_step=frame_step)
    rows, numbers = config.timeline(numbered_actions(0, 10))
    assert numbers.tolist() == frames and rows[0, 0] == first_row


def test_bad_files_are_named(tmp_path):
    folder = episode_folder(tmp_path / "data", episodes=6, frames=6)
    (folder / "000.action.npy").unlink()
    np.save(folder / "001.action.npy", numbered_actions(1, 5))
    np.save(folder / "002.action.npy", np.where(numbered_actions(0, 6) == 4, np.nan, 0))
    np.save(folder / "003.action.npy", np.array([print] * 6), allow_pickle=True)
    (folder / "004.action.npy").rename(folder / "004.ACTION.NPY")
    dataset, *_ = scanned(folder, tmp_path, actions=True)
    reasons = [record["reason"] for record in lines(tmp_path / "data.jsonl")]
    expected = ["000.action.npy cannot be read", "001.action.npy has 5 rows for 6", "NaN or infinity in row 4", "003"]
    assert len(dataset.sizes) == 2 and all(part in reason for part, reason in zip(expected, reasons, strict=False))
    folder = folder.rename(tmp_path / "wider")
    np.save(folder / "001.action.npy", np.zeros((6, 3)))
    with pytest.raises(InputError, match=r"3 in .*001.action.npy and 2 in .*004"):
        scanned(folder, tmp_path / "again", actions=True)


def test_the_built_in_shapes_follow_their_actions():
    dataset = SteeredShapes("val", 8, single_size_buckets((64, 64), 2, 1))
    errors = []
    for row in range(8):
        sample = dataset.window(row, (6, 64, 64), 0)
        mass = np.linalg.norm(sample["video"].permute(1, 2, 3, 0).numpy() - BACKGROUND, axis=-1)
        centres = np.einsum("thw,ahw->ta", mass, np.indices((64, 64))) / mass.sum((1, 2))[:, None]
        errors.extend(np.abs(np.diff(centres, axis=0) - 2 * sample["actions"].numpy()).ravel())
    assert np.percentile(errors, 75) < 0.05  # the rest meet a wall
