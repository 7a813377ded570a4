import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer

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
