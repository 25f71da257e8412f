"""Pictures and animations as a viewer shows them, the frames of a window, and resizing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from data.formats.media import Resize, probe
from data.formats.probe import MATTE, Probe, Stride
from data.formats.writer import clip_name
from tests.footage import GREEN, RED, card, quadrants, read_frames
from tests.launch import INPUTS

MEDIA = INPUTS / "media"


def test_gif_disposal_and_transparency():
    frames = read_frames(MEDIA / "partial_frames.gif")
    assert frames.shape == (6, 48, 64, 3) and probe(MEDIA / "partial_frames.gif").fps == 10
    for k, frame in enumerate(frames):
        want = quadrants(card(k))
        want[1] = 255 if k == 3 else GREEN
        assert (quadrants(frame) == want).all()
    want = np.full((4, 48, 64, 3), MATTE)
    for k in range(4):
        want[k, 16:32, 16 * k : 16 * k + 16] = RED
    assert (read_frames(MEDIA / "sticker.gif") == want).all()


def test_grey_and_alpha():
    for name in ("grey16.png", "grey8.png"):
        assert np.abs(quadrants(read_frames(MEDIA / name)[0]).T - [0, 64, 128, 255]).max() <= 1
    found = quadrants(read_frames(MEDIA / "rgba.png")[0])
    assert np.abs(found[1] - (np.array(GREEN) * 128 + np.array(MATTE) * 127) / 255).max() <= 1
    assert tuple(found[2]) == MATTE


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(card(0)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_frames(tmp_path / "a.png")[0], ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))


def test_strides():
    known = Probe(12, 8, 8)
    windows = {tuple(Stride(3).window(known, 4, start)) for start in np.arange(30) / 30}
    assert windows == {(0, 3, 6, 9), (1, 4, 7, 10), (2, 5, 8, 11)}  # evenly spaced, and the last start is drawn
    assert Stride().window(Probe(3, 8, 8), 5, 0.9) == [0, 1, 2, 2, 2]
    assert Stride(fps=10).window(Probe(12, 8, 8, 25), 5, 0) == [0, 2, 5, 7, 10]
    assert (Stride().rate(29.97), Stride(3).rate(24)) == (29.97, 8)


def test_resize():
    noise = np.random.default_rng(0).integers(0, 256, (270, 500, 3), np.uint8)
    image, pixels = Image.fromarray(noise), torch.from_numpy(noise).permute(2, 0, 1)[None].float()
    original = F.interpolate(pixels, (36, 67), mode="bilinear")[0, :, :, 9:57].permute(1, 2, 0).numpy()
    assert np.abs(Resize(antialias=False)(image, (36, 48), still=False) - original).max() <= 0.5
    assert Resize()(image, (36, 48), still=False).std() < original.std() / 3
    still = np.asarray(image.resize((67, 36), Image.Resampling.BICUBIC))[:, 10:58]
    assert np.abs(Resize(antialias=False)(image, (36, 48), still=True).astype(int) - still).max() <= 1


def test_captions_stay_text_in_file_names():
    assert clip_name(7, "../A <b>cat</b>; $(rm) 海边\n") == "0007-a-b-cat-b-rm-海边"
    assert clip_name(0, "") == "0000" and len(clip_name(0, "海" * 999).encode()) < 100
