"""Our numbers against the originals'. PARITY_CASES=DIR runs exactly the cases in DIR."""

import os
from pathlib import Path

import pytest

from tests.launch import ROOT
from tests.parity import KINDS
from tests.reference import Case

CHOSEN = os.environ.get("PARITY_CASES")
PATHS = sorted(Path(CHOSEN or ROOT / "tests/cases").glob("*.npz"))


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * (p.stem.endswith("-full") and not CHOSEN)) for p in PATHS],
)
def test_case(path):
    case = Case(path)
    assert case.meta["kind"] in KINDS, "a kind of case that this version does not know"
    case.check(KINDS[case.meta["kind"]](case))


def test_there_are_cases():
    assert PATHS
