"""Batches that are fitted to their texts, as a large model's are on a CPU."""

import os
import sys

import jax
import numpy as np
import pytest
import scipy.special

import tformer
from tests.helpers import random_params, run, small_config
from tformer.data.batches import UNSCORED, Encoded
from tformer.inference.batching import passes
from tformer.inference.predicting import predict

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU fits batches")


@pytest.fixture(autouse=True)
def every_model_is_costly(monkeypatch):
    monkeypatch.setattr("tformer.inference.model._COSTLY_PARAMETERS", 0)


def model_with(**traits):
    config = small_config(**{"encoder_layers": 0, "decoder_layers": 1} | traits)
    return tformer.Model(random_params(tformer.init_model, config), config, None)


def examples_of(lengths, has_source=False):
    """Each is scored at its last token, and at every third one before."""
    random, examples = np.random.default_rng(0), []
    for length in lengths:
        tokens, targets, source = random.integers(0, 23, (3, length)).tolist()
        targets = [UNSCORED if (length - at) % 3 else x for at, x in enumerate(targets, 1)]
        examples.append(Encoded(tokens, targets, source * has_source))
    return examples


def assert_as_alone(model, examples):
    apply = jax.jit(tformer.apply_model, static_argnums=1)
    for each, found in zip(examples, predict(model, examples, 2), strict=True):
        source = np.array(each.source) if each.source else None
        logits = np.asarray(apply(model.params, model.config, np.array(each.tokens), source))
        targets = np.array(each.targets)
        log_probs = scipy.special.log_softmax(logits, -1)[targets >= 0]
        expected = log_probs[np.arange(len(log_probs)), targets[targets >= 0]]
        np.testing.assert_allclose(found.log_probs, expected, atol=1e-4)
        np.testing.assert_allclose(found.best_log_probs, np.sort(log_probs)[:, :-3:-1], atol=1e-4)


@pytest.mark.parametrize("encoder_layers", [0, 1])
def test_short_texts_among_long_ones_score_as_they_do_alone(encoder_layers):
    lengths = [7] * 90 + [300] + [7] * 90
    assert_as_alone(model_with(encoder_layers=encoder_layers), examples_of(lengths, encoder_layers))


def test_each_text_is_read_once_and_fits_its_pass():
    random, model = np.random.default_rng(0), model_with()
    for _ in range(40):
        lengths = random.integers(1, 2 ** random.integers(1, 12, random.integers(1, 80)))
        found = passes(model, examples_of(lengths))
        assert sorted(x for each in found for row in each.rows for x in row) == [
            *range(len(lengths))
        ]
        for rows, size, length, targets in found:
            assert len(rows) <= size and max(lengths[row].sum() for row in rows) <= length
            assert sum((-(-lengths[row] // 3)).sum() for row in rows) <= (targets or size * length)


def test_a_short_text_pays_neither_for_padding_nor_for_a_long_ones_attention():
    [alone] = passes(model_with(), examples_of([13]))
    assert (alone.size, alone.length, alone.targets) == (1, 16, 8)
    mixed = passes(model_with(), examples_of([500] + [16] * 128))
    assert sorted((each.size, each.length) for each in mixed) == [(1, 512), (16, 64), (16, 64)]


def test_a_call_keeps_no_hold_on_the_weights_so_they_can_be_donated_and_replaced():
    model, examples = model_with(), examples_of([7])
    model.params.update(jax.tree.map(jax.numpy.array, model.params))
    predict(model, examples)
    old = jax.tree.leaves(model.params)
    doubled = jax.jit(lambda params: jax.tree.map(lambda x: 2 * x, params), donate_argnums=0)
    model.params.update(doubled(model.params))
    assert all(leaf.is_deleted() for leaf in old)
    assert_as_alone(model, examples)


@pytest.mark.slow
def test_a_python_caller_fills_the_compilation_cache_and_keeps_its_own_settings(trained, tmp_path):
    script = f"""import os, warnings, jax, tformer
before, model = jax.config.values, tformer.load({str(trained)!r})
model.embed(["one"])
os.environ["XDG_CACHE_HOME"] = "~nobody-at-all/cache"
model.embed(["two"])
os.environ["XDG_CACHE_HOME"] = {str(tmp_path)!r}
for _ in range(3):
    warnings.warn("mine")
    model.embed(["three"])
assert jax.config.values == before
"""
    own = {name: x for name, x in os.environ.items() if not name.startswith("JAX_COMPILATION")}
    result = run([sys.executable, "-c", script], env=own | {"XDG_CACHE_HOME": str(tmp_path)})
    assert result.returncode == 0 and result.stderr.count("UserWarning") == 1, result.stderr
    assert [*tmp_path.glob("tformer/compiled/jit__outputs-*")]
