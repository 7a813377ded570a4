"""The documents of a corpus that is tokenized already: in arrays, or in a column of `input_ids`."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tformer.data.cache import cached_json
from tformer.data.corpus import Corpus
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError

# The most ids of an array that are scored as one document. Text has this limit in characters.
_IDS_PER_DOCUMENT = 2**18


def row_ids(corpus: Corpus, tokenizer: Tokenizer | None, opening: list[int]) -> Iterator[list[int]]:
    """The ids of each row of a column of token ids.

    With a tokenizer they stand between `opening` and the end token, like a text's. Those replace
    any start or end token that the row has.
    """
    for (cell,) in corpus.examples():
        ids = _parsed(cell, corpus)
        if tokenizer and ids:
            roles = tokenizer.roles
            opens = ids[0] in (*roles.start, *roles.before_source)
            ids = [*opening, *ids[opens : len(ids) - (ids[-1] in roles.ends)], tokenizer.end_id]
        yield ids


def id_documents(corpus: Corpus, tokenizer: Tokenizer | None) -> Iterator[list[int]]:
    """Each document's ids, with its end token if it has one. They are split as in training."""
    parts = (
        corpus.mapped.chunks(_IDS_PER_DOCUMENT) if corpus.mapped else row_ids(corpus, tokenizer, [])
    )
    for ids in map(np.asarray, parts):
        ends: Any = np.flatnonzero(ids == tokenizer.end_id) + 1 if tokenizer else []
        yield from (each.tolist() for each in np.split(ids, ends) if len(each))


def largest_id(corpus: Corpus) -> int:
    """The largest token id in a corpus. A column of ids is read once, and the answer is cached."""

    def search() -> int:
        return max((max(ids, default=0) for ids in row_ids(corpus, None, [])), default=0)

    return corpus.mapped.largest if corpus.mapped else cached_json("ids", corpus.cache_key, search)


def check_ids(corpus: Corpus, vocab_size: int) -> None:
    """Refuses an id outside the vocabulary, for which JAX would silently read another embedding."""
    if (largest := largest_id(corpus)) >= vocab_size:
        raise InputError(
            f"{corpus.name} has the id {largest}, and the vocabulary only {vocab_size} tokens: "
            "give the --tokenizer.file that made the ids, or else a larger --model.vocab_size"
        )


def _parsed(cell: str, corpus: Corpus) -> list[int]:
    """The ids in a cell. Spaces or commas part them, and brackets may enclose them."""
    words = cell.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if wrong := [word for word in words if not re.fullmatch("[0-9]{1,10}", word)]:
        raise InputError(
            f"{corpus.name} has {wrong[0][:40]!r} among its input_ids, which must be whole numbers "
            "of 0 or more"
        )
    return [*map(int, words)]
