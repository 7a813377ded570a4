"""Masked language modelling: an encoder predicts masked tokens from the text on both sides."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.data.batches import Encoded, masked
from tformer.data.corpus import Corpus
from tformer.data.packing.documents import PackedDocuments
from tformer.data.readers.columns import Example
from tformer.data.token_ids import unmasked
from tformer.data.tokenizer import Tokenizer
from tformer.inference.model import Model
from tformer.inference.predicting import predict_texts
from tformer.inference.scoring import encoder_windows
from tformer.inference.texts import encode_examples
from tformer.tasks.objective import Metrics, Objective, Packed, document_parts, mean_loss, no_chat


class MaskedLM(Objective):
    """Masked language modelling. A batch also has `places`, the indices of its targets."""

    spec = OBJECTIVE_SPECS["masked_lm"]

    def pack(self, experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer) -> Packed:
        """Documents laid end to end, in which each step masks other tokens."""
        if corpus.holds_chat:
            raise no_chat(self)
        length, mask_rate = experiment.data.max_length, experiment.train.mask_rate
        return PackedDocuments(corpus, tokenizer, length, mask_rate)

    def evaluate(
        self,
        model: Model,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """Tokenizes the texts, and scores them by `evaluate_ids`."""
        texts = [text for _, text in encode_examples(model, document_parts(examples))]
        return self.evaluate_ids(model, texts, experiment)

    def evaluate_ids(
        self, model: Model, documents: Iterable[list[int]], experiment: Experiment
    ) -> Metrics:
        """The loss and accuracy over several passes that together mask every token once.

        Each pass masks a random share of the text. `baseline_accuracy` is that of always guessing
        the commonest token of these documents.
        """
        passes, random = (
            max(2, round(1 / experiment.train.valid_mask_rate)),
            np.random.RandomState(0),
        )

        def in_passes(text: list[int]) -> Iterator[Encoded]:
            for given, places in encoder_windows(model, text):
                window = unmasked(np.array(given, int)).tolist()
                indices = places[np.array(given, int)[places] >= 0]  # A ~id is only read.
                count = max(1, min(passes, len(indices)))
                for chosen in np.array_split(random.permutation(indices), count):
                    yield masked(window, chosen, model.tokenizer)

        texts = (_unframed(ids, model.tokenizer) for ids in documents)
        examples = itertools.chain.from_iterable(map(in_passes, texts))
        [found] = predict_texts(model, [examples], count=1)
        return {
            "loss": mean_loss(found),
            "accuracy": float(np.mean(found.best_tokens[:, 0] == found.targets)),
            "baseline_accuracy": float(np.bincount(found.targets).max() / len(found.targets)),
        }


def _unframed(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """The ids without the special tokens around them, which are neither masked nor scored."""
    opens = bool(ids) and ids[0] in tokenizer.roles.before_source
    return ids[opens : len(ids) - (ids[-1:] in ([tokenizer.end_id], [~tokenizer.end_id]))]
