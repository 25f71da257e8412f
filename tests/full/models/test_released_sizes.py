"""Our numbers against the originals', at the released sizes. They share one file, so that no two run at once."""

import pytest

from tests.parity import KINDS
from tests.reference import CASES, Case

PATHS = sorted(CASES.glob("*-full.npz"))
assert PATHS, "there are no cases"


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_case(path):
    case = Case(path)
    case.check(KINDS[case.meta["kind"]](case))
