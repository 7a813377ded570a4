"""Leaves out of training whatever the validation or test text has too.

One rule serves every form of data: scored text has keys, and training loses what has one of them.

- An example's key is what the model is given, which `Corpus.key` says. A pair's reverse is one too.
- Running text and arrays of ids have no such examples. So in any document or array each long
  passage is a key, and so is each line that is no common phrase.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tformer.data.cache import cached_json, fingerprint
from tformer.data.corpus import Corpus, is_complete
from tformer.data.normalizing import folded
from tformer.data.passages import Passages
from tformer.data.readers.columns import Example
from tformer.data.readers.id_files import MappedIds
from tformer.errors import InputError

_LINE = re.compile(r".+\n?")
_LONG = 32  # A shorter line may recur by chance, unless it is a whole example.
_COMMON = 10  # A line that training has more often is a common phrase (Brown et al., 2020).
_LEAST_SHARE = 0.25  # If less of the training text remains, the overlap is hardly an accident.


class Match(NamedTuple):
    """The characters or ids of a training example, from `start` to `stop`, that a split has too.

    An array of ids counts as one example.
    """

    example: int
    start: int
    stop: int
    split: str
    is_whole: bool = False


class Scored:
    """The corpora that are scored, by split."""

    def __init__(self, splits: Mapping[str, Sequence[Corpus]]) -> None:
        self._keys = {split: _Keys(corpora) for split, corpora in splits.items() if corpora}
        self._cache_key = fingerprint({x: [y.cache_key for y in splits[x]] for x in self._keys})

    def overlap(self, train: Corpus, *, whole: bool = False, repeats: bool = False) -> list[Match]:
        """What `train` shares with these corpora, in order. Too much of it is refused.

        With `whole`, only whole examples count. With `repeats`, so does each later copy of one, as
        the split "repeats": otherwise one copy could be held out while the other is trained on.
        """

        def search() -> tuple[list[Match], float]:
            found, size = self._search(train, whole, repeats)
            matches = _merged(match for match, _ in found)
            shared = sum(x.stop - x.start for x in matches if x.split != "repeats")
            kept = size - sum(x.stop - x.start for x in matches)
            return matches, kept / (kept + shared) if shared else 1.0

        if not self._keys and not repeats:
            return []
        key = fingerprint(train.cache_key, self._cache_key, whole, repeats)
        found, share = cached_json("overlaps", key, search)
        matches = [*itertools.starmap(Match, found)]
        if share < _LEAST_SHARE:
            splits = sorted({x.split for x in matches} - {"repeats"}, reverse=True)
            raise InputError(
                f"{1 - share:.0%} of {train.name} is in {' or '.join(f'data.{x}' for x in splits)} "
                "too, or in what is held out for it. The model would be scored on sources, prompts "
                "or passages that it was trained on: name other text there, or pass "
                "--data.keep_overlap"
            )
        return matches

    def count_in(self, trained: Iterable[Corpus]) -> int:
        """How many scored examples, lines of documents and passages of ids were `trained` on."""
        found = [each for corpus in trained for each in self._search(corpus, False, False)[0]]
        keys = {(match.split, key) for match, key in found if match.is_whole}
        lines = {x for match, text in found if not match.is_whole for x in text.splitlines()}
        examples = sum(self._keys[split].examples[key] for split, key in keys)
        return examples + len({*map(folded, lines)} - {""})

    def _search(
        self, train: Corpus, whole: bool, repeats: bool
    ) -> tuple[list[tuple[Match, str]], int]:
        """Each match with its key or its text, and the corpus's size in characters or ids."""
        if ids := train.mapped:
            spans = (
                (x, split) for split, y in self._keys.items() for x in y.passages.spans_in(ids)
            )
            return [(Match(0, *span, split), str(span)) for span, split in spans], len(ids)
        found, earlier, total = [], set[bytes](), 0
        lines = collections.defaultdict[tuple[str, str], list[tuple[Match, bool]]](list)
        for index, example in enumerate(train.examples()):
            if not is_complete(example):
                continue
            total += (size := sum(map(len, example)))
            keys = _compared(key := train.key(example)), *_whole_pair(train.texts(example))
            hits = [(x, each) for x, y in self._keys.items() for each in keys if each in y.examples]
            if repeats:
                digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
                hits += [("repeats", "")] * (digest in earlier)
                earlier.add(digest)
            found += [(Match(index, 0, size, split, True), key) for split, key in hits[:1]]
            if hits or whole or not train.is_document(example):
                continue
            for split, known in self._keys.items():
                passages = known.passages.spans_in(text := example[0])
                found += [(Match(index, *x, split), text[slice(*x)]) for x in passages]
                for span, line, is_telling in known.lines_in(text):
                    if len(lines[split, line]) <= _COMMON:
                        lines[split, line].append((Match(index, *span, split), is_telling))
        # Short lines are no chance either, if they make up most of a split, as in a list of names.
        shared = collections.Counter(split for split, _ in lines)
        copied = {x for x in shared if 2 * shared[x] > len(self._keys[x].lines)}
        for (split, line), places in lines.items():
            if len(places) <= _COMMON:
                found += [(x, line) for x, is_telling in places if is_telling or split in copied]
        return found, total


def without(corpus: Corpus, matches: Sequence[Match]) -> Corpus:
    """The corpus without what matches. With no match, it keeps its fingerprint and its tokens."""
    by_example = {x: [*own] for x, own in itertools.groupby(matches, lambda x: x.example)}

    def kept(index: int, length: int) -> Iterator[tuple[int, int]]:
        cuts = [0, *(at for x in by_example[index] for at in (x.start, x.stop)), length]
        return zip(cuts[::2], cuts[1::2], strict=True)

    def examples() -> Iterator[Example]:
        for index, example in enumerate(corpus.examples()):
            if index not in by_example:
                yield example
            elif not by_example[index][0].is_whole:
                rest = "".join(example[0][slice(*x)] for x in kept(index, len(example[0])))
                yield from [(rest,)] if rest.strip() else ()

    if not matches:
        return corpus
    if ids := corpus.mapped:
        parts = [part for span in kept(0, len(ids)) for part in ids.between(*span).arrays]
        ids = MappedIds(parts, ids.largest)
    key = fingerprint(corpus.fingerprint, [x.example if x.is_whole else x[:3] for x in matches])
    counts = collections.Counter(corpus.overlap) + collections.Counter(x.split for x in matches)
    return dataclasses.replace(
        corpus, fingerprint=key, examples=examples, mapped=ids, overlap=counts
    )


class _Keys:
    """The keys of one split's corpora. Each kind is gathered once, when it is first needed."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._corpora = {x.cache_key: x for x in corpora}.values()  # Sources may share a set.

    @functools.cached_property
    def _rows(self) -> list[tuple[Corpus, Example]]:
        return [(x, row) for x in self._corpora for row in x.examples() if is_complete(row)]

    @functools.cached_property
    def examples(self) -> collections.Counter[str]:
        """How many examples have each key."""
        keys = (
            {*map(_compared, x.keys(row)), *_whole_pair(x.texts(row)[::-1])}
            for x, row in self._rows
        )
        return collections.Counter(itertools.chain.from_iterable(keys))

    def lines_in(self, text: str) -> Iterator[tuple[tuple[int, int], str, bool]]:
        """The span and the key of each line that these corpora have too, and whether it tells."""
        for found in _LINE.finditer(text):
            if (line := _compared(found[0])) in self.examples or line in self.lines:
                is_whole = line in self.examples or found[0] == text
                yield found.span(), line, is_whole or len(line) >= _LONG

    @functools.cached_property
    def lines(self) -> set[str]:
        """The key of each line."""
        texts = (text for x, row in self._rows for text in (x.keys(row)[0], *x.texts(row)[1:]))
        return {_compared(line) for text in texts for line in text.split("\n")} - {""}

    @functools.cached_property
    def passages(self) -> Passages:
        """The passages of the documents and the arrays."""
        texts = dict.fromkeys(row[0] for x, row in self._rows if x.is_document(row))
        return Passages([*texts, *(x.mapped for x in self._corpora if x.mapped)])


def _compared(text: str) -> str:
    """A text as a key, in which case and the kind and amount of white space do not count."""
    return " ".join(folded(text).split())


def _whole_pair(texts: Example) -> list[str]:
    """The key of both texts together, if they are a pair."""
    return ["\0".join(map(_compared, texts))] if len(texts) > 1 else []


def _merged(matches: Iterable[Match]) -> list[Match]:
    """The matches in order, with those that touch joined."""
    merged = list[Match]()
    for match in sorted(matches):
        if merged and merged[-1].example == match.example and match.start <= merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(match.stop, merged[-1].stop))
        else:
            merged.append(match)
    return merged
