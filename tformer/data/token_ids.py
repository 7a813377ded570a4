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
    """The ids of each row. With a tokenizer, a row is framed like a text, whether it was or not."""
    for (cell,) in corpus.examples():
        ids = _parsed(cell, corpus)
        if tokenizer and ids:
            roles = tokenizer.roles
            opens = ids[0] in (*roles.start, *roles.before_source)
            ids = [*opening, *ids[opens : len(ids) - (ids[-1] in roles.ends)], tokenizer.end_id]
        yield ids


def id_documents(corpus: Corpus, tokenizer: Tokenizer | None) -> Iterator[list[int]]:
    """Each document with its end token, if it has one. They are parted as they are in training."""
    parts = (
        corpus.mapped.chunks(_IDS_PER_DOCUMENT) if corpus.mapped else row_ids(corpus, tokenizer, [])
    )
    for ids in map(np.asarray, parts):
        ends: Any = np.flatnonzero(ids == tokenizer.end_id) + 1 if tokenizer else []
        yield from (each.tolist() for each in np.split(ids, ends) if len(each))


def largest_id(corpus: Corpus) -> int:
    """A column is read once for it."""

    def search() -> int:
        return max((max(ids, default=0) for ids in row_ids(corpus, None, [])), default=0)

    return corpus.mapped.largest if corpus.mapped else cached_json("ids", corpus.cache_key, search)


def check_ids(corpus: Corpus, vocab_size: int) -> None:
    """Refuses an id that the model does not have. JAX would read another in its place."""
    if (largest := largest_id(corpus)) >= vocab_size:
        raise InputError(
            f"{corpus.name} has the id {largest}, and the vocabulary only {vocab_size} tokens: "
            "give the --tokenizer.file that made the ids, or else a larger --model.vocab_size"
        )


def _parsed(cell: str, corpus: Corpus) -> list[int]:
    """A table's cell may be written as a list."""
    words = cell.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if wrong := [word for word in words if not re.fullmatch("[0-9]{1,10}", word)]:
        raise InputError(
            f"{corpus.name} has {wrong[0][:40]!r} among its input_ids, which must be whole numbers "
            "of 0 or more"
        )
    return [*map(int, words)]
