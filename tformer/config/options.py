"""The user's own hyperparameters, as a model's config holds them."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from tformer.errors import ConfigError


class FrozenOptions:
    """Makes a subclass of a user's dataclass immutable and hashable, so that `jit` can take it.

    `_thawed` is the user's own instance. `_is_of_experiment` marks the copy that an experiment has
    given its model.
    """

    _kind: type
    _is_of_experiment = False

    def __init__(self, **values: Any) -> None:  # For `dataclasses.replace`.
        self._take(self._kind(**values))

    def _take(self, thawed: Any) -> None:
        fields = {x.name: getattr(thawed, x.name, None) for x in dataclasses.fields(thawed)}
        for name, x in (fields | getattr(thawed, "__dict__", {}) | {"_thawed": thawed}).items():
            object.__setattr__(self, name, tuple(x) if type(x) is list else x)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"config.options.{name} cannot be assigned to")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _arguments(other) == _arguments(self)

    def __hash__(self) -> int:
        return hash((*_arguments(self).values(),))

    def __reduce__(self) -> tuple:
        is_dict = self._kind.__module__ == __name__
        return frozen_copy, (_arguments(self) if is_dict else thawed(self), self._is_of_experiment)


def frozen_copy(options: Any, of_experiment: bool = False) -> Any:
    """A dataclass or a dict as `FrozenOptions`, with any methods and derived values that it has."""
    if options is None or (isinstance(options, FrozenOptions) and not of_experiment):
        return options
    if isinstance(options, Mapping) and all(str(name).isidentifier() for name in options):
        fields: Any = tuple((name, type(x)) for name, x in sorted(options.items()))
        options = _dataclass_of(fields)(**options)
    elif isinstance(options, type) or not dataclasses.is_dataclass(options):
        raise ConfigError("options must be an instance of a dataclass, or a dict from names")
    kind: Any = type(thawed(options))
    frozen: Any = object.__new__(_frozen_class(kind))
    frozen._take(copy.copy(thawed(options)))
    object.__setattr__(frozen, "_is_of_experiment", of_experiment)
    try:
        hash(frozen)
    except TypeError as error:
        raise ConfigError(f"options must be hashable, as numbers and text are: {error}") from None
    return frozen


def thawed(options: Any) -> Any:
    """Options as an instance of the class that they were given in."""
    return getattr(options, "_thawed", options)


def options_of_experiment(given: Any, of_model: Any) -> Any:
    """An experiment's options: those `given` to it, or else those that were given to its model."""
    if given is None:
        return thawed(of_model)
    if isinstance(given, type) or not dataclasses.is_dataclass(given):
        raise ConfigError("an experiment's options must be an instance of a dataclass")
    is_models_own = of_model is not None and not of_model._is_of_experiment
    if is_models_own and _arguments(of_model) != _arguments(given):
        raise ConfigError(
            "the experiment and its model have different options: set the experiment's"
        )
    return thawed(given)


def _arguments(options: Any) -> dict[str, Any]:
    fields = dataclasses.fields(options)
    return {field.name: getattr(options, field.name) for field in fields if field.init}


@functools.cache
def _dataclass_of(fields: tuple[tuple[str, type], ...]) -> type:
    kind = dataclasses.make_dataclass("Options", fields, frozen=True)
    kind.__module__ = __name__
    return kind


@functools.cache
def _frozen_class(kind: type) -> type:
    return type(kind.__name__, (FrozenOptions, kind), {"_kind": kind})
