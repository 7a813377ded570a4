"""An experiment's splits, each in named parts: the sources to train on, and the sets to score.

A part has an experiment of its own, which names just that text and says how it is read. So no
reader knows of mixtures. The usual split has a single part, whose name is "".
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tformer.config.experiment import Experiment, with_values
from tformer.config.sections import DataConfig
from tformer.data.cache import fingerprint
from tformer.data.corpus import Corpus
from tformer.data.overlap import Scored, without, without_scored_ids
from tformer.data.readers.locate import named_sets, names_in
from tformer.data.splits import open_named, split_training_text
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError, TformerError


class Part(NamedTuple):
    """A training source, or a validation or test set, with the experiment that reads it."""

    experiment: Experiment
    corpus: Corpus


Parts = dict[str, Part]


def sources_of(experiment: Experiment) -> dict[str, Experiment]:
    """An experiment for each training source, by the source's name.

    The sources are those of `data.mixture`, or with `data.weights` the names in `data.train`.
    Without either, the experiment itself is the only source, named "".
    """
    data = experiment.data
    if data.weights and not data.mixture:
        if len(files := names_in(data, data.train)) != len(data.weights):
            raise ConfigError(
                f"data.weights has {len(data.weights)} numbers, and data.train {len(files)} "
                "names: give one for each"
            )
        data = dataclasses.replace(data, mixture=tuple({"train": x} for x in files))  # type: ignore[misc]
    if not data.mixture:
        return {"": experiment}
    pairs = zip(_names(data), data.mixed, strict=True)
    return {name: dataclasses.replace(experiment, data=each) for name, each in pairs}


def open_splits(experiment: Experiment) -> dict[str, Parts]:
    """Each split that the experiment has, `train` first, as it is trained or scored on."""
    sources = sources_of(experiment)
    named = {split: _named_by_source(sources, split) for split in ("train", "valid", "test")}
    for name, parts in named.pop("train").items():  # Opened first, so its errors come first.
        if name and not parts:
            raise ConfigError(
                f'in data.mixture, {name} has no "train": a set that is only scored goes in '
                "data.valid, as NAME=FILE"
            )
    keeps = experiment.data.keep_overlap
    scored = {
        split: [part.corpus for parts in by_source.values() for part in parts.values()]
        for split, by_source in ({} if keeps else named).items()
    }
    of_named = Scored(scored)
    splits = {
        name: split_training_text(_without_set_names(x), of_named) for name, x in sources.items()
    }
    held = {name: each["valid"] for name, each in splits.items() if "valid" in each}
    of_all = Scored({} if keeps else scored | {"valid": [*scored["valid"], *held.values()]})
    train = {
        name: Part(sources[name], without(each["train"], of_all.overlap(each["train"])))
        for name, each in splits.items()
    }
    named["valid"] |= {name: {"": Part(sources[name], corpus)} for name, corpus in held.items()}
    return {"train": train} | {x: parts for x in named if (parts := _by_name(named[x]))}


def training_sources(splits: Mapping[str, Parts], tokenizer: Tokenizer | None) -> Parts:
    """The "train" split of `open_splits`, without the overlap that only a tokenizer can show."""
    scored = {x: [part.corpus for part in splits[x].values()] for x in splits if x != "train"}
    sources = dict(splits["train"])
    for name, (experiment, corpus) in sources.items():
        if tokenizer and not experiment.data.keep_overlap:
            sources[name] = Part(experiment, without_scored_ids(corpus, scored, tokenizer))
    return sources


def open_split(experiment: Experiment, split: str) -> Parts:
    """One split of `open_splits`. The training text is opened only if the split comes from it."""
    sources = sources_of(experiment).values()
    if split == "train" or (split == "valid" and not all(x.data.valid for x in sources)):
        return open_splits(experiment)[split]
    return open_unfiltered(experiment, split)


def open_unfiltered(experiment: Experiment, split: str) -> Parts:
    """All of the text that the sources name for a split, with nothing held out or left out."""
    if not (parts := _by_name(_named_by_source(sources_of(experiment), split))):
        raise ConfigError(f"data.{split} is empty: name your text with --data.{split}=FILE")
    return parts


def set_names(experiment: Experiment) -> set[str]:
    """The names of an experiment's sources and validation sets, which may prefix a metric's."""
    sources = sources_of(experiment)
    return {
        *sources,
        *(name for x in sources.values() for name in named_sets(x.data, x.data.valid)),
    } - {""}


def fingerprint_of(parts: Parts) -> str:
    """The fingerprint of a split's parts. For a single part it is that of its corpus."""
    each = [part.corpus.fingerprint for part in parts.values()]
    return each[0] if len(each) == 1 else fingerprint(each)


def text_digests(experiment: Experiment) -> dict[str, str]:
    """A fingerprint of all the text that each split names, before any is held out or left out."""
    whole, found = with_values(experiment, {"data.max_rows": None}), {}
    for split in ("train", "valid", "test"):
        # A name may be unset, or one that only a task of the user's own can read.
        with contextlib.suppress(TformerError):
            found[f"data.{split}"] = fingerprint_of(open_unfiltered(whole, split))
    return found


def _names(data: DataConfig) -> list[str]:
    """Each source's name. One that has none is called by its file, its columns or its number."""
    paths = [os.path.normpath(each.train) for each in data.mixed]
    spellings = (
        [os.path.basename(re.sub(r"^hf:([^:@]*).*", r"\1", x)).partition(".")[0] for x in paths],
        [f"{each.source}-{each.target}".strip("-") for each in data.mixed],
        [f"source_{number}" for number in range(1, len(paths) + 1)],
    )
    for spelt in spellings:
        usual = (re.sub(r"[^\w-]+", "_", x).strip("_")[:64] for x in spelt)
        names = [each.get("name", x) for each, x in zip(data.mixture, usual, strict=True)]
        if all(names) and len(set(names)) == len(names):
            return names
    raise ConfigError(f"two sources in data.mixture have one name, among {', '.join(names)}")


def _named_by_source(sources: Mapping[str, Experiment], split: str) -> dict[str, Parts]:
    """For each source, the parts that it names for `split`, opened whole."""

    def parts(source: Experiment, text: str) -> Iterator[tuple[str, Part]]:
        sets = {"": text} if split == "train" else named_sets(source.data, text)
        for name, files in sets.items() if text else ():
            own = with_values(_without_set_names(source), {f"data.{split}": files})
            yield name, Part(own, open_named(own, split))

    return {name: dict(parts(x, getattr(x.data, split))) for name, x in sources.items()}


def _without_set_names(source: Experiment) -> Experiment:
    """The source with each `NAME=` removed from `data.valid` and `data.test`.

    A folder of training text can then find the files of those sets, and leave them out.
    """
    sets = {x: named_sets(source.data, getattr(source.data, x)) for x in ("valid", "test")}
    return with_values(source, {f"data.{x}": ",".join(sets[x].values()) for x in sets})


def _by_name(by_source: Mapping[str, Parts]) -> Parts:
    """All sources' sets in one dict, each named SOURCE/SET.

    A set that sources share is listed, and so scored, once. If all sources have the same sets, the
    names leave the source out.
    """

    def identity(part: Part) -> tuple[str, str]:
        return part.corpus.cache_key, part.experiment.data.prefix

    are_alike = len({tuple(map(identity, x.values())) for x in by_source.values()}) == 1
    found, earlier = Parts(), set[tuple[str, str]]()
    for source, parts in by_source.items():
        for name, part in parts.items():
            if identity(part) not in earlier:
                found[name if are_alike else f"{source}/{name}".strip("/")] = part
        earlier |= {*map(identity, parts.values())}
    return found
