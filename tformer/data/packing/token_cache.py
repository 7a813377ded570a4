"""A corpus tokenized once into a memory-mapped file, and the order in which its rows are read."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from tformer.data.cache import CachedFiles, cached_files, fingerprint
from tformer.data.corpus import Corpus, head
from tformer.data.readers.columns import Example
from tformer.data.token_ids import has_masks
from tformer.data.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 2_000_000
_log = logging.getLogger(__name__)

Write = Callable[[Iterable[list[int]]], None]


def token_cache(
    corpus: Corpus,
    tokenizer: Tokenizer | None,
    layout: object,
    build: Callable[[Path, Write], dict],
) -> tuple[np.ndarray, CachedFiles]:
    """A corpus's tokens as a memory-mapped array, and their entry in the cache.

    `build(folder, write)` passes the tokens to `write`, and returns a summary. It runs once for
    each corpus, tokenizer and `layout`, a JSON value that says how it arranges them.
    """
    dtype = np.min_scalar_type(tokenizer.vocab_size) if tokenizer else np.dtype(np.uint32)
    dtype = np.dtype(np.int32) if has_masks(corpus) else dtype

    def build_files(folder: Path) -> dict:
        _log.info("Tokenizing %s", corpus.name)
        with (folder / "tokens.bin").open("wb") as file:

            def write(texts: Iterable[list[int]]) -> None:
                file.write(np.fromiter(itertools.chain.from_iterable(texts), dtype).data)

            summary = build(folder, write)
            file.flush()
            os.fsync(file.fileno())
        return summary

    key = fingerprint(corpus.cache_key, tokenizer and tokenizer.files(), layout)
    cached = cached_files("tokens", key, build_files)
    return np.asarray(np.memmap(cached.folder / "tokens.bin", dtype, "r")), cached


def in_chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """The examples in lists that are long enough to keep all cores busy, and take little memory."""
    stream = iter(examples)
    while chunk := list(head(itertools.islice(stream, 10_000), _CHARACTERS_AT_ONCE)):
        yield chunk


class RowOrder:
    """The order in which `total` rows are read. Each epoch visits all, in an order of its own."""

    def __init__(self, total: int) -> None:
        self._total = total
        # NumPy keeps RandomState's sequence the same in every version, unlike default_rng's.
        self._of_epoch = functools.lru_cache(maxsize=2)(
            lambda seed, epoch: np.random.RandomState([seed, epoch]).permutation(total)
        )

    def rows(self, seed: int, row_numbers: range) -> Iterator[tuple[int, int]]:
        """The epoch and the row's index for each of `row_numbers`, which count on across epochs."""
        for number in row_numbers:
            epoch, index = divmod(number, self._total)
            yield epoch, int(self._of_epoch(seed, epoch)[index])
