"""A classifier's labels: finding them in a corpus, and the class index of each spelling."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence

from tformer.data.cache import cached_json
from tformer.data.corpus import Corpus, is_complete
from tformer.data.overlap import folded
from tformer.errors import ConfigError, InputError

_MOST_LABELS, _LONGEST_LABEL = 10_000, 1000


class LabelIndex:
    """Maps labels to class indices. Case, width and outer spaces do not count, and 1.0 is 1."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = tuple(labels)
        self._numbers = {_compared(label): number for number, label in enumerate(labels)}
        if len(self._numbers) < len(labels):
            raise ConfigError(f"model.labels has one label twice: {listed(labels)}")

    @staticmethod
    def of(spellings: Iterable[str]) -> "LabelIndex":
        """The distinct labels, each in its first spelling. Numbers come first, in rising order."""
        distinct = dict[str, str]()
        for spelling in spellings:
            distinct.setdefault(_compared(spelling), _as_whole_number(spelling.strip()))
        numbers = sorted((x for x in distinct if re.fullmatch(r"-?\d+", x)), key=int)
        return LabelIndex([distinct[x] for x in [*numbers, *sorted(distinct.keys() - {*numbers})]])

    def check_found(self, origin: str) -> None:
        """Refuses labels that were found in the data, if they look like no set of classes."""
        if len(self.labels) < 2:
            raise InputError(f"{origin} has only the label {listed(self.labels)}")
        whole = [label for label in self.labels if re.fullmatch(r"-?\d+", label)]
        fractions = [label for label in self.labels if re.fullmatch(r"-?\d*[.,]\d+", label)]
        if fractions or 2 <= len(whole) < len(self.labels):
            odd = (fractions or [label for label in self.labels if label not in whole])[0]
            raise InputError(
                f"{origin} has numbers as labels, and {odd!r} is no whole number: correct or empty "
                "that cell, or name all classes with --model.labels. There is no regression"
            )

    def __contains__(self, label: str) -> bool:
        return _compared(label) in self._numbers

    def numbers(self, labels: Sequence[str], origin: str) -> list[int]:
        """The class index of each label. An unknown label is refused."""
        for label in (label for label in labels if label not in self):
            raise InputError(
                f"{origin} has the label {label!r}, and the model's are {listed(self.labels)}: "
                "correct it, or name all labels in the model's order with --model.labels"
            )
        return [self._numbers[_compared(label)] for label in labels]


def listed(labels: Sequence[str]) -> str:
    """The first labels, for a message."""
    return ", ".join([*map(repr, labels[:20]), *["…"] * (len(labels) > 20)])


def labels_in(corpus: Corpus) -> list[str]:
    """Each spelling of a label in the corpus, the commonest first."""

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
    """The form in which two labels are compared."""
    return _as_whole_number(folded(unicodedata.normalize("NFKC", label)))


def _as_whole_number(label: str) -> str:
    """Spells a whole number without a fraction or an exponent, and leaves other labels alone.

    pandas writes 1 as 1.0 in a column that has an empty cell, and NumPy as 1.000e+00.
    """
    is_number = re.fullmatch(r"-?\d{1,15}(\.\d+([eE]\+0\d)?|[eE]\+0\d)", label)
    return str(int(float(label))) if is_number and float(label).is_integer() else label
