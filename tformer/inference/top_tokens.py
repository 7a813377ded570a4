"""The most probable tokens for each [MASK] of a text (fill-mask), or after a prompt."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tformer.data.batches import UNSCORED, Encoded, masked
from tformer.data.tokenizer import MASK_TOKEN, Tokenizer
from tformer.errors import InputError
from tformer.inference.generating import warn_of_cut_prompt
from tformer.inference.predicting import predict

if TYPE_CHECKING:
    from tformer.inference.model import Model


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A candidate token and its probability. `token` is its text, with any space before it."""

    token: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Fill:
    """A text with the best token for each [MASK]. `gaps` has each one's candidates, best first."""

    text: str
    gaps: list[list[Candidate]]


def next_tokens(model: "Model", prompts: Sequence[str], top: int) -> list[list[Candidate]]:
    """The `top` candidates after each prompt. A prompt longer than the context loses its start."""
    examples = []
    for index, ids in enumerate(model.tokenizer.encode_batch(prompts)):
        tokens = (whole := model.tokenizer.as_prompt(ids))[-model.context :]
        warn_of_cut_prompt(model, index, len(tokens), len(whole))
        examples.append(Encoded(tokens, [UNSCORED] * (len(tokens) - 1) + [0], []))
    return [candidates for (candidates,) in _candidates(model, examples, top)]


def fill_masks(model: "Model", texts: Sequence[str], top: int) -> list[Fill]:
    """The `top` candidates for each [MASK], which is one token. One pass predicts all in a text."""
    examples = [with_masks(model.tokenizer, text) for text in texts]
    for number, (ids, targets, *_) in enumerate(examples, 1):
        if max(targets, default=UNSCORED) == UNSCORED:
            raise InputError(
                f"text {number} has no masked token: write {MASK_TOKEN} where a word is missing"
            )
        if len(ids) > model.context:
            raise InputError(
                f"text {number} has {len(ids)} tokens, and this model reads {model.context} at most"
            )

    def filled(text: str, gaps: list[list[Candidate]]) -> Fill:
        def best(match: re.Match) -> str:
            token = next(tokens)  # A space that stays in the text is not written twice.
            return token.lstrip(" ") if text[: match.start()].endswith(" ") else token

        tokens = (candidates[0].token for candidates in gaps)
        return Fill(model.tokenizer.mask_pattern.sub(best, text), gaps)

    return list(map(filled, texts, _candidates(model, examples, top)))


def with_masks(tokenizer: Tokenizer, text: str) -> Encoded:
    """What an encoder reads of a text, with the mask token for each [MASK]."""
    ids, indices = [*tokenizer.roles.before_source], []
    for between in tokenizer.encode_batch(tokenizer.mask_pattern.split(text)):
        ids += [*between, tokenizer.pad_id]  # Each but the last is masked below.
        indices.append(len(ids) - 1)
    ids[-1:] = tokenizer.roles.after_source
    return masked(ids, indices[:-1], tokenizer)


def _candidates(model: "Model", examples: list[Encoded], top: int) -> list[list[list[Candidate]]]:
    """For each target of each example, the `top` candidates."""
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")

    def best(log_probs: np.ndarray, tokens: np.ndarray) -> list[Candidate]:
        pieces = model.tokenizer.pieces(tokens.tolist())
        return list(map(Candidate, pieces, map(math.exp, log_probs)))

    found = predict(model, examples, top)
    return [list(map(best, each.best_log_probs, each.best_tokens)) for each in found]
