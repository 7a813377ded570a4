"""A classifier's labels: finding them in a corpus, and the class index of each spelling."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from tformer.data.cache import cached_json
from tformer.data.corpus import Corpus, is_complete
from tformer.data.normalizing import folded
from tformer.data.readers.columns import Example
from tformer.errors import ConfigError, InputError

_MOST_LABELS, _LONGEST_LABEL = 10_000, 1000
# How programs and data sets mark a row that has no label, in the form in which labels are compared.
_NO_LABEL = {
    *"-1 -100 - -- – — ? n/a na n.a. nan -nan null (null) none #n/a #na #value! <na> \\n".split(),
    *("unlabeled", "unlabelled"),
}
_PUNCTUATION = ".,;:!'\" "


class LabelIndex:
    """Maps labels to class indices.

    Case, width and outer spaces do not count, and 1.0 is 1. A spelling that is no label, such as
    "pos.", stands for the label that it is without its punctuation.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = tuple(labels)
        self._numbers = {_compared(label): number for number, label in enumerate(labels)}
        if len(self._numbers) < len(labels):
            raise ConfigError(f"model.labels has one label twice: {listed(labels)}")

    @staticmethod
    def of(spellings: Iterable[str], origin: str, known: "LabelIndex") -> "LabelIndex":
        """The distinct labels, each in its first spelling, without the marks for "no label".

        Numbers come first, in rising order. The labels that a model has `known` decide what is a
        mark, as far as they can.
        """
        distinct = dict[str, str]()
        for spelling in spellings:
            distinct.setdefault(_compared(spelling), _as_whole_number(spelling.strip()))
        others = distinct.keys() - _NO_LABEL
        misspelt = {x for x in others if (plain := _unpunctuated(x)) != x and plain in others}
        doubtful = (x for x in distinct.keys() & _NO_LABEL if x not in known)
        is_decided = known.labels and {*map(_compared, known.labels)} == others - misspelt
        marks = {x for x in doubtful if is_decided or _is_mark(distinct[x], others, origin)}
        distinct = {x: distinct[x] for x in distinct.keys() - misspelt - marks}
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
        return self._number(label) is not None

    def _number(self, label: str) -> Any:
        compared = _compared(label)
        return self._numbers.get(compared, self._numbers.get(_unpunctuated(compared)))

    def numbers(self, labels: Sequence[str], origin: str) -> list[int]:
        """The class index of each label. An unknown label is refused."""
        for label in (label for label in labels if label not in self):
            raise InputError(
                f"{origin} has the label {label!r}, and the model's are {listed(self.labels)}: "
                "correct it, or name all labels in the model's order with --model.labels"
            )
        return [*map(self._number, labels)]


def listed(labels: Sequence[str]) -> str:
    """Up to 20 labels, in quotes and with commas between, for a message."""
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


def without_unlabelled(corpus: Corpus, labels: Sequence[str]) -> Corpus:
    """The corpus with a blank for each mark of "no label" that is not one of the model's `labels`.

    Such a row is then dropped and counted, like any with an empty cell. Without `labels`, all stay.
    """
    marks = _NO_LABEL - {*map(_compared, labels)} if labels else set()

    def examples() -> Iterator[Example]:
        return ((*x[:-1], "") if _compared(x[-1]) in marks else x for x in corpus.examples())

    return dataclasses.replace(corpus, examples=examples, reading=(*corpus.reading, sorted(marks)))


def _is_mark(spelling: str, others: Set[str], origin: str) -> bool:
    """Whether a spelling such as -1 or N/A means "no label", given the `others` in the data.

    It is refused where both are usual: -1 may be the negative class, and "None" a degree.
    """
    numbers = {int(x) for x in others if re.fullmatch(r"-?\d+", x)}
    if spelling in ("none", "NONE") or (spelling == "-1" and min(numbers, default=0) < 0):
        return False
    are_indices = not numbers or (max(numbers) > 1 and min(numbers) <= 1)
    are_codes = bool(others) and all(len(x) == 2 and x.isalpha() for x in others)
    are_signs = any(len(x) == 1 and not x.isalnum() for x in others)
    may_be_class = {"None": True, "-1": not are_indices, "-": are_signs, "?": are_signs}
    if may_be_class.get(spelling, are_codes and spelling.isalpha() and len(spelling) <= 3):
        without = ",".join(sorted(others)[:9])
        raise InputError(
            f"{origin} has the label {spelling!r}, which may be a class or may mark a row that has "
            f"none: name the classes with --model.labels, as {spelling},{without} or as {without}"
        )
    return True


def _unpunctuated(label: str) -> str:
    return label.rstrip(_PUNCTUATION).lstrip("'\"")


def _compared(label: str) -> str:
    """The form in which two labels are compared."""
    return _as_whole_number(folded(unicodedata.normalize("NFKC", label)))


def _as_whole_number(label: str) -> str:
    """Spells a whole number without a fraction or an exponent, and leaves other labels alone.

    pandas writes 1 as 1.0 in a column that has an empty cell, and NumPy as 1.000e+00.
    """
    is_number = re.fullmatch(r"-?\d{1,15}(\.\d+([eE]\+0\d)?|[eE]\+0\d)", label)
    return str(int(float(label))) if is_number and float(label).is_integer() else label
