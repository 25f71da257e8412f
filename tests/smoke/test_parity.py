"""Our numbers against the originals', at small sizes. PARITY_CASES=DIR runs exactly the cases in DIR."""

import os
from pathlib import Path

import pytest

from tests.parity import KINDS
from tests.reference import CASES, Case

CHOSEN = os.environ.get("PARITY_CASES")
PATHS = [path for path in sorted(Path(CHOSEN or CASES).glob("*.npz")) if CHOSEN or not path.stem.endswith("-full")]
assert PATHS, "there are no cases"


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_case(path):
    case = Case(path)
    assert case.meta["kind"] in KINDS, "a kind of case that this version does not know"
    case.check(KINDS[case.meta["kind"]](case))
