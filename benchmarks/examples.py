"""An experiment's text in the ids that tformer trains on, for a peer."""

import itertools

from tformer.config.experiment import Experiment
from tformer.config.objectives import objective_spec
from tformer.data.batches import Encoded, translation
from tformer.data.mixture import open_split
from tformer.data.tokenizer import Tokenizer
from tformer.data.vocabulary import tokenizer_for


def trained_tokenizer(experiment: Experiment) -> Tokenizer:
    """The tokenizer that a launch of the experiment would make."""
    corpus = open_split(experiment, "train")[""].corpus
    return tokenizer_for(corpus, experiment.tokenizer, objective_spec(experiment.model))


def examples_of(experiment: Experiment, tokenizer: Tokenizer) -> list[Encoded]:
    """The training pairs or, for a decoder-only model, the running text in full rows."""
    sides = zip(*open_split(experiment, "train")[""].corpus.examples(), strict=True)
    ids = [tokenizer.encode_batch(list(side)) for side in sides]
    if experiment.model.is_encoder_decoder:
        return [translation(source, target, tokenizer) for source, target in zip(*ids, strict=True)]
    text, length = [*itertools.chain(*ids[-1])], experiment.data.max_length
    starts = range(0, len(text) - length, length)
    return [Encoded(text[at : at + length], text[at + 1 : at + length + 1], []) for at in starts]
