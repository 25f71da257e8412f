import pytest
import torch
from hypothesis import settings

from tests.footage import gif_folder
from tests.launch import run

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Slow tests run only when -m asks for them. Those of released sizes take turns, to fit in memory."""
    for item in items:
        trainer = item.callspec.params.get("trainer") if hasattr(item, "callspec") else None
        if trainer not in (None, "train_dit.py") and not item.get_closest_marker("each_trainer"):
            item.add_marker("slow")
        if "-full" in item.name or "released_sizes" in item.name:
            item.add_marker(pytest.mark.xdist_group("large"))
    if not config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Nine short GIFs and four stills, with captions."""
    return gif_folder(tmp_path_factory.mktemp("clips"), clips=9, stills=4)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A short text-to-video run on the built-in set. Tests must not change it."""
    out = tmp_path_factory.mktemp("trained")
    run(
        "train_dit.py", "--out", out, "--size", 16, "--frames", 4, "--steps", 12, "--warmup-steps", 0, "--save-every", 6
    )
    return out
