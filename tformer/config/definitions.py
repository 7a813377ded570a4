"""What a piece of the user's own code is made of, as text that changes only when its meaning may.

Starting from a function, this follows the names that it uses to the functions, classes and
constants of the user's own, in any local module. Comments, docstrings, annotations and layout are
left out, and so is all that the function never reaches: config values, sweeps, callbacks.
"""

import argparse
import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from absl import flags

from tformer.config.experiment import Experiment, own_parts
from tformer.config.sources import import_own, imported_names, is_own, source_of

_LONGEST_TEXT = 16  # A longer string stands as its hash, for it may be a token or a password.
_LONGEST_VALUE, _HASHED_ELEMENTS, _DEEPEST = 200, 2**20, 40
_HOLDERS_OF_FLAGS = argparse.Namespace | types.SimpleNamespace | flags.FlagValues
_CHANGES_IN_PLACE = (
    r"\b{0}(\[.*\]|\.\w+)+ [-+*/|]?= |\b(global|nonlocal) .*\b{0}\b|"
    r"\b{0}\.(append|extend|insert|add|update|setdefault|pop|clear)\("
)


def definitions(experiment: Experiment) -> dict[str, list[str]]:
    """Those of each layer of its own, of its task and of its optimizer."""
    found = {}
    for part, functions in own_parts(experiment, unused_too=True).items():
        reader = _Reader()
        texts = {f"{name} = {reader.value(function)}" for name, function in functions.items()}
        if experiment.options is not None and not part.startswith("layer "):
            for member in _members(type(experiment.options)).values():
                if callable(member) or isinstance(member, property):  # The rest are config values.
                    reader.value(member)
        constants = (text for name, text in reader.variables if name not in reader.state)
        found[part] = sorted({*texts, *reader.sources, *constants})
    return found


def as_lines(texts: list[str]) -> list[str]:
    """Definitions as this version of Python writes them, whichever one recorded them."""

    def rewritten(text: str) -> str:
        with contextlib.suppress(SyntaxError):
            return ast.unparse(ast.parse(text))
        return text

    return "\n".join(sorted(map(rewritten, texts))).splitlines()


class _Reader:
    """Gathers `sources`, and the values of `variables`. Those that code changes are `state`."""

    def __init__(self) -> None:
        self.sources: set[str] = set()
        self.variables: set[tuple[str, str]] = set()
        self.state: set[str] = set()
        self._seen: dict[int, tuple[Any, str]] = {}
        self._followed: set[tuple[int, str]] = set()
        self._depth = 0

    def value(self, x: Any) -> str:
        """A short text that stands for any object."""
        if x is None or isinstance(x, numbers.Number | enum.Enum):
            return str(x)
        if isinstance(x, str | bytes | os.PathLike):
            text = os.fspath(x)
            return repr(text) if len(text) <= _LONGEST_TEXT else _hashed("text", repr(text))
        if id(x) not in self._seen and self._depth < _DEEPEST:
            self._seen[id(x)], self._depth = (x, "..."), self._depth + 1
            text = self._object(x)
            text = text if len(text) <= _LONGEST_VALUE else _hashed(type(x).__name__, text)
            self._seen[id(x)], self._depth = (x, text), self._depth - 1
        return self._seen.get(id(x), (x, "..."))[1]

    def _object(self, x: Any) -> str:
        kind, attributes = type(x), getattr(x, "__dict__", {})
        if isinstance(x, types.FunctionType) and is_own(x.__globals__):
            return self._function(x)
        if isinstance(x, types.ModuleType) or _is_from_library(x):
            return x.__name__
        if isinstance(x, type):
            members = self.value([x.__bases__, _members(x)])
            self.sources.add(f"{x.__name__} = type({members})")
            return x.__name__
        if isinstance(x, types.FunctionType):  # As `jax.vmap` or `optax.adam` return them.
            return f"{x.__name__}({self.value(_closure(x))})"
        if isinstance(x, Experiment):
            return "experiment"
        if isinstance(x, Mapping):
            return "{" + ", ".join(f"{self.value(k)}: {self.value(v)}" for k, v in x.items()) + "}"
        if isinstance(x, list | tuple | set | frozenset):
            texts = list(map(self.value, x))
            return f"[{', '.join(texts if isinstance(x, list | tuple) else sorted(texts))}]"
        if hasattr(kind, "__array__"):
            return _array(x)
        parts = {
            functools.partial: ("func", "args", "keywords"),
            types.MethodType: ("__func__", "__self__"),
            **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
            property: ("fget",),
        }.get(kind, [name for name in ("__wrapped__", "fwd", "bwd", "jvp") if name in attributes])
        if not parts and dataclasses.is_dataclass(x):
            parts = [field.name for field in dataclasses.fields(x)]
        elif not parts and (isinstance(x, _HOLDERS_OF_FLAGS) or not _is_from_library(kind)):
            parts = [] if isinstance(x, flags.FlagValues) else [*attributes]
        elif not parts and not re.search("^<| at 0x", text := repr(x)):  # Such as a dtype.
            return self.value(text)
        values = (f"{name}={self.value(getattr(x, name, None))}" for name in parts)
        return f"{self.value(kind)}({', '.join(values)})"

    def _function(self, function: types.FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        nodes = [
            node
            for node in ast.walk(_parsed(source_of(namespace, code.co_filename)))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and getattr(node, "name", "<lambda>") == code.co_name
            and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
        ]
        if not nodes:  # It came through `exec`, or was typed at a prompt.
            self._code(_disassembled(code), code, namespace, ast.Pass())
        for node in nodes:
            self._code(ast.unparse(node), code, namespace, node)
        defaults = code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        given = dict(zip(*defaults, strict=False)) | (function.__kwdefaults__ or {})
        for name, value in (given | _closure(function)).items():
            self.variables.add((name, f"{name} = {self.value(value)}"))
        return code.co_name.strip("<>")

    def _code(self, text: str, code: types.CodeType, namespace: dict, node: ast.AST) -> None:
        """Adds a definition, and follows the globals and the imports that it uses."""
        self.sources.add(text)
        chains = set(_global_names(code))
        if not isinstance(node, ast.Assign | ast.AugAssign | ast.Expr):
            for name in {*code.co_freevars, *(chain[0] for chain in chains)}:
                self.state |= {name} if re.search(_CHANGES_IN_PLACE.format(name), text) else set()
        for chain in sorted(chains):
            self._global(namespace, *chain)
        mentioned = {name for each in _nested(code) for name in each.co_names}
        for module in map(import_own, imported_names(node, namespace.get("__package__") or "")):
            for name in sorted(mentioned & vars(module).keys()) if module else ():
                self._global(vars(module), name)

    def _global(self, namespace: dict, name: str, *attributes: str) -> None:
        """By the statements that make it, or by its value if that is a number or is all there is.

        Statements do not change with the machine's rounding, or with where the file lies.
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
            name, value = f"{name}.{attributes[0]}", getattr(value, attributes[0], None)
        by_value = isinstance(value, numbers.Number | Experiment | None)
        by_value |= isinstance(value, str) and not os.path.isabs(value)
        statements = [] if by_value else _statements(namespace, name)
        for statement in statements:
            code = compile(ast.Module([statement], []), "", "exec", dont_inherit=True)
            self._code(ast.unparse(statement), code, namespace, statement)
        if not statements and (text := self.value(value)) != name:
            self.variables.add((name, f"{name} = {text}"))


def _statements(namespace: dict, name: str) -> list[ast.stmt]:
    """Those of a module that bind or change a global. None if a branch or a loop has a say."""

    def affects(node: ast.AST) -> bool:
        match node:
            case ast.FunctionDef(defined) | ast.ClassDef(defined):
                return defined == name
            case ast.Name(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return _root(node) == name
            case ast.Attribute(ctx=ast.Store()):
                return _root(node) == name
            case ast.Expr(ast.Call(ast.Attribute() as method)):
                return _root(method) == name
            case ast.Lambda() | ast.comprehension():
                return False
        return any(map(affects, ast.iter_child_nodes(node)))

    module = _parsed(source_of(namespace, namespace.get("__file__") or ""))
    found = list(filter(affects, module.body))
    plain = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr
    defines = found and not isinstance(found[0], ast.Expr)
    return found if defines and all(isinstance(each, plain) for each in found) else []


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    """Without docstrings and annotations."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file is half edited, so its functions count by their bytecode.
        return ast.Module([], [])
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.copy_location(ast.Pass(), node)]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
    return tree


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _global_names(code: types.CodeType) -> Iterator[tuple[str, ...]]:
    """Each global that the code loads, with the attributes that it then takes: (helper, SCALE)."""
    for each in _nested(code):
        chain: tuple[str, ...] = ()
        for step in dis.get_instructions(each):
            if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain += (step.argval,)
            elif step.opname != "EXTENDED_ARG":
                yield from [chain] if chain else []
                chain = (step.argval,) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ()


def _disassembled(code: types.CodeType) -> str:
    def operand(step: dis.Instruction) -> str:
        if isinstance(step.argval, frozenset):
            return str(sorted(map(repr, step.argval)))
        return "" if isinstance(step.argval, types.CodeType) else step.argrepr

    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return "\n    ".join([f"{code.co_name}:", *(f"{x.opname} {operand(x)}" for x in steps)])


def _closure(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It was never set.
            found[name] = cell.cell_contents
    return found


def _members(kind: type) -> dict[str, Any]:
    """Without what Python and `dataclasses` add to a class."""
    special = ["__call__", "__getitem__", "__post_init__"]
    special += [] if dataclasses.is_dataclass(kind) else ["__init__"]
    return {name: x for name, x in vars(kind).items() if name[:2] != "__" or name in special}


def _is_from_library(x: Any) -> bool:
    """Whether it is a function or a class that a library has by name."""
    x = inspect.unwrap(x) if "__wrapped__" in getattr(x, "__dict__", {}) else x
    if not callable(x) or "<" in str(getattr(x, "__qualname__", "<")):
        return False
    if isinstance(x, types.MethodType) or not hasattr(x, "__name__"):
        return False
    module = sys.modules.get(getattr(x, "__module__", None) or "builtins")
    return module is not None and not is_own(vars(module))


def _array(x: Any) -> str:
    """Of a very large one, evenly spaced elements are read."""
    import numpy as np

    try:
        array = np.asarray(x)
    except TypeError:  # A random key.
        return _hashed("array", repr(x))
    sample = array.flat[:: array.size // _HASHED_ELEMENTS + 1].tolist()
    return str(sample[0]) if array.ndim == 0 else _hashed("array", f"{array.shape}{sample}")


def _hashed(kind: str, text: str) -> str:
    return f"{kind}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}"
