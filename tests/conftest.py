import compileall

import pytest
import torch
from hypothesis import settings

from tests.footage import gif_folder
from tests.launch import ROOT, run

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")
torch.set_num_threads(1)
for folder in ("models", "data"):  # where Python may not cache bytecode, each launch would compile them again
    compileall.compile_dir(ROOT / folder, quiet=1)


def is_quick(item):
    return not (item.get_closest_marker("slow") or item.get_closest_marker("long"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Slow and long tests run only when -m asks for them. Those of released sizes take turns, to fit in memory."""
    for item in items:
        trainer = item.callspec.params.get("trainer") if hasattr(item, "callspec") else None
        is_marked = item.get_closest_marker("each_trainer") or item.get_closest_marker("long")
        if trainer not in (None, "train_dit.py") and not is_marked:
            item.add_marker("slow")
        if "-full" in item.name or "released_sizes" in item.name:
            item.add_marker(pytest.mark.xdist_group("large"))
    items.sort(key=lambda item: "toy_size" not in item.name)  # the longest starts first, so that none runs alone
    if not config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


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
