"""Training batches of pairs, each whole in its row: translations, or prompts with completions."""

import array
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.fields import Suggested
from tformer.data.batches import Batch, Encoded, continuation, lay_out, translation
from tformer.data.corpus import Corpus, is_complete
from tformer.data.lengths import Lengths
from tformer.data.packing import pack
from tformer.data.token_cache import RowOrder, Write, in_chunks, token_cache
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError

# The share of the pairs that a length which the user did not choose may drop.
_MOST_TOO_LONG = 0.03


class PackedPairs:
    """Pairs in rows. With `source_rows`, sources have rows of their own; else they are prompts.

    Pairs that are longer than `max_length` are dropped: any number if the user chose that length.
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
        self._starts, self._members, self._row_starts = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("starts", "members", "row_starts")
        )
        self._encode = functools.partial(
            translation if source_rows else continuation, tokenizer=tokenizer
        )
        self._order = RowOrder(len(self))
        self.dropped = {name: self._summary[name] for name in ("empty", "too_long")}
        too_long, pairs = self.dropped["too_long"], self._summary["pairs"]
        if isinstance(max_length, Suggested) and too_long > _MOST_TOO_LONG * (pairs + too_long):
            lengths = [each for _, each, _ in _encoded(corpus, tokenizer, prefix)]
            raise _too_long(corpus, self._needs(np.concatenate(lengths)).max(1), max_length)

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def describe(self) -> str:
        """One line for the log."""
        rooms = " + ".join(str(room) for room in self._summary["room"] if room)
        padding = " + ".join(f"{share:.1%}" for share in self._summary["padding"])
        return (
            "{pairs:,} pairs in rows of {0} tokens, with {1} padding; "
            "dropped {empty:,} with an empty side, {too_long:,} too long"
        ).format(rooms, padding, **self._summary)

    def lengths(self, sources: Sequence[str]) -> Lengths:
        """The lengths of these translation pairs. `sources` are a sample of their text."""
        needed = self._needs(np.diff(self._starts).reshape(-1, 2))
        return Lengths.of_pairs(needed[:, 0], needed[:, 1], sources)

    @property
    def tokens_per_row(self) -> float:
        """The mean count of targets that are scored: no prompt, and no padding."""
        targets = self._starts[2::2].sum() - self._starts[1::2].sum()
        return float(targets + self._summary["pairs"]) / len(self)

    def batch(self, seed: int, step: int, places: range, part: slice = slice(None)) -> Batch:
        """The rows at these places of their order, or a part of them."""
        chosen = [self._row(row) for _, row in self._order.rows(seed, places[part])]
        return lay_out(chosen, len(chosen), self._summary["room"])

    def _row(self, row: int) -> list[Encoded]:
        pairs = self._members[self._row_starts[row] : self._row_starts[row + 1]]
        bounds = (self._starts[2 * pair : 2 * pair + 3].tolist() for pair in pairs.tolist())
        tokens = self._tokens
        return [self._encode(tokens[a:b].tolist(), tokens[b:c].tolist()) for a, b, c in bounds]


def pack_pairs(
    experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer, *, source_rows: bool
) -> PackedPairs:
    """The corpus's pairs, in rows of the experiment's length and with its prefix."""
    length = experiment.data.max_length
    length = int(length) if experiment.origin.format_1 else length  # As if the user chose it.
    return PackedPairs(corpus, tokenizer, length, source_rows, experiment.data.prefix)


def _encoded(
    corpus: Corpus, tokenizer: Tokenizer, prefix: str
) -> Iterator[tuple[list[list[int]], np.ndarray, int]]:
    """In chunks: source, target, source, …, each pair's lengths, and the count of empty ones."""
    for chunk in in_chunks(corpus.examples()):
        pairs = list(filter(is_complete, chunk))
        sources = tokenizer.encode_batch([prefix + source for source, _ in pairs])
        targets = tokenizer.of_targets.encode_batch([target for _, target in pairs])
        ids = [side for pair in zip(sources, targets, strict=True) for side in pair]
        yield ids, np.fromiter(map(len, ids), np.int32).reshape(-1, 2), len(chunk) - len(pairs)


def _needs(tokenizer: Tokenizer, source_rows: bool, lengths: np.ndarray) -> np.ndarray:
    """The room that pairs take among the sources and among the targets, with special tokens."""
    if source_rows:
        return lengths + [len(tokenizer.as_source([])), len(tokenizer.roles.start)]
    return np.outer(lengths.sum(1) + len(tokenizer.as_prompt([])), [0, 1])


def _too_long(corpus: Corpus, needed: np.ndarray, max_length: int) -> InputError:
    most, nearly = needed.max(), np.quantile(needed, 0.99, method="higher")
    fewer = f" and {nearly} keeps 99%" if nearly < most else ""
    drop = ". To drop them, set --data.max_length yourself" if needed.min() <= max_length else ""
    return InputError(
        f"{(needed > max_length).sum():,} of the {len(needed):,} pairs of {corpus.name} are longer "
        f"than data.max_length={max_length}, and would be dropped: --data.max_length={most} keeps "
        f"all{fewer}{drop}"
    )


def _build(
    corpus: Corpus,
    tokenizer: Tokenizer,
    max_length: int,
    source_rows: bool,
    prefix: str,
    folder: Path,
    write: Write,
) -> dict:
    """Writes source, target, source, …, where each starts, and which pairs share a row."""
    needs = functools.partial(_needs, tokenizer, source_rows)
    read, empty = [np.zeros((0, 2), np.int32)], 0
    for ids, lengths, blank in _encoded(corpus, tokenizer, prefix):
        fits = needs(lengths).max(1) <= max_length
        write(side for side, keep in zip(ids, fits.repeat(2).tolist(), strict=True) if keep)
        read.append(lengths)
        empty += blank
    longer_sides = needs(lengths := np.concatenate(read)).max(1)
    lengths, too_long = lengths[longer_sides <= max_length], int((longer_sides > max_length).sum())
    if not lengths.any():
        if too_long:
            raise _too_long(corpus, longer_sides, max_length)
        raise InputError(f"no pair of {corpus.name} is left to train on")
    np.save(folder / "starts.npy", np.concatenate([[0], lengths.cumsum()]))

    # Source rows are as much longer or shorter as the sources are, so both sides fill together.
    needed = needs(lengths)
    totals = needed.sum(0).tolist()
    room = max(int(needed[:, 0].max()), round(max_length * totals[0] / totals[1])), max_length
    members, row_starts = array.array("q"), array.array("q", [0])
    for row in pack(needed, room):
        members.extend(row)
        row_starts.append(len(members))
    np.save(folder / "members.npy", members)
    np.save(folder / "row_starts.npy", row_starts)
    rows = len(row_starts) - 1
    padding = [1 - total / (rows * size) for total, size in zip(totals, room, strict=True) if size]
    counts = {"pairs": len(lengths), "empty": empty, "too_long": too_long}
    return counts | {"room": room, "padding": padding}
