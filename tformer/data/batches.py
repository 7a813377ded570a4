"""What the model reads and what it must predict, for one example and for a batch."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tformer.data.tokenizer import MASK_TOKEN, Tokenizer
from tformer.errors import InputError

Batch = dict[str, np.ndarray]

UNSCORED = -1  # The target at a position that adds nothing to the loss.


class Encoded(NamedTuple):
    """One example as token ids.

    The encoder of an encoder-decoder reads `source`. The last stack reads `tokens`, and must
    predict each of `targets` that is not `UNSCORED`. The last `second` tokens have token type 1.
    The example `is_cut` if its text was too long, and has lost its end.
    """

    tokens: list[int]
    targets: list[int]
    source: list[int]
    second: int = 0
    is_cut: bool = False

    def in_windows(self, length: int) -> Iterator["Encoded"]:
        """The example in consecutive parts of up to `length` tokens. Each part has a target."""
        for start in range(0, len(self.tokens), length):
            tokens, targets = (ids[start : start + length] for ids in (self.tokens, self.targets))
            if max(targets) != UNSCORED:
                yield Encoded(tokens, targets, self.source)


def translation(source: list[int], target: list[int], tokenizer: Tokenizer) -> Encoded:
    """An example that predicts each token of `target`, and then the end token, given `source`."""
    return _next_token_example(
        tokenizer.roles.start, target, tokenizer, tokenizer.as_source(source)
    )


def continuation(prompt: list[int], text: list[int], tokenizer: Tokenizer) -> Encoded:
    """An example that predicts each token of `text`, then the end token. `prompt` is not scored."""
    return _next_token_example(tokenizer.as_prompt(prompt), text, tokenizer, [])


def _next_token_example(
    given: list[int], text: list[int], tokenizer: Tokenizer, source: list[int]
) -> Encoded:
    targets = [UNSCORED] * (len(given) - 1) + [*text, tokenizer.end_id]
    return Encoded([*given, *text], targets, source)


def masked(ids: list[int], indices: Iterable[int], tokenizer: Tokenizer) -> Encoded:
    """An example in which the tokens at `indices` are masked, and predicted from the others."""
    if tokenizer.mask_id is None:
        raise InputError(f"this model's tokenizer has no {MASK_TOKEN} token")
    tokens, targets = list(ids), [UNSCORED] * len(ids)
    for index in indices:
        tokens[index], targets[index] = tokenizer.mask_id, ids[index]
    return Encoded(tokens, targets, [])


def lay_out(
    rows: Iterable[Iterable[Encoded]], count: int, widths: tuple[int, int], typed: bool = False
) -> Batch:
    """Writes rows of examples into a padded batch of `count` rows.

    `widths` are a row's lengths for sources and for tokens. A row's examples get segment ids from
    1, and padding has 0. A batch that is `typed` has `token_types` too.
    """
    source, source_ids = np.zeros((2, count, widths[0]), np.int32)
    tokens, segment_ids, types = np.zeros((3, count, widths[1]), np.int32)
    targets = np.full_like(tokens, UNSCORED)
    for row, examples in enumerate(rows):
        span = source_span = slice(0, 0)
        for segment, example in enumerate(examples, 1):
            span = slice(span.stop, span.stop + len(example.tokens))
            source_span = slice(source_span.stop, source_span.stop + len(example.source))
            tokens[row, span], targets[row, span] = example.tokens, example.targets
            source[row, source_span] = example.source
            segment_ids[row, span] = source_ids[row, source_span] = segment
            types[row, span.stop - example.second : span.stop] = 1
    batch = {"tokens": tokens, "segment_ids": segment_ids, "targets": np.maximum(targets, 0)}
    batch["weights"] = (targets != UNSCORED).astype(np.float32)
    batch |= {"token_types": types} if typed else {}
    return batch | {"source": source, "source_segment_ids": source_ids} if widths[0] else batch


def with_places(batch: Batch) -> Batch:
    """A batch of `masked` examples as training has it: with targets only at their `places`."""
    is_scored = batch["weights"] > 0
    places = np.argsort(~is_scored, 1, stable=True)[:, : is_scored.sum(1).max(initial=1)]
    scored = {name: np.take_along_axis(batch[name], places, 1) for name in ("targets", "weights")}
    unmasked = np.where(is_scored, batch["targets"], batch["tokens"])
    return batch | scored | {"places": places.astype(np.int32), "unmasked": unmasked}
