"""From the splits of a text task to its labels, its tokenizer, and the rows that it trains on."""

import collections
import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator
from typing import Any

from tformer.config.experiment import Experiment, filled, with_values
from tformer.config.objectives import ObjectiveSpec, objective_spec
from tformer.config.schedules import rows_after, with_budget
from tformer.data.cache import fingerprint
from tformer.data.chat import PLAIN_TEMPLATE, check_conversations
from tformer.data.corpus import Corpus, head, is_complete
from tformer.data.labels import LabelIndex, labels_in
from tformer.data.mixture import Part, Parts, open_unfiltered, sources_of
from tformer.data.packing.mixture import PackedMixture
from tformer.data.readers.columns import Example
from tformer.data.readers.locate import absolute
from tformer.data.token_ids import check_ids, largest_id
from tformer.data.tokenizer import Tokenizer, UnknownTextError
from tformer.data.vocabulary import check_encodable, tokenizer_for
from tformer.errors import ConfigError, InputError
from tformer.interop.fetching import find_tokenizer
from tformer.tasks.finetuning import starting_tokenizer

_log = logging.getLogger(__name__)


def with_labels(experiment: Experiment) -> Experiment:
    """The experiment with the `model.labels` that it trains, or none if it is no classifier.

    Labels that the model has already, and so its head, are kept if they cover the training data.
    A task of the user's own is left alone, unless it names this objective.
    """
    model, named = experiment.model, experiment.train.objective
    without_labels = filled(experiment, "data", {"model.labels": ()})
    if experiment.task and not named:
        return without_labels if experiment.train.init_from else experiment
    named = named or ("classification" if any(x.label for x in experiment.data.mixed) else None)
    if not (objective := objective_spec(model, named)).labelled:
        return without_labels
    if model.multi_label and not experiment.train.init_from:
        raise ConfigError("model.multi_label cannot be trained: each text has one label")
    values: dict[str, Any] = {"train.objective": objective.name}
    whole = with_values(experiment, values | {"data.max_rows": None, "model.labels": ()})
    found = {x.name: labels_in(x) for _, x in open_unfiltered(whole, "train").values()}
    index, spellings = LabelIndex(model.labels), [x for each in found.values() for x in each]
    is_chosen = model.labels and "model.labels" in experiment.origin.overridden
    if not is_chosen:  # What the model knows as a class is one, even if it looks like no label.
        own = LabelIndex.of(spellings, " and ".join(found), index)
        if not (model.labels and all(label in index for label in own.labels)):
            (index := own).check_found(" and ".join(found))
    if len(index.labels) < 2:
        raise ConfigError("training needs at least two --model.labels")
    values |= {"model.labels": index.labels, "model.multi_label": False}
    whole = with_values(whole, values)
    for split in ("train", "valid", "test"):
        if any(getattr(source.data, split) for source in sources_of(experiment).values()):
            for _, corpus in open_unfiltered(whole, split).values():
                index.numbers(labels_in(corpus), corpus.name)
    return filled(experiment, "data", values)


def with_tokenizer_file(experiment: Experiment) -> Experiment:
    """The experiment with the absolute path of the file that its `tokenizer.file` means."""
    name = experiment.tokenizer.file
    return filled(experiment, "launch", {"tokenizer.file": name and absolute(find_tokenizer(name))})


def in_memory(part: Part) -> Part:
    """A validation or test set, read once: faults show early, and later edits have no effect."""
    examples = list(part.corpus.examples())
    if not (part.corpus.mapped or any(map(is_complete, examples))):
        raise InputError(f"the held-out end of {part.corpus.name} is blank: set --data.valid")
    return Part(part.experiment, dataclasses.replace(part.corpus, examples=lambda: examples))


def choose_tokenizer(
    experiment: Experiment, objective: ObjectiveSpec, splits: dict[str, Parts]
) -> Tokenizer | None:
    """The tokenizer that the experiment names, or else one learned from the training text.

    None if all the data is token ids and none is named.
    """
    corpora = [part.corpus for parts in splits.values() for part in parts.values()]
    of_ids, size = [x for x in corpora if x.holds_ids], experiment.model.vocab_size
    tokenizer = starting_tokenizer(experiment)
    if not (tokenizer or experiment.tokenizer.file or of_ids) and experiment.train.init_from:
        raise ConfigError(f"train.init_from={experiment.train.init_from} has no tokenizer.json")
    if not tokenizer and (experiment.tokenizer.file or not of_ids):
        corpus = _to_learn_from(splits["train"], experiment.tokenizer.max_characters)
        tokenizer = tokenizer_for(corpus, experiment.tokenizer, objective)
    if tokenizer:
        if has_chat := any(corpus.holds_chat for corpus in corpora):
            if not tokenizer.chat_template:
                _log.info(
                    "The tokenizer has no chat template, so it gets one with User: and Assistant:"
                )
                tokenizer.chat_template = PLAIN_TEMPLATE
            tokenizer.chat_date = experiment.data.date
        _check_fits(experiment, tokenizer, splits, has_chat)
    elif len(of_ids) < len(corpora) or objective.masks_tokens:
        why = "to mask them" if objective.masks_tokens else "to read the text beside them"
        raise ConfigError(f"{of_ids[0].name} holds token ids: {why}, give their --tokenizer.file")
    elif not size:
        raise ConfigError(
            f"{of_ids[0].name} holds token ids, up to {max(map(largest_id, of_ids))}: give the "
            "--tokenizer.file that made them, or just the count of tokens as --model.vocab_size"
        )
    elif experiment.train.token_dropout or experiment.train.split_rate:
        raise ConfigError(
            "train.token_dropout and train.split_rate must know what the ids stand for, so give "
            "their --tokenizer.file"
        )
    for corpus in of_ids:
        check_ids(corpus, tokenizer.vocab_size if tokenizer else size or 0)
    return tokenizer


def dropped_examples(
    experiment: Experiment, sources: Parts, packed: PackedMixture
) -> dict[str, int]:
    """How many examples of all sources are not trained on, by the reason."""
    dropped = collections.Counter[str]()
    for name, (_, corpus) in sources.items():
        dropped.update(packed.sources[name].dropped)
        if not experiment.data.keep_overlap:
            dropped["overlap"] += sum(corpus.overlap.values())
    return dropped


def log_data(experiment: Experiment, splits: dict[str, Parts], packed: PackedMixture) -> None:
    """Logs each source with its epochs over the whole run, and how each validation set begins."""
    length = experiment.data.max_length
    steps = with_budget(experiment, length, len(packed)).train.steps
    for name, epochs in packed.epochs(rows_after(experiment, steps, length)).items():
        described = packed.sources[name].describe()
        _log.info("Data%s: %s; %.1f epochs", name and f" of {name}", described, epochs)
        for split, shared in splits["train"][name].corpus.overlap.items():
            why = "repeat earlier ones" if split == "repeats" else f"are in the {split} text too"
            _log.info("Left out of training: %d examples or passages that %s", shared, why)
    for name, (_, corpus) in splits["valid"].items():
        for example in itertools.islice(corpus.examples(), 1):
            opening = " -> ".join(repr(text[:60]) for text in example)
            _log.info("Validation%s opens with %s", name and f" on {name}", opening)


def _to_learn_from(sources: Parts, characters: int | None) -> Corpus:
    """The text that a tokenizer learns from: an equal share of `characters` from each source.

    The mixture's weights are ignored, so that a sweep over them has one tokenizer.
    """
    if len(sources) == 1:
        return _as_plain_text(next(iter(sources.values())).corpus)
    parts, each = sources.values(), (characters or 2**62) // len(sources)

    def examples() -> Iterator[Example]:
        for own, corpus in parts:
            for first, *rest in head(_as_plain_text(corpus).examples(), each):
                yield own.data.prefix + first, *rest

    key = fingerprint([(corpus.cache_key, own.data.prefix) for own, corpus in parts])
    return Corpus(" and ".join(sources), key, examples)


def _as_plain_text(corpus: Corpus) -> Corpus:
    """The corpus with its conversations, if any, as plain text for a tokenizer to learn from."""

    def words(cell: str) -> str:
        return "\n\n".join(f"{x['role'].capitalize()}:\n{x['content']}" for x in json.loads(cell))

    if not corpus.holds_chat:
        return corpus
    return dataclasses.replace(
        corpus, examples=lambda: ((x and words(x),) for (x,) in corpus.examples())
    )


def _check_fits(
    experiment: Experiment, tokenizer: Tokenizer, splits: dict[str, Parts], has_chat: bool
) -> None:
    """Refuses a tokenizer that cannot encode the data, or differs from `model.vocab_size`."""
    for source in sources_of(experiment).values():
        try:
            tokenizer.encode(source.data.prefix)
        except UnknownTextError as error:
            raise UnknownTextError("data.prefix", error.lacked, error.word) from None
        for split in splits if tokenizer.can_refuse_text or has_chat else ():
            for _, corpus in (
                open_unfiltered(source, split).values() if getattr(source.data, split) else ()
            ):
                if corpus.holds_chat:
                    check_conversations(corpus, tokenizer)
                if tokenizer.can_refuse_text and not corpus.holds_ids:
                    check_encodable(_as_plain_text(corpus), tokenizer, source.data.encoding)
    if experiment.model.vocab_size not in (None, tokenizer.vocab_size):
        raise ConfigError(
            f"model.vocab_size={experiment.model.vocab_size}, but the tokenizer has "
            f"{tokenizer.vocab_size} tokens: leave it unset, and use --tokenizer.vocab_size"
        )
