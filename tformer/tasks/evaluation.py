"""Scores a model on each set of a split, and on all of them together."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.ranking import with_cross_entropy
from tformer.data.batches import Batch, Encoded, lay_out, with_places
from tformer.data.chat import check_conversations
from tformer.data.mixture import Part, Parts
from tformer.data.packing.bin_packing import pack
from tformer.data.token_ids import as_given, check_ids, has_masks, id_documents
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.errors import InputError
from tformer.inference.model import Model
from tformer.inference.texts import padded_length
from tformer.layers.linear import Params
from tformer.tasks.objective import Metrics, Objective, perplexity

# Takes the parameters, a batch and the number of its first row, and returns a loss's sums.
OwnLoss = Callable[[Params, Batch, int], dict[str, Any]]


def evaluate_sets(
    objective: Objective, model: Model, sets: Parts, *, final: bool, own_loss: OwnLoss | None = None
) -> Metrics:
    """The metrics of all sets together, and as NAME/METRIC those of each set that has a name.

    Each set counts the same, whatever its size and its weight in training. So runs with different
    weights are comparable, and a small set is not drowned. With a task's `own_loss`, that is the
    `loss`, and the objective's is the `cross_entropy`.
    """
    of_set = functools.partial(_with_own_loss, own_loss) if own_loss else _of_set
    found = {name: of_set(objective, model, part, final) for name, part in sets.items()}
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
        overall["perplexity"] = perplexity(with_cross_entropy(overall)["cross_entropy"])
    return overall | {f"{name}/{key}": x for name in found for key, x in found[name].items()}


def _with_own_loss(
    own_loss: OwnLoss, objective: Objective, model: Model, part: Part, final: bool
) -> Metrics:
    """`_of_set`, with the means of a task's own loss over the very examples that it scores."""
    sums, rows = collections.defaultdict[str, float](float), 0

    def add(examples: Sequence[Encoded]) -> None:
        nonlocal rows
        started = []
        for batch in _as_in_training(examples, objective, model, part.experiment):
            started.append(on_mesh_of_first_argument(own_loss)(model.params, batch, rows))
            rows += len(batch["tokens"])
        for found in jax.device_get(started):
            for name, value in found.items():
                sums[name] += float(value)

    metrics = _of_set(objective, dataclasses.replace(model, on_scored=add), part, final)
    weight = sums.pop("weight") or math.nan
    means = {name: total / weight for name, total in sums.items()}
    return metrics | {"cross_entropy": metrics["loss"]} | means


def _as_in_training(
    examples: Sequence[Encoded], objective: Objective, model: Model, experiment: Experiment
) -> Iterator[Batch]:
    """The examples in batches like a step's micro-batches. A longer example makes longer rows."""
    train, length = experiment.train, experiment.data.max_length
    lengths = np.array([[len(each.source), len(each.tokens)] for each in examples], int)
    longest = int(lengths.max(initial=1))
    length = length if longest <= length else model.within_positions(padded_length(longest))
    widths = length if model.config.is_encoder_decoder else 0, length
    rows = [[examples[index] for index in row] for row in pack(lengths, widths)]
    size = max(1, train.batch_tokens // train.micro_batches // length)
    whole = lay_out(rows, len(rows), widths, model.config.token_types > 1)
    whole = with_places(whole) if objective.spec.masks_tokens else whole
    for first in range(0, len(rows), size):
        yield {name: array[first : first + size] for name, array in whole.items()}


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
