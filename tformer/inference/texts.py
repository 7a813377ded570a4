"""Checks the texts that a model is given, tokenizes them, and chooses their padded length."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tformer.data.readers.columns import Example
from tformer.errors import InputError

if TYPE_CHECKING:
    from tformer.inference.model import Model

# In characters, or about 170,000 words. Tokenizing takes some hundred bytes for each.
_LONGEST_TEXT = 1_000_000


def checked_texts(texts: Iterable[str], name: str, first: int = 0) -> list[str]:
    """The texts as a list. It refuses one that is not a string or is too long.

    `name` is a plural for errors, such as "lines". `first` is the index of the first text in the
    whole input.
    """
    if isinstance(texts, str):
        raise InputError(f"{name} must be a list of strings, not one string")
    texts = list(texts)
    for number, text in enumerate(texts, first + 1):
        if not isinstance(text, str):
            raise InputError(f"{name} must be a list of strings, but holds a {type(text).__name__}")
        check_length(text, f"{name.removesuffix('s')} {number}")
    return texts


def check_length(text: str, name: str) -> None:
    """Refuses a text that would take gigabytes to tokenize."""
    if len(text) > _LONGEST_TEXT:
        raise InputError(
            f"{name} has {len(text):,} characters, and a model takes at most "
            f"{_LONGEST_TEXT:,} at once: split it up"
        )


def encode_examples(
    model: "Model", examples: Sequence[Example], first: int = 0
) -> list[tuple[list[int], list[int]]]:
    """The ids of each source or prompt, if there is one, and of each text."""
    examples = [tuple(map(model.as_read, example)) for example in examples]
    texts = model.tokenizer.of_targets.encode_batch([example[-1] for example in examples], first)
    sources = model.tokenizer.encode_batch(
        [model.prefix + "".join(each[:-1]) for each in examples], first
    )
    if not model.config.encoder_layers and any(sources):  # A completion goes on from its prompt.
        after = model.tokenizer.mid_text.encode_batch([example[-1] for example in examples], first)
        texts = [x if source else y for source, x, y in zip(sources, after, texts, strict=True)]
    return list(zip(sources, texts, strict=True))


def padded_length(length: int, least: int = 16) -> int:
    """`length` rounded up to a power of two, so that a handful of compilations serve any input."""
    return max(least, 1 << (length - 1).bit_length())


def fitted_length(length: int, step: int) -> int:
    """`length` rounded up to a multiple of `step`, and to one of four sizes in each doubling."""
    step = max(step, padded_length(length, 1) // 8)
    return max(1, -(-length // step)) * step
