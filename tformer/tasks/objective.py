"""What training and evaluation ask of an objective, and the metrics that objectives share."""

import abc
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.objectives import ObjectiveSpec
from tformer.data.corpus import Corpus, is_complete
from tformer.data.lengths import Lengths
from tformer.data.packing.mixture import Packed
from tformer.data.readers.columns import Example
from tformer.data.readers.documents import in_parts
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError
from tformer.inference.model import Model
from tformer.inference.predicting import Prediction
from tformer.tasks.loss import token_loss

Metrics = dict[str, Any]

_SHOWN_SAMPLES = 3
_log = logging.getLogger(__name__)


class Objective(abc.ABC):
    """An objective's batches and loss for training, and its metrics on held-out text."""

    spec: ObjectiveSpec
    loss = staticmethod(token_loss)

    def check(self, experiment: Experiment) -> None:  # noqa: B027
        """Refuses settings that the objective cannot train with. By default there are none."""

    @abc.abstractmethod
    def pack(self, experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer) -> Packed:
        """The training text in rows, from which each step takes its batch."""

    def lengths(self, experiment: Experiment, packed: Packed, valid: Sequence[Example]) -> Lengths:
        """The lengths of the training text, if the trained model must keep to them."""
        return Lengths()

    @abc.abstractmethod
    def evaluate(
        self,
        model: Model,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """The metrics on held-out text. `loss` is in nats per token, without label smoothing.

        The `final` metrics also count what was cut or left out. During training, a few of the
        model's outputs are logged instead.
        """

    def evaluate_ids(
        self, model: Model, documents: Iterable[list[int]], experiment: Experiment
    ) -> Metrics:
        """`evaluate` on documents that are tokenized already, each with its end token if any."""
        raise InputError(f"train.objective={self.spec.name} cannot be scored on token ids")

    def evaluate_chat(
        self, model: Model, cells: Sequence[str], experiment: Experiment, *, final: bool
    ) -> Metrics:
        """`evaluate` on conversations, each of which is a list of messages in JSON."""
        raise no_chat(self)


def no_chat(objective: Objective) -> InputError:
    """The error for conversations under any objective but next-token prediction."""
    return InputError(
        f"conversations are for a decoder-only model, not for train.objective={objective.spec.name}"
    )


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
