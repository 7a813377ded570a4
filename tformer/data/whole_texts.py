"""A text or a pair as a model reads it whole, to classify or to embed it."""

from collections.abc import Sequence

from tformer.config.model import ModelConfig
from tformer.data.batches import UNSCORED, Encoded
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError


def encode_whole(
    texts: Sequence[Sequence[str]],
    config: ModelConfig,
    tokenizer: Tokenizer,
    most: int,
    first: int = 0,
) -> tuple[list[Encoded], list[int]]:
    """An example of at most `most` tokens for each text or pair, and the indices of those cut.

    An example has one target, 0, which marks the token whose vector stands for the text. As in
    `transformers`, that is an encoder's first token, and a decoder's last that is no padding. An
    encoder-decoder reads the text with both stacks. Errors count lines from `first` + 1.
    """
    ones = tokenizer.encode_starts([text[0] for text in texts], most, first)
    others = tokenizer.encode_starts(["".join(text[1:]) for text in texts], most, first)
    examples, cut, between = [], [], tokenizer.between_texts
    for index, (text, one, other) in enumerate(zip(texts, ones, others, strict=True)):
        budget = most - len(tokenizer.as_source(between if text[1:] else []))
        if budget < len(text):
            raise InputError(f"{most} tokens leave no room for text: raise data.max_length")
        if is_cut := len(one) + len(other) > budget:
            one, other = _shortened(one, other, budget)
            cut.append(index)
        ids = tokenizer.as_source([*one, *between, *other] if text[1:] else one)
        second = len(other) + len(tokenizer.roles.after_source) if text[1:] else 0
        second *= tokenizer.second_type(config.token_types)
        marked = _marked(ids or [tokenizer.start_id], config, tokenizer)
        examples.append(marked._replace(second=second, is_cut=is_cut))
    return examples, cut


def _shortened(one: list[int], other: list[int], budget: int) -> tuple[list[int], list[int]]:
    """Cuts a pair of texts to `budget` tokens in all.

    The longer text loses its end first. If both are cut, it keeps the extra token of an odd budget.
    """
    if len(one) > len(other):
        kept = min(len(other), budget // 2)
        return one[: budget - kept], other[:kept]
    kept = min(len(one), budget // 2)
    return one[:kept], other[: budget - kept]


def _marked(ids: list[int], config: ModelConfig, tokenizer: Tokenizer) -> Encoded:
    """An example of these ids, whose only target marks the token that stands for the text."""
    targets = [UNSCORED] * len(ids)
    if config.is_encoder_decoder:
        return Encoded([tokenizer.start_id, *ids[:-1]], [*targets[1:], 0], ids)
    unpadded = (at for at, token in enumerate(ids) if token != tokenizer.pad_id)
    targets[0 if config.encoder_layers else max(unpadded, default=0)] = 0
    return Encoded(ids, targets, [])
