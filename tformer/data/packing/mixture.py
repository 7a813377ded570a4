"""Training batches whose rows come from several sources, each at its own share of the tokens."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from tformer.data.batches import Batch
from tformer.data.cache import fingerprint
from tformer.data.packing.documents import PackedDocuments
from tformer.data.packing.examples import PackedExamples

Packed = PackedDocuments | PackedExamples


class PackedMixture:
    """The packed rows of several sources, interleaved.

    Sources take turns by a fixed rule, so any step's batch is found without those before it.
    `weights` are shares of the target tokens. Without them, all sources end an epoch together.
    """

    def __init__(self, sources: Mapping[str, Packed], weights: Sequence[float] = ()) -> None:
        self.sources = sources
        self._shares = [Fraction(len(each)) for each in sources.values()]
        if weights:
            pairs = zip(weights, sources.values(), strict=True)
            self._shares = [Fraction(weight / each.tokens_per_row) for weight, each in pairs]
        digests = [each.digest for each in sources.values()]
        self.digest = digests[0] if len(digests) == 1 else fingerprint(digests)

    def __len__(self) -> int:
        """How many rows an epoch has: all those of the sources whose weight is not 0."""
        pairs = zip(self.sources.values(), self._shares, strict=True)
        return sum(len(each) for each, share in pairs if share)

    def epochs(self, rows: int) -> dict[str, float]:
        """How many epochs of each source the first `rows` rows of the run amount to."""
        pairs = zip(self.sources.items(), self._taken(rows), strict=True)
        return {name: taken / len(each) for (name, each), taken in pairs}

    def batch(self, seed: int, step: int, row_numbers: range, part: slice = slice(None)) -> Batch:
        """The run's rows with these numbers, grouped by source, or the slice `part` of them."""
        wanted, batches, before = range(len(row_numbers))[part], [], 0
        bounds = zip(self._taken(row_numbers.start), self._taken(row_numbers.stop), strict=True)
        for source, (start, stop) in zip(self.sources.values(), bounds, strict=True):
            own = slice(max(0, wanted.start - before), max(0, wanted.stop - before))
            batches.append(source.batch(seed, step, range(start, stop), own))
            before += stop - start
        return {name: _joined([each[name] for each in batches]) for name in batches[0]}

    def _taken(self, rows: int) -> list[int]:
        """How many of the run's first `rows` rows come from each source.

        Each source in turn gets its share of the rows that those before it have left.
        """
        counts, rest = [], sum(self._shares)
        for share in self._shares:
            counts.append(int(rows * share / rest + Fraction(1, 2)) if share else 0)
            rows, rest = rows - counts[-1], rest - share
        return counts


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates the sources' arrays, padded to the widest: their encoder rows can differ."""
    width = max(x.shape[1] for x in arrays)
    return np.concatenate([np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x in arrays])
