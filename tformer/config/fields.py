"""A config section: a frozen dataclass whose fields carry their help text, bounds and roles."""

import dataclasses
import enum
import fractions
import functools
import json
import math
import numbers
import operator
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from tformer.errors import ConfigError

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


class Role(enum.Flag):
    """A field's roles. A field with none defines the run, and cannot change once it has begun."""

    NONE = 0
    RESUMABLE = enum.auto()  # A resume may change it, and the change is not recorded.
    TRAINING = enum.auto()  # A resume may change it, which alters training and begins a stage.
    SCORING = enum.auto()  # A resume may change it, which begins a stage but alters only scores.
    BUDGET = enum.auto()  # It sets the run's length. A change begins a stage, with no recompile.
    ARITHMETIC = enum.auto()  # It changes the rounding, so it is fixed once a run has finished.
    BOOKKEEPING = enum.auto()  # It changes no result, so it never splits a report's row.
    INCIDENTAL = enum.auto()  # It splits a report's row only between runs with the same seed.
    TRACED = enum.auto()  # The compiled step takes it as an argument, or does not depend on it.
    READING = enum.auto()  # With another value, the same files give other examples.
    SPLITTING = enum.auto()  # It decides which examples are in which split.
    LOCAL = enum.auto()  # A path, which may differ between the processes of a cluster.
    RECIPE = enum.auto()  # It says how to train. A run from another's weights chooses it anew.
    OF_WEIGHTS = enum.auto()  # It decides which arrays a checkpoint holds, so a branch keeps it.
    PER_BLOCK = enum.auto()  # `model.pattern` may override it.
    PER_SOURCE = enum.auto()  # `data.mixture` may override it.

    # Groups for `has_role`. A field belongs to a group if it has any of the group's roles.
    OF_TRAINING = TRAINING | BUDGET | ARITHMETIC
    BEGINS_STAGE = OF_TRAINING | SCORING
    FREE_ON_RESUME = RESUMABLE | BEGINS_STAGE | BOOKKEEPING
    FREE_IN_BRANCH = FREE_ON_RESUME | RECIPE
    OUTSIDE_STEP = TRACED | BUDGET | BOOKKEEPING


class FieldValues(dict[str, Any]):
    """Values by field name, as a hashable dict, so that a config that holds them is hashable."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({name: tuple(x) if type(x) is list else x for name, x in values.items()})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


# A flag's text that must be JSON: a list of strings in brackets, an escape such as \n, or commas.
_MEANT_AS_JSON = re.compile(r"""^\[\s*["']|\\[nrt]|^,+$""")
_KINDS = {
    int: "a whole number",
    float: "a finite number",
    str: "text",
    bool: "true or false",
    FieldValues: 'a JSON list of overrides, as in [{"FIELD": VALUE}, {}]',
}


class Suggested(int):
    """A value that tformer chose, as a default or in a built-in experiment, and the user did not.

    The mark travels with the number, so it survives `dataclasses.replace` and is gone once the
    user sets the field in any way, even to the same number.
    """


def field(
    default: Any,
    doc: str,
    roles: Role = Role.NONE,
    *,
    only_for: Mapping[str, tuple[str, ...]] | None = None,
    heading: str = "",
    **bounds: float,
) -> Any:
    """Declares a field. `bounds` are any of `at_least`, `above`, `at_most` and `below`.

    A field that is `only_for` some values of others in its section is refused without them. A
    `heading` opens a group of fields in `--help` and in the manual.
    """
    notes = {"roles": roles, "only_for": only_for, "heading": heading, "bounds": bounds}
    return dataclasses.field(default=default, metadata={"doc": doc, "notes": notes})


def code_field(default: Any) -> Any:
    """Declares a field that holds Python objects. It has no flag, and is not in `config.json`."""
    return dataclasses.field(default=default, metadata={"code": True})


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """What validation, flags and `--help` know of a field. With `many`, it is a tuple of `kind`."""

    name: str
    doc: str
    kind: type
    many: bool
    optional: bool
    choices: tuple[Any, ...]
    bounds: dict[str, float] = dataclasses.field(default_factory=dict)
    roles: Role = Role.NONE
    only_for: Mapping[str, tuple[str, ...]] | None = None
    heading: str = ""

    @property
    def described(self) -> str:
        """The help text, followed by the choices if there are any."""
        return self.doc + (f" One of {', '.join(map(str, self.choices))}." if self.choices else "")

    def clean(self, value: Any) -> Any:
        """Returns `value` as the field's own hashable type, or raises `ConfigError`."""
        if value is None and self.optional:
            return None
        if not self.many:
            return self._clean_one(value)
        if isinstance(value, Mapping) and self.kind is str:
            value = [f"{key}={x}" for key, x in value.items()]
        if not isinstance(value, list | tuple):
            raise self._refusal("a list", value)
        return tuple(map(self._clean_one, value))

    def parse(self, text: str) -> Any:
        """Reads the value from the text of a flag. Empty text unsets an optional field."""
        if self.optional and not text:
            return None
        try:
            if self.kind is FieldValues:
                return self.clean(json.loads(text or "[]"))
            if self.many and self.kind is str and _MEANT_AS_JSON.search(text):
                return self.clean(json.loads(text))
            if self.many:
                return tuple(map(self._parse_one, filter(None, text.split(","))))
            return self._parse_one(text)
        except (ValueError, KeyError, RecursionError):
            wanted = 'a JSON list, as in ["\\n", ","]' if self.kind is str else _KINDS[self.kind]
            raise self._refusal(wanted, text) from None

    def _parse_one(self, text: str) -> Any:
        if self.kind is int and re.fullmatch(r"[\d.]+[eE]\+?\d\d?", text):  # As in 2.5e9 tokens.
            text = str(fractions.Fraction(text))
        return (
            {"true": True, "false": False}[text.lower()] if self.kind is bool else self.kind(text)
        )

    def _clean_one(self, value: Any) -> Any:
        if self.choices and value not in self.choices:
            raise self._refusal(f"one of {', '.join(map(str, self.choices))}", value)
        if not _is_kind(value, self.kind):
            raise self._refusal(_KINDS[self.kind], value)
        for relation, bound in self.bounds.items():
            if not _BOUNDS[relation](value, bound):
                raise self._refusal(f"{relation.replace('_', ' ')} {bound}", value)
        return value if type(value) is Suggested and self.kind is int else self.kind(value)

    def _refusal(self, wanted: str, value: Any) -> ConfigError:
        return ConfigError(f"{self.name} must be {wanted}, not {value!r}")


class Section:
    """Base of the config dataclasses: checks each field when an instance is made."""

    section: ClassVar[str]
    roles: ClassVar[Role] = Role.NONE  # Roles that each of its fields has, beside its own.

    def __post_init__(self) -> None:
        for name, value in cleaned_values(self, self.section).items():
            object.__setattr__(self, name, value)


def as_text(value: Any) -> str:
    """A field's value as one would write it in a flag. None becomes "unset"."""
    if isinstance(value, tuple) and any(map(_needs_json, value)):
        return json.dumps(value)
    if isinstance(value, tuple):
        return ",".join(map(as_text, value))
    return "unset" if value is None else str(value).lower() if type(value) is bool else str(value)


def _needs_json(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, dict)
    return "," in item or not item.isprintable() or bool(_MEANT_AS_JSON.search(item))


def from_json(value: Any) -> Any:
    """A field's value as a config holds it, from the value that JSON gave back."""
    if not isinstance(value, list):
        return value
    return tuple(FieldValues(each) if isinstance(each, dict) else each for each in value)


def cleaned_values(instance: Any, section: str) -> dict[str, Any]:
    """The value of each field of a dataclass, checked and converted to the field's type."""
    specs = field_specs(instance.__class__, section)
    return {name: spec.clean(getattr(instance, name)) for name, spec in specs.items()}


@functools.cache
def field_specs(dataclass: Any, section: str) -> dict[str, FieldSpec]:
    """Describes each field of a dataclass, from its annotation and its metadata."""
    hints = typing.get_type_hints(dataclass)
    return {
        declared.name: _spec(f"{section}.{declared.name}", hints[declared.name], declared.metadata)
        for declared in dataclasses.fields(dataclass)
        if declared.init and not declared.metadata.get("code")
    }


def _spec(name: str, hint: Any, metadata: Any) -> FieldSpec:
    optional = types.NoneType in typing.get_args(hint)
    if optional:
        hint = next(each for each in typing.get_args(hint) if each is not types.NoneType)
    many = typing.get_origin(hint) is tuple
    hint = typing.get_args(hint)[0] if many else hint
    choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
    kind = type(choices[0]) if choices else hint
    if kind not in _KINDS:
        raise ConfigError(
            f"{name} cannot be a flag: its type must be int, float, str, bool or a Literal, "
            "alone, as tuple[…, ...] or with | None"
        )
    doc, notes = metadata.get("doc", ""), metadata.get("notes", {})
    return FieldSpec(name, doc, kind, many, optional, choices, **notes)


def _is_kind(value: Any, kind: type) -> bool:
    if kind is FieldValues:
        return isinstance(value, Mapping)
    if kind in (str, bool):
        return isinstance(value, kind)
    number: Any = numbers.Integral if kind is int else numbers.Real
    return abs(value) < math.inf if isinstance(value, number) and type(value) is not bool else False
