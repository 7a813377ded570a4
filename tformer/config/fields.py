"""A config section: a frozen dataclass whose fields carry their own help text and bounds."""

import dataclasses
import math
import numbers
import operator
import types
import typing
from typing import Any, ClassVar, Literal

from tformer.errors import ConfigError

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt}
_KINDS = {int: "a whole number", float: "a finite number", str: "text", tuple: "a list of texts"}


def field(default: Any, doc: str, **bounds: float) -> Any:
    """Declares a field. `bounds` are any of `at_least`, `above` and `below`."""
    return dataclasses.field(default=default, metadata={"doc": doc, "bounds": bounds})


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """What validation, the flags and `--help` know of a field."""

    name: str
    doc: str
    kind: type
    optional: bool
    choices: tuple[str, ...]
    bounds: dict[str, float]

    def clean(self, value: Any) -> Any:
        """Returns `value` as the field's own hashable type, or raises `ConfigError`."""
        if value is None and self.optional:
            return None
        if self.choices and value not in self.choices:
            raise self._refusal(f"one of {', '.join(self.choices)}", value)
        if not _is_kind(value, self.kind):
            raise self._refusal(_KINDS[self.kind], value)
        for relation, bound in self.bounds.items():
            if not _BOUNDS[relation](value, bound):
                raise self._refusal(f"{relation.replace('_', ' ')} {bound}", value)
        return self.kind(value)

    def parse(self, text: str) -> Any:
        """Reads the value from the text of a flag. Empty text unsets an optional field."""
        if self.optional and not text:
            return None
        if self.kind is tuple:
            return tuple(filter(None, text.split(",")))
        try:
            return self.kind(text)
        except ValueError:
            raise self._refusal(_KINDS[self.kind], text) from None

    def _refusal(self, wanted: str, value: Any) -> ConfigError:
        return ConfigError(f"{self.name} must be {wanted}, not {value!r}")


class Section:
    """Base of the config dataclasses: checks each field when an instance is made."""

    section: ClassVar[str]

    def __post_init__(self) -> None:
        for name, spec in field_specs(type(self)).items():
            object.__setattr__(self, name, spec.clean(getattr(self, name)))


def field_specs(section: Any) -> dict[str, FieldSpec]:
    """Describes each field of a section's class, from its annotation and its `field(...)`."""
    specs = {}
    for declared in dataclasses.fields(section):
        hint: Any = declared.type
        optional = types.NoneType in typing.get_args(hint)
        hint = typing.get_args(hint)[0] if optional else hint
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        specs[declared.name] = FieldSpec(
            name=f"{section.section}.{declared.name}",
            kind=str if choices else typing.get_origin(hint) or hint,
            optional=optional,
            choices=choices,
            **declared.metadata,
        )
    return specs


def _is_kind(value: Any, kind: type) -> bool:
    if kind is tuple:
        return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    if kind is str:
        return isinstance(value, str)
    number: Any = numbers.Integral if kind is int else numbers.Real
    return abs(value) < math.inf if isinstance(value, number) and type(value) is not bool else False
