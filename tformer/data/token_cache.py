"""A corpus tokenized once into a memory-mapped file, and the order in which its rows are read."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from tformer.data.cache import CachedFiles, cached_files, fingerprint
from tformer.data.columns import Example
from tformer.data.corpus import Corpus, head
from tformer.data.tokenizer import Tokenizer

_LAYOUT_VERSION = 1  # Part of the cache's key: raise it when what is built changes.
_CHARACTERS_AT_ONCE = 2_000_000
_log = logging.getLogger(__name__)

Write = Callable[[Iterable[list[int]]], None]


def token_cache(
    corpus: Corpus, tokenizer: Tokenizer, layout: object, build: Callable[[Path, Write], dict]
) -> tuple[np.ndarray, CachedFiles]:
    """The tokens, and their entry in the cache. `build(folder, write)` runs once per `layout`."""
    dtype = np.min_scalar_type(tokenizer.vocab_size)

    def build_files(folder: Path) -> dict:
        _log.info("Tokenizing %s", corpus.name)
        with (folder / "tokens.bin").open("wb") as file:

            def write(texts: Iterable[list[int]]) -> None:
                file.write(np.fromiter(itertools.chain.from_iterable(texts), dtype).data)

            summary = build(folder, write)
            file.flush()
            os.fsync(file.fileno())
        return summary

    key = fingerprint(_LAYOUT_VERSION, corpus.cache_key, tokenizer.files(), layout)
    cached = cached_files("tokens", key, build_files)
    return np.asarray(np.memmap(cached.folder / "tokens.bin", dtype, "r")), cached


def in_chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """As many as keep all cores busy, and memory small."""
    stream = iter(examples)
    while chunk := list(head(itertools.islice(stream, 10_000), _CHARACTERS_AT_ONCE)):
        yield chunk


def shuffled_rows(
    total: int, seed: int, step: int, count: int, part: slice
) -> Iterator[tuple[int, int]]:
    """The epoch and row of each in step 1, 2, …. Each epoch visits all, in an order of its own."""
    for place in range((step - 1) * count, step * count)[part]:
        epoch, index = divmod(place, total)
        yield epoch, int(_epoch_order(total, seed, epoch)[index])


@functools.lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps RandomState's sequence the same in every version, unlike default_rng's.
    return np.random.RandomState([seed, epoch]).permutation(rows)
