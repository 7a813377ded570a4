"""Constraints on the next token. Every search applies the same list of them, in order.

A constraint maps one hypothesis's scores, and its `History`, to new scores. A token that it bans
gets minus infinity. The built-in ones work as the logits processors of `transformers` do.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

Scores = Float[Array, " vocab"]


@struct.dataclass
class History:
    """A hypothesis so far: the prompt or the start token, and then the `new` tokens."""

    tokens: Int[Array, " capacity"]  # The hypothesis ends before `end`. Padding is -1.
    end: Int[Array, ""]
    new: Int[Array, ""]
    left: Int[Array, ""]  # How many more it may get, counting the next.

    @property
    def length(self) -> Array:
        """The number of tokens, with those of the prompt."""
        return (self.tokens >= 0).sum()

    def last(self, count: int) -> Array:
        """The last tokens, with -1 for any that it lacks."""
        indices = self.end - count + jnp.arange(count)
        return jnp.where(indices >= 0, self.tokens[indices], -1)


Constraint = Callable[[Scores, History], Scores]


def constrained(
    constraints: Sequence[Constraint], logits: Float[Array, "... vocab"], history: History
) -> Float[Array, "... vocab"]:
    """The scores that the constraints leave. All of `history` has the logits' leading axes."""

    def of_one(scores: Scores, history: History) -> Scores:
        return functools.reduce(lambda x, constraint: constraint(x, history), constraints, scores)

    for _ in logits.shape[:-1]:
        of_one = jax.vmap(of_one)
    return of_one(logits, history)


@struct.dataclass
class Normalize:
    """Makes log-probabilities of the scores."""

    def __call__(self, scores: Scores, history: History) -> Scores:
        return jax.nn.log_softmax(scores)


@struct.dataclass
class RepetitionPenalty:
    """Lowers the score of each token in the history by a factor (Keskar et al., 2019)."""

    factor: float

    def __call__(self, scores: Scores, history: History) -> Scores:
        lowered = jnp.where(scores < 0, scores * self.factor, scores / self.factor)
        return jnp.where(_marked(history.tokens, len(scores)), lowered, scores)


@struct.dataclass
class NoRepeatedNgram:
    """Bans each token that would complete an n-gram for the second time."""

    size: int = struct.field(pytree_node=False)

    def __call__(self, scores: Scores, history: History) -> Scores:
        starts = jnp.arange(max(0, len(history.tokens) - self.size + 1))
        ngrams = history.tokens[starts[:, None] + jnp.arange(self.size)[None]]
        repeats = (ngrams[:, :-1] == history.last(self.size - 1)[None]).all(1) & (ngrams[:, 0] >= 0)
        return _without(jnp.where(repeats, ngrams[:, -1], -1), scores)


@struct.dataclass
class BannedSequences:
    """Bans the last token of each sequence, where the history ends with its other tokens."""

    sequences: Int[Array, "count longest"]  # Each ends in the last column, with -1 before it.

    def __call__(self, scores: Scores, history: History) -> Scores:
        before, last = self.sequences[:, :-1], self.sequences[:, -1]
        follows = ((before < 0) | (before == history.last(before.shape[1])[None])).all(1)
        return _without(jnp.where(follows, last, -1), scores)


@struct.dataclass
class BannedTokens:
    """Bans tokens until there are so many new ones, and so many in all. By default: for ever."""

    is_banned: Bool[Array, " vocab"]
    until_new: int = 2**31 - 1
    until_length: int = 0

    def __call__(self, scores: Scores, history: History) -> Scores:
        applies = (history.new < self.until_new) | (history.length < self.until_length)
        return jnp.where(self.is_banned & applies, -jnp.inf, scores)


@struct.dataclass
class NeverBlank:
    """Makes sure of a visible character.

    The first token may be invisible, as a lone space before a rare character is. The next must
    then be visible.
    """

    is_visible: Bool[Array, " vocab"]

    def __call__(self, scores: Scores, history: History) -> Scores:
        has_shown = (self.is_visible[history.tokens] & (history.tokens >= 0)).any()
        is_overdue = ~has_shown & ((history.new > 0) | (history.left == 1))
        return jnp.where(is_overdue & ~self.is_visible, -jnp.inf, scores)


@struct.dataclass
class ForcedToken:
    """Allows only this token as the new token number `index`. Index -1 is the last that fits."""

    token: int = struct.field(pytree_node=False)
    index: int = struct.field(pytree_node=False)

    def __call__(self, scores: Scores, history: History) -> Scores:
        is_due = history.left == 1 if self.index == -1 else history.new == self.index
        only = jnp.where(jnp.arange(len(scores)) == self.token, 0, -jnp.inf)
        return jnp.where(is_due, only, scores)


def _marked(tokens: Array, vocab_size: int) -> Bool[Array, " vocab"]:
    """Which tokens of the vocabulary are among these. -1 is none."""
    return jnp.zeros(vocab_size + 1, bool).at[tokens].set(True)[:-1]


def _without(tokens: Array, scores: Scores) -> Scores:
    return jnp.where(_marked(tokens, len(scores)), -jnp.inf, scores)
