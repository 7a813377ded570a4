"""Scores a model on each set of a split, and on all of them together."""

import dataclasses
import statistics

from tformer.data.chat import check_conversations
from tformer.data.mixture import Part, Parts
from tformer.data.token_ids import as_given, check_ids, has_masks, id_documents
from tformer.errors import InputError
from tformer.inference.model import Model
from tformer.tasks.objective import Metrics, Objective, perplexity


def evaluate_sets(objective: Objective, model: Model, sets: Parts, *, final: bool) -> Metrics:
    """The metrics of all sets together, and as NAME/METRIC those of each set that has a name.

    Each set counts the same, whatever its size and its weight in training. So runs with different
    weights are comparable, and a small set is not drowned.
    """
    found = {name: _of_set(objective, model, part, final) for name, part in sets.items()}
    if "" in found:
        return found[""]
    first, overall = next(iter(found.values())), Metrics()
    for key in (key for key in first if all(key in each for each in found.values())):
        values = [each[key] for each in found.values()]
        if None in values:
            overall[key] = None
        elif isinstance(first[key], str):
            overall[key] = "; ".join(dict.fromkeys(values))
        elif not isinstance(first[key], list):
            overall[key] = sum(values) if type(first[key]) is int else statistics.fmean(values)
    if "perplexity" in overall:
        overall["perplexity"] = perplexity(overall["loss"])
    return overall | {f"{name}/{key}": x for name in found for key, x in found[name].items()}


def _of_set(objective: Objective, model: Model, part: Part, final: bool) -> Metrics:
    experiment, corpus = part
    if corpus.holds_ids:
        check_ids(corpus, model.config.vocab_size or 0)
        documents = id_documents(corpus, model.tokenizer)
        if has_masks(corpus) and not objective.spec.masks_tokens:
            documents = filter(None, (as_given(cell, corpus) for (cell,) in corpus.examples()))
        return objective.evaluate_ids(model, documents, experiment)
    if model.tokenizer is None:
        raise InputError(
            f"this model has no tokenizer, so it reads token ids, unlike {corpus.name}"
        )
    if corpus.holds_chat:
        check_conversations(corpus, model.tokenizer)
        cells = [cell for (cell,) in corpus.examples() if cell]
        return objective.evaluate_chat(model, cells, experiment, final=final)
    model = dataclasses.replace(model, prefix=experiment.data.prefix)
    return objective.evaluate(model, list(corpus.examples()), experiment, final=final)
