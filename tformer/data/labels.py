"""A classifier's labels, as a column spells them."""

import collections
import re
from collections.abc import Iterable, Sequence

from tformer.data.cache import cached_json
from tformer.data.corpus import Corpus, is_complete
from tformer.data.overlap import plain
from tformer.errors import InputError

_MOST_LABELS, _LONGEST_LABEL = 10_000, 1000


class LabelIndex:
    """Finds a label whatever its letter case and outer spaces, and 1.0 as 1."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = tuple(labels)
        self._numbers = {_compared(label): number for number, label in enumerate(labels)}

    @staticmethod
    def of(spellings: Iterable[str]) -> "LabelIndex":
        """The distinct labels, each in its first spelling. Numbers come first, in rising order."""
        distinct = dict[str, str]()
        for spelling in spellings:
            distinct.setdefault(_compared(spelling), _without_zeros(spelling.strip()))
        numbers = sorted((x for x in distinct if re.fullmatch(r"-?\d+", x)), key=int)
        return LabelIndex([distinct[x] for x in [*numbers, *sorted(distinct.keys() - {*numbers})]])

    def __contains__(self, label: str) -> bool:
        return _compared(label) in self._numbers

    def numbers(self, labels: Sequence[str], origin: str) -> list[int]:
        """The index of each label. One that is unknown is refused."""
        for label in (label for label in labels if label not in self):
            known = ", ".join([*map(repr, self.labels[:20]), *["…"] * (len(self.labels) > 20)])
            raise InputError(
                f"{origin} has the label {label!r}, and the model's are {known}: correct it, or "
                "name all labels in the model's order with --model.labels"
            )
        return [self._numbers[_compared(label)] for label in labels]


def labels_in(corpus: Corpus) -> list[str]:
    """Each spelling in the last column, the commonest first."""

    def count() -> list[str]:
        counts = collections.Counter[str]()
        for *_, label in filter(is_complete, corpus.examples()):
            counts[label] += 1
            if len(counts) > _MOST_LABELS or len(label) > _LONGEST_LABEL:
                raise InputError(
                    f"{corpus.name} has over {_MOST_LABELS:,} labels, or one of over "
                    f"{_LONGEST_LABEL:,} characters: is --data.label the right column?"
                )
        return [label for label, _ in counts.most_common()]

    return cached_json("labels", corpus.cache_key, count)


def _compared(label: str) -> str:
    return _without_zeros(plain(label))


def _without_zeros(label: str) -> str:
    """pandas writes whole numbers as 1.0 in a column that has an empty cell."""
    return re.sub(r"\A(-?\d+)\.0\Z", r"\1", label)
