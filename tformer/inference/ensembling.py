"""Joins models into an ensemble, if their tokens mean the same."""

import dataclasses
from collections.abc import Iterable

from tformer.errors import InputError
from tformer.inference.model import Model


def with_others(model: Model, others: Iterable[tuple[str, Model]]) -> Model:
    """`model`, predicting together with these named ones. Its settings and its tokenizer hold."""
    for name, other in others:
        other.require_head(f"put {name} in an ensemble")
        if other.objective is not model.objective:
            raise InputError(
                f"{name} cannot join the ensemble: its objective is {other.objective.spec.name}, "
                f"and the first model's is {model.objective.spec.name}"
            )
        if _vocabulary(other) != _vocabulary(model):
            raise InputError(
                f"{name} cannot join the ensemble: it has another vocabulary. Train all its models "
                "on the same text, or with one --tokenizer.file"
            )
        if other.config.labels != model.config.labels:
            raise InputError(f"{name} cannot join the ensemble: it has other labels")
        if model.config.labels and (other.config.token_types > 1) != (model.config.token_types > 1):
            raise InputError(f"{name} cannot join the ensemble: only one of them has token types")
        model = dataclasses.replace(
            model,
            others=(*model.others, *other.members),
            context=min(model.context, other.context),
            results={},
        )
    return model


def _vocabulary(model: Model) -> tuple:
    tokenizer = model.tokenizer
    if tokenizer is None:
        return (model.config.vocab_size,)
    return tokenizer.vocabulary(), tokenizer.start_id, tokenizer.end_id
