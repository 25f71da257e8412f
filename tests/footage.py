"""Makes test files. Frame k of a clip is "the card": red, green and blue quadrants, and a grey of 16 + 8k."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from data import figures
from data.figures import coverages
from data.formats.media import probe, read_window
from data.formats.writer import write_clip
from data.keypoints import are_fractions, parse_pose
from data.shapes import BACKGROUND

RED, GREEN, BLUE = (200, 40, 40), (40, 180, 60), (40, 60, 200)


def card(k, height=48, width=64):
    quadrants = np.array([[RED, GREEN], [BLUE, [(16 + 8 * k) % 256] * 3]], np.uint8)
    return quadrants.repeat(height // 2, 0).repeat(width // 2, 1)


def quadrants(frame):
    """The colours in the middle of each quadrant, (4, 3)."""
    height, width, _ = frame.shape
    return frame[height // 4 :: height // 2, width // 4 :: width // 2].reshape(4, 3).astype(int)


def write_video(path, frames, codec="libx264", stamps=None, pix_fmt="yuv420p", options=None, setup=None, rate=25):
    import av  # here, because tests.gpu uses this file without PyAV

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options or {})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pix_fmt
        if setup:
            setup(stream)
        for k, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgba" if pixels.shape[2] == 4 else "rgb24")
            frame = frame.reformat(format=pix_fmt, dst_color_range=stream.codec_context.color_range or None)
            frame.pts, frame.time_base = stamps[k] if stamps else k, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def noisy_frames(count, height=48, width=64):
    """Each differs from all others, with enough motion that an encoder uses every type of frame."""
    texture = np.random.default_rng(0).integers(0, 255, (height // 4, width // 4 + count, 3), np.uint8)
    return [np.ascontiguousarray(texture.repeat(4, 0).repeat(4, 1)[:, k : k + width]) for k in range(count)]


def gif_folder(folder, clips=7, stills=0, frames=6):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(clips + stills):
        pixels = np.stack([np.roll(card(k), 5 * index + 2 * k, 1) for k in range(frames if index < clips else 1)])
        write_clip(folder / f"clip{index}x.{'gif' if index < clips else 'png'}", pixels, 10)
        (folder / f"clip{index}x.txt").write_text("card " * (index % 3) + f"number {index}")
    return folder


def write_person(path, colours, pose, size):
    """A photo, and OpenPose's JSON beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(figures.draw_figure(colours, pose, size)).save(path, quality=95)
    points = [value for x, y in pose * size[::-1] for value in (x, y, 1)]
    path.with_suffix(".json").write_text(json.dumps({"people": [{"pose_keypoints_2d": points}]}))


def people_folder(folder, people=4):
    """Three photos of 64x48 for each person."""
    rng = np.random.default_rng(0)
    for person in range(people):
        colours = rng.uniform(90, 255, (2, 3))
        for index in range(3):
            write_person(folder / f"{person}/{index}.jpg", colours, figures.random_pose(rng), (64, 48))
    return folder


def read_frames(path: str | Path) -> np.ndarray:
    """Read all frames of a file or frame folder as uint8 (T, H, W, 3), as a viewer would show them."""
    info = probe(Path(path), thorough=True)
    return read_window(Path(path), info, range(info.frames))


def parse_keypoints(text: str) -> np.ndarray:
    """Joints (18, 2) as x and y in pixels, with NaN for a missing joint. Bad input is a ValueError."""
    joints, _ = parse_pose(text)
    if are_fractions(joints):
        raise ValueError("its points are fractions, and not pixels: read_keypoints takes both")
    return joints


def matches_figure(picture: np.ndarray, colours: np.ndarray, pose: np.ndarray) -> bool:
    """Whether 75 % of each garment and 90 % of the background are off by 48 levels at most."""

    def fraction_correct(region: np.ndarray, colour: np.ndarray) -> float:
        return (np.abs(picture[region] - colour).max(-1) <= 48).mean()

    trousers, top, head = coverages(pose, picture.shape[:2]).values()
    trousers_colour, top_colour = colours
    return bool(
        fraction_correct((trousers == 1) & (top + head == 0), trousers_colour) >= 0.75
        and fraction_correct((top == 1) & (head == 0), top_colour) >= 0.75
        and fraction_correct(trousers + top + head == 0, BACKGROUND) >= 0.9
    )
