"""Draws tokens at random, with a temperature, top-k and top-p."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tformer.decoding.drivers import StepFunction, run_search
from tformer.decoding.greedy import Greedy
from tformer.decoding.search import Hypotheses, Rows, as_ends
from tformer.errors import InputError


def sample_search(
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    *,
    key: Array,
    end_id: int | Sequence[int],
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Hypotheses:
    """Draws each token in turn, with a temperature, top-k and top-p (nucleus) sampling.

    `key` is one key, or one for each row. The temperature applies first, then `top_k`, then
    `top_p`. The scores are log-probabilities before all three. The other arguments, and the
    result, are those of `beam_search`.

    >>> def count(state, tokens, position):  # After token t, it predicts t + 1.
    ...     return jax.nn.log_softmax(20 * jax.nn.one_hot(tokens + 1, 5)), state
    >>> how = dict(key=jax.random.key(0), top_p=0.9, end_id=4, max_new_tokens=2)
    >>> tformer.sample_search(count, (), jnp.array([0]), **how).tokens.tolist()
    [[1, 2]]
    """
    if temperature < 0 or not 0 < top_p <= 1 or (top_k is not None and top_k < 1):
        raise InputError("temperature must be at least 0, top_k at least 1, and top_p in (0, 1]")
    keys = key if jax.random.key_data(key).ndim > 1 else jax.random.split(key, len(first_tokens))
    search = Sampling(as_ends(end_id), temperature, top_k, top_p)
    return run_search(search, step, state, first_tokens, max_new_tokens, limits, keys)


@dataclasses.dataclass(frozen=True)
class Sampling(Greedy):
    """Sampling, which is greedy search with each token drawn at random."""

    temperature: float
    top_k: int | None
    top_p: float

    def choose(self, rows: Rows, log_probs: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
        """Draws each row's next token, from the row's own key and its position."""

        def of_row(key: Array, position: Array, log_probs: Array) -> Array:
            key = jax.random.fold_in(key, position)
            return draw(key, log_probs, self.temperature, self.top_k, self.top_p)

        assert rows.keys is not None
        return jax.vmap(of_row)(rows.keys, rows.position, log_probs)


def draw(
    key: Array, logits: Float[Array, " vocab"], temperature: float, top_k: int | None, top_p: float
) -> Int[Array, ""]:
    """Draws one token. At a temperature of 0 it is the most probable one."""
    if temperature == 0:
        return logits.argmax()
    # With the peak at zero, the smallest temperature cannot overflow.
    logits = (logits - logits.max()) / max(temperature, 1e-30)
    if top_k is None and top_p == 1:
        return jax.random.categorical(key, logits)
    if top_k is None or top_p == 1:
        weights = jnp.ones_like(logits) if top_k else jax.nn.softmax(logits)
        return _draw_from_top(key, logits, weights, top_k or top_p)
    logits, tokens = jax.lax.top_k(logits, min(top_k, len(logits)))
    return tokens[_draw_from_top(key, logits, jax.nn.softmax(logits), top_p)]


def _draw_from_top(key: Array, logits: Array, weights: Array, limit: float) -> Int[Array, ""]:
    """Draws among the tokens whose more probable rivals weigh less than `limit`, with no sort.

    A draw is the largest logit after Gumbel noise. If that token is not allowed, neither is any
    less probable one, so the search goes on among its rivals. That seldom takes three rounds.
    """
    noisy, index = logits + jax.random.gumbel(key, logits.shape), jnp.arange(len(logits))

    def best_of(candidates: Array) -> tuple[Array, Array]:
        token = jnp.where(candidates, noisy, -jnp.inf).argmax()
        return token, (logits > logits[token]) | ((logits == logits[token]) & (index < token))

    def is_outside(found: tuple[Array, Array]) -> Array:
        return jnp.where(found[1], weights, 0).sum() >= limit

    return jax.lax.while_loop(is_outside, lambda found: best_of(found[1]), best_of(index >= 0))[0]
