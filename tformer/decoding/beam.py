"""Beam search with the paper's length penalty (section 6.1)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.decoding.drivers import StepFunction, run_search
from tformer.decoding.search import Hypotheses, Rows, as_ends, top_k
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
    num_outputs: int | None = None,
) -> Hypotheses:
    """Beam search for the highest log-probability / ((5 + length) / 6)^length_penalty.

    `step(state, tokens, position)` returns the next token's log-probabilities, [batch, beams,
    vocab], and the new state. Give a `state` whose arrays lead with [batch]: `step` sees it, and
    the last tokens, with [batch, beams]. It is first given `first_tokens`, which like any prompt
    in `state` count towards neither the length nor the score.

    `limits` lowers `max_new_tokens` row by row, and any of several `end_id`s ends a hypothesis. A
    row stops only when no beam can overtake its best hypothesis; one that reaches the limit
    competes with the ended ones on its score. The result has `tokens`, [batch, max_new_tokens], and
    for each row its `lengths`, its `scores` and whether it `ended`. With `num_outputs` it is an
    n-best list, whose arrays start with [batch, num_outputs], best first.

    >>> def count(state, tokens, position):  # After token t, it predicts t + 1.
    ...     return jax.nn.log_softmax(20 * jax.nn.one_hot(tokens + 1, 5)), state
    >>> found = tformer.beam_search(count, (), jnp.array([0]), end_id=4, max_new_tokens=6)
    >>> found.tokens[0, : found.lengths[0]].tolist()
    [1, 2, 3]
    """
    if beam_size < 1 or length_penalty < 0:
        raise InputError("beam_size must be at least 1, and length_penalty at least 0")
    if num_outputs is not None and not 1 <= num_outputs <= beam_size:
        raise InputError(f"num_outputs must be from 1 to beam_size={beam_size}, not {num_outputs}")
    search = Beam(as_ends(end_id), beam_size, length_penalty, num_outputs or 1)
    return run_search(
        search, step, state, first_tokens, max_new_tokens, limits, as_lists=bool(num_outputs)
    )


@dataclasses.dataclass(frozen=True)
class Beam:
    """Keeps the most probable unfinished hypotheses, and the finished ones that score best."""

    ends: tuple[int, ...]
    beams: int
    length_penalty: float
    outputs: int = 1

    def is_open(self, rows: Rows) -> Bool[Array, " batch"]:
        """Whether a beam could still win, with its log-probability at the largest penalty."""
        return self._score(rows.log_probs.max(-1), rows.limits) > rows.best.scores[:, -1]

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

        # A hypothesis finishes only if it is probable enough to have had a place in the beam.
        endings = rows.log_probs + log_probs[..., ends].max(-1)
        least = top_k(jnp.concatenate([kept, endings], -1), self.beams)[0][:, -1:]
        is_last = (length == rows.limits)[:, None]
        best = self._best_of(
            rows.best,
            self._finished(rows.tokens, rows.position, endings, length, endings >= least, True),
            self._finished(tokens, length, kept, length, is_last & (kept >= least), False),
        )
        return Rows(length, rows.limits, tokens, parent, last, kept, best, rows.keys)

    def stop(self, rows: Rows, stopped: Bool[Array, "batch beams"]) -> Rows:
        """Finishes the stopped beams, which compete for the n-best list and leave the beam."""
        at, left = rows.position, jnp.where(stopped, -jnp.inf, rows.log_probs)
        finished = self._finished(rows.tokens, at, rows.log_probs, at, stopped, True)
        return dataclasses.replace(rows, log_probs=left, best=self._best_of(rows.best, finished))

    def _finished(
        self,
        tokens: Array,
        kept: Array,
        log_probs: Array,
        chosen: Array,
        counts: Array,
        ended: bool,
    ) -> Hypotheses:
        """Beams that have `chosen` so many tokens, of which an end token is not `kept`."""
        scores = jnp.where(counts, self._score(log_probs, chosen[:, None]), -jnp.inf)
        lengths = jnp.broadcast_to(kept[:, None], scores.shape)
        return Hypotheses(tokens, lengths, scores, jnp.full(scores.shape, ended))

    def _best_of(self, *lists: Hypotheses) -> Hypotheses:
        joined = jax.tree.map(lambda *each: jnp.concatenate(each, 1), *lists)
        best = jnp.arange(len(joined.scores))[:, None], top_k(joined.scores, self.outputs)[1]
        return jax.tree.map(lambda x: x[best], joined)

    def _score(self, log_probs: Array, length: Array) -> Array:
        return (log_probs / ((5 + length) / 6) ** self.length_penalty).astype(jnp.float32)
