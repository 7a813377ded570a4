"""A text task whose loss the user has replaced."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import random_params, record_of, rows_of, tiny_experiment
from tformer.reports.summaries import _loss_digest
from tformer.tasks.selection import task_of
from tformer.tasks.task import evaluate

DECODER = {"model.encoder_layers": 0}
OF_ONE_TEXT = {"data.source": "", "data.target": "", "data.train": "train.en", "data.test": ""}
OF_ONE_TEXT |= {"data.valid": "valid.en", "data.documents": "lines", "data.keep_overlap": True}


def brief(corpus_dir, changes=None):
    sizes = {"model.d_model": 8, "model.d_ff": 8, "train.steps": 2, "train.eval_samples": 0}
    return tiny_experiment(corpus_dir, sizes | {"train.label_smoothing": 0.0} | (changes or {}))


@pytest.mark.parametrize("changes", [{}, DECODER, OF_ONE_TEXT | {"model.decoder_layers": 0}])
def test_it_is_validated_on_the_tokens_of_the_plain_loss_and_without_dropout(changes, corpus_dir):
    text = tformer.text_task(brief(corpus_dir, changes | {"train.token_dropout": 0.5}))

    @jax.jit
    def doubled(params, batch, keys):
        total, weight, _ = text.loss(params, batch, keys)
        return 2 * total, weight, {"ones": weight}

    params, task = random_params(text.init), dataclasses.replace(text, loss=doubled)
    plain, own = (each.evaluate(params, "valid", False) for each in (text, task))
    assert own == pytest.approx(
        plain | {"loss": 2 * plain["loss"], "cross_entropy": plain["loss"], "ones": 1}, rel=1e-5
    )
    assert text.flops_per_token and task.flops_per_token is None
    assert dataclasses.replace(task, flops_per_token=5.0).flops_per_token == 5


def test_its_noise_is_the_same_in_every_validation_even_behind_a_wrapped_evaluate(corpus_dir):
    def noise(params, batch, keys):
        return jax.vmap(jax.random.uniform)(keys).sum(), len(keys), {}

    found = []
    for changes in ({}, {"train.seed": 1, "train.batch_tokens": 48}):
        text = tformer.text_task(brief(corpus_dir, DECODER | changes))
        wrapped = lambda *arguments, text=text: text.evaluate(*arguments) | {"mine": 1}  # noqa: E731
        task = dataclasses.replace(text, loss=noise, evaluate=wrapped)
        found.append(evaluate(task, random_params(text.init), "valid", final=False))
    assert found[0] == pytest.approx(found[1]) and 0.2 < found[0]["loss"] < 0.8 < found[0]["mine"]


def test_a_wrapped_evaluate_gets_it_for_the_weights_that_it_scores_and_keeps_its_own(corpus_dir):
    def loss(params, batch, keys):
        return 3 + params["embedding"]["tokens"].sum(), 1, {}

    def of_zeros(params, *rest):
        return text.evaluate(jax.tree.map(jnp.zeros_like, params), *rest) | {"perplexity": 7}

    text = tformer.text_task(brief(corpus_dir, DECODER))
    task = dataclasses.replace(text, loss=loss, evaluate=of_zeros)
    found = evaluate(task, random_params(text.init), "valid", final=False)
    assert (found["loss"], found["perplexity"]) == (3, 7)
    assert found["cross_entropy"] == pytest.approx(np.log(text.tokenizer.vocab_size))


@pytest.mark.parametrize("remat", [False, True])
def test_it_gets_what_layers_have_shared_such_as_each_blocks_normed_output(remat, corpus_dir):
    def exits(params, config, x, blocks, call):
        call.write_shared("early", blocks.final_norm(x := blocks[0](x)))
        return blocks[1:](x)

    layer = tformer.Layer("exits", lambda *_: {}, exits)
    changes = DECODER | {"model.norm_placement": "pre", "model.dropout": 0.0, "train.remat": remat}
    deep = {"model.decoder_layers": 2, "model.own_layers": [layer], "model.stack": "exits"}
    text, shallow = (tformer.text_task(brief(corpus_dir, changes | x)) for x in (deep, {}))
    params, batch = random_params(text.init), text.batch(1)
    first = jax.tree.map_with_path(lambda at, x: x[:1] if at[1].key == "blocks" else x, params)
    shared = jax.jit(lambda: text.hidden_states(params, batch, None, return_shared=True)[2])()
    expected, _ = jax.jit(shallow.hidden_states)(first, batch, None)
    np.testing.assert_allclose(shared["early"], expected, atol=1e-5)


def test_a_loss_for_other_batches_is_refused_unless_something_else_is_validated(corpus_dir):
    def task(experiment):
        text = tformer.text_task(experiment, lambda params, batch, keys: (0.0, 1, {}))
        return dataclasses.replace(text, batch=lambda step: {"ids": text.batch(step)["tokens"]})

    experiment = dataclasses.replace(brief(corpus_dir), task=task)
    with pytest.raises(tformer.ConfigError, match="have ids, so its loss cannot be validated"):
        task_of(experiment)
    own = task_of(tformer.load_experiment(experiment, {"train.valid_loss": "cross_entropy"}))
    assert own.before_split(own.batch(1)).keys() == {"ids"}


def halved(experiment):
    config = experiment.model

    def loss(params, batch, keys):
        hidden, added = text.hidden_states(params, batch, keys)
        total = tformer.cross_entropy(params, config, hidden, batch["targets"], batch["weights"])
        return total / 2 + added, batch["weights"].sum(), {}

    text = tformer.text_task(experiment, loss)
    return dataclasses.replace(text, init=lambda key: tformer.init_model(key, config))


def test_a_report_ranks_it_against_a_baseline_by_cross_entropy_alone(corpus_dir, tmp_path):
    experiment = brief(corpus_dir, DECODER)
    plain = tformer.train(experiment, tmp_path / "plain").results["valid"]["loss"]
    own = tformer.train(dataclasses.replace(experiment, task=halved), tmp_path / "own")
    valid = own.results["valid"]
    assert valid["cross_entropy"] == pytest.approx(2 * valid["loss"]) == pytest.approx(plain, 1e-3)
    assert rows_of(tmp_path / "own", "valid")[-1]["loss"] == pytest.approx(valid["loss"])
    assert record_of(tmp_path / "own")["costs"]["flops_per_token"] is None
    assert sorted(row["group"] for row in tformer.report(tmp_path).rows) == [1, 2]
    rows = tformer.report(tmp_path, metric="cross_entropy").rows
    assert [row["valid.cross_entropy"] for row in rows] == sorted([plain, valid["cross_entropy"]])
    assert "group" not in rows[0]


@pytest.mark.parametrize("reads_shared", [False, True])
def test_a_report_does_not_rank_losses_that_an_option_changes(reads_shared):
    task = ["x = options.weight", *["f(return_shared=True)"] * reads_shared]
    definitions = {"task": task, "layer own": ["x = config.options.loops"]}
    record = {"stages": [{"code": {"definitions": definitions}}]}
    digests = [
        _loss_digest(record, {"options.weight": weight, "options.loops": loops})
        for weight, loops in [(0.1, 1), (0.1, 2), (0.3, 1)]
    ]
    assert digests[0] != digests[2] and (digests[0] != digests[1]) == reads_shared


def test_a_tasks_sampler_writes_for_the_loaded_model_which_needs_its_code(trained, tmp_path):
    def counting(params, prompt_ids, key, decode):
        return jnp.array([prompt_ids[-1]] * 2 + [model.tokenizer.end_id, 9])

    model = tformer.load(trained)
    sampling = dataclasses.replace(model, sampler=counting)
    assert sampling.generate(["x"]) == ["xx"] == ["".join(sampling.stream("x"))]
    with pytest.raises(tformer.InputError, match="one row of ids"):
        dataclasses.replace(model, sampler=lambda *_: np.ones((1, 2))).generate(["x"])
    run = shutil.copytree(trained, tmp_path / "run")
    record = (run / "config.json").read_text().replace('"own_code": []', '"own_code": ["task"]')
    (run / "config.json").write_text(record.replace('"has_sampler": false', '"has_sampler": true'))
    with pytest.raises(tformer.ConfigError, match="pass --experiment=FILE"):
        tformer.load(run).generate(["x"])
