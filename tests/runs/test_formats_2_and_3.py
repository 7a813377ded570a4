"""Each `format_N.tar.xz` holds a run folder of that format, and its data. Never write one anew.

The run has a layer of its own and two stages, and has learned `pairs.tsv` by heart. Its paths were
made neutral.
"""

import json
import shutil
import tarfile
from pathlib import Path

import jax
import pytest

import tformer
from tests.helpers import record_of, rows_of
from tformer.config.record import FORMAT_VERSION
from tformer.layers import attention_kernels

pytestmark = pytest.mark.slow


@pytest.fixture(params=range(2, FORMAT_VERSION + 1))
def extracted(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"format_{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert record_of("run")["format_version"] == request.param


@pytest.mark.parametrize("extracted", [2], indirect=True)
def test_an_edit_of_its_layer_or_of_tformers_is_refused(extracted, cli, monkeypatch):
    text, resume = Path("run/code/mine.py").read_text(), ["--workdir=run", "--data.dir=."]
    Path("mine.py").write_text(text.replace("return ", "return 2 * "))
    with pytest.raises(tformer.RunError, match="other code .in its layer"):
        tformer.load("run", experiment="mine.py")
    # This folder is older than the digest of the rows, which the release recorded.
    rows = tformer.text_task(tformer.load_experiment("run/code/mine.py", {"data.dir": "."}))
    (record := record_of("run"))["inputs"]["rows"] = rows.rows_digest
    Path("run/config.json").write_text(json.dumps(record))
    monkeypatch.setattr(attention_kernels, "attention", lambda query, *_, **__: 0 * query)
    jax.clear_caches()
    result = cli("--experiment=run/code/mine.py", *resume, "--train.steps=160")
    jax.clear_caches()
    assert "other code (the validation loss of step 150 was" in result.err


def test_it_opens_with_its_own_code_and_resumes_as_it_went_on_unbroken(extracted, cli):
    model, unbroken = tformer.load("run", experiment="run/code/mine.py"), rows_of("run")[-1]
    assert model.translate(["one", "two", "six"]) == ["een", "twee", "zes"]
    shutil.rmtree("run/checkpoints/150")
    Path("run/results.json").unlink()
    result = cli("--experiment=run/code/mine.py", "--workdir=run", "--data.dir=.")
    assert "Resuming from step 140" in result.err
    for name in ("step", "loss", "parameter_norm"):
        assert rows_of("run")[-1][name] == pytest.approx(unbroken[name], rel=1e-3)
