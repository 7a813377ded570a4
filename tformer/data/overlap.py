"""Leaves out of training the pairs and documents that are in the validation or test text too."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tformer.data.cache import cached_json, fingerprint
from tformer.data.columns import Example
from tformer.data.corpus import Corpus, is_complete
from tformer.data.normalizing import normalized
from tformer.data.token_cache import in_chunks
from tformer.errors import InputError

_PROBES, _PROBE = 20, 100  # So many stretches of so many characters are looked for in running text.
_LEAST_SHARE = 0.25  # If less of the training text remains, the overlap is hardly an accident.


class Overlap(NamedTuple):
    """The indices of the training examples to leave out, and how many of them each split has."""

    indices: list[int]
    counts: dict[str, int]

    def left_out_of(self, corpus: Corpus) -> Corpus:
        """The corpus without these examples.

        With nothing to leave out, it keeps its fingerprint, and so its cached tokens.
        """
        left_out = set(self.indices)

        def examples() -> Iterator[Example]:
            return (each for index, each in enumerate(corpus.examples()) if index not in left_out)

        key = fingerprint(corpus.fingerprint, self.indices) if left_out else corpus.fingerprint
        counts = {
            **corpus.overlap,
            **{x: n + corpus.overlap.get(x, 0) for x, n in self.counts.items()},
        }
        return dataclasses.replace(corpus, fingerprint=key, examples=examples, overlap=counts)


def find_overlap(train: Corpus, held_out: Mapping[str, Corpus], *, repeats: bool) -> Overlap:
    """Finds the examples of `train` that are in a `held_out` corpus too, and refuses too many.

    Examples match if they are equal but for letter case, outer spaces and Unicode's forms.

    With `repeats`, each later copy of an example in `train` is left out too, and counted as
    "repeats". Otherwise one copy could be held out for validation while the other is trained on.
    """

    def search() -> tuple[list[int], dict[str, int], float]:
        keys = {split: {_key(x, each) for each in x.examples()} for split, x in held_out.items()}
        indices, counts = [], dict.fromkeys([*keys, "repeats"], 0)
        earlier, kept, shared = set[bytes](), 0, 0
        for index, example in enumerate(train.examples()):
            if not is_complete(example):
                continue
            key, size = _key(train, example), sum(map(len, example))
            if split := next((split for split in keys if key in keys[split]), None):
                shared += size
            elif key in earlier:
                split = "repeats"
            else:
                kept += size
            if split:
                indices.append(index)
                counts[split] += 1
            if repeats:
                earlier.add(key)
        return indices, counts, kept / (kept + shared) if shared else 1.0

    if not held_out and not repeats:
        return Overlap([], {})
    others = {split: corpus.cache_key for split, corpus in held_out.items()}
    key = fingerprint(train.cache_key, others, repeats)
    indices, counts, share = cached_json("overlaps", key, search)
    if share < _LEAST_SHARE:
        names = " or ".join(f"data.{split}" for split in held_out if counts[split])
        raise InputError(
            f"{1 - share:.0%} of {train.name} is in {names} too, which would be scored on text "
            "that it was trained on: name other text there, or pass --data.keep_overlap"
        )
    return Overlap(indices, counts)


def lies_within(scored: Corpus, train: Corpus) -> bool:
    """Whether much of the text of `scored` is in `train`, however each is cut into examples.

    A sample decides: more than a quarter of up to `_PROBES` passages must be found.
    """

    def search() -> bool:
        texts = [scored.texts(each)[-1] for each in scored.examples() if is_complete(each)]
        if scored.running:
            text = "".join(texts)
            texts = [
                text[at : at + _PROBE]
                for at in range(0, len(text), max(_PROBE, len(text) // _PROBES))
            ]
        probes = {x[:_PROBE] for x in sorted(texts, key=len, reverse=True)[:_PROBES]}
        left, between = set(probes), "" if train.running else "\n"
        for chunk in in_chunks(train.examples()):
            text = between.join(itertools.chain(*chunk))
            left = {probe for probe in left if probe not in text}
        return len(left) < 0.75 * len(probes)

    return cached_json("overlaps", fingerprint(scored.cache_key, train.cache_key, "within"), search)


def count_shared(scored: Corpus, train: Corpus) -> int:
    """How many examples of `scored` are in `train` too."""
    counts = collections.Counter(_key(scored, x) for x in scored.examples() if is_complete(x))
    return sum(counts.pop(_key(train, example), 0) for example in train.examples())


def folded(text: str) -> str:
    """The form in which two texts are compared."""
    return normalized(text).casefold()


def _key(corpus: Corpus, example: Example) -> bytes:
    texts = "\0".join(map(folded, corpus.texts(example)))
    return hashlib.blake2b(texts.encode(), digest_size=16).digest()
