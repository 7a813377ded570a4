"""The log-probability of given texts, token by token, as each kind of model reads them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tformer.data.batches import Encoded, continuation, masked, translation
from tformer.data.readers.files import warn_once
from tformer.errors import InputError
from tformer.inference.predicting import predict_texts
from tformer.inference.texts import checked_texts, encode_examples

if TYPE_CHECKING:
    from tformer.inference.model import Model

_LONGEST_SIDE = 2048


@dataclasses.dataclass(frozen=True)
class Score:
    """A text's log-probabilities, in nats. A translation's `tokens` close with the end token."""

    log_prob: float
    tokens: list[str]
    token_log_probs: list[float]


def score_texts(
    model: "Model", texts: Iterable[str], sources: Iterable[str] | None, end: bool, first: int = 0
) -> list[Score]:
    """Scores texts for `Model.score`. `first` is the first text's index in the whole input."""
    columns, has_decoder = [checked_texts(texts, "texts", first)], model.config.decoder_layers > 0
    if end and not has_decoder:
        raise InputError("a model without a decoder has no end token to score")
    if sources is None and model.objective.needs_source:
        raise InputError("an encoder-decoder scores a text given its source: pass sources=")
    if sources is not None:
        if not has_decoder:
            raise InputError("a model without a decoder scores a text alone, with no source")
        columns.insert(0, checked_texts(sources, "sources", first))
    if len(columns[0]) != len(columns[-1]):
        raise InputError(f"texts has {len(columns[1])} items, and sources {len(columns[0])}")
    encoded = enumerate(encode_examples(model, list(zip(*columns, strict=True)), first), first + 1)
    examples = [_examples(model, source, text, end, number) for number, (source, text) in encoded]
    return [
        Score(float(values.sum()), model.tokenizer.pieces(targets.tolist()), values.tolist())
        for targets, values, *_ in predict_texts(model, examples)
    ]


def _examples(
    model: "Model", source: list[int], text: list[int], end: bool, number: int
) -> Iterable[Encoded]:
    """The examples that together score each token of line `number` once, in order."""
    if model.config.is_encoder_decoder:
        if (length := max(len(source), len(text)) + 1) > (most := longest_side(model)):
            raise InputError(f"line {number} has {length} tokens; at most {most} can be scored")
        return [translation(source, text, model.tokenizer)]
    if len(text) + end > model.context and not source:
        warn_once(
            f"a text outgrows the context of {model.context} tokens, so it is scored in windows of "
            "that length, each of which starts anew. To read more at once, raise data.context"
        )
    if model.config.encoder_layers:
        return _masked_in_turn(model, text)
    if not fits_context(model, source, text, end):
        raise InputError(
            f"line {number} has a prompt of {len(source)} tokens and a text of "
            f"{len(text)}, which outgrow the context of {model.context}: shorten one of them"
        )
    return decoder_windows(model, source, text, end)


def longest_side(model: "Model") -> int:
    """The most tokens, with the end token, in a source or a translation that can be scored."""
    roles = model.tokenizer.roles
    opening = max(len(roles.before_source), len(roles.start) - 1)
    return model.within_positions(_LONGEST_SIDE) - opening


def fits_context(model: "Model", prompt: list[int], text: list[int], end: bool) -> bool:
    """Whether a decoder reads all of a prompt for each token of the text that it scores."""
    return (
        not prompt or len(model.tokenizer.as_prompt(prompt)) + len(text) + end - 1 <= model.context
    )


def decoder_windows(
    model: "Model", prompt: list[int], text: list[int], end: bool
) -> Iterator[Encoded]:
    """A prompt and its text in windows of the context's length, which score only the text.

    If the two do not fit together, the prompt loses its start.
    """
    if not fits_context(model, prompt, text, end):
        prompt = prompt[-max(model.context - len(text) - 1, model.context // 2) :]
    tokens, targets, *_ = continuation(prompt, text, model.tokenizer)
    length = len(tokens) - (not end)
    yield from Encoded(tokens[:length], targets[:length], []).in_windows(model.context)


def encoder_windows(model: "Model", text: list[int]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Consecutive parts of a text that fit the context, each with the indices to be scored."""
    framed, first = model.tokenizer.as_source(text), len(model.tokenizer.roles.before_source)
    for start in range(0, max(first + len(text), 1), model.context):
        stop = min(model.context, first + len(text) - start)
        yield framed[start : start + model.context], np.arange(max(0, first - start), stop)


def _masked_in_turn(model: "Model", text: list[int]) -> Iterator[Encoded]:
    """The text once for each token, with that one masked: a pseudo-log-likelihood."""
    for window, indices in encoder_windows(model, text):
        for chosen in np.array_split(indices, max(1, len(indices))):
            yield masked(window, chosen, model.tokenizer)
