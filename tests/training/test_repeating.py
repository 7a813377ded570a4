"""A run's stages, its scores under other flags, and its repeat."""

import json
import shutil

import pytest

import tformer
from tests.helpers import ROOT, contents, record_of, rows_of

LINE = f"--experiment={ROOT}/tests/sweeps/line.py"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_that_went_on_keeps_its_stages_repeats_in_them_and_has_its_own_row(cli):
    linear = LINE, "--optimizer.schedule=linear"
    short = cli(*linear, "--workdir=runs/staged", "--train.steps=3").out
    staged = cli(*linear, "--workdir=runs/staged").out
    cli(*linear, "--workdir=runs/unbroken", "--train.seed=1")
    first, second = record_of("runs/staged")["stages"]
    assert (first["values"], second["start"]) == ({"train.steps": 3}, 3)
    assert first["results"] == json.loads(short)
    assert cli("--experiment=runs/staged/code/line.py").out == staged
    rates = [0.1 * (1 - step / (steps + 1)) for step, steps in enumerate([3] * 3 + [6] * 3, 1)]
    assert [row["learning_rate"] for row in rows_of("runs/staged_again")] == pytest.approx(rates)
    assert rows_of("runs/staged_again", "valid") == rows_of("runs/staged", "valid")
    rows = {row["stages"]: row["runs"] for row in tformer.report("runs").rows}
    assert rows == {"steps=3 until 3": "staged staged_again", "": "unbroken"}


def test_a_stage_that_was_interrupted_is_repeated_up_to_where_it_stopped(cli):
    experiment = tformer.load_experiment(LINE.split("=")[1], {"optimizer.schedule": "cosine"})
    with pytest.raises(ZeroDivisionError):
        tformer.train(experiment, "run", on_metrics=lambda row: 1 / (row["step"] - 2))
    tformer.train(tformer.load_experiment(experiment, {"train.steps": 9}), "run")
    tformer.train("run/code/line.py", "again")
    assert rows_of("again") == rows_of("run") and len(record_of("again")["stages"]) == 2


def test_more_steps_at_a_constant_rate_make_no_other_row(cli):
    for flags in (["--train.steps=3"], [], ["--train.seed=1", "--workdir=runs/other"]):
        cli(LINE, *flags)
    assert [row["finished"] for row in tformer.report("runs").rows] == [2]


@pytest.mark.slow
def test_a_finished_run_is_scored_anew_for_other_search_or_bleu_flags(
    cli, trained, copy_of_trained
):
    again = f"--experiment={trained}/config.json", f"--workdir={copy_of_trained}"
    before = json.loads((trained / "results.json").read_text())
    for flag in ("--decode.max_new_tokens=1", "--data.bleu_tokenizer=char"):
        results = json.loads(cli(*again, flag).out)
        expected = json.loads(cli("evaluate", f"--checkpoint={trained}", flag).out)
        assert expected.items() < results["test"].items() and results != before
    assert json.loads(cli(*again).out) == before
    assert rows_of(copy_of_trained) == rows_of(trained)


@pytest.mark.parametrize("flag", ["--train.log_every=1", "--train.seed=1", "--data.test="])
def test_a_repeat_or_a_variation_refuses_changed_data(cli, trained, corpus_dir, tmp_path, flag):
    shutil.copytree(corpus_dir, "data")
    for path in (tmp_path / "data").glob("train.*"):
        path.write_text("".join(path.read_text().splitlines(True)[:240]))
    repeat = f"--experiment={trained}/config.json", "--data.dir=data", "--workdir=again"
    result = cli(*repeat, flag)
    assert result.status == 1 and "the train data is not the same" in result.err
    assert not (tmp_path / "again").exists()


@pytest.mark.slow
def test_a_repeat_needs_no_tokenizer_file_and_a_resume_refuses_another(
    cli, trained, letters, tmp_path
):
    own = shutil.copy(trained / "tokenizer.json", tmp_path / "own.json")
    flags = f"--experiment={trained}/config.json", "--train.steps=2", f"--tokenizer.file={own}"
    results = cli(*flags, "--workdir=run").out
    own.write_text(letters.to_json())
    assert "tokenizer.file's hash was" in cli(*flags, "--workdir=run").err
    own.unlink()
    moved = shutil.copy(trained / "tokenizer.json", tmp_path / "moved.json")
    assert cli(*flags, "--workdir=run", f"--tokenizer.file={moved}").out == results
    assert cli("--experiment=run/config.json").out == results != ""


@pytest.mark.slow
def test_a_repeat_refuses_to_start_from_other_weights(cli, trained, copy_of_trained):
    flags = f"--experiment={trained}/config.json", "--train.eval_samples=0"
    cli(*flags, f"--train.init_from={copy_of_trained}", "--train.steps=2", "--workdir=run")
    assert cli("--experiment=run/config.json", "--workdir=same").status == 0
    cli(*flags, f"--workdir={copy_of_trained}", "--train.steps=301", "--train.select=last")
    assert "the weights of train.init_from" in cli("--experiment=run/config.json").err


def test_any_metric_of_validation_or_the_last_step_can_be_selected(cli):
    flags = LINE, "--train.eval_every=1", "--optimizer.learning_rate=0.5", "--train.steps=12"
    results = json.loads(cli(*flags, "--train.select=max:nearness").out)["valid"]
    rows = rows_of("runs/line", "valid")
    best = max(rows, key=lambda row: row["nearness"])
    assert best["step"] == results["step"] < min(rows, key=lambda row: row["loss"])["step"] < 11
    slope = tformer.load("runs/line", step="best").params["slope"]
    assert -abs(slope - 2) == pytest.approx(best["nearness"])
    assert json.loads(cli(*flags).out)["valid"] == results
    before = contents("runs/line")
    assert "has not kept" in cli(*flags, "--train.select=loss").err
    assert contents("runs/line") == before
    assert json.loads(cli(*flags, "--train.select=last").out)["valid"]["step"] == 12


def test_selecting_by_a_metric_that_validation_lacks_loses_no_step(cli):
    assert "which has loss, nearness" in cli(LINE, "--train.select=max:f1").err
    result = cli(LINE, "--train.select=max:nearness")
    assert json.loads(result.out)["valid"]["step"] == 6 and "train 1/6" not in result.err


@pytest.mark.parametrize("schedule, is_told", [("linear", True), ("constant", False)])
def test_more_steps_on_a_decayed_rate_are_told_with_the_branch_that_avoids_it(
    cli, schedule, is_told
):
    cli(LINE, f"--optimizer.schedule={schedule}", "--train.steps=3")
    log = cli(LINE, f"--optimizer.schedule={schedule}", "--train.steps=9").err
    assert ("goes from 0.025 to 0.06" in log) == ("--train.branch_from=" in log) == is_told
