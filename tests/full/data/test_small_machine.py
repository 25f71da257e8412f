"""A first run in a container, whose shared memory is small, on a device without room for the text encoder."""

import pytest

from tests.datasets import SMALL, write_mix
from tests.footage import gif_folder
from tests.launch import logged, refuse, run
from tests.runs import on_call

TINY = ["--preset", "tiny", "--set", "model.hidden_size=16", "model.depth=1", "model.num_heads=2"]


def limit(size):
    """A limit on the size of files also holds for those in shared memory."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, -1))"


def test_the_cache_is_filled_without_shared_memory_and_has_the_previews_prompts(tmp_path):
    data = gif_folder(tmp_path / "data", clips=1, frames=10)
    (tmp_path / "prompts.txt").write_text("|0|a kite|1|a tram")
    flags = ["--data", data, *SMALL, *TINY, "sampling.negative_prompt=blur", "sampling.aes=5", "sampling.steps=1"]
    flags += ["--size", 64, "--batch-size", 1, "--workers", 1, "--epochs", 1, "--sample-every", 3]
    flags += ["--prompts", tmp_path / "prompts.txt", "--cache", tmp_path / "cache", "--out", tmp_path / "run"]
    small = on_call("data.cache.CachedDataset.fill", [1], limit(30_000))  # a window takes 49 kB
    no_encoder = on_call("models.text_to_video.TextToVideo.to", [1], f"{limit(-1)}; data.cache.moved_to = None")
    run("train_dit.py", *flags, before=small + no_encoder)
    assert len(logged(tmp_path / "run")) == 3  # the windows that cover 10 frames
    assert len(list(tmp_path.glob("run/samples/step-3/*.gif"))) == 1 and len(list(tmp_path.glob("cache/text/*/*"))) == 3


@pytest.mark.parametrize("stack", ["torch.utils.data.default_collate", "torch.stack"])
def test_batches_that_do_not_fit_in_shared_memory_stop_the_run(tmp_path, stack):
    name = f"large{len(stack)}"
    (tmp_path / f"{name}.py").write_text(
        "import torch\n"
        "class Items(list):\n"
        "    def __init__(self, **arguments):\n"
        "        self.append({'video': torch.zeros(3, 2, 128, 128), 'text': 'a'})\n"
        "    def collate_fn(self, items):\n"
        f"        return {{'video': {stack}([item['video'] for item in items]), 'text': ['a'] * len(items)}}\n"
    )
    mix = write_mix(tmp_path, [0], {"dataset_target": f"{name}.Items"})
    flags = ["--mix", mix, *SMALL, *TINY, "--workers", 1, "--steps", 1, "--out", tmp_path / "run"]
    assert "--shm-size" in refuse("train_dit.py", *flags, before=limit(600_000))
