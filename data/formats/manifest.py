"""Listing a dataset's rows, from a folder, tar shards, a LeRobot dataset or a manifest. See `read_manifest`."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from data.formats.actions import LEROBOT_INFO, lerobot_episodes
from data.formats.captions import check_captions, sidecar_names, with_caption, with_sidecars
from data.formats.images import numbered_frames
from data.formats.media import MEDIA_SUFFIXES
from data.formats.parsers import read_text, shorten
from data.formats.paths import (
    MEDIA_NAME,
    URL,
    first_existing,
    fold_case,
    is_media,
    mentions,
    suffix_of,
    text_files,
    walk_folders,
)
from data.formats.probe import UnreadableError
from data.formats.rows import (
    CAPTION_COLUMNS,
    CAPTION_LISTS,
    FILE_LISTS,
    HEAD_ROWS,
    KNOWN_COLUMNS,
    PACKED,
    Layout,
    Row,
    as_caption,
    as_text,
    column_names,
    first_cell,
    listed_rows,
    make_row,
    table_rows,
)
from data.formats.tables import TABLE_SUFFIXES, NotAManifestError, column_name, parse_json
from data.formats.tars import Member, is_pattern, matching_shards, read_samples
from data.formats.videos import VIDEO_SUFFIXES
from models.runtime.console import InputError, MissingExtraError, list_some, print0

# The names of tables that count below the top folder too. See `find_manifest` for their ranks.
NAME_RANKS = {"captions.json": 0, "videos2caption.json": 3} | {
    f"metadata{suffix}": 3 for suffix in TABLE_SUFFIXES
}
ARCHIVE_SUFFIXES = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar")
BESIDE_FILES = (
    "packed: a shard among loose files is read only if the data is a pattern, such as 'FOLDER/*.tar'"
)
CHECKED_ROWS = 10_000  # if so many files have no caption, the dataset is taken to have none


def manifest_head(path: Path, layout: Layout) -> list[Row]:
    """A table's first rows if it names media files, else []. A broken one that does is an error."""
    try:
        head = list(itertools.islice(table_rows(path, layout), HEAD_ROWS))
    except (NotAManifestError, OSError):
        return []
    except InputError as error:
        if isinstance(error, MissingExtraError) or mentions(path, MEDIA_NAME):
            raise
        return []
    names_media = any(URL.match(row.name) or is_media(Path(row.path)) for row in head if row.name)
    return head if names_media else []


def find_manifest(folder: Path, files: list[str], layout: Layout, is_top: bool) -> Path | None:
    """The table or list that a folder is read by. Below the top folder, only the usual names count."""
    names = {fold_case(name): name for name in files}
    # One with a caption column wins. Then come metadata.*, any other table, two lists, and captions.json.
    ranks: dict[Path, tuple[bool, int]] = {}
    for folded, name in names.items():
        is_candidate = folded in NAME_RANKS or (is_top and folded.endswith(TABLE_SUFFIXES))
        if is_candidate and (head := manifest_head(folder / name, layout)):
            has_captions = not set(column_names(head)).isdisjoint(CAPTION_COLUMNS + layout.caption_columns)
            ranks[folder / name] = (has_captions, NAME_RANKS.get(folded, 2))
    file_list = first_existing(folder, names, FILE_LISTS)
    if file_list and first_existing(folder, names, CAPTION_LISTS):
        ranks[file_list] = (True, 1)
    best_rank = max(ranks.values(), default=None)
    best = [path for path, rank in ranks.items() if rank == best_rank]
    if len(best) > 1:
        found = list_some(path.name for path in best)
        raise InputError(f"{folder} has several manifests ({found}): give one of them as the data")
    return best[0] if best else None


def folder_rows(top: Path, layout: Layout) -> Iterator[Row]:
    """Walk a folder tree in sorted order. A folder's manifest also governs all folders below it.

    A captions.json only adds to the walk: it does not set the order, and leaves no file out.
    """
    listed: dict[Path, set[str]] = {}  # for each folder with a manifest, the case-folded paths in it
    described: dict[str, dict[object, Row]] = {}  # the rows of captions.json, by folded path and segment
    possible_frame_folders = []
    archives = []
    walk_errors: list[OSError] = []

    def file_row(path: Path) -> Row:
        return Row(path.relative_to(top).as_posix(), str(path), "")

    for folder, files in walk_folders(top, walk_errors):
        manifest_dir = next((parent for parent in folder.parents if parent in listed), None)
        manifest = None if manifest_dir else find_manifest(folder, files, layout, is_top=folder == top)
        if manifest and fold_case(manifest.name) == "captions.json":
            for row in table_rows(manifest, replace(layout, root=None)):
                described.setdefault(fold_case(row.path), {})[row.cut, row.crop] = row
        elif manifest:
            manifest_dir = folder
            listed[folder] = set()
            for row in listed_rows(manifest, layout):
                listed[folder].add(fold_case(row.path))
                yield row._replace(name=os.path.normpath(folder.relative_to(top) / row.name))
        media = [name for name in files if is_media(folder / name)]
        if manifest_dir:
            for name in media:
                # A manifest may list the file itself, or its folder as a clip of frames.
                if listed[manifest_dir].isdisjoint((fold_case(str(folder / name)), fold_case(str(folder)))):
                    yield file_row(folder / name)._replace(problem="the folder's manifest does not list it")
            continue

        archives += [folder / name for name in files if suffix_of(name) in ARCHIVE_SUFFIXES]
        clips = [folder / name for name in media]
        frames = numbered_frames(media)
        if len(frames) > 1 and (layout.frame_folders or fold_case(str(folder)) in described):
            clips = [folder, *(folder / name for name in sorted(set(media) - set(frames)))]
        elif len(frames) > 1 and not first_existing(folder, text_files(folder), sidecar_names(frames[0])):
            possible_frame_folders.append(folder)
        for row in map(file_row, clips):
            for entry in described.pop(fold_case(row.path), {(): row}).values():
                yield entry._replace(name=row.name, path=row.path)
    for segments in described.values():
        for row in segments.values():  # outside the folder, or missing
            yield row if os.path.exists(row.path) else row._replace(problem=row.problem or "no such file")
    for error in walk_errors:
        yield Row(error.filename, error.filename, "", problem=f"cannot be read: {error.strerror}")
    for path in archives:
        yield file_row(path)._replace(problem=BESIDE_FILES if suffix_of(path) == ".tar" else PACKED)
    if possible_frame_folders:
        examples = list_some(possible_frame_folders, 3)
        print0(f"read as stills, but --frame-folders would read each as one clip: {examples}")


def lerobot_rows(root: Path, layout: Layout) -> Iterator[Row]:
    for video, cut, tasks, actions in lerobot_episodes(root, layout.camera):
        columns = {"id": f"episode_{actions.episode:06}"}
        yield Row(columns["id"], str(video), as_text(tasks), columns=columns, cut=cut, actions=actions)


def find_shards(path: Path) -> list[Path]:
    """The shards of a pattern, a tar file or a folder. One that has been unpacked in place is read as a folder."""
    if is_pattern(path):
        return matching_shards(path)
    shards = [path] if suffix_of(path) == ".tar" and path.is_file() else []
    loose = 0
    for folder, files in walk_folders(path, []):
        shards += [folder / name for name in files if suffix_of(name) == ".tar"]
        loose += sum(suffix_of(name) in MEDIA_SUFFIXES for name in files)
        if loose > len(shards) + CHECKED_ROWS:
            break
    return shards if len(shards) > loose else []


def sample_row(members: dict[str, Member], layout: Layout) -> Row:
    """Its file is its video, else its picture. Names with a second dot, such as a.depth.mp4, come last."""
    ranks = {
        member: ("." not in extension, suffix_of(member.name) in VIDEO_SUFFIXES)
        for extension, member in members.items()
        if suffix_of(member.name) in MEDIA_SUFFIXES
    }
    best = [member for member, rank in ranks.items() if rank == max(ranks.values())]
    file = (best or list(members.values()))[0]
    row = Row(file.name, str(file), "", member=file)
    if len(best) != 1:
        names = list_some(members, 8)
        return row._replace(problem=f"not one clip or still: the members of its sample end in {names}")
    if "json" in members:
        try:
            content = parse_json(read_text(members["json"], encoding=layout.encoding), "its .json")
            fields = content if isinstance(content, dict) else {"text": content}
            cells = {column_name(key): cell for key, cell in fields.items()}
            caption = first_cell(cells, layout.caption_columns, as_caption)
        except InputError as error:
            return row._replace(problem=f"its metadata cannot be read: {error}")
        row = make_row(file.suffix, "", caption, cells)._replace(name=row.name, path=row.path, member=file)
    # The .json of a downloader often has a whole video's description, so the .txt outranks a column found by name.
    texts = {fold_case(os.path.basename(member.name)): member for member in members.values()}
    texts |= {"": members["txt"]} if "txt" in members else {}
    sidecars = [texts[name] for name in (*sidecar_names(os.path.basename(file.name)), "") if name in texts]
    if sidecars and not (layout.caption_column and row.caption):
        own = with_caption(row, sidecars[0], layout)
        return own._replace(caption=own.caption or row.caption)
    return row


def shard_rows(layout: Layout, top: str, shard: Path) -> list[Row]:
    """A row for each sample, named by its shard's path from `top`. A bad shard is one skipped row."""
    name = os.path.relpath(shard, top)
    try:
        rows = [sample_row(members, layout) for members in read_samples(shard)]
    except UnreadableError as error:
        return [Row(name, str(shard), "", problem=error.reason)]
    return [row._replace(name=f"{name}/{row.name}") for row in rows]


def read_manifest(
    path: Path, layout: Layout = Layout(), map_shards: Callable[..., Any] = map
) -> Iterator[Row]:
    """The rows of a folder, shards, a LeRobot dataset, a table, a list of files or a single clip."""
    path = Path(os.path.abspath(path))
    if not (path.exists() or is_pattern(path)):
        raise InputError(
            f"{path}: no such file or folder. Give a folder of clips, or a manifest such as a CSV"
        )
    if layout.root and not layout.root.is_dir():
        raise InputError(f"--root {layout.root}: no such folder")
    if (path / LEROBOT_INFO).is_file():
        return lerobot_rows(path, layout)
    rows: Iterator[Row]
    if shards := find_shards(path):
        top = os.path.commonpath([shard.parent for shard in shards])
        rows = itertools.chain.from_iterable(map_shards(functools.partial(shard_rows, layout, top), shards))
    elif path.is_dir():
        rows = folder_rows(path, layout)
    elif is_media(path):
        rows = iter([Row(path.name, str(path), "")])
    elif suffix_of(path) in ARCHIVE_SUFFIXES:
        raise InputError(f"{path} is {PACKED}")
    else:
        rows = listed_rows(path, layout)
    rows = with_sidecars(rows, layout)
    head = list(itertools.islice(rows, CHECKED_ROWS))
    if layout.captions:
        check_captions(path, [row for row in head if not row.problem], layout)
    # Other tools' columns for segments, such as start_time or bbox, differ in their units and order.
    if others := sorted(set(column_names(head)) - {*KNOWN_COLUMNS, *layout.caption_columns}):
        names = list_some(map(shorten, others), 12)
        print0(f"{path}: other columns: {names}. Only the columns cut and crop select a part of a file")
    return itertools.chain(head, rows)
