"""From the splits of a text task to its tokenizer, and to the rows that it trains on."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator

from tformer.config.experiment import Experiment
from tformer.config.objectives import ObjectiveSpec
from tformer.config.schedules import rows_after, with_budget
from tformer.data.cache import fingerprint
from tformer.data.chat import check_conversations
from tformer.data.corpus import Corpus, head, is_complete
from tformer.data.mixture import Part, Parts, open_unfiltered, sources_of
from tformer.data.packing.mixture import PackedMixture
from tformer.data.readers.columns import Example
from tformer.data.token_ids import check_ids, largest_id
from tformer.data.tokenizer import Tokenizer, UnknownTextError
from tformer.data.vocabulary import check_encodable, tokenizer_for
from tformer.errors import ConfigError, InputError
from tformer.tasks.chat_data import as_plain_text, ensure_chat_template
from tformer.tasks.finetuning import starting_tokenizer

_log = logging.getLogger(__name__)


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
            ensure_chat_template(tokenizer)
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
    elif experiment.train.token_dropout:
        raise ConfigError(
            "train.token_dropout hides ids as padding, so give their --tokenizer.file"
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
        return as_plain_text(next(iter(sources.values())).corpus)
    parts, each = sources.values(), (characters or 2**62) // len(sources)

    def examples() -> Iterator[Example]:
        for own, corpus in parts:
            for first, *rest in head(as_plain_text(corpus).examples(), each):
                yield own.data.prefix + first, *rest

    key = fingerprint([(corpus.cache_key, own.data.prefix) for own, corpus in parts])
    return Corpus(" and ".join(sources), key, examples)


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
                    check_encodable(as_plain_text(corpus), tokenizer, source.data.encoding)
    if experiment.model.vocab_size not in (None, tokenizer.vocab_size):
        raise ConfigError(
            f"model.vocab_size={experiment.model.vocab_size}, but the tokenizer has "
            f"{tokenizer.vocab_size} tokens: leave it unset, and use --tokenizer.vocab_size"
        )
