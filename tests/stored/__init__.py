"""What releases 0.1 and 0.2 stored and printed, frozen by make.py. Never make it again with newer code.

0.1.tar.xz, 0.2.tar.xz   a user's project folder: data, caches, and runs that have taken two or three steps
0.1.json, 0.2.json       each run's command, and the numbers that the release gave when it went on
flags-0.2.json           the flags in each script's --help
settings-0.2.json        the keys of --set that a dry run listed, with their values
manual-0.2/              the commands and programs of the manual, copied by hand
"""

import hashlib
import json
import tarfile
import time
from pathlib import Path

import torch

from tests.launch import lines

STORED = Path(__file__).parent
MADE_IN = "/tmp/nanoreel-project"  # the stored absolute paths start here, so each test sees a project that has moved
DATA_KEYS = ("status", "reason", "split", "frames", "height", "width", "fps", "caption")


def frozen(name):
    return json.loads((STORED / f"{name}.json").read_text())


def unpack(release, folder):
    with tarfile.open(STORED / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def inside(folder):
    """Code for `before` that makes this the working directory."""
    return f"import os; os.chdir({str(folder)!r})\n"


def entry_name(key):
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def entry_names(cache):
    return {path.stem for path in cache.glob("*/*/*.pt")}


def fill_until(job, is_enough):
    """The built-in set has 16,384 clips, so its cache is only begun."""
    while job.ranks[0].is_alive() and not is_enough():
        time.sleep(0.05)
    job.kill()


def metrics(out):
    """Each logged number that does not depend on the clock, from step 3 on."""
    columns = {}
    for line in lines(out / "metrics.jsonl"):
        for key, value in line.items():
            if line["step"] > 2 and key.startswith(("loss", "val_", "lr", "grad_norm", "epoch")):
                columns.setdefault(key, []).append(value)
    return columns


def data_rows(out, project):
    """data.jsonl's documented keys, one line of text for each file."""
    return [
        json.dumps([row["path"].removeprefix(f"{project}/"), *(row[key] for key in DATA_KEYS)])
        for row in lines(out / "data.jsonl")
    ]


def shared_weights(out):
    """The tensors of the files that a user shares, by file."""
    files = {"model.pt": torch.load(out / "model.pt", weights_only=True)["model"]}
    if (out / "lora.safetensors").exists():
        from safetensors.torch import load

        files["lora.safetensors"] = load((out / "lora.safetensors").read_bytes())
    return files


def distances(before, after):
    """How far each file's weights have moved."""
    return {
        file: torch.cat([(after[file][key] - tensor).flatten() for key, tensor in weights.items()]).norm().item()
        for file, weights in before.items()
    }
