import collections
import dataclasses
import itertools
import math
import re

import jax
import pytest

import tformer
from tests.helpers import ROOT, rows_of
from tformer.config.experiment import flatten
from tformer.config.loading import built_in_experiments
from tformer.interop.exporting import announce_if_unexportable, choose_family
from tformer.models.costs import flops_per_token

FILES = sorted(path.stem for path in ROOT.glob("experiments/[a-z]*.py"))


def test_each_file_is_a_built_in_experiment_unlike_all_others():
    assert sorted(built_in_experiments()) == FILES
    assert len({tformer.load_experiment(name) for name in FILES}) == len(FILES)


@pytest.mark.parametrize("name", FILES)
def test_every_trial_of_a_built_in_sweep_loads_and_differs_from_the_others(name):
    base = tformer.load_experiment(name)  # Once, as each load makes its own functions anew.
    for trials in base.sweeps.values():
        assert len({tformer.load_experiment(base, trial) for trial in trials}) == len(trials) > 1


@pytest.mark.parametrize("name", ["shakespeare", "multi30k_tokenized"])
def test_the_sweep_of_techniques_adds_one_at_a_time_on_the_same_seeds(name):
    seeds = collections.defaultdict(set)
    for trial in tformer.load_experiment(name).sweeps["techniques"]:
        values = flatten(tformer.load_experiment(name, trial))
        seed = values.pop("train.seed")
        seeds[frozenset(values.items())].add(seed)
    assert len(seeds) > 2 and len({*map(frozenset, seeds.values())}) == 1 < len(
        [*seeds.values()][0]
    )
    added = [dict(after - before) for before, after in itertools.pairwise(seeds)]
    assert all(len(each) == 1 for each in added) and len(set().union(*added)) == len(added)


@pytest.mark.parametrize("name, d_model", [("wmt14_base", 512), ("wmt14_big", 1024)])
def test_the_wmt_recipes_peak_at_the_papers_rate(name, d_model):
    experiment = tformer.load_experiment(name)
    assert experiment.model.d_model == d_model == experiment.model.d_ff // 4
    assert experiment.optimizer.learning_rate == pytest.approx(1 / math.sqrt(d_model * 4000), 0.01)


@pytest.mark.slow
@pytest.mark.optimized
def test_digits_are_read(tmp_path):
    model = tformer.train(tformer.load_experiment("digits", {"train.steps": 600}), tmp_path)
    assert model.results["test"]["accuracy"] > 0.6


@pytest.mark.slow
@pytest.mark.optimized
def test_grokking_memorises_first(tmp_path):
    tformer.train(tformer.load_experiment("grokking", {"train.steps": 500}), tmp_path)
    assert rows_of(tmp_path)[-1]["accuracy"] > 0.95
    assert rows_of(tmp_path, "valid")[-1]["accuracy"] < 0.5


def test_the_architectures_train_on_equal_flops():
    def flops(trial):
        experiment = tformer.load_experiment("architectures", trial)
        config = dataclasses.replace(experiment.model, vocab_size=324)  # Shakespeare's characters.
        return experiment.train.steps * flops_per_token(config, experiment.data.max_length)

    trials = tformer.load_experiment("architectures").sweeps["equal_flops"]
    assert [*map(flops, trials)] == pytest.approx([flops({})] * 15, rel=0.002)


def test_recall_asks_for_each_listed_key_once():
    batch = (experiment := tformer.load_experiment("recall")).task(experiment).batch(500)
    for tokens, answers in zip(batch["tokens"].tolist(), batch["answers"].tolist(), strict=True):
        listed, asked = dict(zip(tokens[:32:2], tokens[1:32:2], strict=True)), tokens[32:]
        assert sorted(asked) == sorted(listed) and asked != [*listed]
        assert answers == [listed[key] for key in asked]


@pytest.mark.slow
@pytest.mark.optimized
def test_attention_learns_to_recall(tmp_path):
    changes = {"options.pairs": 4, "train.steps": 400, "train.precision": "float32"}
    model = tformer.train(tformer.load_experiment("recall", changes), tmp_path)
    assert model.results["valid"]["accuracy"] > 0.99


def test_the_scaling_sweep_has_five_sizes_for_each_of_four_budgets():
    def flops(trial):
        experiment = tformer.load_experiment("language_model", trial)
        config = dataclasses.replace(experiment.model, vocab_size=experiment.tokenizer.vocab_size)
        return experiment.train.tokens * flops_per_token(config, experiment.data.max_length)

    trials = tformer.load_experiment("language_model").sweeps["scaling"]
    expected = [x for x in (2.5e11, 5e11, 1e12, 2e12) for _ in range(5)]
    assert [*map(flops, trials)] == pytest.approx(expected, rel=1e-4)


def test_one_option_scales_gpt2_and_leaves_what_other_flags_have_set():
    config = dataclasses.replace(tformer.load_experiment("gpt2").model, vocab_size=50257)
    shapes = jax.eval_shape(lambda: tformer.init_model(jax.random.key(0), config))
    assert round(sum(x.size for x in jax.tree.leaves(shapes)) / 1e6) == 124
    narrow = tformer.load_experiment("gpt2", {"model.d_ff": 8})
    scaled = tformer.load_experiment(narrow, {"options.depth": 3, "train.batch_tokens": 2048})
    assert (scaled.model.decoder_layers, scaled.model.d_model, scaled.model.d_ff) == (3, 192, 8)
    assert (scaled.train.batch_tokens, scaled.train.tokens) == (2048, 60 * 3 * 12 * 192**2)


@pytest.mark.parametrize("name", ["language_model", "translation", "cloze"])
def test_a_recipe_that_cannot_be_exported_names_flags_with_which_it_can(name, caplog):
    with caplog.at_level("INFO", "tformer"):
        announce_if_unexportable(tformer.load_experiment(name).model, None)
    needs = {x: y == "true" or y for x, y in re.findall(r"(model\.\w+)=(\w+)", caplog.text)}
    changed = tformer.load_experiment(name, needs).model
    assert needs and f"{choose_family(changed, None, None)[0].model_type} needs" in caplog.text
