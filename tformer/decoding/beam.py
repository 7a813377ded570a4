"""Beam search with the paper's length penalty (section 6.1)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.decoding.drivers import StepFunction, run_search
from tformer.decoding.search import Hypotheses, Rows, as_ends, top_k, where
from tformer.errors import InputError


def beam_search(
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    *,
    end_id: int | Sequence[int],
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None = None,
    beam_size: int = 4,
    length_penalty: float = 0.6,
) -> Hypotheses:
    """Searches for the highest log-probability / ((5 + length) / 6)^length_penalty.

    `step(state, tokens, position)` is first given `first_tokens`, which like any prompt in `state`
    count towards neither the length nor the score. `limits` lowers `max_new_tokens` row by row.
    Any of several `end_id`s ends a hypothesis. A row stops only when no beam can overtake its
    best hypothesis.
    """
    if beam_size < 1 or length_penalty < 0:
        raise InputError("beam_size must be at least 1, and length_penalty at least 0")
    search = Beam(as_ends(end_id), beam_size, length_penalty)
    return run_search(search, step, state, first_tokens, max_new_tokens, limits)


@dataclasses.dataclass(frozen=True)
class Beam:
    """Keeps the most probable unfinished hypotheses, and the finished one that scores best."""

    ends: tuple[int, ...]
    beams: int
    length_penalty: float

    def is_open(self, rows: Rows) -> Bool[Array, " batch"]:
        """A log-probability can only fall, and the penalty is largest at the limit."""
        return self._score(rows.log_probs[:, 0], rows.limits) > rows.best.scores

    def extend(self, rows: Rows, log_probs: Float[Array, "batch beams vocab"]) -> Rows:
        """The best of all beams' continuations are the new beams."""
        batch, _, vocab = log_probs.shape
        each, length = jnp.arange(batch), rows.position + 1
        ends = jnp.array(self.ends)
        totals = rows.log_probs[..., None] + log_probs
        # The best continuations all use tokens that are among the best for some beam.
        _, short_list = top_k(totals.max(1), min(vocab, self.beams + len(ends)))
        continuing = jnp.take_along_axis(totals, short_list[:, None], -1)
        continuing = jnp.where(jnp.isin(short_list, ends)[:, None], -jnp.inf, continuing)
        kept, chosen = top_k(continuing.reshape(batch, -1), self.beams)
        parent, listed = jnp.divmod(chosen, short_list.shape[-1])
        parents, last = (each[:, None], parent), short_list[each[:, None], listed]
        ahead = jnp.arange(rows.tokens.shape[-1])[None, None] - rows.position[:, None, None]
        tokens = jnp.where(ahead == 0, last[..., None], rows.tokens[parents])

        # An ending counts only if it is probable enough to have had a place in the beam.
        endings = rows.log_probs + log_probs[..., ends].max(-1)
        endings = jnp.where(endings >= kept[:, -1:], endings, -jnp.inf)
        ending = Hypotheses(
            tokens=rows.tokens[each, endings.argmax(-1)],
            lengths=rows.position,
            scores=self._score(endings.max(-1), length),
            ended=jnp.ones(batch, bool),
        )
        best = where(ending.scores > rows.best.scores, ending, rows.best)
        cut = Hypotheses(tokens[:, 0], length, self._score(kept[:, 0], length), ~ending.ended)
        best = where((length == rows.limits) & (cut.scores > best.scores), cut, best)
        return Rows(length, rows.limits, tokens, parent, last, kept, best, rows.keys)

    def _score(self, log_probs: Array, length: Array) -> Array:
        return (log_probs / ((5 + length) / 6) ** self.length_penalty).astype(jnp.float32)
