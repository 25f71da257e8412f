"""Where an episode's actions are: in NAME.action.npy beside its clip, or in a LeRobot dataset's tables."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data.formats.media import as_unreadable, read_array
from data.formats.parsers import read_text
from data.formats.probe import UnreadableError
from data.formats.tables import json_rows, parquet_rows, parse_json
from models.runtime.console import InputError, import_extra, list_some, require

LEROBOT_INFO = "meta/info.json"
MAX_ACTION_SIZE = 1024


class ActionFile(NamedTuple):
    path: str
    first: int = 0  # the number in the video file of the frame that row 0 led to
    episode: int | None = None  # in a LeRobot table, which may hold many

    def read(self) -> np.ndarray:
        return _load(self.path, self.episode is not None).get(self.episode, np.empty((0, 1)))

    def leading_to(self, frames: np.ndarray) -> np.ndarray:
        """Every row between the first and the last of these frames."""
        return self.read()[frames[0] + 1 - self.first : frames[-1] + 1 - self.first].astype(np.float32)


@functools.lru_cache(maxsize=256)
def _load(name: str, is_table: bool) -> dict[int | None, np.ndarray]:
    path = Path(name)
    if not is_table:
        return {None: read_actions(path)}
    parquet = import_extra("pyarrow.parquet", "parquet", "a LeRobot dataset")
    with as_unreadable(path):
        column = "actions" if "actions" in parquet.read_schema(path).names else "action"
        table = parquet.read_table(path, columns=[column, "episode_index", "frame_index"])
        table = table.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
        rows = np.vstack(table[column].to_numpy())
    episodes, starts = np.unique(table["episode_index"].to_numpy(), return_index=True)
    return dict(zip(episodes.tolist(), np.split(rows, starts[1:]), strict=True))


def read_actions(path: Path) -> np.ndarray:
    rows = np.array(read_array(path))
    return rows[:, None] if rows.ndim == 1 else rows


def check_actions(rows: np.ndarray, name: object) -> None:
    if rows.ndim != 2 or rows.dtype.kind not in "biuf" or not 0 < rows.shape[1] <= MAX_ACTION_SIZE:
        found = f"{rows.dtype} {rows.shape}"
        raise UnreadableError(
            name, f"is {found}, not a row of 1 to {MAX_ACTION_SIZE} numbers for each frame"
        )
    if len(bad_rows := np.flatnonzero(~np.isfinite(rows).all(1))):
        raise UnreadableError(name, f"has NaN or infinity in row {list_some(bad_rows.tolist())}")


def lerobot_episodes(
    root: Path, camera: str | None
) -> Iterator[tuple[Path, tuple[int, int], list[str], ActionFile]]:
    """Each episode's video file, its frames there as [first, end), its tasks and its actions."""
    info = parse_json(read_text(root / LEROBOT_INFO), str(root / LEROBOT_INFO))
    try:
        key = _choose_camera(root, info["features"], camera)
        # Version 3 packs many episodes into each file. Version 2 has files for each episode.
        tables = sorted(root.glob("meta/episodes/*/*.parquet"))
        packed = (episode for table in tables for episode in parquet_rows(table))
        for episode in packed if tables else json_rows(root / "meta/episodes.jsonl", None):
            index = episode["episode_index"]
            paths = {}
            for kind, part in (("data_path", "data"), ("video_path", f"videos/{key}")):
                fields = {
                    "video_key": key,
                    "episode_index": index,
                    "episode_chunk": index // info["chunks_size"],
                }
                fields |= {name: episode.get(f"{part}/{name}") for name in ("chunk_index", "file_index")}
                paths[kind] = root / info[kind].format(**fields)
            first = round(episode.get(f"videos/{key}/from_timestamp", 0) * info["fps"])
            actions = ActionFile(str(paths["data_path"]), first + 1, index)  # row k is taken after frame k
            yield paths["video_path"], (first, first + episode["length"]), episode["tasks"], actions
    except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
        raise InputError(f"{root} is not a whole LeRobot dataset of version 2 or 3: {error!r}") from None


def _choose_camera(root: Path, features: dict[str, Any], name: str | None) -> str:
    cameras = [key for key, feature in features.items() if feature["dtype"] == "video"]
    require(cameras, f"{root} has no videos: make them with LeRobot's convert_image_to_video_dataset")
    chosen = [key for key in cameras if name in (None, key, key.rpartition(".")[2])]
    require(len(chosen) == 1, f"{root}: name one camera with --camera: {list_some(cameras, 12)}")
    return chosen[0]
