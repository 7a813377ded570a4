"""`format_1/run` is a run folder as version 0.1.0 wrote it. Never write it anew or edit it.

It has learned `format_1/pairs.tsv` by heart, with Muon and averaged weights.

`others.tar.xz` holds more of that version's folders, with their generated data and the
`commands.json` that made them: runs that today's rules would split otherwise or refuse, and a
sweep. `unquoted.tar.xz` has one of those again, on a table without the cell that now reads
differently. `readings.tar.xz` holds three runs on tables from pandas, and `bert.tar.xz` a run from
a tiny random BERT, whose token type 0 is folded into its positions. All paths were made neutral.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import tformer
from tests.helpers import contents, rows_of

FOLDER = Path(__file__).with_name("format_1")
RUN = FOLDER / "run"
PAIRS = [line.split("\t") for line in (FOLDER / "pairs.tsv").read_text("utf-8").splitlines()]
ENGLISH, DUTCH = map(list, zip(*PAIRS, strict=True))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


@pytest.fixture
def commands(tmp_path, monkeypatch):
    for name in ("others", "unquoted"):
        with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    listed = json.loads((tmp_path / "commands.json").read_text())
    # The built-in recipes have changed since, so such a run resumes through its config.json.
    for name in ("unquoted", "pairs", "books", "saved"):
        listed[name] = f"--experiment=runs/{name}/config.json --workdir=runs/{name} --data.dir=."
    return {name: line.split() for name, line in listed.items()}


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


@pytest.mark.slow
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


def test_finished_it_is_left_as_it_is(cli, copy):
    assert json.loads(resume(cli, copy).out) == json.loads((RUN / "results.json").read_text())
    assert contents(copy) == contents(RUN)


@pytest.mark.parametrize(
    "name",
    ["state", *(pytest.param(x, marks=pytest.mark.slow) for x in ("unquoted", "books", "saved"))],
)
def test_a_run_resumes_on_its_own_rows(cli, commands, name):
    run = Path("runs", name)
    unbroken = [rows_of(run, split)[-1] for split in ("train", "valid")]
    shutil.rmtree(run / "checkpoints" / "4")
    (run / "results.json").unlink()
    log = cli(*commands[name]).err
    assert "Resuming from step 2" in log and "batches changed" not in log
    for before in unbroken:
        now = rows_of(run, before.pop("split"))[-1]
        assert {x: now[x] for x in before} == pytest.approx(before, rel=1e-4)
    assert "Resuming from step 4" in cli(*commands[name], "--train.steps=5").err


@pytest.mark.slow
def test_a_run_whose_table_reads_differently_now_resumes_and_says_so(cli, commands):
    """One cell of pairs.tsv is quoted as pandas does it."""
    result = cli(*commands["pairs"], "--train.steps=5")
    assert result.status == 0 and "Resuming from step 4" in result.err
    assert "batches changed" in result.err


def test_its_own_command_names_the_one_that_resumes_it_if_the_recipe_has_changed(cli, commands):
    refusal = cli(*json.loads(Path("commands.json").read_text())["books"].split()).err
    assert "model.block was 'sequential'" in refusal and "books/config.json --workdir=" in refusal


@pytest.mark.slow
def test_a_variation_of_a_run_follows_todays_rules_on_the_same_text(cli, commands):
    varied = "--experiment=runs/books/config.json", "--data.dir=.", "--train.seed=1"
    assert json.loads(cli(*varied).out)["valid"]["dropped_overlap"] == 1
    Path("books/b.txt").unlink()
    assert "the train data is not the same" in cli(*varied, "--workdir=other").err


def test_a_sweep_keeps_its_trials_replaces_its_report_and_takes_more(commands):
    before, rates = contents("runs/sweep/trials"), {"optimizer.learning_rate": [0.1, 0.2, 0.3]}
    report = tformer.sweep("state.py", "runs/sweep", tformer.grid_sweep(rates), metric="min:size")
    assert before.items() < contents("runs/sweep/trials").items()
    # The old trials did not record their task's code, so the new one is ranked apart from them.
    assert sorted(row["rank"] for row in report.rows) == [1, 1, 2]
    assert "train.select" not in report.rows[0]
    assert isinstance(tformer.load("runs/state", experiment="state.py").params, nnx.State)


@pytest.mark.slow
def test_a_bert_without_token_types_fills_resumes_and_exports(cli, tmp_path, monkeypatch):
    with tarfile.open(FOLDER / "bert.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    tformer.export(tformer.load("bert"), "hf")
    for folder in ("bert", "hf"):
        [[best]] = tformer.load(folder).fill(["The cat [MASK]."], top=1)[0].gaps
        assert (best.token, round(best.probability, 4)) == ("-", 0.1979)  # As that version printed.
    unbroken = rows_of("bert")[-1]
    shutil.rmtree("bert/checkpoints/4")
    Path("bert/results.json").unlink()
    result = cli("--experiment=bert/config.json", "--workdir=bert", "--data.dir=.")
    assert "Resuming from step 2" in result.err
    assert rows_of("bert")[-1]["loss"] == pytest.approx(unbroken["loss"], rel=1e-4)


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


@pytest.mark.parametrize("name, changed", [("clean", False), ("pandas", True), ("index", False)])
@pytest.mark.slow
def test_a_run_goes_on_with_todays_reading_and_says_if_that_differs(
    cli, tmp_path, monkeypatch, name, changed
):
    with tarfile.open(FOLDER / "readings.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    flags = f"--experiment={name}/config.json", f"--workdir={name}", "--data.dir=."
    first, second = (cli(*flags, f"--train.steps={steps}").err for steps in (5, 6))
    assert "Resuming from step 4" in first and ("batches changed" in first) == changed
    assert "Resuming from step 5" in second and "batches" not in second
    if changed:
        assert "Data: 57 pairs" in first and "dropped 0 with an empty side" in first
