"""Training batches in which each example stays whole, and several share a row."""

import array
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tformer.config.fields import Suggested
from tformer.data.batches import UNSCORED, Batch, Encoded, lay_out
from tformer.data.cache import package_digests
from tformer.data.corpus import Corpus, is_complete
from tformer.data.packing.bin_packing import pack
from tformer.data.packing.token_cache import RowOrder, Write, in_chunks, token_cache
from tformer.data.readers.columns import Example
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError

# The share of the examples that a length which the user did not choose may drop.
_MOST_TOO_LONG = 0.03

Encode = Callable[[list[Example]], Iterable[Any]]
# An example, the lists of ids that the cache keeps of it, and the positions that it is given in a
# row of the last stack.
Stored = tuple[Encoded, Sequence[list[int]], int]


class PackedExamples:
    """The `Encoded` examples that `encode` makes of a corpus, cached and packed into rows.

    Those over `max_length` are dropped. If the user did not choose that length, a corpus that would
    lose too many is refused.

    `layout` is part of the cache's key, so it must hold all settings of `encode`. Its first item is
    what the log calls the examples. Batches that are `typed` have `token_types`.
    """

    _PARTS = 3  # How many lists of ids the cache keeps of an example.
    # The arrays that it keeps beside them. A run records a `digest` of all files, and compares that
    # when it resumes, so a change here tells each run that its batches changed.
    _ARRAYS: tuple[str, ...] = ("starts", "members", "row_starts", "seconds", "all_lengths")

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        max_length: int,
        encode: Encode,
        layout: tuple,
        typed: bool = False,
    ) -> None:
        self._name, self._max_length = corpus.name, max_length
        self._unit, self._typed = layout[0], typed
        build = functools.partial(self._build, corpus, encode)
        code = package_digests().get(encode.__module__.partition(".")[2].replace(".", "/") + ".py")
        self._tokens, cached = token_cache(corpus, tokenizer, (*layout, max_length, code), build)
        folder, self._summary, self.digest = cached
        self._arrays = {x: np.asarray(np.load(folder / f"{x}.npy", "r")) for x in self._ARRAYS}
        self._order = RowOrder(len(self))
        self.dropped = {name: self._summary[name] for name in ("empty", "too_long")}
        self.cut: int = self._summary["cut"]
        self.tokens_per_row = self._summary["targets"] / len(self)
        too_many = self._summary["too_long"] > _MOST_TOO_LONG * self._summary["encoded"]
        if too_many and isinstance(max_length, Suggested):
            raise self._too_long_error(self._summary)

    def __len__(self) -> int:
        return len(self._arrays["row_starts"]) - 1

    def describe(self) -> str:
        """One line for the log: the rows' widths and padding, and the examples that are dropped."""
        source, target = self._summary["room"]
        widths = f"{source} source + {target} target" if source else target
        padding = " + ".join(f"{share:.1%}" for share in self._summary["padding"])
        dropped = "{empty:,} with an empty side, {too_long:,} too long".format(**self.dropped)
        return (
            f"{len(self._arrays['members']):,} {self._unit} in rows of {widths} tokens, with "
            f"{padding} padding; dropped {dropped}"
        )

    def batch(self, seed: int, step: int, row_numbers: range, part: slice = slice(None)) -> Batch:
        """The rows with these numbers in the `RowOrder`, or only the slice `part` of them."""
        members, starts = self._arrays["members"], self._arrays["row_starts"]
        rows = [
            map(self._example, members[starts[row] : starts[row + 1]].tolist())
            for _, row in self._order.rows(seed, row_numbers[part])
        ]
        return lay_out(rows, len(rows), self._summary["room"], self._typed)

    def _stored(self, example: Any) -> Stored:
        """How one of `encode`'s results is cached. Its targets are shifted to be unsigned."""
        targets = [x - UNSCORED for x in example.targets]
        return example, (example.source, example.tokens, targets), len(example.tokens)

    def _example(self, index: int) -> Encoded:
        """The cached example with this index."""
        source, tokens, targets = self._parts(index)
        second = int(self._arrays["seconds"][index])
        return Encoded(tokens, [x + UNSCORED for x in targets], source, second)

    def _parts(self, index: int) -> list[list[int]]:
        bounds = self._arrays["starts"][self._PARTS * index :][: self._PARTS + 1].tolist()
        return [self._tokens[start:stop].tolist() for start, stop in itertools.pairwise(bounds)]

    def _build(self, corpus: Corpus, encode: Encode, folder: Path, write: Write) -> dict:
        """Writes the examples that fit, and which of them each row holds. Returns their counts."""
        counts = {"empty": 0, "targets": 0, "cut": 0}
        arrays = collections.defaultdict[str, array.array](lambda: array.array("q"))
        starts, lengths, needed = arrays["starts"], arrays["all_lengths"], arrays["needed"]
        starts.append(0)
        for chunk in in_chunks(corpus.examples()):
            complete, kept = [*filter(is_complete, chunk)], list[list[int]]()
            counts["empty"] += len(chunk) - len(complete)
            for example, parts, positions in map(self._stored, encode(complete)):
                lengths.append(max(len(example.source), positions))
                if lengths[-1] <= self._max_length:
                    kept += parts
                    starts.extend(starts[-1] + len(part) for part in parts)
                    needed.extend((len(example.source), positions))
                    arrays["seconds"].append(example.second)
                    counts["cut"] += example.is_cut
                    counts["targets"] += len(example.targets) - example.targets.count(UNSCORED)
            write(kept)
        if not lengths:
            raise InputError(f"none of the {self._unit} of {self._name} is left to train on")
        summary = counts | {
            "encoded": len(lengths),
            "too_long": len(lengths) - len(needed) // 2,
            "lengths": np.quantile(lengths, [0, 0.99, 1], method="higher").tolist(),
        }
        if not needed:
            raise self._too_long_error(summary)
        summary |= self._fill_rows(np.reshape(needed, (-1, 2)), arrays)
        for name in self._ARRAYS:
            np.save(folder / f"{name}.npy", arrays[name])
        return summary

    def _fill_rows(self, needed: np.ndarray, arrays: dict[str, array.array]) -> dict:
        """Packs examples that take `needed` positions among the sources and in the last stack.

        The result has, for those two sides, a row's widths as "room" and the shares of "padding".
        """
        # Source rows are as much longer or shorter as the sources are, so both sides fill together.
        totals, length = needed.sum(0).tolist(), self._max_length
        widths = max(int(needed[:, 0].max()), round(length * totals[0] / totals[1])), length
        members, row_starts = arrays["members"], arrays["row_starts"]
        row_starts.append(0)
        for row in pack(needed, widths):
            members.extend(row)
            row_starts.append(len(members))
        room = (width * (len(row_starts) - 1) for width in widths)
        padding = [1 - total / size for total, size in zip(totals, room, strict=True) if size]
        return {"room": widths, "padding": padding}

    def _too_long_error(self, summary: dict) -> InputError:
        least, nearly, most = summary["lengths"]
        fewer = f", and {nearly} for 99%" if nearly < most else ""
        drop = ". To drop them, set --data.max_length yourself" if least <= self._max_length else ""
        # Only the start of a huge text is tokenized, so its length is known as a lower bound.
        return InputError(
            f"{summary['too_long']:,} of the {summary['encoded']:,} {self._unit} of {self._name} "
            f"are longer than data.max_length={self._max_length}, and would be dropped: it takes "
            f"at least --data.max_length={most} to keep all{fewer}{drop}"
        )
