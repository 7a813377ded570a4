"""Training batches of whole examples with any targets: conversations, or texts with labels."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tformer.data.batches import UNSCORED, Batch, Encoded, lay_out
from tformer.data.corpus import Corpus, is_complete
from tformer.data.packing.rows import (
    PackedRows,
    describe_rows,
    drops_too_many,
    too_long_error,
    write_rows,
)
from tformer.data.packing.token_cache import Write, in_chunks, token_cache
from tformer.data.readers.columns import Example
from tformer.data.tokenizer import Tokenizer

Encode = Callable[[list[Example]], list[Encoded]]


class PackedExamples:
    """The examples that `encode` gives, packed into rows. Those over `max_length` are dropped.

    `layout` is part of the cache's key, so it must change whenever `encode` does. Its first item is
    what the log calls the examples.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        max_length: int,
        encode: Encode,
        layout: tuple,
        typed: bool = False,
    ) -> None:
        self._unit, self._typed, subject = layout[0], typed, f"{layout[0]} of {corpus.name}"
        build = functools.partial(_build, corpus, encode, max_length, subject)
        self._tokens, cached = token_cache(corpus, tokenizer, (*layout, max_length), build)
        folder, self._summary, self.digest = cached
        self._rows, self._seconds = PackedRows(folder), np.load(folder / "seconds.npy")
        self.dropped = {name: self._summary[name] for name in ("empty", "too_long")}
        self.cut: int = self._summary["cut"]
        self.tokens_per_row = self._summary["targets"] / len(self)
        if drops_too_many(max_length, self.dropped["too_long"], len(self._seconds)):
            raise too_long_error(subject, np.load(folder / "all_lengths.npy"), max_length)

    def __len__(self) -> int:
        return len(self._rows)

    def describe(self) -> str:
        """One line for the log."""
        return f"{len(self._seconds):,} {self._unit} {describe_rows(self._summary)}"

    def batch(self, seed: int, step: int, row_numbers: range, part: slice = slice(None)) -> Batch:
        """The rows with these numbers in the `RowOrder`, or only the slice `part` of them."""
        chosen = [map(self._example, row) for row in self._rows.at(seed, row_numbers[part])]
        return lay_out(chosen, len(chosen), self._summary["room"], self._typed)

    def _example(self, index: int) -> Encoded:
        source, tokens, stored = self._rows.parts(self._tokens, index, 3)
        return Encoded(tokens, [x + UNSCORED for x in stored], source, int(self._seconds[index]))


def _build(
    corpus: Corpus, encode: Encode, max_length: int, subject: str, folder: Path, write: Write
) -> dict:
    """Writes each example's source, tokens and targets, the last shifted to be unsigned."""
    counts, lengths, seconds = {"empty": 0, "targets": 0, "cut": 0}, list[int](), list[int]()
    needed = list[tuple[int, int]]()

    def parts(examples: list[Encoded]) -> Iterator[list[int]]:
        for tokens, targets, source, second, is_cut in examples:
            lengths.append(len(tokens))
            if len(tokens) <= max_length:
                needed.append((len(source), len(tokens)))
                seconds.append(second)
                counts["cut"] += is_cut
                counts["targets"] += len(targets) - targets.count(UNSCORED)
                yield from (source, tokens, [x - UNSCORED for x in targets])

    for chunk in in_chunks(corpus.examples()):
        counts["empty"] += len(chunk) - len(complete := [*filter(is_complete, chunk)])
        write(parts(encode(complete)))
    if not needed:
        raise too_long_error(subject, np.array(lengths), max_length)
    np.save(folder / "seconds.npy", seconds)
    np.save(folder / "all_lengths.npy", lengths)
    rows = write_rows(folder, np.array(needed)[:, [0, 1, 1]], np.array(needed), max_length)
    return counts | rows | {"too_long": len(lengths) - len(needed)}
