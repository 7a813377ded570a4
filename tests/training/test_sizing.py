"""Runs that are sized to their corpus, and the warning that a run overfits."""

import dataclasses
import json
import logging

import pytest

import tformer
from tests.helpers import BRIEF_TRANSLATION, record_of, rows_of, write_table
from tests.training.toy import task, toy
from tformer import ConfigError
from tformer.config.schedules import with_budget
from tformer.tasks.text_task import _warn_of_overfitting

SIZED_TRANSLATION = [x for x in BRIEF_TRANSLATION if not x.startswith("--train.steps")]


def steps_of(experiment, tokens):
    return with_budget(experiment, 100, tokens // 100).train.steps


def recipe(**train):
    return tformer.Experiment(
        train=tformer.TrainConfig(scaled_epochs=6, batch_tokens=2000, **train)
    )


@pytest.mark.parametrize(
    "tokens, steps",
    [(10**6, 3000), (4 * 10**6, 6000), (10**4, 300), (36 * 10**6, 18000), (100, 200)],
)
def test_the_steps_grow_with_the_root_of_the_corpus(tokens, steps):
    assert steps_of(recipe(), tokens) == steps


@pytest.mark.parametrize(
    "length, steps",
    [
        ({"steps": 7}, 7),
        ({"steps": 100_000}, 100_000),
        ({"tokens": 8000}, 4),
        ({"epochs": 2}, 1000),
    ],
)
@pytest.mark.parametrize("how", ["file", "flag", "replace"])
def test_a_length_that_the_user_sets_holds(length, steps, how):
    experiment = {
        "file": recipe(**length),
        "flag": tformer.load_experiment(recipe(), {f"train.{x}": y for x, y in length.items()}),
        "replace": dataclasses.replace(
            recipe(), train=dataclasses.replace(recipe().train, **length)
        ),
    }[how]
    assert steps_of(experiment, 10**6) == steps


def test_scaled_epochs_are_refused_beside_a_length_that_is_set(tmp_path):
    with pytest.raises(
        ConfigError, match="scaled_epochs would do nothing, because the experiment sets"
    ):
        tformer.train(toy({"train.scaled_epochs": 2}), tmp_path)


def task_of_100_rows(experiment):
    return dataclasses.replace(task(experiment), rows_per_epoch=100)


def sized(overrides=None):
    """A hundred tokens are a ten-thousandth of a million, so 0.2 epochs become 20: 250 steps."""
    train = tformer.TrainConfig(scaled_epochs=0.2, batch_tokens=8)
    experiment = dataclasses.replace(toy(), task=task_of_100_rows, train=train)
    return tformer.load_experiment(experiment, overrides)


def last_step(run):
    assert rows_of(run)[-1]["step"] == record_of(run)["train"]["steps"]
    return rows_of(run)[-1]["step"]


def test_a_sized_run_goes_on_to_its_size_stays_there_and_can_be_raised(tmp_path):
    for given, steps in (
        ({"train.steps": 3}, 3),
        ({}, 250),
        ({}, 250),
        ({"train.steps": 260}, 260),
    ):
        tformer.train(sized(given), tmp_path)
        assert last_step(tmp_path) == steps


def test_a_short_sized_run_validates_eight_times(tmp_path):
    tformer.train(sized(), tmp_path)
    assert [row["step"] for row in rows_of(tmp_path, "valid")] == [*range(32, 250, 32), 250]


@pytest.mark.slow
def test_a_sized_branch_of_a_recipe_keeps_its_own_length(cli, tmp_path):
    write_table(tmp_path / "pairs.tsv", [(f"to {n}", f"tot {n}") for n in range(40)])
    flags = [*SIZED_TRANSLATION, f"--data.train={tmp_path}/pairs.tsv", "--train.batch_tokens=192"]
    cli(*flags, "--train.scaled_epochs=1", f"--workdir={tmp_path}/trunk")
    flags += [f"--train.branch_from={tmp_path}/trunk", f"--workdir={tmp_path}/branch"]
    cli(*flags, "--train.scaled_epochs=4")
    assert last_step(tmp_path / "branch") > last_step(tmp_path / "trunk")
    assert "is finished" in cli(*flags, "--train.scaled_epochs=4").err


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{}, {"train.epochs": 20}])
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_a_wider_sweep_knows_trials_whose_steps_follow_from_the_data(tmp_path, budget, is_adaptive):
    experiment = sized(budget | {"optimizer.schedule": "linear"})
    tformer.sweep(experiment, tmp_path, [{"train.batch_tokens": 10}])
    space = {"train.batch_tokens": [10, 8], "train.seed": [0]}
    wider = tformer.adaptive_sweep(space, 2) if is_adaptive else tformer.grid_sweep(space)
    tformer.sweep(experiment, tmp_path, wider)
    assert sorted(map(last_step, (tmp_path / "trials").iterdir())) == [200, 250]


def test_any_built_in_experiment_can_be_sized():
    changes = {"train.scaled_epochs": 6, "train.batch_tokens": 2000}
    assert steps_of(tformer.load_experiment("shakespeare", changes), 10**6) == 3000


@pytest.mark.parametrize(
    "flags",
    [
        "--experiment=translation",
        "--experiment=language_model --optimizer.name=adamw --optimizer.momentum=",
    ],
)
def test_a_sized_recipes_config_is_printed_without_its_data(cli, flags):
    assert json.loads(cli(*flags.split(), "--print_config").out)["train"]["scaled_epochs"]


@pytest.mark.parametrize("name", ["translation", "language_model", "cloze"])
def test_the_recipes_for_a_users_text_are_sized_to_it(name):
    experiment = tformer.load_experiment(name)
    assert steps_of(experiment, 9 * 10**6) == pytest.approx(3 * steps_of(experiment, 10**6), abs=3)


@pytest.mark.parametrize(
    "valid, train, is_told",
    [
        ([3, 2, 2.5], [3, 2, 1], True),
        ([3, 2, 1.9], [3, 2, 1], False),
        ([3, 2, 2.01], [3, 2, 1], False),
        ([3, 0.001, 0.002], [3, 2, 1], False),
        ([3, 2, 2.5], [3, 2, 2.6], False),  # It has become unstable, which dropout would not cure.
    ],
)
def test_only_a_validation_loss_that_rises_alone_is_overfitting(caplog, valid, train, is_told):
    splits = {"train": train, "valid": valid}
    rows = [{"split": x, "step": n + 1, "loss": splits[x][n]} for n in range(3) for x in splits]
    with caplog.at_level(logging.WARNING):
        _warn_of_overfitting(rows, "")
    assert ("rose from 2 at step 2 to 2.5 at step 3" in caplog.text) == is_told == bool(caplog.text)


@pytest.mark.slow
def test_a_sized_run_that_learns_its_pairs_by_heart_says_so_and_repeats(cli, tmp_path):
    write_table(tmp_path / "train.tsv", [("a", "x"), ("b", "y")])
    write_table(tmp_path / "valid.tsv", [("c", "zzz")])
    data = f"--data.dir={tmp_path}", "--data.train=train.tsv", "--data.valid=valid.tsv"
    flags = [*SIZED_TRANSLATION, "--train.batch_tokens=384", "--train.eval_every=10"]
    run, again = tmp_path / "run", tmp_path / "again"
    assert "overfits" in cli(*flags, *data, f"--workdir={run}").err
    assert "is finished" in cli(*flags, *data, f"--workdir={run}").err
    cli(f"--experiment={run}/config.json", f"--workdir={again}")
    assert [x["loss"] for x in rows_of(again)] == [x["loss"] for x in rows_of(run)]


@pytest.mark.slow
def test_a_run_whose_recipe_has_changed_goes_on_by_the_flags_that_the_refusal_names(cli, tmp_path):
    write_table(tmp_path / "pairs.tsv", [(f"to {n}", f"tot {n}") for n in range(40)])
    flags = *BRIEF_TRANSLATION, f"--data.train={tmp_path}/pairs.tsv", f"--workdir={tmp_path}/run"
    cli(*flags, "--model.block=sequential")
    named = cli(*flags).err.partition("goes on as it was with")[2].split()
    assert cli(*named, "--train.steps=3").status == 0
    assert last_step(tmp_path / "run") == 3
