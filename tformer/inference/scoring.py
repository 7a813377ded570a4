"""Texts as the examples that score each of their tokens once."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tformer.data.batches import Encoded, continuation, translation, with_gaps
from tformer.data.columns import Example
from tformer.errors import InputError
from tformer.inference.bundle import ModelBundle
from tformer.inference.predicting import Prediction, joined, predict
from tformer.inference.texts import checked_texts
from tformer.models.tokens import within_positions

_MOST_TOKENS = 2048
_EXAMPLES_AT_ONCE = 10_000


@dataclasses.dataclass(frozen=True)
class Score:
    """Natural logarithms. The last of a translation's `tokens` is the end token."""

    log_prob: float
    tokens: list[str]
    token_log_probs: list[float]


def score_texts(
    model: ModelBundle,
    texts: Iterable[str],
    sources: Iterable[str] | None,
    end: bool,
    first: int = 0,
) -> list[Score]:
    """`Model.score`. `first` is the index of the first text in the whole input."""
    columns, config = [checked_texts(texts, "texts", first)], model.config
    if end and not config.decoder_layers:
        raise InputError("a model without a decoder has no end token to score")
    if sources is None and config.is_encoder_decoder:
        raise InputError("a translator scores a text given its source: pass sources=")
    if sources is not None:
        if not config.decoder_layers:
            raise InputError("a model that fills gaps scores a text alone, with no source")
        columns.insert(0, checked_texts(sources, "sources", first))
    if len(columns[0]) != len(columns[-1]):
        raise InputError(f"texts has {len(columns[1])} items, and sources {len(columns[0])}")
    encoded = encode_examples(model, list(zip(*columns, strict=True)), first)
    for number, (given, text) in enumerate(encoded, first + 1):
        if config.is_encoder_decoder:
            if (length := max(len(given), len(text)) + 1) > (most := most_tokens(model)):
                raise InputError(f"line {number} has {length} tokens; at most {most} can be scored")
        elif not fits_context(model, given, text, end):
            raise InputError(
                f"line {number} has a prompt of {len(given)} tokens and a text of "
                f"{len(text)}, which outgrow the context of {model.context}: shorten one of them"
            )
    return [
        Score(float(values.sum()), model.tokenizer.pieces(targets.tolist()), values.tolist())
        for targets, values, *_ in score_ids(model, encoded, end=end)
    ]


def most_tokens(model: ModelBundle) -> int:
    """The longest side, with its end token, that a translator can score."""
    roles = model.tokenizer.roles
    opening = max(len(roles.before_source), len(roles.start) - 1)
    return within_positions(model.config, _MOST_TOKENS) - opening


def encode_examples(
    model: ModelBundle, examples: Sequence[Example], first: int = 0
) -> list[tuple[list, list]]:
    """The ids of each source or prompt, if there is one, and of each text."""
    examples = [tuple(map(model.as_read, example)) for example in examples]
    texts = model.tokenizer.of_targets.encode_batch([example[-1] for example in examples], first)
    given = model.tokenizer.encode_batch(
        [model.prefix + "".join(each[:-1]) for each in examples], first
    )
    return list(zip(given, texts, strict=True))


def fits_context(model: ModelBundle, prompt: list[int], text: list[int], end: bool) -> bool:
    """Whether a language model reads all of a prompt for each token of the text that it scores."""
    return (
        not prompt or len(model.tokenizer.as_prompt(prompt)) + len(text) + end - 1 <= model.context
    )


def score_ids(
    model: ModelBundle,
    encoded: Sequence[tuple[list, list]],
    passes: int | None = None,
    end: bool = True,
) -> list[Prediction]:
    """A prediction for each text, of all its tokens. A language model's `end` token is optional.

    A text that is longer than the model's context is read in consecutive parts, after the end of
    any prompt. A model without a decoder reads it once for each token, with that token hidden, or
    else in `passes` that each hide a random share; that leaves the tokens out of order.
    """
    random, tokenizer, context = np.random.RandomState(0), model.tokenizer, model.context

    def examples(given: list[int], ids: list[int]) -> Iterator[Encoded]:
        if model.config.is_encoder_decoder:
            yield translation(given, ids, tokenizer)
        elif model.config.decoder_layers:
            if not fits_context(model, given, ids, end):
                given = given[-max(context - len(ids) - 1, context // 2) :]
            tokens, targets, _ = continuation(given, ids, tokenizer)
            length = len(tokens) - (not end)
            yield from Encoded(tokens[:length], targets[:length], []).in_windows(context)
        else:
            closed, first = tokenizer.as_source(ids), len(tokenizer.roles.before_source)
            for start in range(0, max(first + len(ids), 1), context):
                places = np.arange(max(0, first - start), min(context, first + len(ids) - start))
                order = random.permutation(places) if passes else places
                for hidden in np.array_split(order, max(1, min(passes or context, len(order)))):
                    yield with_gaps(closed[start : start + context], hidden, tokenizer)

    stream = ((index, example) for index, pair in enumerate(encoded) for example in examples(*pair))
    found: list[list[Prediction]] = [[] for _ in encoded]
    while part := list(itertools.islice(stream, _EXAMPLES_AT_ONCE)):
        indices, some = zip(*part, strict=True)
        predictions = predict(model.params, model.config, some, 1 if passes else 0)
        for index, prediction in zip(indices, predictions, strict=True):
            found[index].append(prediction)
    return [joined(parts) for parts in found]
