"""Training batches of pairs, each whole in its row: translations, or prompts with completions."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tformer.config.experiment import Experiment
from tformer.data.batches import Batch, continuation, lay_out, translation
from tformer.data.corpus import Corpus, is_complete
from tformer.data.lengths import Lengths
from tformer.data.packing.rows import (
    PackedRows,
    describe_rows,
    drops_too_many,
    too_long_error,
    write_rows,
)
from tformer.data.packing.token_cache import Write, in_chunks, token_cache
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError


class PackedPairs:
    """Pairs of texts, packed into rows.

    With `source_rows`, sources have rows of their own, for an encoder; otherwise they are prompts.
    Unlike `PackedExamples`, it caches only the two texts' ids, and derives the targets per batch.

    Pairs longer than `max_length` are dropped. If the user did not choose that length, a corpus
    that would lose too many is refused.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        max_length: int,
        source_rows: bool,
        prefix: str = "",
    ) -> None:
        self._needs = functools.partial(_needs, tokenizer, source_rows)
        build = functools.partial(_build, corpus, tokenizer, max_length, source_rows, prefix)
        layout = "pairs", max_length, source_rows, prefix
        self._tokens, cached = token_cache(corpus, tokenizer, layout, build)
        folder, self._summary, self.digest = cached
        self._rows = PackedRows(folder)
        self._encode = functools.partial(
            translation if source_rows else continuation, tokenizer=tokenizer
        )
        self.dropped = {name: self._summary[name] for name in ("empty", "too_long")}
        if drops_too_many(max_length, self.dropped["too_long"], self._summary["pairs"]):
            lengths = [
                each for _, each, _ in _encoded(corpus, tokenizer, source_rows, prefix, None)
            ]
            needed = self._needs(np.concatenate(lengths)).max(1)
            raise too_long_error(f"pairs of {corpus.name}", needed, max_length)

    def __len__(self) -> int:
        return len(self._rows)

    def describe(self) -> str:
        """One line for the log."""
        return f"{self._summary['pairs']:,} pairs {describe_rows(self._summary)}"

    def lengths(self, sources: Sequence[str]) -> Lengths:
        """The limits on lengths that suit these pairs. `sources` is a sample of source texts."""
        needed = self._needs(np.diff(self._rows.starts).reshape(-1, 2))
        return Lengths.of_pairs(needed[:, 0], needed[:, 1], sources)

    @property
    def tokens_per_row(self) -> float:
        """The mean count of scored targets in a row, which leaves out prompts and padding."""
        targets = self._rows.starts[2::2].sum() - self._rows.starts[1::2].sum()
        return float(targets + self._summary["pairs"]) / len(self)

    def batch(self, seed: int, step: int, row_numbers: range, part: slice = slice(None)) -> Batch:
        """The rows with these numbers in the `RowOrder`, or only the slice `part` of them."""
        chosen = [
            [self._encode(*self._rows.parts(self._tokens, pair, 2)) for pair in row]
            for row in self._rows.at(seed, row_numbers[part])
        ]
        return lay_out(chosen, len(chosen), self._summary["room"])


def pack_pairs(
    experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer, *, source_rows: bool
) -> PackedPairs:
    """The corpus's pairs, in rows of the experiment's length and with its prefix."""
    length = experiment.data.max_length
    return PackedPairs(corpus, tokenizer, length, source_rows, experiment.data.prefix)


def _encoded(
    corpus: Corpus, tokenizer: Tokenizer, source_rows: bool, prefix: str, most: int | None
) -> Iterator[tuple[list[list[int]], np.ndarray, int]]:
    """Tokenizes the pairs in chunks.

    Each chunk gives the ids as source, target, source, …, each pair's two lengths, and the count of
    pairs that were dropped for an empty side. A side that is far over `most` tokens is cut short.
    """
    of_targets = tokenizer.of_targets if source_rows else tokenizer.mid_text
    for chunk in in_chunks(corpus.examples()):
        pairs = list(filter(is_complete, chunk))
        sources = tokenizer.encode_starts([prefix + source for source, _ in pairs], most)
        targets = of_targets.encode_starts([target for _, target in pairs], most)
        ids = [side for pair in zip(sources, targets, strict=True) for side in pair]
        yield ids, np.fromiter(map(len, ids), np.int32).reshape(-1, 2), len(chunk) - len(pairs)


def _needs(tokenizer: Tokenizer, source_rows: bool, lengths: np.ndarray) -> np.ndarray:
    """The positions that each pair takes in a source row and a target row, with special tokens."""
    if source_rows:
        return lengths + [len(tokenizer.as_source([])), len(tokenizer.roles.start)]
    return np.outer(lengths.sum(1) + len(tokenizer.as_prompt([])), [0, 1])


def _build(
    corpus: Corpus,
    tokenizer: Tokenizer,
    max_length: int,
    source_rows: bool,
    prefix: str,
    folder: Path,
    write: Write,
) -> dict:
    """Writes the ids of the pairs that fit, as source, target, source, …, and packs the rows."""
    needs = functools.partial(_needs, tokenizer, source_rows)
    read, empty = [np.zeros((0, 2), np.int32)], 0
    for ids, lengths, blank in _encoded(corpus, tokenizer, source_rows, prefix, max_length):
        fits = needs(lengths).max(1) <= max_length
        write(side for side, keep in zip(ids, fits.repeat(2).tolist(), strict=True) if keep)
        read.append(lengths)
        empty += blank
    longer_sides = needs(lengths := np.concatenate(read)).max(1)
    lengths, too_long = lengths[longer_sides <= max_length], int((longer_sides > max_length).sum())
    if not lengths.any():
        if too_long:
            raise too_long_error(f"pairs of {corpus.name}", longer_sides, max_length)
        raise InputError(f"no pair of {corpus.name} is left to train on")
    counts = {"pairs": len(lengths), "empty": empty, "too_long": too_long}
    return counts | write_rows(folder, lengths, needs(lengths), max_length)
