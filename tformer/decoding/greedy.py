"""Greedy search: one path, which takes the most probable token each time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.decoding.drivers import StepFunction, run_search
from tformer.decoding.search import Hypotheses, Rows, as_ends, top_k


def greedy_search(
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    *,
    end_id: int | Sequence[int],
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None = None,
) -> Hypotheses:
    """Takes the most probable token each time. The arguments are those of `beam_search`."""
    return run_search(Greedy(as_ends(end_id)), step, state, first_tokens, max_new_tokens, limits)


@dataclasses.dataclass(frozen=True)
class Greedy:
    """Its one beam is also its best hypothesis."""

    ends: tuple[int, ...]
    beams = outputs = 1

    def choose(self, rows: Rows, log_probs: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
        """Each row's next token."""
        return top_k(log_probs, 1)[1][:, 0]

    def is_open(self, rows: Rows) -> Bool[Array, " batch"]:
        """Until the end token."""
        return ~rows.best.ended[:, 0]

    def extend(self, rows: Rows, log_probs: Float[Array, "batch 1 vocab"]) -> Rows:
        """By `choose`."""
        each, token = jnp.arange(len(log_probs)), self.choose(rows, log_probs[:, 0])
        ended, last = jnp.isin(token, jnp.array(self.ends)), token[:, None].astype(jnp.int32)
        tokens = rows.tokens.at[each, :, rows.position].set(jnp.where(ended[:, None], 0, last))
        totals = rows.log_probs + log_probs[each, :, token]
        best = Hypotheses(tokens, (rows.position + ~ended)[:, None], totals, ended[:, None])
        return Rows(
            rows.position + 1, rows.limits, tokens, rows.parents, last, totals, best, rows.keys
        )

    def stop(self, rows: Rows, stopped: Bool[Array, "batch 1"]) -> Rows:
        """A row whose one beam stops has ended."""
        best = dataclasses.replace(rows.best, ended=rows.best.ended | stopped)
        return dataclasses.replace(rows, best=best)
