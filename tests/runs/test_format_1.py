"""`format_1/run` is a run folder as version 0.1.0 wrote it. Never write it anew or edit it.

It has learned `format_1/pairs.tsv` by heart, with Muon and averaged weights.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tformer
from tests.helpers import contents, rows_of

FOLDER = Path(__file__).with_name("format_1")
RUN = FOLDER / "run"
PAIRS = [line.split("\t") for line in (FOLDER / "pairs.tsv").read_text("utf-8").splitlines()]
ENGLISH, DUTCH = map(list, zip(*PAIRS, strict=True))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


def resume(cli, run, *flags):
    return cli(
        f"--experiment={run}/config.json", f"--workdir={run}", f"--data.dir={FOLDER}", *flags
    )


def test_it_opens_translates_and_scores_as_it_did(cli, copy, tmp_path):
    model = tformer.load(copy)
    assert model.translate(ENGLISH) == DUTCH
    found = json.loads(cli("evaluate", f"--checkpoint={copy}", f"--data.dir={FOLDER}").out)
    assert found["loss"] == pytest.approx(model.results["test"]["loss"], rel=1e-3)
    [row] = tformer.report(copy, output=tmp_path / "report").rows
    assert (row["finished"], row["test.exact_match"]) == (1, 1)
    assert contents(copy) == contents(RUN)


def test_it_resumes_to_the_weights_that_it_reached_unbroken(cli, copy):
    shutil.rmtree(copy / "checkpoints" / "120")
    (copy / "results.json").unlink()
    assert "Resuming from step 116" in resume(cli, copy).err
    for name in ("step", "tokens", "loss", "parameter_norm"):
        assert rows_of(copy)[-1][name] == pytest.approx(rows_of(RUN)[-1][name], rel=1e-3)
    before, unbroken, resumed = (
        np.asarray(tformer.load(run, step=step).params["embedding"]["tokens"])
        for run, step in ((RUN, 116), (RUN, 120), (copy, 120))
    )
    assert np.linalg.norm(resumed - unbroken) < 0.01 * np.linalg.norm(unbroken - before)
    assert resume(cli, copy, "--train.steps=122").status == 0
    assert tformer.load(copy, step=122).translate(ENGLISH) == DUTCH


def test_an_imported_tokenizers_roles_are_read(copy):
    (copy / "tokenizer_roles.json").write_text(
        """{"start": [2], "ends": [1, 2], "before_prompt": [], "before_source": [1],
        "after_source": [2], "pad": 0, "banned": [], "never_blank": false,
        "spellings_are_text": false, "target_scores": null}"""
    )
    tokenizer = tformer.load(copy).tokenizer
    assert (tokenizer.start_id, tokenizer.end_id, tokenizer.as_source([7])) == (2, 1, [1, 7, 2])


def test_a_newer_format_is_refused_by_name_and_left_alone(cli, copy, tmp_path):
    record = json.loads((RUN / "config.json").read_text("utf-8"))
    (copy / "config.json").write_text(json.dumps(record | {"format_version": 99, "novel": {}}))
    before = contents(copy)
    for result in (
        cli("translate", f"--checkpoint={copy}"),
        cli(f"--experiment={RUN}/config.json", f"--workdir={copy}", f"--data.dir={FOLDER}"),
        cli("report", f"--workdir={copy}"),
    ):
        assert result.status != 0 and "has format 99" in result.err
    assert contents(copy) == before
