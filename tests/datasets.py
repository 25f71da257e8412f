"""Writing folders, manifests and mix files, and reading them as a trainer does."""

import io
import json
import tarfile
from pathlib import Path

from data.buckets import single_size_buckets
from data.clips import Source
from data.dataset import Index
from data.formats.manifest import read_manifest
from data.formats.rows import Layout
from data.scan import scan
from tests.launch import lines

SMALL = ["--size", 16, "--frames", 4, "--batch-size", 2, "--log-every", 1, "--sample-every", 0, "--val-every", 0]
SMALL += ["--preset", "tiny"]

SOURCE = Source(None, single_size_buckets((16, 16), 2, 2))


FILES = {"dataset_kwargs": {"data": "data"}}
MODULE = """
import random, torch

def prompt(record):
    return f"{record['caption']} at {record['place']}"

def spans(record):
    return [(0, 2, "first"), (2, 4, "second")]

class Indexed:
    def __init__(self, get_prompt_func, get_prompt_frame_spans_func, partition_id, num_partitions, count):
        print(f"partition {partition_id} of {num_partitions}", flush=True)
        self.rows = range(count)[partition_id::num_partitions]
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return {"video": torch.rand(3, 2, 8, 16) * random.random(), "text": f"row {self.rows[index]}"}

class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, **arguments):
        pass
    def __iter__(self):
        return ({"video": torch.full((3, 1, 16, 16), 9 * n, dtype=torch.uint8), "text": "grey"} for n in range(3))
    def collate_fn(self, items):
        return {"video": torch.stack([item["video"] for item in items]), "text": ["collated"] * len(items)}
"""


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_shard(path, members, mode="w"):
    """`members` is {name: content}, or pairs if names repeat."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def manifest(folder, *rows):
    (folder / "m.json").write_text(json.dumps(rows))
    return folder / "m.json"


def pairs(path, **layout):
    return [(Path(row.path).name, row.caption) for row in read_manifest(path, Layout(**layout)) if not row.problem]


def index_in(out):
    return Index(out / "data.jsonl", out / "problems", earlier=out / "data.jsonl")


def scanned(path, out, frames=4, thorough=False, **source):
    source = Source(path, single_size_buckets((16, 16), frames, 2), **source)
    [(train, val)] = scan([source], None, index_in(out), thorough)
    return train, val, {Path(line["path"]).name: line for line in lines(out / "data.jsonl")}


def write_mix(folder, index_map, *settings):
    """mix.json, and beside it mine.py."""
    content = {"rank_index_map": index_map, "dataset_setting": list(settings)}
    return make(folder, {"mine.py": MODULE, "mix.json": json.dumps(content)}) / "mix.json"
