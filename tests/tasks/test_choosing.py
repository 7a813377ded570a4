"""`train.objective`, and the objective that follows from a model's stacks."""

import json

import pytest

import tformer
from tests.helpers import small_config, tiny_experiment
from tformer.config.experiment import with_values
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.config.record import to_record
from tformer.runs.resuming import changes
from tformer.tasks.objectives import OBJECTIVES, objective_for


@pytest.mark.parametrize(
    "stacks, name, method",
    [
        ({}, "translation", "translate"),
        ({"encoder_layers": 0}, "next_token", "generate"),
        ({"decoder_layers": 0}, "masked_lm", "fill"),
    ],
)
def test_the_objective_follows_from_the_stacks_unless_it_is_named(letters, stacks, name, method):
    objective = objective_for(small_config(**stacks))
    assert objective.spec.name == name
    with pytest.raises(tformer.InputError, match=f"cannot classify: use {method}"):
        tformer.Model({}, small_config(**stacks), letters).classify(["a"])
    assert objective_for(small_config(**stacks), name) is objective


def test_every_objective_that_the_config_accepts_has_its_code():
    assert OBJECTIVES.keys() == OBJECTIVE_SPECS.keys()


@pytest.mark.parametrize(
    "flags, message",
    [
        (
            "--train.objective=cloze",
            "one of translation, next_token, masked_lm, classification, not 'cloze'",
        ),
        (
            "--train.objective=next_token",
            "train.objective=next_token needs model.encoder_layers=0 and model.decoder_layers",
        ),
        (
            "plan --train.objective=translation --model.decoder_layers=0",
            "or use train.objective=masked_lm",
        ),
        (
            "--experiment=grokking --train.objective=translation",
            "train.objective=translation needs",
        ),
    ],
)
def test_an_objective_that_does_not_fit_is_refused(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*flags.split())
    assert result.status != 0 and message in result.err and not list(tmp_path.iterdir())


def test_naming_the_objective_that_a_run_has_is_no_change(tmp_path):
    unset = tiny_experiment(tmp_path)
    named = with_values(unset, {"train.objective": "translation"})
    older = json.loads(json.dumps(to_record(unset)))
    del older["train"]["objective"]
    assert changes(older, named) == changes(to_record(named), unset) == {}


@pytest.mark.slow
def test_a_run_resumes_under_the_name_of_its_objective(corpus_dir, tmp_path):
    brief = {"train.steps": 1, "train.eval_samples": 0, "decode.max_new_tokens": 2}
    tformer.train(tiny_experiment(corpus_dir, brief), tmp_path)
    named = brief | {"train.steps": 2, "train.objective": "translation"}
    model = tformer.train(tiny_experiment(corpus_dir, named), tmp_path)
    assert model.results["valid"]["trained_steps"] == 2
