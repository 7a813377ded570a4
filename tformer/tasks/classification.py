"""Classification: a head on any model predicts the label of a text, or of a pair of texts."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.data.batches import UNSCORED, Encoded
from tformer.data.corpus import Corpus, is_complete
from tformer.data.labels import LabelIndex, listed
from tformer.data.packing.examples import PackedExamples
from tformer.data.readers.columns import Example
from tformer.data.tokenizer import Tokenizer
from tformer.data.whole_texts import encode_whole
from tformer.errors import InputError
from tformer.inference.classifying import logits_of
from tformer.inference.model import Model
from tformer.kernels.dropout import split_dropout_key
from tformer.kernels.implementation import Implementation
from tformer.kernels.vocabulary_loss import Terms, cross_entropy
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.models.classifier import label_logits
from tformer.models.packed import predicting_vectors
from tformer.tasks.loss import with_added_losses
from tformer.tasks.objective import Metrics, Objective, Packed

_log = logging.getLogger(__name__)


def label_loss(
    config: ModelConfig,
    label_smoothing: float,
    dtype: DTypeLike,
    implementation: Implementation,
    remat: bool = False,
    z_loss: float = 0.0,
) -> Callable[[Params, dict[str, Array], Array], tuple[Array, Array, dict]]:
    """The classifier's loss: cross-entropy summed over texts, each at its one weighted token."""

    def loss(params: Params, batch: dict[str, Array], keys: Array) -> tuple[Array, Array, dict]:
        own, of_head = split_dropout_key(keys, 2)
        call = Call(dropout_key=own, implementation=implementation, remat=remat)
        x = predicting_vectors(params, config, batch, call, dtype)
        head = Call(dropout_key=of_head, implementation=implementation)
        logits = label_logits(params, config, x, head).reshape(-1, len(config.labels))
        scored = batch["targets"].reshape(-1), batch["weights"].reshape(-1)
        total = cross_entropy(logits, *scored, Terms(label_smoothing, z_loss, cap=None))
        return with_added_losses(total, batch, call)

    return loss


class Classification(Objective):
    """Sequence classification. A text's one target is its label, at the token that is pooled."""

    spec = OBJECTIVE_SPECS["classification"]
    loss = staticmethod(label_loss)

    def pack(self, experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer) -> Packed:
        """Packs several texts in a row. One that is too long loses its end, which is logged."""
        config, length = experiment.model, experiment.data.max_length
        index = LabelIndex(config.labels)

        def encode(examples: list[Example]) -> list[Encoded]:
            read, _ = encode_whole([x[:-1] for x in examples], config, tokenizer, length)
            labels = index.numbers([example[-1] for example in examples], corpus.name)
            return _labelled(read, labels)

        stacks = config.encoder_layers > 0, config.decoder_layers > 0
        typed = config.token_types > 1
        layout = "labelled texts", config.labels, stacks, typed
        packed = PackedExamples(corpus, tokenizer, length, encode, layout, typed)
        _log.info("The %d labels are %s", len(index.labels), listed(index.labels))
        if cut := packed.cut:
            _log.warning("%d training texts lose their end to data.max_length=%d", cut, length)
        return packed

    def evaluate(
        self,
        model: Model,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """The loss in nats per text, the accuracy, and the macro F1.

        Macro F1 is over the labels that occur or are predicted. `baseline_accuracy` is that of
        always guessing the commonest label of these examples.
        """
        config, rows, examples = model.config, len(examples), [*filter(is_complete, examples)]
        if not examples:
            raise InputError("no text to evaluate has a label")
        if config.multi_label or len(config.labels) == 1:
            raise InputError("only a classifier that picks one of several labels can be evaluated")
        right = np.array(LabelIndex(config.labels).numbers([x[-1] for x in examples], "the data"))
        read, cut = encode_whole([x[:-1] for x in examples], config, model.tokenizer, model.context)
        model.on_scored(_labelled(read, right.tolist()))
        from scipy.special import log_softmax  # Slow to import.

        log_probs = log_softmax(logits_of(model, read), -1)
        chosen, count = log_probs.argmax(-1), len(config.labels)
        hits, wanted, given = (
            np.bincount(x, None, count) for x in (right[chosen == right], right, chosen)
        )
        occurs = wanted + given > 0
        metrics: Metrics = {
            "loss": -float(log_probs[np.arange(len(right)), right].mean()),
            "accuracy": float(hits.sum() / len(right)),
            "macro_f1": float(np.mean(2 * hits[occurs] / (wanted + given)[occurs])),
            "baseline_accuracy": float(wanted.max() / len(right)),
        }
        if not final:
            return metrics
        labels = {"labels": right, "predictions": chosen}
        named = {name: [config.labels[x] for x in each] for name, each in labels.items()}
        texts = ["\t".join(example[:-1]) for example in examples]
        return (
            metrics
            | named
            | {"cut_texts": len(cut), "unlabelled": rows - len(examples), "texts": texts}
        )


def _labelled(read: Sequence[Encoded], labels: Sequence[int]) -> list[Encoded]:
    """The texts, each with its label as the target of the token that is pooled."""
    return [
        each._replace(targets=[x if x == UNSCORED else label for x in each.targets])
        for each, label in zip(read, labels, strict=True)
    ]
