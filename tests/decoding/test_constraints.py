"""Each constraint against its definition in plain Python."""

import copy
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import random_model
from tformer.decoding import constraints

SCORES = np.array([2.0, -1.0, 0.5, -3.0], np.float32)
HISTORIES = st.lists(st.integers(0, 3), min_size=1, max_size=8)


def applied(constraint, tokens):
    padded = jnp.array([-1, -1, *tokens] + [-1] * (9 - len(tokens)))
    history = constraints.History(padded, *jnp.array([2 + len(tokens), 0, 5]))
    return np.asarray(constraints.constrained([constraint], jnp.array(SCORES), history))


@settings(max_examples=40)
@given(HISTORIES, st.integers(1, 4))
def test_no_ngram_is_completed_twice(tokens, size):
    def repeats(token):
        ngrams = list(zip(*([*tokens, token][at:] for at in range(size)), strict=False))
        return bool(ngrams) and ngrams[-1] in ngrams[:-1]

    found = applied(constraints.NoRepeatedNgram(size), tokens)
    assert np.isinf(found).tolist() == list(map(repeats, range(4)))


@settings(max_examples=40)
@given(HISTORIES)
def test_a_banned_sequence_is_never_completed(tokens):
    words = [[0, 1], [2, 2, 3]]
    found = applied(constraints.BannedSequences(jnp.array([[-1, 0, 1], [2, 2, 3]])), tokens)
    expected = [any([*tokens, token][-len(x) :] == x for x in words) for token in range(4)]
    assert np.isinf(found).tolist() == expected


def test_a_penalty_lowers_scores_of_either_sign():
    assert applied(constraints.RepetitionPenalty(2.0), [0, 1, 1]).tolist() == [1, -2, 0.5, -3]


@pytest.mark.parametrize("search", [{"beam_size": 1}, {"beam_size": 3}, {"temperature": 1}])
@pytest.mark.parametrize("layers", [0, 1], ids=["generate", "translate"])
def test_every_search_keeps_to_the_flags(letters, layers, search):
    model = random_model(letters, encoder_layers=layers)
    banned = [token for token in range(259) if token != letters.end_id]
    letters = copy.copy(letters)
    letters.roles = dataclasses.replace(
        letters.roles, banned=[*banned, 259, letters.encode(" ")[0]]
    )
    model = dataclasses.replace(model, tokenizer=letters)
    flags = {"no_repeat_ngram_size": 1, "min_new_tokens": 20, "max_new_tokens": 22, **search}
    [text] = (model.translate if layers else model.generate)(["a"], **flags)
    assert 20 <= len(text) == len(set(text)) and (layers or "a" not in text)
