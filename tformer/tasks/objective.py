"""What training, `Model` and the command line ask of an objective."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tformer.config.experiment import Experiment
from tformer.config.objectives import ObjectiveSpec
from tformer.data.batches import Encoded
from tformer.data.corpus import Corpus
from tformer.data.lengths import Lengths
from tformer.data.packing.mixture import Packed
from tformer.data.readers.columns import Example
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError
from tformer.inference.bundle import ModelBundle
from tformer.tasks.loss import token_loss
from tformer.tasks.metrics import Metrics


class PageIds(NamedTuple):
    """The ids that each stack reads for the attention page, by the stack's name.

    `output` is the text that the model wrote for it, if any, and `cut` says that it met its limit.
    """

    stacks: dict[str, list[int]]
    output: str | None = None
    cut: bool = False


class Objective(abc.ABC):
    """An objective's batches, loss and metrics, and how it lays a text out to score or explain it.

    `method` names the method of `Model` that uses what the objective teaches. `pipeline_tag` and
    `auto_class` are the task's names in `transformers`, for an export's model card.
    """

    spec: ObjectiveSpec
    method: str
    pipeline_tag: str
    auto_class: str
    scores_end_token = predicts_tokens = True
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
        model: ModelBundle,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """The metrics on held-out text. `loss` is in nats per token, without label smoothing.

        The `final` metrics count what was cut or left out. Before that, samples are logged.
        """

    def evaluate_ids(
        self, model: ModelBundle, documents: Iterable[list[int]], experiment: Experiment
    ) -> Metrics:
        """`evaluate` on documents that are tokenized already, each with its end token if any."""
        raise InputError(f"train.objective={self.spec.name} cannot be scored on token ids")

    def evaluate_chat(
        self, model: ModelBundle, cells: Sequence[str], experiment: Experiment, *, final: bool
    ) -> Metrics:
        """`evaluate` on conversations, each of which is a list of messages in JSON."""
        raise no_chat(self)

    @abc.abstractmethod
    def scoring_examples(
        self, model: ModelBundle, source: list[int], text: list[int], end: bool
    ) -> Iterator[Encoded]:
        """The examples that together score each token of a text once, in order."""

    def check_scorable(  # noqa: B027
        self, model: ModelBundle, source: list[int], text: list[int], end: bool, number: int
    ) -> None:
        """Refuses line `number` if it is too long to score. By default any length will do."""

    @abc.abstractmethod
    def input_ids(self, model: ModelBundle, text: str) -> list[int]:
        """The ids that the model's first stack reads of a text, with its special tokens."""

    def page_limit(self, model: ModelBundle, most: int) -> int:
        """How many tokens the model can read for an attention page that shows at most `most`."""
        return min(most, model.context)

    def page_ids(
        self, model: ModelBundle, ids: list[int], target: str | None, limit: int
    ) -> PageIds:
        """What the stacks read to explain the text with these `input_ids`."""
        if target is not None:
            raise InputError(
                "only an encoder-decoder takes a --target: put all of the text in --text"
            )
        return PageIds({"encoder" if model.config.encoder_layers else "decoder": ids})


def no_chat(objective: Objective) -> InputError:
    """The error for conversations under any objective but next-token prediction."""
    return InputError(
        f"conversations are for a decoder-only model, not for train.objective={objective.spec.name}"
    )
