import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, random_params, tiny_experiment
from tformer.kernels.vocabulary_loss import vocabulary_loss
from tformer.objectives.classification import label_loss
from tformer.objectives.r_drop import in_two_passes
from tformer.training.plan import plan


def papers_loss(first, second, targets, weights, smoothing, weight):
    """The mean cross-entropy of two passes' logits, and the mean of both KL divergences."""
    labels = optax.smooth_labels(jax.nn.one_hot(targets, first.shape[-1]), smoothing)
    losses = [
        optax.softmax_cross_entropy(own, labels)
        + weight * optax.kl_divergence(jax.nn.log_softmax(other), jax.nn.softmax(own))
        for own, other in ((first, second), (second, first))
    ]
    return jnp.sum(weights * sum(losses) / 2)


@pytest.mark.parametrize("path, cap", [("plain", None), ("tuned", None), ("tuned", 1e4)])
def test_the_loss_and_its_gradients_match_optax_across_chunks(path, cap):
    tokens, random = 301, np.random.default_rng(0)  # Three chunks of 602 rows would part a pair.
    x, table = normal(0, tokens, 2, 8), normal(1, 37, 8) / 2
    targets, weights = random.integers(37, size=tokens), random.random(tokens, np.float32)

    def reference(x, table):
        return papers_loss(x[:, 0] @ table.T, x[:, 1] @ table.T, targets, weights, 0.1, 1.5)

    def ours(x, table):
        twice = targets.repeat(2), weights.repeat(2)
        return vocabulary_loss(x, table, *twice, 0.1, path, cap=cap, r_drop=1.5) / 2

    expected, found = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, table) for f in (reference, ours))
    assert_trees_close(found, expected, 1e-4)


def test_training_compares_two_passes_over_each_token(corpus_dir):
    experiment = tiny_experiment(corpus_dir, {"train.r_drop": 2.0, "train.implementation": "plain"})
    task = tformer.text_task(experiment)
    config = dataclasses.replace(experiment.model, vocab_size=task.tokenizer.vocab_size)
    params, batch = random_params(tformer.init_model, config), task.before_split(task.batch(1))
    keys = jax.random.split(jax.random.key(0), len(batch["tokens"]))

    @jax.jit
    def logits(keys):
        given = {name: batch[name] for name in ("source", "segment_ids", "source_segment_ids")}
        return tformer.apply_model(params, config, batch["tokens"], dropout_key=keys, **given)

    passes = map(logits, jax.vmap(jax.random.split, out_axes=1)(keys))
    total, weight, _ = jax.jit(task.loss)(params, batch, keys)
    expected = papers_loss(*passes, batch["targets"], batch["weights"], 0.1, 2.0)
    assert_trees_close((total, weight), (expected, batch["weights"].sum()), 1e-5)


def test_a_classifier_pays_only_for_what_dropout_changes():
    sizes = {"d_model": 8, "d_ff": 8, "num_heads": 1, "encoder_layers": 1, "decoder_layers": 0}
    config = tformer.ModelConfig(vocab_size=9, labels=("a", "b", "c"), dropout=0.5, **sizes)
    params, ones = random_params(tformer.init_model, config), np.ones((3, 4), np.int32)
    tokens = np.random.default_rng(0).integers(9, size=(3, 4))
    batch = {"tokens": tokens, "segment_ids": ones, "targets": tokens % 3, "weights": 1.0 * ones}

    def added(keys):
        losses = (label_loss(config, 0, "float32", "plain", r_drop=x) for x in (1.0, 0.0))
        more, less = (jax.jit(in_two_passes(loss))(params, batch, keys)[0] for loss in losses)
        return more - less

    assert added(None) == pytest.approx(0, abs=1e-5)
    assert added(jax.random.split(jax.random.key(0), 3)) > 1e-3


def test_the_plan_counts_both_passes():
    once, twice = (plan(tformer.load_experiment("multi30k", {"train.r_drop": x})) for x in (0, 1))
    assert twice["flops_per_token"] == 2 * once["flops_per_token"]
    memory = [each["gigabytes_per_device"]["activations"] for each in (once, twice)]
    assert memory[1] == pytest.approx(2 * memory[0], rel=0.1)


def test_it_is_refused_without_dropout(cli, tmp_path):
    flags = "--print_config", "--train.r_drop=1", "--model.dropout=0"
    assert "train.r_drop would do nothing, because without dropout" in cli(*flags).err
    assert cli(*flags, "--train.token_dropout=0.1").status == 0
    (saved := tmp_path / "saved.json").write_text(cli(*flags[:2], "--model.dropout=0.1").out)
    assert cli(f"--experiment={saved}", flags[0], flags[2], "--train.r_drop=0").status == 0
