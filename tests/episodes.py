"""Episodes whose pixels and actions both say which frame of which episode they belong to."""

import json

import numpy as np

from data.formats.writer import write_clip
from tests.footage import write_video


def numbered_clip(episode, frames):
    """Red is eight times the frame's number, and green eight times the episode's."""
    clip = np.zeros((frames, 16, 16, 3), np.uint8)
    clip[..., 0], clip[..., 1] = 8 * np.arange(frames)[:, None, None], 8 * episode
    return clip


def numbers_in(video):
    """(3, T, H, W) -> each frame's (number, episode)."""
    return (np.asarray(video)[:2, :, 0, 0].T / 8).round().astype(int)


def numbered_actions(episode, frames):
    """Row k is (k, episode)."""
    return np.stack([np.arange(frames), np.full(frames, episode)], axis=1).astype(np.float32)


def episode_folder(folder, episodes=3, frames=30):
    """GIFs at 10 frames a second."""
    for episode in range(episodes):
        write_clip(folder / f"{episode:03}.gif", numbered_clip(episode, frames), fps=10)
        np.save(folder / f"{episode:03}.action.npy", numbered_actions(episode, frames))
    return folder


def lerobot_folder(root, version, lengths, cameras=("top",)):
    """In LeRobot's layout, row k holds the action that leads to frame k + 1. A second camera's videos are black."""
    import pyarrow as arrow
    import pyarrow.parquet as parquet

    def write_table(path, rows):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(arrow.Table.from_pylist(rows), root / path)

    keys = [f"observation.images.{camera}" for camera in cameras]
    info = {"codebase_version": f"v{version}.0", "fps": 10, "chunks_size": 5}
    info["features"] = {"action": {"dtype": "float32"}} | {key: {"dtype": "video"} for key in keys}
    if version == 3:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    else:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    tables, videos, listing = {}, {}, []
    for episode, length in enumerate(lengths):
        names = {"episode_index": episode, "episode_chunk": episode // 5, "chunk_index": 0}
        entry = {"episode_index": episode, "length": length, "tasks": [f"task {episode}"]}
        entry |= {"data/chunk_index": 0, "data/file_index": episode // 7}
        steps = [{"action": [k + 1.0, episode], "episode_index": episode, "frame_index": k} for k in range(length)]
        tables.setdefault(info["data_path"].format(**names, file_index=episode // 7), []).extend(steps)
        for key in keys:
            frames = videos.setdefault(info["video_path"].format(**names, video_key=key, file_index=episode // 4), [])
            place = {"chunk_index": 0, "file_index": episode // 4, "from_timestamp": len(frames) / 10}
            entry |= {f"videos/{key}/{name}": value for name, value in place.items()}
            frames.extend(numbered_clip(episode, length) * (key == keys[0]))
        listing.append(entry if version == 3 else {name: entry[name] for name in ("episode_index", "length", "tasks")})
    for path, rows in tables.items():
        write_table(path, rows)
    for path, frames in videos.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        write_video(root / path, frames, "libx264rgb", pix_fmt="rgb24", options={"crf": "0", "g": "2"}, rate=10)
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    if version == 3:
        write_table("meta/episodes/chunk-000/file-000.parquet", listing)
    else:
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in listing))
    return root


def assert_aligned(video, actions):
    """The actions are those of every frame after the window's first, up to its last."""
    (first, episode), *_, (last, _) = numbers_in(video)
    assert last > first and actions.tolist() == [[k, episode] for k in range(first + 1, last + 1)]
