"""The log-probability of given texts, token by token."""

import dataclasses
from collections.abc import Iterable

from tformer.errors import InputError
from tformer.inference.bundle import ModelBundle
from tformer.inference.predicting import predict_texts
from tformer.inference.texts import checked_texts, encode_examples
from tformer.tasks.objective import Objective


@dataclasses.dataclass(frozen=True)
class Score:
    """A text's log-probabilities, in nats. A translation's `tokens` close with the end token."""

    log_prob: float
    tokens: list[str]
    token_log_probs: list[float]


def score_texts(
    model: ModelBundle,
    objective: Objective,
    texts: Iterable[str],
    sources: Iterable[str] | None,
    end: bool,
    first: int = 0,
) -> list[Score]:
    """Scores texts for `Model.score`. `first` is the first text's index in the whole input."""
    columns = [checked_texts(texts, "texts", first)]
    if end and not objective.scores_end_token:
        raise InputError("a model without a decoder has no end token to score")
    if sources is None and objective.spec.needs_source:
        raise InputError("an encoder-decoder scores a text given its source: pass sources=")
    if sources is not None:
        if objective.spec.source == "none":
            raise InputError("a model without a decoder scores a text alone, with no source")
        columns.insert(0, checked_texts(sources, "sources", first))
    if len(columns[0]) != len(columns[-1]):
        raise InputError(f"texts has {len(columns[1])} items, and sources {len(columns[0])}")
    encoded = encode_examples(model, list(zip(*columns, strict=True)), first)
    for number, (source, text) in enumerate(encoded, first + 1):
        objective.check_scorable(model, source, text, end, number)
    examples = [objective.scoring_examples(model, source, text, end) for source, text in encoded]
    return [
        Score(float(values.sum()), model.tokenizer.pieces(targets.tolist()), values.tolist())
        for targets, values, *_ in predict_texts(model, examples)
    ]
