"""A ranking compares like with like."""

import dataclasses
import json

import pytest

import tformer
from tests.helpers import ROOT, record_of, rows_of, tiny_experiment
from tests.reports.written import write_run

LINE = ROOT / "tests" / "sweeps" / "line.py"
RATE = "optimizer.learning_rate"
BRIEF = {"train.steps": 2, "train.eval_samples": 0, "decode.max_new_tokens": 2, "data.test": ""}


def on_text(name):
    """The line's task, with a validation text that its option `note` names."""
    experiment = tformer.load_experiment(LINE, {"options.note": name})

    def task(it):
        return dataclasses.replace(experiment.task(it), fingerprints={"valid": it.options.note})

    return dataclasses.replace(experiment, task=task)


@pytest.mark.slow
def test_runs_that_were_scored_on_different_text_are_never_ranked_together(tmp_path):
    sweep = tformer.grid_sweep({"options.note": ["a", "b"], RATE: [0.1, 0.3]})
    tformer.sweep(on_text("a"), tmp_path, sweep)
    report = tformer.report(tmp_path, baseline="note=a,learning_rate=0.1")
    found = [(row["options.note"], row[RATE], row["rank"]) for row in report.rows]
    assert found == [("a", 0.3, 1), ("a", 0.1, 2), ("b", 0.3, 1), ("b", 0.1, 2)]
    assert [row["difference"] is None for row in report.rows] == [False, True, True, True]
    assert "ranked only within their group" in report.text


def test_nor_do_they_guide_a_search(tmp_path):
    space = {"options.note": ["a", "b"], RATE: [0.1, 0.3]}
    with pytest.raises(tformer.ConfigError, match="scored on different text"):
        tformer.sweep(on_text("a"), tmp_path, tformer.adaptive_sweep(space, 4))


@pytest.mark.slow
def test_a_sweep_over_max_rows_has_one_validation_text(corpus_dir, tmp_path):
    experiment = tiny_experiment(corpus_dir, BRIEF | {"data.valid": ""})
    report = tformer.sweep(experiment, tmp_path, tformer.grid_sweep({"data.max_rows": [90, None]}))
    assert len({record_of(run)["fingerprints"]["valid"] for run in tmp_path.glob("trials/*")}) == 1
    assert [row["rank"] for row in report.rows] == [1, 2]


@pytest.mark.slow
def test_bits_per_byte_decides_between_tokenizers_in_an_adaptive_search_too(
    corpus_dir, tmp_path, monkeypatch
):
    import optuna

    told, create = [], optuna.trial.create_trial
    monkeypatch.setattr(
        optuna.trial, "create_trial", lambda **x: told.append(x["value"]) or create(**x)
    )
    search = tformer.adaptive_sweep({"tokenizer.vocab_size": [260, 330]}, 3)
    best, other = tformer.sweep(tiny_experiment(corpus_dir, BRIEF), tmp_path, search).rows
    assert best["tokenizer.vocab_size"] == 330 and best["valid.loss"] > other["valid.loss"]
    assert best["valid.bits_per_byte"] < other["valid.bits_per_byte"]
    assert sorted(told[-2:]) == [best["valid.bits_per_byte"], other["valid.bits_per_byte"]]


def test_the_sweeps_metric_chooses_each_trials_step_and_the_table_shows_it(tmp_path):
    experiment = tformer.load_experiment(LINE, {"train.eval_every": 1, "train.steps": 12})
    sweep = tformer.grid_sweep({RATE: [0.4, 0.5]})
    report = tformer.sweep(experiment, tmp_path, sweep, metric="max:nearness")
    for row in report.rows:
        run = tmp_path / "trials" / row["runs"]
        best = max(rows_of(run, "valid"), key=lambda each: each["nearness"])
        assert (row["step"], row["valid.nearness"]) == (best["step"], best["nearness"])
        assert record_of(run)["train"]["select"] == "max:nearness"
    assert "step" in report.text.split("\n")[0].split()
    # A wider sweep keeps those trials, and its new ones follow them.
    wider = tformer.grid_sweep({RATE: [0.4, 0.5], "train.seed": [0, 1]})
    report = tformer.sweep(experiment, tmp_path, wider)
    assert [row["finished"] for row in report.rows] == [2, 2]
    assert "valid nearness ↑" in report.text
    assert "train.select=max:nearness chose" in tformer.report(tmp_path, metric="loss").text


def test_another_metric_scores_earlier_trials_anew_or_is_refused(tmp_path):
    for kept in (12, 2):
        overrides = {"train.eval_every": 1, "train.steps": 12, "train.keep_checkpoints": kept}
        overrides["train.checkpoint_every"] = 1
        sweep = tformer.load_experiment(LINE, overrides), tmp_path / str(kept), [{RATE: 0.5}]
        tformer.sweep(*sweep)
        best = max(rows_of(next(sweep[1].glob("trials/*")), "valid"), key=lambda x: x["nearness"])
        if kept == 12:
            assert tformer.sweep(*sweep, metric="max:nearness").rows[0]["step"] == best["step"]
    with pytest.raises(tformer.RunError, match="has not kept.*--train.select=min:loss"):
        tformer.sweep(*sweep, metric="max:nearness")


def test_a_metric_that_only_the_results_have_leaves_the_step_to_the_loss(tmp_path):
    [row] = tformer.sweep(LINE, tmp_path, [{}], metric="max:at_the_end").rows
    assert row["rank"] == 1 and record_of(tmp_path / "trials/base")["train"]["select"] == ""


def test_a_field_that_did_nothing_is_named_and_its_runs_share_a_rank(tmp_path):
    sweep = tformer.grid_sweep({"train.label_smoothing": [0.0, 0.2], RATE: [0.1, 0.3]})
    report = tformer.sweep(LINE, tmp_path, sweep)
    assert [row["rank"] for row in report.rows] == [1, 1, 3, 3]
    assert (
        "\ntrain.label_smoothing did nothing" in report.text
        and report.text.count("did nothing") == 1
    )


@pytest.mark.parametrize(
    "name, fixed, field",
    [
        ("digits", {"optimizer.name": "adamw"}, "optimizer.weight_decay"),
        ("grokking", {}, "train.label_smoothing"),
    ],
)
def test_a_shipped_experiment_refuses_a_sweep_over_a_field_it_ignores(tmp_path, name, fixed, field):
    experiment = tformer.load_experiment(name, fixed | {"train.steps": 1})
    with pytest.raises(tformer.ConfigError, match="would do nothing"):
        tformer.sweep(experiment, tmp_path, tformer.grid_sweep({field: [0.0, 0.1]}))
    assert not list(tmp_path.iterdir())


def test_another_training_text_needs_its_validation_text_named(corpus_dir, tmp_path):
    with pytest.raises(tformer.ConfigError, match="data.valid is still valid"):
        tformer.sweep(tiny_experiment(corpus_dir), tmp_path, [{"data.train": "numbers:train"}])


@pytest.mark.slow
def test_finished_trials_are_scored_anew_for_another_search(corpus_dir, tmp_path):
    for beams in (1, 2):
        experiment = tiny_experiment(corpus_dir, BRIEF | {"decode.beam_size": beams})
        tformer.sweep(experiment, tmp_path, [{}])
    first, second = record_of(tmp_path / "trials/base")["stages"]
    assert first["values"] == {"decode.beam_size": 1} and second["start"] == 2
    assert json.loads((tmp_path / "trials/base/results.json").read_text())["valid"]["step"] == 2


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
@pytest.mark.parametrize("objective, ranks", [("classification", [1, 2]), (None, [1, 1])])
def test_a_classifiers_metrics_compare_across_tokenizers(tmp_path, metric, objective, ranks):
    for size in (300, 400):
        values = {
            "tokenizer.vocab_size": size,
            "train.objective": objective,
            "model.decoder_layers": 0,
        }
        write_run(folder := tmp_path / str(size), values, 1.0, fingerprints={"valid": "the same"})
        results = {"loss": size / 1000, "accuracy": size / 1000}
        (folder / "results.json").write_text(json.dumps({"valid": results}))
        (folder / "tokenizer.json").write_text(str(size))
    assert [row["rank"] for row in tformer.report(tmp_path, metric=metric).rows] == ranks
