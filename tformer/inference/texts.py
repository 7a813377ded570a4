"""Checks the texts that a model is given, before any is tokenized."""

from collections.abc import Iterable

from tformer.errors import InputError

# In characters, or about 170,000 words. Tokenizing takes some hundred bytes for each.
_LONGEST_TEXT = 1_000_000


def checked_texts(texts: Iterable[str], name: str, first: int = 0) -> list[str]:
    """`name` is a plural, such as "lines". `first` is the index of the first in the whole input."""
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
