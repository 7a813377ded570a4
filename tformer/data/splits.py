"""An experiment's splits. Without `data.valid`, a part of the training text is held out."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator

from tformer.config.experiment import Experiment
from tformer.data.cache import fingerprint
from tformer.data.columns import Example
from tformer.data.corpus import Corpus, head, is_complete, open_corpus
from tformer.errors import InputError

_SHARE = 0.05
_MOST_SOURCES, _MOST_CHARACTERS = 1000, 250_000  # The caps on that share.
_SEARCHED_CHARACTERS = 50_000_000  # Rows are held out from this much of the start.


def open_split(experiment: Experiment, split: str) -> Corpus:
    """`train`, `valid` or `test`: pairs for a translator, and for prompts with completions."""
    model, data = experiment.model, experiment.data
    paired = model.translates or (model.decoder_layers and data.source and data.target)
    if data.valid or split == "test":
        return open_corpus(data, split, 2 if paired else 1)
    whole = open_corpus(data, "train", 2 if paired else 1)
    return (_split_text if whole.running else _split_rows)(whole, data.held_out)[split]


def _split_text(whole: Corpus, share: float | None) -> dict[str, Corpus]:
    """Validation gets the end."""

    @functools.cache
    def border() -> int:
        total = sum(len(text) for (text,) in whole.examples())
        kept = int(total * (1 - (share or min(_SHARE, _MOST_CHARACTERS / total))))
        if not kept:
            raise _too_small(whole)
        return kept

    def side(before: bool) -> Iterator[Example]:
        left = border()
        for (text,) in whole.examples():
            if part := text[:left] if before else text[left:]:
                yield (part,)
            left = max(0, left - len(text))

    valid = _part(whole, "valid", share, functools.partial(side, False)).kept()
    return {"train": _part(whole, "train", share, functools.partial(side, True)), "valid": valid}


def _split_rows(whole: Corpus, share: float | None) -> dict[str, Corpus]:
    """Validation gets sources, each with all its rows, so that no source is on both sides.

    Those that share no text with another source go first, so as a rule no target is either.
    """

    def held_out() -> list[Example]:
        rows = list(filter(is_complete, head(whole.examples(), _SEARCHED_CHARACTERS)))
        owners, entangled = dict[str, str](), set[str]()
        for row in rows:
            source = _plain(row[0])
            for text in map(_plain, row):
                if (owner := owners.setdefault(text, source)) != source:
                    entangled |= {owner, source}
        sizes = collections.Counter(_plain(row[0]) for row in rows)
        sources = sorted(
            sizes,
            key=lambda source: (source in entangled, zlib.crc32(source.encode()), source),
        )
        if len(sources) < 2:
            raise _too_small(whole)
        count = len(sources) * share if share else min(len(sources) * _SHARE, _MOST_SOURCES)
        # A source with very many rows must not take training's data with it.
        chosen, room = set[str](), 2 * (share or _SHARE) * len(rows)
        for source in sources:
            if len(chosen) < int(count) and sizes[source] <= room:
                chosen.add(source)
                room -= sizes[source]
        chosen = chosen or {min(sources, key=sizes.__getitem__)}
        return [row for row in rows if _plain(row[0]) in chosen]

    def rest() -> Iterator[Example]:
        taken = {_plain(row[0]) for row in valid.examples()}
        return (row for row in whole.examples() if _plain(row[0]) not in taken)

    valid = _part(whole, "valid", share, held_out).kept()
    return {"train": _part(whole, "train", share, rest), "valid": valid}


def _part(whole: Corpus, split: str, share: float | None, examples: Callable) -> Corpus:
    key = fingerprint(whole.fingerprint, split, share)
    return dataclasses.replace(whole, fingerprint=key, examples=examples)


def _plain(text: str) -> str:
    return text.strip().casefold()


def _too_small(whole: Corpus) -> InputError:
    return InputError(f"{whole.name} is too small to hold a part out: set --data.valid")
