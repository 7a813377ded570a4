"""A classifier's labels for texts or pairs of texts."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array, Float

from tformer.data.batches import Encoded
from tformer.data.whole_texts import encode_whole
from tformer.errors import InputError
from tformer.inference.ensemble import Member
from tformer.inference.predicting import at_targets
from tformer.inference.texts import checked_texts
from tformer.layers.call import Call
from tformer.layers.taps import Tap
from tformer.models.classifier import label_logits

if TYPE_CHECKING:
    from tformer.inference.model import Model

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Label:
    """One candidate label for a text. A reranker's score or a regression's value is its `logit`."""

    label: str
    probability: float
    logit: float


def classify(
    model: "Model", texts: Iterable[str | Sequence[str]], top: int | None, first: int = 0
) -> list[list[Label]]:
    """Each text's labels, best first. `first` is the first text's index in the whole input."""
    if top is not None and top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    config, rows = model.config, _checked(texts, first)
    examples, cut = encode_whole(rows, config, model.tokenizer, model.context, first)
    warn_of_cut_texts(cut, model.context, first)
    logits = logits_of(model, examples)
    is_sigmoid = config.multi_label or len(config.labels) == 1
    from scipy.special import expit, softmax  # Slow to import.

    probabilities = expit(logits) if is_sigmoid else softmax(logits, -1)
    return [
        [
            Label(config.labels[x], float(chances[x]), float(own[x]))
            for x in (-own).argsort(kind="stable")[:top]
        ]
        for chances, own in zip(probabilities, logits, strict=True)
    ]


def logits_of(model: "Model", examples: Sequence[Encoded]) -> Float[np.ndarray, "texts labels"]:
    """The label logits of examples from `encode_whole`. An ensemble averages them."""
    logits = np.zeros((len(examples), len(model.config.labels)))
    for index, [[found]] in at_targets(model, examples, _label_head):
        logits[index] = found
    return logits


def warn_of_cut_texts(cut: Sequence[int], most: int, first: int) -> None:
    """Logs how many texts the model could not read to their end, and names the first."""
    if cut:
        _log.warning(
            "the model reads %d tokens, so %d of these texts were cut short, first number %d",
            *(most, len(cut), first + cut[0] + 1),
        )


def _checked(texts: Iterable[str | Sequence[str]], first: int) -> list[list[str]]:
    if isinstance(texts, str):
        raise InputError("texts must be a list of strings or of pairs, not one string")
    rows: list[list] = [[*x] if isinstance(x, list | tuple) else [x] for x in texts]
    if any(len(row) not in (1, 2) for row in rows):
        raise InputError("each item to classify must be one text, or a pair of texts")
    for side in (0, -1):
        checked_texts([row[side] for row in rows], "texts", first)
    return rows


def _label_head(
    members: list[Member], vectors: list[Array], targets: Array, tap: Tap
) -> tuple[Array, ...]:
    """The `Head` that gives the label logits, averaged over the members."""
    pairs = zip(members, vectors, strict=True)
    logits = [label_logits(each.params, each.config, x, Call()) for each, x in pairs]
    return (sum(logits[1:], logits[0]) / len(logits),)
