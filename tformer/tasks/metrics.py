"""The parts of an evaluation that several objectives share."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tformer.data.corpus import is_complete
from tformer.data.readers.columns import Example
from tformer.data.readers.documents import in_parts
from tformer.inference.predicting import Prediction

Metrics = dict[str, Any]

_SHOWN_SAMPLES = 3
_log = logging.getLogger(__name__)


def document_parts(examples: Sequence[Example]) -> list[Example]:
    """The examples that have no blank side, with each long text cut up as it is for training."""
    complete = filter(is_complete, examples)
    return [(*each[:-1], part) for each in complete for part in in_parts(each[-1:])]


def mean_loss(found: Prediction) -> float:
    """The cross-entropy in nats per token."""
    return -float(found.log_probs.mean(dtype=np.float64))


def perplexity(loss: float) -> float:
    """exp(loss), with the loss capped so that the result stays finite."""
    return math.exp(min(loss, 80))


def bits_per_byte(found: Prediction, texts: Iterable[str]) -> float:
    """The cross-entropy in a unit that no tokenizer changes. End tokens add bits, but no bytes."""
    size = sum(len(text.encode()) for text in texts)
    return mean_loss(found) * len(found.targets) / math.log(2) / max(1, size)


def log_samples(inputs: Sequence[str], outputs: Sequence[str], references: Sequence[str]) -> None:
    """Logs the first few of the model's outputs, each beside its input and its reference."""
    for texts in zip(inputs[:_SHOWN_SAMPLES], outputs, references, strict=False):
        _log.info("  %r -> %r (reference: %r)", *texts)
