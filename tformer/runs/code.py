"""The source code behind a run, and how today's differs from it. Nothing here runs that code.

The user's own code is known by its *definitions*: the functions, classes and constants that its
layers, task, optimizer and schedule reach. tformer's files are known by a digest each. Comments,
docstrings, annotations and layout count in neither. What syntax cannot show, such as a file that a
task reads, `probes.py` finds by computing.
"""

import ast
import collections
import difflib
import functools
import itertools
import json
import os
import re
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tformer import __version__
from tformer.config.experiment import Experiment, own_parts
from tformer.config.record import Record
from tformer.config.sources import is_own, source_of, syntax_tree
from tformer.data.cache import fingerprint
from tformer.errors import RunError
from tformer.runs.folder import RunFolder

Code = dict[str, Any]  # The `code` of a stage in config.json. docs/run_folder.md lists its keys.

ACCEPT = "pass --accept_code_change (in Python, accept_code_change=True)"
_EDITS = {"replace": "{was} is now {now}", "delete": "{was} is gone", "insert": "{now} is new"}
_SHOWN_CHANGES, _SHOWN_CHARACTERS = 5, 200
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
    return {part: _reached(members | functions, files) for part, functions in parts}


def recorded_code(record: Record) -> Code:
    """The code of a run's latest stage. Empty if the run has recorded none."""
    return record.get("stages", [{}])[-1].get("code", {})


def own_edits(
    run: RunFolder, code: Code, experiment: Experiment, parts: Collection[str] | None = None
) -> str:
    """A phrase on how the experiment's own code differs from `code`, or "" if it does not.

    With `parts`, such as "task", only those are compared.
    """
    found = list[str]()
    for part, now in experiment.origin.definitions.items():
        if parts is not None and part not in parts:
            continue
        was = code.get("definitions", {}).get(part, now)
        if _without_names(was) != _without_names(now):
            found += (f"in its {part}, {edit}" for edit in _edits(was, now))
        if excerpts := code.get("excerpts", {}).get(part):
            lost = _lost(excerpts, run, code, experiment)[:1]
            found += (f"in its {part}, {_shown(text.splitlines())} is gone" for text in lost)
    return _first_few(found)


def edited_files(code: Code, experiment: Experiment) -> str:
    """The files of tformer that differ from those behind `code`, or "" if none is known to."""
    was, now = code.get("package", {}), experiment.origin.package
    names = sorted(was.keys() | now.keys()) if was and now else []
    return _first_few([f"tformer/{name}" for name in names if was.get(name) != now.get(name)])


def code_digest(code: Code) -> str:
    """A short hash that is equal for runs of the same source code. Empty if that is unknown."""
    own = {part: _without_names(texts) for part, texts in code.get("definitions", {}).items()}
    known = own, code.get("package"), code.get("excerpts")
    return fingerprint(*known)[:6] if any(known) else ""


def check_own_code(
    run: RunFolder, record: Record, experiment: Experiment, parts: Collection[str] | None = None
) -> None:
    """Refuses to use a run's weights with edited code of the user's, unless they accept that.

    Another version of tformer may change the code of its own experiments.
    """
    code, origin = recorded_code(record), experiment.origin
    is_upgrade = origin.is_built_in and code.get("built_in") not in (None, __version__)
    if not (origin.accepts_code_change or is_upgrade) and (
        difference := own_edits(run, code, experiment, parts)
    ):
        copy = f"; {run.path / code['file']} is the file as it was" if code.get("file") else ""
        raise other_code_error(run, difference + copy)


def other_code_error(run: RunFolder, difference: str) -> RunError:
    """The refusal of a run whose code has changed as `difference` says."""
    return RunError(
        f"{run.path} was trained with other code ({difference}): undo that, train anew with "
        f"--restart or another --workdir, or to use its weights with the new code {ACCEPT}"
    )


def _reached(roots: dict[str, Any], files: list[str]) -> list[str]:
    """The source of these functions and of the statements that they depend on, then constants.

    Names are followed across all `files` and a notebook's cells. So two modules that define one
    name both count, which errs on the side of a refusal.
    """
    held = list(_held_by(roots.items(), set()))
    functions = [x for _, x in held if callable(x)]
    homes = [syntax_tree(source_of(x.__globals__, x.__code__.co_filename)) for x in functions]
    nodes = [
        n for x, tree in zip(functions, homes, strict=True) for n in _nodes_of(x.__code__, tree)
    ]
    at_home = {statement for tree in homes for statement in tree.body}
    nodes += sorted(filter(_is_setting, at_home), key=ast.unparse)
    cells = (cell for function in functions for cell in _cells_beside(function))
    statements, names = _statements_by_name(dict.fromkeys([*files, *cells])), dict[str, None]()
    for node in nodes:  # The list grows while it is read.
        plain, attributes = _names_read(node)
        if node in statements.get(own_name := getattr(node, "name", ""), ()):
            plain.append(own_name)  # What it decorates counts too.
        # An attribute may be a global of another module, but never one of the function's own.
        of_modules = [x for x in attributes if not at_home.issuperset(statements.get(x, ()))]
        for name in (*plain, *of_modules):
            names[name] = None
            nodes += [each for each in statements.get(name, ()) if each not in nodes]

    # A number may come from the environment or from flags, which its statement does not show.
    made = {name: " ".join(map(ast.unparse, statements.get(name, ()))) for name in names}
    timeless = [name for name in names if not _OF_THIS_LAUNCH.search(made[name])]
    values = [(name, x.__globals__.get(name)) for name in timeless for x in functions]
    values = [each for each in values if isinstance(each[1], int | float)]
    values += [(name, x) for name, x in held if not callable(x)]
    walked = (each for node in nodes for each in ast.walk(node))
    counters = {
        name for x in walked if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names
    }
    constants = (f"{name} = {_literal(x)}" for name, x in values if name not in counters)
    return list(dict.fromkeys([*map(ast.unparse, nodes), *constants]))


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


def _without_names(texts: list[str]) -> str:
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


def _lost(excerpts: list[str], run: RunFolder, code: Code, experiment: Experiment) -> list[str]:
    """The statements of `excerpts` that the run's copies have and today's files lack.

    The shortest comes first, as it shows the edit best.
    """

    def pieces(texts: Iterable[str]) -> set[str]:
        nodes = (node for text in texts for node in ast.walk(syntax_tree(text)))
        return {ast.unparse(node) for node in nodes if isinstance(node, ast.stmt | ast.Lambda)}

    copies = pieces(path.read_text("utf-8") for path in run.code_files(code["folder"]))
    return sorted(pieces(excerpts) & (copies - pieces(experiment.origin.files.values())), key=len)


def _edits(was: list[str], now: list[str]) -> Iterator[str]:
    """A phrase for each stretch of lines in which two lists of definitions differ."""
    old, new = (ast.unparse(ast.parse("\n".join(texts))).splitlines() for texts in (was, now))
    for kind, *span in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if kind in _EDITS:
            lines = old[span[0] : span[1]], new[span[2] : span[3]]
            yield _EDITS[kind].format(was=_shown(lines[0]), now=_shown(lines[1]))


def _shown(lines: list[str]) -> str:
    text = "; ".join(filter(None, map(str.strip, lines)))
    return f"`{text}`" if len(text) <= _SHOWN_CHARACTERS else f"`{text[:_SHOWN_CHARACTERS]}…`"


def _first_few(phrases: list[str]) -> str:
    rest = len(phrases) - _SHOWN_CHANGES
    return "; ".join(phrases[:_SHOWN_CHANGES]) + (f"; and {rest} more" if rest > 0 else "")
