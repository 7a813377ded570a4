"""The documents of a corpus that is tokenized already: in arrays, or in a column of `input_ids`."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tformer.data.cache import cached_json, fingerprint
from tformer.data.corpus import Corpus
from tformer.data.readers.id_files import MappedIds
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError

# The most ids of an array that are scored as one document. Text has this limit in characters.
_IDS_PER_DOCUMENT = 2**18


def row_ids(corpus: Corpus, tokenizer: Tokenizer | None, opening: list[int]) -> Iterator[list[int]]:
    """The ids of each row of a column of token ids. One that carries no loss is given as ~id.

    With a tokenizer they stand between `opening` and the end token, like a text's. Those replace
    any start or end token that the row has.
    """
    for (cell,) in corpus.examples():
        ids = _parsed(cell, corpus)
        if tokenizer and ids:
            roles, (first, last) = tokenizer.roles, unmasked(np.array([ids[0], ids[-1]]))
            opens = int(first in (*roles.start, *roles.before_source))
            end = tokenizer.end_id if ids[-1] >= 0 else ~tokenizer.end_id
            ids = [*opening, *ids[opens : len(ids) - (last in roles.ends)], end]
        yield ids


def as_given(cell: str, corpus: Corpus) -> list[int]:
    """The ids of a row with a loss mask, with no token added. One without loss is given as ~id.

    No start token comes before the first id, so that one never carries loss.
    """
    ids = _parsed(cell, corpus)
    return [min(x, ~x) for x in ids[:1]] + ids[1:]


def unmasked(ids: np.ndarray) -> np.ndarray:
    """Plain token ids, from ids of which those without loss are given as ~id."""
    return np.maximum(ids, ~ids)


def without_start_tokens(ids: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """An array's ids with an end token for each start token, and which of those are spare.

    tformer opens each document itself. So a start token only closes the document before it, and is
    spare if that is closed already.
    """
    is_start = (ids == tokenizer.start_id) & (tokenizer.start_id != tokenizer.end_id)
    ids = np.where(is_start, tokenizer.end_id, ids)
    is_closed = np.insert(ids[..., :-1] == tokenizer.end_id, 0, True, -1)
    return ids, is_start & is_closed


def id_documents(corpus: Corpus, tokenizer: Tokenizer | None) -> Iterator[list[int]]:
    """Each document's ids, with its end token if it has one. They are split as in training."""
    parts = (
        corpus.mapped.chunks(_IDS_PER_DOCUMENT) if corpus.mapped else row_ids(corpus, tokenizer, [])
    )
    for ids in (np.asarray(each, np.int64) for each in parts):
        ends: Any = []
        if tokenizer:
            ids, is_spare = without_start_tokens(ids, tokenizer)
            ends = np.flatnonzero(unmasked(ids := ids[~is_spare]) == tokenizer.end_id) + 1
        yield from (each.tolist() for each in np.split(ids, ends) if len(each))


def as_text(corpus: Corpus, tokenizer: Tokenizer) -> Corpus:
    """A corpus of ids as one text for each row, or for each document of an array."""

    def examples() -> Iterator[tuple[str]]:
        rows = id_documents(corpus, tokenizer) if corpus.mapped else row_ids(corpus, None, [])
        return ((tokenizer.decode([max(x, ~x) for x in ids]),) for ids in rows)

    if not corpus.holds_ids:
        return corpus
    return Corpus(corpus.name, fingerprint(corpus.cache_key, tokenizer.files()), examples)


def as_array(corpus: Corpus, tokenizer: Tokenizer) -> Corpus:
    """A small corpus as an array of ids in memory, with a document for each example's prompt."""
    if corpus.mapped:
        return corpus
    text = as_text(corpus, tokenizer)
    encoded = tokenizer.encode_batch([text.prompts(x)[1][0] for x in text.examples()])
    ids = np.array([x for each in encoded for x in (*each, tokenizer.end_id)], int)
    key, mapped = fingerprint(text.cache_key, tokenizer.files()), MappedIds([ids], ids.max())
    return Corpus(corpus.name, key, tuple, holds_ids=True, mapped=mapped)


def largest_id(corpus: Corpus) -> int:
    """The largest token id in a corpus."""
    return corpus.mapped.largest if corpus.mapped else int(unmasked(_extremes(corpus)).max())


def has_masks(corpus: Corpus) -> bool:
    """Whether a column of token ids has any that carry no loss."""
    return corpus.holds_ids and bool(_extremes(corpus)[0] < 0)


def _extremes(corpus: Corpus) -> np.ndarray:
    """The least and the largest number in a column of ids, where a masked id is negative."""

    def search() -> list[int]:
        found = [0, 0]
        for ids in row_ids(corpus, None, []):
            found = [min([found[0], *ids]), max([found[1], *ids])]
        return found

    return np.array(cached_json("ids", corpus.cache_key, search))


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
    if wrong := [word for word in words if not re.fullmatch("~?[0-9]{1,10}", word)]:
        raise InputError(
            f"{corpus.name} has {wrong[0][:40]!r} among its input_ids, which must be whole numbers "
            "of 0 or more"
        )
    return [~int(word[1:]) if word[0] == "~" else int(word) for word in words]
