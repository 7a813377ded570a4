"""Leaves out of training whatever the validation or test text has too.

One rule serves every form of data: scored text has keys, and training loses what has one of them.

- An example's key is what the model is given, which `Corpus.key` says. A pair's reverse is one too.
- A prompt that opens a conversation on one side is a key in any later turn on the other side.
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

import numpy as np

from tformer.data.cache import cached_json, fingerprint
from tformer.data.corpus import Corpus, is_complete
from tformer.data.normalizing import folded
from tformer.data.readers.columns import Example
from tformer.data.readers.id_files import MappedIds
from tformer.data.token_ids import as_array, as_text
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError

_LINE = re.compile(r".+\n?")
_LONG = 32  # A shorter line may recur by chance, unless it is a whole example.
_COMMON = 10  # A line that training has more often is a common phrase (Brown et al., 2020).
_LEAST_SHARE = 0.25  # If less of the training text remains, the overlap is hardly an accident.
_WIDTH = (
    100  # The least length of a passage. Chance explains no match of so many characters or ids.
)
_MOST_REPEATS = 2  # What the scored text has more often may be a licence, or padding.
_AT_ONCE = 2**16
_MARGIN = 20 * _WIDTH  # How far a passage may reach past the part in which it starts.
_BASE = 0x9E3779B97F4A7C15
_SIEVE_BITS = 22
_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # No later character is one.

Units = str | MappedIds  # Characters, or token ids.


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
    """The validation and test corpora by split, which training text is searched for.

    `borders` are the ids that divide an array into documents, if those are known.
    """

    def __init__(self, splits: Mapping[str, Sequence[Corpus]], borders: Sequence[int] = ()) -> None:
        self._keys = {split: _Keys(corpora) for split, corpora in splits.items() if corpora}
        self._borders, keys = borders, {x: [y.cache_key for y in splits[x]] for x in self._keys}
        self._cache_key = fingerprint(keys, borders)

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
        examples = sum(self._keys[split].examples[key] or 1 for split, key in keys)
        return examples + len({*map(folded, lines)} - {""})

    def _search(
        self, train: Corpus, whole: bool, repeats: bool
    ) -> tuple[list[tuple[Match, str]], int]:
        """Each match with its key or its text, and the corpus's size in characters or ids."""
        passages = {} if whole else {x: y.passages(train) for x, y in self._keys.items()}
        if ids := train.mapped:
            shares = [(span, split) for split in passages for span in passages[split].spans_in(ids)]
            if self._borders:
                owners = {x: y for y in self._keys for x in self._keys[y].documents(self._borders)}
                documents = _short_documents(ids, self._borders)
                shares += [(span, owners[key]) for span, key in documents if key in owners]
            return [(Match(0, *span, split), str(span)) for span, split in shares], len(ids)
        found, earlier, total = [], set[bytes](), 0
        lines = collections.defaultdict[tuple[str, str], list[tuple[Match, bool]]](list)
        for index, example in enumerate(train.examples()):
            if not is_complete(example):
                continue
            total += (size := sum(map(len, example)))
            keys = _compared(key := train.key(example)), *_whole_pair(train.texts(example))
            hits = [(x, each) for x, y in self._keys.items() for each in keys if each in y.asked]
            if repeats:
                digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
                hits += [("repeats", "")] * (digest in earlier)
                earlier.add(digest)
            found += [(Match(index, 0, size, split, True), key) for split, key in hits[:1]]
            for split, known in () if hits or whole else self._keys.items():
                if is_document := train.is_document(example):
                    spans = passages[split].spans_in(text := example[0])
                    found += [(Match(index, *x, split), text[slice(*x)]) for x in spans]
                for span, line, is_telling in known.lines_in(train, example):
                    match = Match(index, *span, split, is_whole=not is_document)
                    if len(lines[split, line]) <= _COMMON:
                        lines[split, line].append((match, is_telling))
        # Short lines are no chance either, if they make up most of a split, as in a list of names.
        counts = collections.Counter(split for split, _ in lines)
        copied = {x for x in counts if 2 * counts[x] > len(self._keys[x].lines)}
        for (split, line), places in lines.items():
            if len(places) <= _COMMON:
                found += [(x, line) for x, is_telling in places if is_telling or split in copied]
        return found, total


def without_scored_ids(
    train: Corpus, scored: Mapping[str, Sequence[Corpus]], tokenizer: Tokenizer
) -> Corpus:
    """A training corpus without the overlap that takes a tokenizer to find.

    That is what `scored` has in another form, of the three: text, rows of ids and arrays of ids. It
    is also the short documents of an array.
    """
    if train.mapped:  # It may be far too large to decode, so the scored text is encoded instead.
        arrays = {split: [as_array(x, tokenizer) for x in scored[split]] for split in scored}
        are_searched = all(x.mapped for corpora in scored.values() for x in corpora)  # By passage.
        known = Scored(arrays, [tokenizer.start_id, *tokenizer.roles.ends])
        return without(train, known.overlap(train, whole=are_searched))
    others = {
        split: [
            as_text(x, tokenizer) for x in corpora if x.mapped or x.holds_ids != train.holds_ids
        ]
        for split, corpora in scored.items()
    }
    matches = Scored(others).overlap(as_text(train, tokenizer))
    if train.holds_ids:  # A match's characters do not say which ids to cut, so its row goes whole.
        matches = [*{x.example: x._replace(is_whole=True) for x in matches}.values()]
    return without(train, matches)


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

    @functools.cached_property
    def asked(self) -> set[str]:
        """The keys of the examples, and those of the prompts in their later turns."""
        return {*self.examples}.union(*itertools.starmap(_later_prompts, self._rows))

    def lines_in(
        self, train: Corpus, example: Example
    ) -> Iterator[tuple[tuple[int, int], str, bool]]:
        """The lines of a training document, or the later prompts of a chat, that are keys here.

        Each comes as the span to leave out, its key, and whether it is too telling to be chance.
        """
        text = example[0]
        for prompt in filter(self.examples.get, _later_prompts(train, example)):
            yield (0, len(text)), prompt, True
        for found in _LINE.finditer(text) if train.is_document(example) else ():
            if (line := _compared(found[0])) in self.examples or line in self.lines:
                is_whole = line in self.examples or found[0] == text
                yield found.span(), line, is_whole or len(line) >= _LONG

    @functools.cached_property
    def lines(self) -> set[str]:
        """Each line of these corpora's texts, in the form in which it is compared."""
        texts = (text for x, row in self._rows for text in (x.keys(row)[0], *x.texts(row)[1:]))
        return {_compared(line) for text in texts for line in text.split("\n")} - {""}

    def documents(self, borders: Sequence[int]) -> Iterator[bytes]:
        """The documents in these corpora's arrays that are too short to be found as passages."""
        arrays = (x.mapped for x in self._corpora if x.mapped)
        return (key for ids in arrays for _, key in _short_documents(ids, borders))

    def passages(self, train: Corpus) -> "_Passages":
        """The passages of these corpora, but for those that both they and `train` repeat often."""
        hashes, counts = self._passage_counts
        repeated = _Passages(hashes[counts > _MOST_REPEATS])
        seen = np.zeros(len(repeated.hashes), int)
        for units in _documents(train) if len(seen) else ():
            for indices, _, _ in repeated.found_in(units):
                np.add.at(seen, indices, 1)
        return _Passages(np.setdiff1d(hashes, repeated.hashes[seen > _COMMON], assume_unique=True))

    @functools.cached_property
    def _passage_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted hashes of the passages in the documents and arrays, and the count of each."""
        different = dict.fromkeys(units for x in self._corpora for units in _documents(x))
        parts = [hashes for units in different for hashes, _ in _hashes(units)]
        return np.unique(np.concatenate([np.zeros(0, np.uint64), *parts]), return_counts=True)


class _Passages:
    """Finds passages in texts or in arrays of ids, by their sorted `hashes`."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = hashes
        # Nearly every other passage fails this test of its first bits, far quicker than a search.
        self._sieve = np.zeros(2**_SIEVE_BITS, bool)
        self._sieve[hashes >> 64 - _SIEVE_BITS] = True

    def found_in(self, units: Units) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """In parts, each passage that is found: its index in `hashes`, its start and its stop."""
        for hashes, places in _hashes(units) if len(self.hashes) else ():
            at = np.flatnonzero(self._sieve.take(hashes >> 64 - _SIEVE_BITS))
            nearest = self.hashes.searchsorted(hashes[at])
            is_known = self.hashes.take(nearest, mode="clip") == hashes[at]
            yield nearest[is_known], places[at[is_known]], places[at[is_known] + _WIDTH]

    def spans_in(self, units: Units) -> Iterator[tuple[int, int]]:
        """The start and the stop of each stretch that consists of these passages."""
        for _, starts, stops in self.found_in(units):
            gaps = np.flatnonzero(starts[1:] > stops[:-1])
            firsts, lasts = [*starts[:1], *starts[gaps + 1]], [*stops[gaps], *stops[-1:]]
            yield from zip(map(int, firsts), map(int, lasts), strict=True)


def _hashes(units: Units) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In parts, a polynomial hash of the passage at each unit, and the places of the units' bounds.

    In a text, any stretch of white space is one unit, so it does not matter how lines are broken.
    """
    for start in range(0, len(units) - _WIDTH + 1, _AT_ONCE):
        stop = min(len(units), start + _AT_ONCE + _MARGIN)
        places = np.arange(start, stop + 1)
        if isinstance(units, str):
            codes = np.frombuffer(units[start:stop].encode("utf-32-le"), "<u4")
            is_space = _IS_SPACE.take(codes, mode="clip")
            is_first = ~(is_space & np.append(False, is_space[:-1]))
            parts = [np.where(is_space, ord(" "), codes)[is_first]]
            places = places[np.append(is_first, True)]
        else:
            parts = [*units.between(start, stop).arrays]
        hashes, covered = np.concatenate(parts, dtype=np.uint64, casting="unsafe"), 1
        while covered < _WIDTH:
            step = min(covered, _WIDTH - covered)
            hashes = hashes[:-step] * np.uint64(pow(_BASE, step, 2**64)) + hashes[step:]
            covered += step
        yield hashes[: places.searchsorted(start + _AT_ONCE)], places


def _short_documents(
    ids: MappedIds, borders: Sequence[int]
) -> Iterator[tuple[tuple[int, int], bytes]]:
    """The span and the ids of each stretch between two `borders` that is shorter than a passage."""
    for offset in range(0, len(ids), _AT_ONCE):
        part = np.concatenate(ids.between(offset, offset + _AT_ONCE + _WIDTH).arrays, dtype=int)
        starts = [0] * (offset == 0) + (np.flatnonzero(np.isin(part, borders)) + 1).tolist()
        starts += [len(part) + 1] * (offset + len(part) == len(ids))
        for start, stop in itertools.pairwise(starts):
            if 1 < stop - start <= _WIDTH:
                yield (
                    (offset + start, offset + min(stop, len(part))),
                    part[start : stop - 1].tobytes(),
                )


def _documents(corpus: Corpus) -> Iterator[Units]:
    """What a corpus has that passages can be cut from: its array of ids, or its lone texts."""
    if corpus.mapped:
        yield corpus.mapped
    yield from (x[0] for x in itertools.takewhile(corpus.is_document, corpus.examples()))


def _later_prompts(corpus: Corpus, example: Example) -> set[str]:
    """The keys of an example's prompts after its first turn."""
    return {*map(_compared, corpus.prompts(example)[1][1:])} - {""}


def _compared(text: str) -> str:
    """A text as a key, in which case and the kind and amount of white space do not count."""
    return " ".join(folded(text).split())


def _whole_pair(texts: Example) -> list[str]:
    """For a pair of texts, a list of one key that covers both. For a lone text, no key."""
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
