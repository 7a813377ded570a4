"""The user's own code as text: the definitions that its layers, task, optimizer and schedule reach.

Comments, docstrings, annotations and layout are left out, and so is all that those functions never
use, such as config values, sweeps and callbacks. Nothing here runs the code.
"""

import ast
import collections
import functools
import itertools
import json
import os
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tformer.config.experiment import Experiment, own_parts
from tformer.config.sources import is_own, source_of, syntax_tree
from tformer.data.cache import fingerprint

_LONGEST_TEXT = 16
# What gives another value in each launch, so that only the text of its statement can count.
_OF_THIS_LAUNCH = re.compile(r"\b(time|datetime|uuid|getpid|gethostname|tempfile)\b|SLURM_")
_Definition = ast.FunctionDef | ast.ClassDef


def definitions(experiment: Experiment) -> dict[str, list[str]]:
    """The text of all that each of the user's own layers, task, optimizer and schedule reaches.

    The methods and constants of the experiment's `options` count as reached.
    """
    files = [text for name, text in experiment.origin.files.items() if name.endswith(".py")]
    members = {
        name: getattr(x, "fget", x)
        for name, x in vars(type(experiment.options)).items()
        if name[:2] != "__" and name not in getattr(experiment.options, "__dataclass_fields__", ())
    }
    parts = own_parts(experiment, unused_too=True).items()
    main = experiment.origin.files.get(getattr(experiment.origin.file, "name", ""), "")
    return {part: _reached(members | functions, files, main) for part, functions in parts}


def without_names(texts: list[str]) -> str:
    """The definitions with each name that they bind numbered, so that a renaming changes none."""
    tree, numbers = ast.parse("\n".join(texts)), dict[tuple, str]()
    fields = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name", ast.ClassDef: "name"}
    of_all = {name for statement in tree.body for name in _defined(statement)}
    for statement in tree.body:
        named = [(x, fields[type(x)]) for x in ast.walk(statement) if type(x) in fields]
        own = {getattr(x, field) for x, field in named if field != "id" or _is_stored(x)}
        for node, field in named:
            if (name := getattr(node, field)) in of_all | own:
                key = name, None if name in of_all else statement
                setattr(node, field, numbers.setdefault(key, f"_{len(numbers)}"))
    return ast.unparse(tree)


def _reached(roots: dict[str, Any], files: list[str], main: str) -> list[str]:
    """The source of these functions and of the statements that they depend on, then constants.

    Names are followed across all `files` and a notebook's cells. So two modules that define one
    name both count, which errs on the side of a refusal. `main` is the experiment file.
    """
    held = list(_held_by(roots.items(), set()))
    functions = [x for _, x in held if callable(x)]
    nodes, at_home = list[ast.AST](), set(syntax_tree(main).body)
    for function in functions:
        tree = syntax_tree(source_of(function.__globals__, function.__code__.co_filename))
        nodes += [*_nodes_of(function.__code__, tree), *filter(_is_setting, tree.body)]
        at_home.update(tree.body)
    cells = (cell for function in functions for cell in _cells_beside(function))
    statements = _statements_by_name(dict.fromkeys([*files, *cells]))

    constants = [(name, x) for name, x in held if not callable(x)]
    for node in nodes:  # The list grows while it is read.
        names, attributes = _names_read(node)
        if node in statements.get(own_name := getattr(node, "name", ""), ()):
            names.append(own_name)  # What it decorates counts too.
        # An attribute may be a global of an imported module, but of no other file.
        names += [x for x in attributes if not at_home.issuperset(statements.get(x, ()))]
        for name in dict.fromkeys(names):
            making = statements.get(name, [])
            nodes += [each for each in making if each not in nodes]
            # A number may come from the environment or from flags, which no statement shows.
            values = (function.__globals__.get(name) for function in functions)
            numbers = [(name, x) for x in values if isinstance(x, int | float)]
            if numbers and not any(_OF_THIS_LAUNCH.search(ast.unparse(x)) for x in making):
                constants += numbers

    walked = (each for node in nodes for each in ast.walk(node))
    counters = [each.names for each in walked if isinstance(each, ast.Global | ast.Nonlocal)]
    fixed = (f"{name} = {_literal(x)}" for name, x in constants if name not in sum(counters, []))
    return list(dict.fromkeys([*map(ast.unparse, nodes), *fixed]))


def _is_setting(statement: ast.stmt) -> bool:
    """Whether the statement seeds a library, or sets JAX up, for all of its module's code."""
    match statement:
        case ast.Expr(ast.Call(function)):
            return ast.unparse(function).endswith(("seed", "config.update"))
    return False


def _literal(x: Any) -> str:
    """A constant as text. A path loses its folder, and a long string, maybe a secret, is hashed."""
    if isinstance(x, str):
        x = os.path.basename(x) if os.path.isabs(x) else x
        x = x if len(x) <= _LONGEST_TEXT else f"hash {fingerprint(x)[:12]}"
    return json.dumps(x)


def _held_by(items: Iterable[tuple[str, Any]], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The user's functions and the constants among `items`, and all that those hold, by name.

    A closure, a default, a `partial`, a wrapper such as `jax.jit` and an object can all hold some.
    """
    for name, x in items:
        if isinstance(x, int | float | str):
            yield name, x
        elif callable(x) and id(x) not in seen:
            seen.add(id(x))
            held: dict[str, Any] = {}
            if _is_own_function(x):
                yield name, x
                held = _closure_and_defaults(x)
            elif isinstance(x, functools.partial):
                held = {f"argument_{at}": each for at, each in enumerate((x.func, *x.args))}
                held |= x.keywords
            elif hasattr(x, "__wrapped__"):
                held = {name: x.__wrapped__}
            elif _is_own_function(getattr(x, "__func__", type(x).__call__)):
                owner = getattr(x, "__self__", x)
                members = vars(type(owner)) | getattr(owner, "__dict__", {})
                held = {key: y for key, y in members.items() if callable(y) or key[:2] != "__"}
            yield from _held_by(held.items(), seen)


def _is_own_function(x: Any) -> bool:
    return isinstance(x, types.FunctionType) and is_own(x.__globals__)


def _closure_and_defaults(function: types.FunctionType) -> dict[str, Any]:
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    defaults = zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    filled = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return dict(defaults) | (function.__kwdefaults__ or {}) | filled


def _nodes_of(code: types.CodeType, tree: ast.Module) -> list[ast.AST]:
    """The node of `tree` that was compiled to `code`, or several if lambdas share its line."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]


def _cells_beside(function: types.FunctionType) -> list[str]:
    """For a function of a notebook, the text of each cell that defined one of its functions."""
    namespace = function.__globals__
    beside = () if "__file__" in namespace else namespace.values()
    own = (x for x in beside if isinstance(x, types.FunctionType) and x.__globals__ is namespace)
    return [source_of(namespace, each.__code__.co_filename) for each in own]


def _statements_by_name(sources: Iterable[str]) -> dict[str, list[ast.stmt]]:
    """For each name that the sources define at their top level, the statements that make it.

    Those for `experiment` and `sweeps` are left out, because config values are compared as values.
    """
    statements = [each for text in sources for each in syntax_tree(text).body]
    defining, changing = (collections.defaultdict[str, list[ast.stmt]](list) for _ in range(2))
    for statement in statements:
        if re.match(r"if __name__|(experiment|sweeps)\b", ast.unparse(statement)):
            continue
        for name in _defined(statement):
            defining[name].append(statement)
        # An object is changed by a method, by a store into it, or as `@f.defjvp` changes `f`.
        called = (x.func for x in _outside_functions(statement) if isinstance(x, ast.Call))
        changed: list[ast.AST] = [each for each in called if isinstance(each, ast.Attribute)]
        changed += [x.value for x in ast.walk(statement) if _is_stored(x) and hasattr(x, "value")]
        for each in (*changed, *getattr(statement, "decorator_list", ())):
            for name in itertools.chain(*_names_read(each)):
                changing[name].append(statement)
    return {name: defining[name] + changing[name] for name in defining}


def _defined(statement: ast.stmt) -> list[str]:
    """The globals that a top-level statement binds. Of an import, only those after `as` count."""
    if isinstance(statement, ast.ImportFrom):
        return [alias.asname for alias in statement.names if alias.asname]
    nodes = list(_outside_functions(statement))
    stored = [x.id for x in nodes if isinstance(x, ast.Name) and _is_stored(x)]
    return stored + [x.name for x in nodes if isinstance(x, _Definition)]


def _outside_functions(node: ast.AST) -> Iterator[Any]:
    """The node and those below it, but not the insides of functions and comprehensions."""
    yield node
    if not isinstance(node, _Definition | ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _outside_functions(child)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _names_read(node: ast.AST) -> tuple[list[str], list[str]]:
    """The global names that the code reads, and the attributes, which may be a module's globals."""
    nodes = list(ast.walk(node))
    local = {x.arg for x in nodes if isinstance(x, ast.arg)}
    local |= {x.id for x in nodes if isinstance(x, ast.Name) and _is_stored(x)}
    names = [x.id for x in nodes if isinstance(x, ast.Name) and x.id not in local]
    names += [x.name for x in nodes if isinstance(x, ast.alias)]
    return names, [x.attr for x in nodes if isinstance(x, ast.Attribute)]
