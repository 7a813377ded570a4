"""The user's own hyperparameters, as a model's config holds them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from tformer.errors import ConfigError


def frozen_copy(options: Any) -> Any:
    """A dataclass or a dict as a frozen dataclass, which `jit` can take as a static argument."""
    if options is None:
        return None
    if dataclasses.is_dataclass(options) and not isinstance(options, type):
        kind: type = type(options)
        fields: tuple = tuple((field.name, field.type) for field in dataclasses.fields(options))
        values = {name: getattr(options, name) for name, _ in fields}
    elif isinstance(options, Mapping) and all(str(name).isidentifier() for name in options):
        kind, values = object, dict(options)
        fields = tuple((name, type(x)) for name, x in sorted(values.items()))
    else:
        raise ConfigError("options must be an instance of a dataclass, or a dict from names")
    kind = kind if hasattr(kind, "_is_frozen_copy") else _frozen_class(kind, fields)
    copy = kind(**{name: tuple(x) if type(x) is list else x for name, x in values.items()})
    try:
        hash(copy)
    except TypeError as error:
        raise ConfigError(f"options must be hashable, as numbers and text are: {error}") from None
    return copy


@functools.cache
def _frozen_class(kind: type, fields: tuple[tuple[str, Any], ...]) -> type:
    """A frozen dataclass with these fields, and with the methods and constants of `kind`."""
    members = {
        name: member
        for base in kind.__mro__[::-1]
        for name, member in vars(base).items()
        if not name.startswith("__") and name not in dict(fields)
    }
    return dataclasses.make_dataclass(
        "Options", fields, namespace=members | {"_is_frozen_copy": True}, frozen=True
    )
