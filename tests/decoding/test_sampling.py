import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tformer.decoding.sampling import draw

PROBABILITIES = np.array([0.1, 0.5, 0.15, 0.25])


def draws(seed=0, rows=20_000, **settings):
    def step(state, tokens, position):
        return jnp.broadcast_to(jnp.log(PROBABILITIES), (*tokens.shape, 4)), state

    first, key = jnp.zeros(rows, int), jax.random.key(seed)
    return tformer.sample_search(step, (), first, key=key, end_id=9, max_new_tokens=2, **settings)


@pytest.mark.parametrize(
    "settings, odds",
    [
        ({}, PROBABILITIES),
        (dict(temperature=0.5), PROBABILITIES**2),
        (dict(temperature=0), [0, 1, 0, 0]),
        (dict(temperature=1e-45), [0, 1, 0, 0]),
        (dict(top_k=2), [0, 0.5, 0, 0.25]),
        (dict(top_k=99), PROBABILITIES),
        (dict(top_p=0.8), [0, 0.5, 0.15, 0.25]),
        (dict(top_p=1e-9), [0, 1, 0, 0]),
        (dict(top_k=3, top_p=0.8), [0, 0.5, 0, 0.25]),
        (dict(temperature=0.5, top_p=0.8), [0, 0.25, 0, 0.0625]),
    ],
    ids=str,
)
def test_tokens_are_drawn_independently_with_the_right_frequencies(settings, odds):
    tokens, expected = np.asarray(draws(**settings).tokens), np.array(odds) / np.sum(odds)
    pairs = np.bincount(tokens @ [4, 1], minlength=16).reshape(4, 4) / len(tokens)
    np.testing.assert_allclose(pairs, np.outer(expected, expected), atol=0.012)
    assert not pairs[expected == 0].any()


def test_draws_follow_the_key_and_are_scored_without_the_temperature():
    one, again, other = (draws(seed, 50, temperature=2.0) for seed in (0, 0, 1))
    assert (one.tokens == again.tokens).all() and (one.tokens != other.tokens).any()
    np.testing.assert_allclose(one.scores, np.log(PROBABILITIES)[one.tokens].sum(1), rtol=1e-5)


def test_an_impossible_setting_is_refused():
    with pytest.raises(tformer.InputError, match="top_p"):
        draws(top_p=0)


@pytest.mark.parametrize("top_k, top_p", [(None, 0.3), (None, 0.9), (7, 1.0), (1, 1.0)])
def test_a_draw_needs_no_sort_to_be_that_among_the_sorted_tokens_even_with_ties(top_k, top_p):
    logits = np.float32(np.random.default_rng(0).integers(6, size=(200, 50)))
    keys = jax.random.split(jax.random.key(0), 200)
    drawing = jax.vmap(lambda key, row: draw(key, row, 1.0, top_k, top_p))
    noises = jax.vmap(lambda key: jax.random.gumbel(key, (50,)))(keys)
    for token, row, noise in zip(
        jax.jit(drawing)(keys, logits), logits, np.array(noises), strict=True
    ):
        order = np.argsort(-row, kind="stable")[:top_k]
        shares = np.exp(row[order]) / np.exp(row).sum()
        kept = order[shares.cumsum() - shares < top_p]
        assert token == kept[(row + noise)[kept].argmax()]
    program = str(jax.make_jaxpr(drawing)(keys, logits))
    assert "sort" not in program.replace("indices_are_sorted", "") and "top_k" not in program
