"""The splits of one source. Without `data.valid`, a part of its training text is held out."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator

from tformer.config.experiment import Experiment, with_values
from tformer.config.objectives import ObjectiveSpec, objective_spec
from tformer.data.cache import fingerprint
from tformer.data.corpus import Corpus, head, is_complete, is_huge, open_corpus
from tformer.data.labels import without_unlabelled
from tformer.data.normalizing import folded
from tformer.data.overlap import Scored, without
from tformer.data.readers.columns import Example
from tformer.errors import InputError

_SHARE = 0.05  # The share of the training text that is held out by default.
_MOST_SOURCES, _MOST_CHARACTERS = 1000, 250_000  # The caps on that share.
_SEARCHED_CHARACTERS = 50_000_000  # Rows are held out from this much of the start.


def open_named(experiment: Experiment, split: str) -> Corpus:
    """All of the text that `data.SPLIT` names, with nothing held out or left out."""
    sides = 2 if reads_pairs(experiment) else 1
    labelled, normalized = _objective(experiment).labelled, normalizes(experiment)
    corpus = open_corpus(experiment.data, split, sides, normalized, labelled)
    return without_unlabelled(corpus, experiment.model.labels) if labelled else corpus


def splits_key(experiment: Experiment) -> tuple:
    """All that the splits depend on: experiments with equal keys read the same examples."""
    data = dataclasses.replace(experiment.data, max_length=2, context=None)
    return data, _objective(experiment), experiment.model.labels


def reads_pairs(experiment: Experiment) -> bool:
    """Whether each example has a source or a prompt before its text."""
    objective, data = _objective(experiment), experiment.data
    names_both = bool(data.source and data.target)
    return objective.needs_source or (objective.source == "optional" and names_both)


def normalizes(experiment: Experiment) -> bool:
    """Whether the model's text is normalised before the tokenizer, in training and in use."""
    return _objective(experiment).whole_sentences and not experiment.data.verbatim


def _objective(experiment: Experiment) -> ObjectiveSpec:
    return objective_spec(experiment.model, experiment.train.objective)


def split_training_text(experiment: Experiment, named: Scored) -> dict[str, Corpus]:
    """The corpus to train on as "train" and, without `data.valid`, a held-out part as "valid".

    No document of running text is held out that the `named` splits have. `data.max_rows` limits
    only "train": below, `whole` is all of the text, and `first` its first `data.max_rows` rows.
    """
    data = experiment.data
    whole = first = open_named(experiment, "train")
    if data.valid:
        return {"train": first}
    if data.max_rows and data.reader_version > 1:
        whole = open_named(with_values(experiment, {"data.max_rows": None}), "train")
    if whole.mapped:
        return _split_array(whole, first, data.held_out)
    if whole.running:  # Documents are compared while they are whole, before any is cut.
        copies = named.overlap(whole, whole=True, repeats=not data.keep_overlap)
        return _split_text(without(whole, copies), without(first, copies), data.held_out)
    if data.reader_version == 1:
        return _split_rows(whole, first, data.held_out, lambda row: row[0].strip().casefold())
    if whole.has_turns and data.keep_overlap:  # Its prompts may then be on both sides.
        whole, first = (
            dataclasses.replace(x, reading=(*x.reading, "whole")) for x in (whole, first)
        )
        return _split_rows(whole, first, data.held_out, lambda row: folded(whole.texts(row)[0]))
    return _split_rows(whole, first, data.held_out, whole.key)


def _split_text(whole: Corpus, first: Corpus, share: float | None) -> dict[str, Corpus]:
    """Splits running text: "valid" is the end of `whole`, and "train" all of `first` before it."""

    @functools.cache
    def border() -> int:
        return _border(whole, sum(len(text) for (text,) in whole.examples()), share)

    def side(before: bool) -> Iterator[Example]:
        left = border()
        for (text,) in (first if before else whole).examples():
            if part := text[:left] if before else text[left:]:
                yield (part,)
            left = max(0, left - len(text))

    valid = _held_out(whole, share, functools.partial(side, False))
    return {"train": _rest(whole, first, share, functools.partial(side, True)), "valid": valid}


def _split_array(whole: Corpus, first: Corpus, share: float | None) -> dict[str, Corpus]:
    """Splits an array of ids: "valid" is the end of `whole`, and "train" `first` up to there."""
    assert whole.mapped and first.mapped
    border = _border(whole, total := len(whole.mapped), share)
    valid, key = whole.mapped.between(border, total), fingerprint(whole.fingerprint, "valid", share)
    return {
        "train": dataclasses.replace(
            _rest(whole, first, share, tuple), mapped=first.mapped.between(0, border)
        ),
        "valid": dataclasses.replace(whole, fingerprint=key, mapped=valid),
    }


def _border(whole: Corpus, total: int, share: float | None) -> int:
    """How many of `total` characters or ids are trained on. The rest is held out."""
    if not (kept := int(total * (1 - (share or min(_SHARE, _MOST_CHARACTERS / total))))):
        raise _too_small(whole)
    return kept


def _split_rows(
    whole: Corpus, first: Corpus, share: float | None, key: Callable[[Example], str]
) -> dict[str, Corpus]:
    """Splits rows by their `key`, here called the source, so that no source is in both splits.

    Sources that share no text with another source are held out first, so as a rule no target is in
    both either. One with a huge row comes as late as those that do.
    """

    def held_out() -> list[Example]:
        rows = list(filter(is_complete, head(whole.examples(), _SEARCHED_CHARACTERS)))
        owners, entangled, order = dict[str, str](), set[str](), dict[str, int]()
        for row, source in zip(rows, keys := [*map(key, rows)], strict=True):
            texts = whole.texts(row)
            texts = (folded(texts[0]),) if whole.has_turns else (source, *map(key, zip(texts[1:])))
            # Sources are drawn by a hash, which for a row with turns is that of all its text.
            order.setdefault(source, zlib.crc32(texts[0].encode()))
            for text in texts:
                if (owner := owners.setdefault(text, source)) != source:
                    entangled |= {owner, source}
            entangled |= {source} if is_huge(row) else set()
        sizes = collections.Counter(keys)
        sources = sorted(sizes, key=lambda source: (source in entangled, order[source], source))
        if len(sources) < 2:
            raise _too_small(whole)
        count = len(sources) * share if share else min(len(sources) * _SHARE, _MOST_SOURCES)
        # A source with very many rows must not take training's data with it.
        chosen, rows_left = set[str](), 2 * (share or _SHARE) * len(rows)
        for source in sources:
            if len(chosen) < int(count) and sizes[source] <= rows_left:
                chosen.add(source)
                rows_left -= sizes[source]
        chosen = chosen or {min(sources, key=sizes.__getitem__)}
        return [row for row, source in zip(rows, keys, strict=True) if source in chosen]

    def rest() -> Iterator[Example]:
        taken = {*map(key, valid.examples())}
        return (row for row in first.examples() if key(row) not in taken)

    valid = _held_out(whole, share, held_out)
    return {"train": _rest(whole, first, share, rest), "valid": valid}


def _held_out(whole: Corpus, share: float | None, examples: Callable) -> Corpus:
    """The validation corpus with these `examples` of `whole`, cached after its first reading."""
    key = fingerprint(whole.fingerprint, "valid", share)
    return dataclasses.replace(whole, fingerprint=key, examples=examples).cached()


def _rest(whole: Corpus, first: Corpus, share: float | None, examples: Callable) -> Corpus:
    """The training corpus with these `examples` of `first`.

    Its fingerprint covers `whole` too, because that decides what is held out.
    """
    beyond = {whole.fingerprint} - {first.fingerprint}
    key = fingerprint(first.fingerprint, "train", share, *beyond)
    return dataclasses.replace(first, fingerprint=key, examples=examples)


def _too_small(whole: Corpus) -> InputError:
    return InputError(f"{whole.name} is too small to hold a part out: set --data.valid")
