"""Each example asserts what it shows."""

import sys

import pytest

from tests.helpers import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path):
    result = run([sys.executable, str(path)])
    assert result.returncode == 0 and result.stdout, result.stderr
