import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import normal
from tformer import beam_search, greedy_search
from tformer.decoding.search import top_k

END = 0
searches = pytest.mark.parametrize("search", [greedy_search, beam_search])


def sequences(found):
    return [row[:length].tolist() for row, length in zip(found.tokens, found.lengths, strict=True)]


def tree_of(seed, rows):
    """Log-probabilities of 3 tokens after each prefix. The state is the prefix as a number."""
    table = np.asarray(jax.nn.log_softmax(1.5 * normal(seed, rows, 4**4, 3) - [[[1.5, 0, 0]]]))

    def step(prefix, tokens, position):
        prefix = jnp.where(position > 0, 4 * prefix + tokens + 1, 0)
        return jnp.asarray(table)[jnp.arange(rows)[:, None], prefix], prefix

    return table, step


def exhaustive(table, limit, alpha, rank=0):
    def score(choices):
        prefixes = itertools.accumulate(choices, lambda prefix, t: 4 * prefix + t + 1, initial=0)
        total = sum(table[prefix, token] for prefix, token in zip(prefixes, choices, strict=False))
        return total / ((5 + len(choices)) / 6) ** alpha

    ended = [(*body, END) for n in range(limit) for body in itertools.product((1, 2), repeat=n)]
    best = sorted([*ended, *itertools.product((1, 2), repeat=limit)], key=score)[-1 - rank]
    return [token for token in best if token != END], score(best), best[-1] == END


@pytest.mark.parametrize("alpha", [0.0, 0.6, 3.0])
def test_a_beam_as_wide_as_all_sequences_finds_the_exhaustive_best(alpha):
    table, step = tree_of(0, 60)
    limits, zeros = np.arange(60) % 5 + 1, np.zeros(60, np.int32)
    found = beam_search(
        step,
        zeros,
        zeros,
        end_id=END,
        max_new_tokens=5,
        limits=limits,
        beam_size=48,
        length_penalty=alpha,
    )
    best, scores, ended = zip(*map(exhaustive, table, limits, [alpha] * 60), strict=True)
    assert sequences(found) == list(best) and found.ended.tolist() == list(ended)
    np.testing.assert_allclose(found.scores, scores, atol=1e-5)


def test_an_n_best_list_of_so_wide_a_beam_is_the_exhaustive_one():
    table, step = tree_of(2, 20)
    zeros, search = np.zeros(20, np.int32), dict(max_new_tokens=5, beam_size=48, num_outputs=6)
    found = beam_search(step, zeros, zeros, end_id=END, **search)
    for rank in range(6):
        own = jax.tree.map(lambda x, rank=rank: x[:, rank], found)
        best, scores, ended = zip(*(exhaustive(row, 5, 0.6, rank) for row in table), strict=True)
        assert sequences(own) == list(best) and own.ended.tolist() == list(ended)
        np.testing.assert_allclose(own.scores, scores, atol=1e-5)


def test_greedy_search_takes_the_most_probable_token_each_time():
    table, step = tree_of(1, 30)
    zeros = np.zeros(30, np.int32)
    found = greedy_search(step, zeros, zeros, end_id=END, max_new_tokens=5)
    for row, actual in zip(table, sequences(found), strict=True):
        prefix, expected = 0, []
        while len(expected) < 5 and (token := row[prefix].argmax()) != END:
            prefix, expected = 4 * prefix + token + 1, [*expected, token]
        assert actual == expected


@searches
def test_a_counter_is_cut_at_the_limit(search):
    def step(state, tokens, position):
        return jax.nn.log_softmax(10 * jax.nn.one_hot(tokens + 1, 9)), state

    found = search(step, (), np.array([0, 0]), end_id=END, max_new_tokens=4, limits=[9, 2])
    assert sequences(found) == [[1, 2, 3, 4], [1, 2]] and not found.ended.any()


@searches
def test_the_prompt_is_in_neither_the_score_nor_the_length_penalty(search):
    def step(length, tokens, position):
        log_probs = jnp.where(jax.nn.one_hot(jnp.where(position < 2, 1, END), 3) == 1, -1, -jnp.inf)
        return jnp.broadcast_to(log_probs, (*tokens.shape, 3)), length + 1

    found = search(step, np.array([2, 20]), np.array([1, 1]), end_id=END, max_new_tokens=9)
    penalty = (8 / 6) ** 0.6 if search is beam_search else 1
    np.testing.assert_allclose(found.scores, [-3 / penalty] * 2, 1e-6)


@pytest.mark.parametrize("alpha, expected", [(0.0, []), (1.0, [1, 1, 1])])
def test_the_search_does_not_stop_before_it_knows(alpha, expected):
    # One token at -1.0 against four that sum to -1.2, and that are behind from the first on.
    table = jnp.array([[-1.0, -1.05], [-9, -0.05], [-9, -0.05], [-0.05, -9], [-9, -9]])

    def step(state, tokens, position):
        return jnp.broadcast_to(table[position], (*tokens.shape, 2)), state

    search = functools.partial(beam_search, beam_size=2, length_penalty=alpha)
    assert sequences(search(step, (), np.array([1]), end_id=END, max_new_tokens=5)) == [expected]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU compiler's output")
def test_the_compiled_beam_search_selects_without_sorting_the_vocabulary():
    def search(table):
        def step(state, tokens, position):
            return table[tokens], state

        return beam_search(step, (), np.ones(8, int), end_id=END, max_new_tokens=5)

    program = jax.jit(search).lower(normal(0, 500, 500)).compile().as_text()
    assert "TopK" in program and " sort(" not in program


@pytest.mark.parametrize("search", [greedy_search, beam_search])
def test_any_of_several_end_tokens_ends_a_search(search):
    """After the start, the end token B has 0.5 and "sat" 0.4. The end token A follows "sat"."""
    a, b, sat, start = range(4)
    table = jnp.log(jnp.array([[0.25] * 4, [0.25] * 4, [0.9, 0.05, 0.05, 0], [0.1, 0.5, 0.4, 0]]))
    penalty = {"length_penalty": 0} if search is beam_search else {}
    found = search(
        lambda state, last, _: (table[last], state),
        (),
        jnp.array([start]),
        end_id=[a, b],
        max_new_tokens=3,
        **penalty,
    )
    assert (found.lengths[0], found.ended[0]) == (0, True)
    assert found.scores[0] == pytest.approx(np.log(0.5))


@pytest.mark.parametrize("length, k", [(257, 1), (5000, 5), (70_001, 3)])
def test_top_k_in_chunks_gives_the_first_of_the_largest(length, k):
    x = np.random.default_rng(0).normal(size=(4, length)).astype(np.float32)
    x[1], x[2, :-1], x[3, 70:75] = x[1].round(), -np.inf, 9
    expected = np.argsort(-x, kind="stable")[:, :k]
    values, indices = top_k(jnp.asarray(x), k)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))
