"""`format_2.tar.xz` holds a run folder of that format, and its data. Never write it anew.

The run has a layer of its own and two stages, and has learned `pairs.tsv` by heart. Its paths were
made neutral. If its own copy of its code is refused, `definitions.py` has changed what it records.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

import tformer
from tests.helpers import rows_of


@pytest.mark.slow
def test_it_opens_with_its_own_code_and_resumes_as_it_went_on_unbroken(cli, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    model, unbroken = tformer.load("run", experiment="run/code/mine.py"), rows_of("run")[-1]
    assert model.translate(["one", "two", "six"]) == ["een", "twee", "zes"]
    shutil.rmtree("run/checkpoints/150")
    Path("run/results.json").unlink()
    result = cli("--experiment=run/code/mine.py", "--workdir=run", "--data.dir=.")
    assert "Resuming from step 140" in result.err
    for name in ("step", "loss", "parameter_norm"):
        assert rows_of("run")[-1][name] == pytest.approx(unbroken[name], rel=1e-3)
