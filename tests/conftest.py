"""Fixtures of every tier. tests/README.md says what each tier holds."""

import compileall
import os

import pytest
import torch

from tests.footage import gif_folder
from tests.launch import ROOT, run
from tests.runs import TRAINERS, Trainer

MAY_SKIP = ("needs ../shared", "needs a download")

os.environ["TORCH_HOME"] = str(ROOT / ".pytest_cache/torch")  # or remembered fingerprints would go to the home folder
torch.set_num_threads(1)
for folder in ("models", "data"):  # where Python may not cache bytecode, each launch would compile them again
    compileall.compile_dir(ROOT / folder, quiet=1)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help=f"a skip is an error, unless it {' or '.join(MAY_SKIP)}")


def fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips") and not any(why in str(report.longrepr) for why in MAY_SKIP):
        report.outcome = "failed"
        report.longrepr = f"--no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Nine short GIFs and four stills, with captions."""
    return gif_folder(tmp_path_factory.mktemp("clips"), clips=9, stills=4)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A short text-to-video run on the built-in set. Tests must not change it."""
    out = tmp_path_factory.mktemp("trained")
    flags = ["--size", 16, "--frames", 4, "--steps", 12, "--warmup-steps", 0, "--save-every", 6]
    run("train_dit.py", "--out", out, *flags)
    return out


@pytest.fixture(scope="session", params=TRAINERS)
def trainer(request, tmp_path_factory):
    """Each of the four in turn."""
    return Trainer(request.param, tmp_path_factory.mktemp("data"))
