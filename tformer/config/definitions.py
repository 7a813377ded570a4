"""Describes the user's own code as text that changes only when the code's meaning may have.

Starting from a function, this follows the names that it uses to the functions, classes and
constants of the user's own, in any local module. Comments, docstrings, annotations and layout are
left out, and so is all that the function never reaches: config values, sweeps, callbacks.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import sys
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from absl import flags

from tformer.config import syntax
from tformer.config.experiment import Experiment, own_parts
from tformer.config.sources import import_own, is_own, source_of

_LONGEST_TEXT = 16  # A longer string is recorded as its hash: it may be a token or a password.
_LONGEST_VALUE, _MOST_ELEMENTS, _DEEPEST = 200, 100_000, 40
_HOLDERS_OF_FLAGS = argparse.Namespace | types.SimpleNamespace | flags.FlagValues
# The attributes in which Python's and JAX's wrappers keep the user's functions.
_WRAPPED = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_RULES = ("__wrapped__", "fwd", "bwd", "jvp")
# Statements whose values differ from launch to launch, so that only their text can count.
_OF_THIS_LAUNCH = re.compile(r"\b(time|datetime|uuid|getpid|gethostname|tempfile)\b|SLURM_")
_CHANGED_IN_PLACE = (
    r"\b{0}(\[.*\]|\.\w+)+ [-+*/|]?= |"
    r"\b{0}\.(append|extend|insert|add|update|setdefault|pop|clear)\("
)
# The first text of each object that the code itself mutates, such as a cache, by the object's id.
_first_seen: dict[int, tuple[Any, str]] = {}


def definitions(experiment: Experiment) -> dict[str, list[str]]:
    """The definitions that each of the user's own layers, task, optimizer and schedule reaches."""
    found = {}
    for part, functions in own_parts(experiment, unused_too=True).items():
        reader = _Reader()
        for name, function in functions.items():
            reader.variable(name, function)
        if experiment.options is not None and not part.startswith("layer "):
            config_values = {field.name for field in dataclasses.fields(experiment.options)}
            for name, member in _members(type(experiment.options)).items():
                if name not in config_values:
                    reader.variable(name, member)
        found[part] = reader.texts()
    return found


def as_lines(texts: list[str]) -> list[str]:
    """Definitions as lines in this Python version's formatting, whichever version recorded them."""

    def rewritten(text: str) -> str:
        with contextlib.suppress(SyntaxError):
            return ast.unparse(ast.parse(text))
        return text

    return "\n".join(sorted(map(rewritten, texts))).splitlines()


class _Variable(NamedTuple):
    name: str
    value: Any
    text: str


class _Reader:
    """Gathers the sources and the variables that some functions reach."""

    def __init__(self) -> None:
        self._sources: set[str] = set()
        self._variables: list[_Variable] = []
        self._changed: set[str] = set()  # Names whose objects the code changes,
        self._assigned: set[str] = set()  # and names that it assigns anew, such as a counter's.
        self._seen: dict[tuple[int, bool], tuple[Any, str]] = {}
        self._followed: set[tuple[int, str]] = set()
        self._depth, self._is_stated = 0, False

    def texts(self) -> list[str]:
        """The source of each definition found, and `name = value` for each variable, sorted."""
        found = set(self._sources)
        for name, value, text in self._variables:
            if name in self._changed:
                text = _first_seen.setdefault(id(value), (value, text))[1]
            if name not in self._assigned and text not in (name, "..."):
                found.add(f"{name} = {text}")
        return sorted(found)

    def variable(self, name: str, value: Any, *, is_stated: bool = False) -> None:
        """Records a variable, and follows its value to the user's code.

        `is_stated` means that the statements which make it are recorded too. The insides of a
        library's objects are then left out, as they may differ between the library's versions.
        """
        before, self._is_stated = self._is_stated, is_stated
        self._variables.append(_Variable(name, value, self._value(value)))
        self._is_stated = before

    def _value(self, x: Any) -> str:
        """A short text that stands for any object. Of an absolute path, the folder is left out."""
        if x is None or isinstance(x, numbers.Number | enum.Enum):
            return str(x)
        if isinstance(x, str | bytes | os.PathLike):
            if os.path.isabs(x) and self._is_stated:
                return "..."
            text = os.path.basename(x) if os.path.isabs(x) else os.fspath(x)
            return repr(text) if len(text) <= _LONGEST_TEXT else _hashed("text", repr(text))
        if (key := (id(x), self._is_stated)) not in self._seen and self._depth < _DEEPEST:
            self._seen[key], self._depth = (x, "..."), self._depth + 1
            text = self._object(x)
            text = text if len(text) <= _LONGEST_VALUE else _hashed(type(x).__name__, text)
            self._seen[key], self._depth = (x, text), self._depth - 1
        return self._seen.get(key, (x, "..."))[1]

    def _object(self, x: Any) -> str:
        if isinstance(x, types.FunctionType) and is_own(x.__globals__):
            return self._function(x)
        if isinstance(x, types.ModuleType) or _is_from_library(x):
            return x.__name__
        if isinstance(x, type):
            self.variable(
                f"class_{x.__name__}", [x.__bases__, _members(x)], is_stated=self._is_stated
            )
            return x.__name__
        if isinstance(x, Experiment | weakref.WeakKeyDictionary) or x is os.environ:
            return "..."
        if isinstance(x, Mapping):
            items = _sample(list(x.items()))
            return "{" + ", ".join(f"{self._value(k)}: {self._value(v)}" for k, v in items) + "}"
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(self._value, _sample(x)))}]"
        if isinstance(x, set | frozenset):
            return f"[{', '.join(sorted(map(self._value, x)))}]"
        if hasattr(type(x), "__array__"):
            return _array(x)
        if names := _WRAPPED.get(type(x)):
            return self._value([getattr(x, name) for name in names])
        if not _is_from_library(type(x)):
            return f"{self._value(type(x))}({self._value(_attributes(x))})"
        text = self._library_object(x)
        return "..." if self._is_stated else text

    def _library_object(self, x: Any) -> str:
        if isinstance(x, types.FunctionType):  # As `jax.vmap` or `optax.adam` return them.
            return f"{x.__name__}({self._value(_closure(x))})"
        attributes = _attributes(x)
        if rules := [attributes[name] for name in _RULES if name in attributes]:
            return self._value(rules)
        if dataclasses.is_dataclass(x) or isinstance(x, argparse.Namespace | types.SimpleNamespace):
            return f"{type(x).__name__}({self._value(attributes)})"
        shows_value = not re.search("^<| at 0x", text := repr(x))  # As a dtype's or a range's does.
        return self._value(text) if shows_value else type(x).__name__

    def _function(self, function: types.FunctionType) -> str:
        """Records a function of the user's with its defaults and closure, and returns its name."""
        code, namespace = function.__code__, function.__globals__
        nodes = syntax.function_nodes(source := source_of(namespace, code.co_filename), code)
        self._statements(syntax.settings(source), namespace)
        for node in nodes:
            self._code(ast.unparse(node), code, namespace, node)
        if not nodes:  # It came through `exec`, or was typed at a prompt.
            self._code(syntax.disassembled(code), code, namespace, ast.Pass())
        defaults = code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        given = dict(zip(*defaults, strict=False)) | (function.__kwdefaults__ or {})
        for name, value in (given | _closure(function)).items():
            self.variable(name, value)
        return code.co_name.strip("<>")

    def _code(self, text: str, code: types.CodeType, namespace: dict, node: ast.AST) -> None:
        """Adds a definition, and follows the globals and the imports that it uses."""
        self._sources.add(text)
        chains = set(syntax.global_names(code))
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            used = {*code.co_freevars, *(chain[0] for chain in chains)}
            self._changed |= {x for x in used if re.search(_CHANGED_IN_PLACE.format(x), text)}
        self._assigned |= syntax.assigned_outside(code)
        if ("globals",) in chains:  # It may look any function up by its name.
            chains |= {(name,) for name in namespace if callable(namespace[name])}
        for chain in sorted(chains):
            self._global(namespace, *chain)
        mentioned = {name for each in syntax.nested(code) for name in each.co_names}
        for name in syntax.imported_names(node, namespace.get("__package__") or ""):
            if module := import_own(name):
                for attribute in sorted(mentioned & vars(module).keys()):
                    self._global(vars(module), attribute)

    def _statements(self, statements: list[ast.stmt], namespace: dict) -> None:
        for statement in statements:
            code = compile(ast.Module([statement], []), "", "exec", dont_inherit=True)
            self._code(ast.unparse(statement), code, namespace, statement)

    def _global(self, namespace: dict, name: str, *attributes: str) -> None:
        """Records a global by the statements that make it, which show edits, and by its value.

        The value shows what those do not: a seed that was set, or an entry from another module.
        """
        value, key = namespace.get(name), (id(namespace), ".".join([name, *attributes]))
        if name not in namespace or name.startswith("__") or key in self._followed:
            return
        self._followed.add(key)
        if isinstance(value, types.ModuleType):
            if is_own(vars(value)):
                for chain in [attributes] if attributes else zip(sorted(vars(value))):
                    self._global(vars(value), *chain)
            return
        if attributes and isinstance(value, _HOLDERS_OF_FLAGS):
            self.variable(f"{name}.{attributes[0]}", getattr(value, attributes[0], None))
            return
        statements = syntax.statements(source_of(namespace, namespace.get("__file__") or ""), name)
        is_passing = any(_OF_THIS_LAUNCH.search(ast.unparse(each)) for each in statements)
        is_passing &= not callable(value)
        # A number may be worked out from config values, which must not count with it.
        if isinstance(value, numbers.Number | Experiment) and not is_passing:
            statements = []
        self._statements(statements, namespace)
        if not (is_passing or (statements and isinstance(value, type))):
            self.variable(name, value, is_stated=bool(statements))


def _closure(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It was never set.
            found[name] = cell.cell_contents
    return found


def _attributes(x: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(x):
        return {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}
    return dict(getattr(x, "__dict__", {}))


def _members(kind: type) -> dict[str, Any]:
    """A class's own members, without those that Python and libraries add to it."""
    special = ["__call__", "__getitem__", "__post_init__"]
    special += [] if dataclasses.is_dataclass(kind) else ["__init__"]
    return {name: x for name, x in vars(kind).items() if name[:2] != "__" or name in special}


def _is_from_library(x: Any) -> bool:
    """Whether `x` is a named function or class of a library, and not the user's own."""
    x = (
        inspect.unwrap(x)
        if "__wrapped__" in getattr(x, "__dict__", {}) and not isinstance(x, type)
        else x
    )
    if not callable(x) or "<" in str(getattr(x, "__qualname__", "<")):
        return False
    if isinstance(x, types.MethodType) or not hasattr(x, "__name__"):
        return False
    module = sys.modules.get(getattr(x, "__module__", None) or "builtins")
    return module is not None and not is_own(vars(module))


def _sample(elements: Any) -> Any:
    """All elements, or an evenly spaced sample if there are very many."""
    return elements[:: len(elements) // _MOST_ELEMENTS + 1]


def _array(x: Any) -> str:
    """An array's fingerprint.

    Floats enter as two weighted sums of five digits, because later digits differ between machines.
    """
    import numpy as np

    try:
        array = np.asarray(x)
    except TypeError:  # A random key.
        return _hashed("array", repr(x))
    sample = _sample(array.flat)
    if sample.dtype.kind in "fc" and array.ndim:
        weights = 2 + np.sin(np.outer([1, 3], np.arange(len(sample))))
        parts = np.nan_to_num(sample.real + 2 * sample.imag, posinf=1e9, neginf=-1e9)
        sample = [f"{total:.5g}" for total in (weights * [parts, abs(parts)]).sum(1)]
    return _hashed("array", f"{array.shape}{list(map(str, sample))}") if array.ndim else str(array)


def _hashed(kind: str, text: str) -> str:
    return f"{kind}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}"
