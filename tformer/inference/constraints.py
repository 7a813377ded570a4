"""The constraints on a search's next token that a model's settings and tokenizer ask for."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from tformer.data.tokenizer import Tokenizer
from tformer.decoding import constraints as c

if TYPE_CHECKING:
    from tformer.inference.model import Model


def translation_constraints(model: "Model") -> list[c.Constraint]:
    """The constraints on a translation, with any forced first tokens and ban on blank output."""
    roles = model.tokenizer.roles
    return constraints_of(model, forced=roles.start[1:], never_blank=roles.never_blank)


def constraints_of(
    model: "Model", *, forced: Sequence[int] = (), never_blank: bool = False
) -> list[c.Constraint]:
    """The constraints that turn logits into a search's scores, in the order of `transformers`.

    As there, a beam search constrains log-probabilities, and the other searches the logits, which
    matters to a repetition penalty. The output opens with the `forced` tokens, and if it is
    `never_blank` it holds a visible character.
    """
    decode, rules, roles = model.decode, model.rules, model.tokenizer.roles
    rules.check(decode)

    def banned(tokens: Iterable[int], **until: int) -> c.Constraint:
        return c.BannedTokens(_mask(model.tokenizer.vocab_size, tuple(tokens)), **until)

    found: list[c.Constraint] = [c.Normalize()] if decode.beams > 1 else []
    if decode.repetition_penalty != 1:
        found.append(c.RepetitionPenalty(decode.repetition_penalty))
    if decode.no_repeat_ngram_size:
        found.append(c.NoRepeatedNgram(decode.no_repeat_ngram_size))
    if words := rules.bad_words:
        padded = [(-1,) * (max(map(len, words)) - len(word)) + word for word in words]
        found.append(c.BannedSequences(jax.device_put(np.array(padded, np.int32))))
    if roles.banned:
        found.append(banned(roles.banned))
    least_new = max(decode.min_new_tokens or 0, int(never_blank))
    least_length = rules.min_length if decode.min_new_tokens is None else 0
    if least_new or least_length:
        found.append(banned(roles.ends, until_new=least_new, until_length=least_length))
    if rules.banned_first:
        found.append(banned(rules.banned_first, until_new=len(forced) + 1))
    if never_blank:
        found.append(c.NeverBlank(_visible(model.tokenizer)))
    found += [c.ForcedToken(token, index) for index, token in enumerate(forced)]
    if rules.forced_end is not None:
        found.append(c.ForcedToken(rules.forced_end, -1))
    return found + [c.Normalize()] * (decode.beams == 1 or rules.renormalize)


@functools.lru_cache(maxsize=16)
def _mask(vocab_size: int, tokens: tuple[int, ...]) -> jax.Array:
    return jax.device_put(np.isin(np.arange(vocab_size), tokens))


@functools.lru_cache(maxsize=4)
def _visible(tokenizer: Tokenizer) -> jax.Array:
    """For each token, whether its text has a visible character."""
    texts = (tokenizer.decode([token]) for token in range(tokenizer.vocab_size))
    shows = [any(x.isprintable() and x != " " for x in text) for text in texts]
    return jax.device_put(np.array(shows))
