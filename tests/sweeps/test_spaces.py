import collections
import math
import random
import re

import jax
import numpy as np
import pytest
import scipy.stats

import tformer
from tests.helpers import ROOT
from tformer.config.loading import built_in_experiments
from tformer.sweeps.trials import SweepFolder

LINE = ROOT / "tests" / "sweeps" / "line.py"


def test_a_grid_is_every_combination_with_the_last_axis_fastest():
    found = tformer.grid_sweep({"a": [1, 2], "b": (x for x in "xy")})
    assert [tuple(each.values()) for each in found] == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]


def test_random_draws_cover_their_ranges_evenly_and_extend_earlier_ones():
    axes = {"rate": tformer.Range(1e-4, 1.0, log=True), "depth": tformer.Range(1, 4)}
    draws = tformer.random_sweep(axes, 2000)
    assert draws[:5] == tformer.random_sweep(axes, 5) != tformer.random_sweep(axes, 5, seed=1)
    decades = collections.Counter(math.ceil(math.log10(each["rate"])) for each in draws)
    depths = collections.Counter(each["depth"] for each in draws)
    assert [decades[n] for n in range(-3, 1)] == pytest.approx([500] * 4, abs=75)
    assert depths == pytest.approx(dict.fromkeys([1, 2, 3, 4], 500), abs=75)


def test_a_random_sweep_has_as_many_different_trials_as_were_asked_for():
    axes = {"optimizer.learning_rate": tformer.Range(1e-4, 1e-2, log=True)}
    rates = [each["optimizer.learning_rate"] for each in tformer.random_sweep(axes, 5000)]
    assert len(set(rates)) == 5000
    assert scipy.stats.kstest(np.log10(rates), "uniform", (-4, 2)).pvalue > 0.01
    # As 0.1.0 drew them, with its repeats.
    sources = (random.Random(f"0 {index} optimizer.learning_rate") for index in range(100))
    earlier = {float(f"{math.exp(x.uniform(math.log(1e-4), math.log(1e-2))):.3g}") for x in sources}
    assert len(earlier) == 97 and earlier < set(rates[:100])


def test_a_space_that_is_too_small_is_tried_whole_and_says_so(caplog):
    axes = {"a": ["x", "y", "x"], "b": tformer.Range(1, 3)}
    assert len({tuple(each.values()) for each in tformer.random_sweep(axes, 6)}) == 6
    assert not caplog.text
    assert len(tformer.random_sweep(axes, 20)) == 6 and "in only 6 ways" in caplog.text


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: tformer.grid_sweep({"a": "relu"}), "needs a list"),
        (lambda: tformer.grid_sweep({"a": []}), "needs a list"),
        (lambda: tformer.grid_sweep({"a": tformer.Range(0, 1)}), "takes a random search"),
        (lambda: tformer.grid_sweep(dict.fromkeys("abcdefgh", range(100))), "100,000 trials"),
        (lambda: tformer.Range(0, 1, log=True), "above 0"),
        (lambda: tformer.random_sweep({"a": [1]}, 0), "from 1 to"),
    ],
)
def test_a_space_that_cannot_be_meant_is_refused(make, message):
    with pytest.raises(tformer.ConfigError, match=message):
        make()


def test_any_values_get_safe_folders_that_differ_even_where_case_does_not_count(tmp_path):
    notes = ["a", "A", "../up", ".._up", "a b", "a,b=c", "$(x)", "é", "è", "x" * 999, "", "a."]
    folder = SweepFolder(tformer.load_experiment(LINE), tmp_path)
    trials = folder.trials([{"options.note": note} for note in [*notes, "a"]])
    assert len({trial.name.lower() for trial in trials}) == len(trials) == len(notes)
    assert trials[0].name == "options.note=a"
    for trial in trials:
        assert trial.run.path.parent == tmp_path / "trials"
        assert re.fullmatch(r"[\w.,=+-]{1,200}", trial.name, re.ASCII)


def test_table_3_has_the_papers_parameter_counts(tmp_path):
    experiment = tformer.load_experiment("wmt14_base", {"model.vocab_size": 41000})
    trials = SweepFolder(experiment, tmp_path).trials(experiment.sweeps["table3"])
    published = [65] * 5 + [58, 60, 36, 50, 80, 28, 168, 53, 90] + [65] * 5 + [213]
    for trial, millions in zip(trials, published, strict=True):
        config = trial.experiment.model
        shapes = jax.eval_shape(lambda c=config: tformer.init_model(jax.random.key(0), c))
        count = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        assert count / 1e6 == pytest.approx(millions, rel=0.03), trial.name


def test_list_names_every_sweep_that_ships_and_each_is_valid(cli, tmp_path):
    named = []
    for name in built_in_experiments():
        experiment = tformer.load_experiment(name)
        named += [", ".join(experiment.sweeps)] if experiment.sweeps else []
        for sweep in experiment.sweeps.values():
            assert len(SweepFolder(experiment, tmp_path).trials(sweep)) == len(sweep)
    assert re.findall("Sweeps: (.*)", cli("list").out) == named
