import math

import pytest

import tformer
from tests.helpers import rows_of
from tformer.config.loading import built_in_experiments


def test_every_built_in_experiment_loads():
    assert len({tformer.load_experiment(name) for name in built_in_experiments()}) >= 11


@pytest.mark.parametrize("name, d_model", [("wmt14_base", 512), ("wmt14_big", 1024)])
def test_the_wmt_recipes_peak_at_the_papers_rate(name, d_model):
    experiment = tformer.load_experiment(name)
    assert experiment.model.d_model == d_model == experiment.model.d_ff // 4
    assert experiment.optimizer.learning_rate == pytest.approx(1 / math.sqrt(d_model * 4000), 0.01)


@pytest.mark.slow
def test_digits_are_read(tmp_path):
    model = tformer.train(tformer.load_experiment("digits", {"train.steps": 600}), tmp_path)
    assert model.results["test"]["accuracy"] > 0.6


@pytest.mark.slow
def test_grokking_memorises_first(tmp_path):
    tformer.train(tformer.load_experiment("grokking", {"train.steps": 500}), tmp_path)
    assert rows_of(tmp_path)[-1]["accuracy"] > 0.95
    assert rows_of(tmp_path, "valid")[-1]["accuracy"] < 0.5
