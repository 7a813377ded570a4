"""Continues prompts: all at once in a compiled loop, or token by token for a stream."""

import logging
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from tformer.decoding.drivers import run_on_host
from tformer.errors import InputError
from tformer.inference.bundle import ModelBundle
from tformer.inference.constraints import constraints_of
from tformer.inference.searching import Prompts, Searcher
from tformer.inference.shapes import padded_batch, padded_length

NEW_TOKENS = 200  # The limit where nothing sets one.
_TOKENS_IN_ONE_GO = 4096  # A far limit must not size the KV cache of a text that may end at once.
_log = logging.getLogger(__name__)


def continue_prompts(
    model: ModelBundle, prompts: Sequence[list[int]], *, stream: bool = False
) -> Iterator[tuple[int, int]]:
    """Each new token with the index of its prompt. The end token is left out.

    With `stream`, a token comes as soon as it is chosen, which in a beam search is at the end.
    """
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    size = 1 if len(order) == 1 else padded_batch(len(order), model.decode.lines_at_once)
    for start in range(0, len(order), size):
        chosen = order[start : start + size]
        texts = {index: model.tokenizer.as_prompt(prompts[index]) for index in chosen}
        for index, text in texts.items():
            tell_what_is_read(model, index, len(_within(text, model.context)), len(text))
        limits = {index: _limit(model, index, len(text)) for index, text in texts.items()}
        left = dict(limits)
        while texts:
            for index, token in _fill_context(model, texts, limits, left, size, stream):
                left[index] = 0 if token is None else left[index] - 1
                if token is not None:
                    texts[index].append(token)
                    yield index, token
            texts = {index: text for index, text in texts.items() if left[index]}


def _limit(model: ModelBundle, index: int, prompt_length: int) -> int:
    """The most new tokens. An import's `max_length` counts the prompt too."""
    if model.decode.max_new_tokens or not (most := model.rules.max_length):
        return model.decode.max_new_tokens or NEW_TOKENS
    if prompt_length >= most:
        raise InputError(
            f"prompt {index + 1} has {prompt_length} tokens, and this model's generation config "
            f"allows max_length={most} in all: set decode.max_new_tokens"
        )
    return most - prompt_length


def tell_what_is_read(model: ModelBundle, index: int, read: int, length: int) -> None:
    """Logs how much of a prompt the model reads, if that is not all of it."""
    if read < length:
        _log.warning(
            "prompt %d outgrows the context of %d: the model reads the last %d of its %d tokens",
            *(index + 1, model.context, read, length),
        )


def _within(text: list[int], context: int) -> list[int]:
    """A model has never seen positions past its context, and needs some of it to write in."""
    return text if len(text) <= context else text[-(3 * context // 4) :]


def _fill_context(
    model: ModelBundle,
    texts: dict[int, list[int]],
    most: dict[int, int],
    left: dict[int, int],
    size: int,
    stream: bool,
) -> Iterator[tuple[int, int | None]]:
    """Continues each text until it has used up its context, or ends, for which it gives None.

    A text may get the `most` new tokens, of which so many are `left`. What it gets depends
    on no other in the batch.
    """
    read = {index: _within(text, model.context) for index, text in texts.items()}
    tokens = np.full((size, padded_length(max(map(len, read.values())) - 1) + 1), -1, np.int32)
    numbers, limits, written, allowed = np.zeros((4, size), np.int32)
    places = np.zeros((size, 2), np.uint32)
    for row, (index, ids) in enumerate(read.items()):
        tokens[row, -len(ids) :], numbers[row], places[row] = ids, index, (index, len(texts[index]))
        limits[row] = min(left[index], model.context - len(ids) + 1)
        written[row], allowed[row] = most[index] - left[index], left[index]
    if model.decode.beams == 1:
        limits = np.minimum(limits, _TOKENS_IN_ONE_GO)
    searcher = Searcher.of(model, constraints_of(model), padded_length(int(limits.max())))
    prompts = Prompts(tokens, written, allowed)  # type: ignore[arg-type]
    state = searcher.start(prompts, numbers, limits, places), searcher.prefill(prompts)
    if stream and model.decode.beams == 1:
        progress = run_on_host(searcher.step, *state)
    else:
        _, _, (_, best, _) = searcher.run(*state)
        progress = iter([jax.device_get(best)])
    given = [0] * size
    for best in progress:
        for row, index in enumerate(read):
            new = best.tokens[row, given[row] : best.lengths[row]].tolist()
            yield from ((index, token) for token in new + [None] * bool(best.ended[row]))
        given = best.lengths.tolist()
