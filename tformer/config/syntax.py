"""Static analysis of the user's Python, from its source or its bytecode. None of it is run."""

import ast
import dis
import functools
import types
from collections.abc import Iterator


def function_nodes(source: str, code: types.CodeType) -> list[ast.AST]:
    """The AST node that was compiled to `code`, or several if lambdas share its line."""
    return [
        node
        for node in ast.walk(_parsed(source))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]


def statements(source: str, name: str) -> list[ast.stmt]:
    """A module's statements that bind or change a global. Empty if one is in a branch or loop."""

    def affects(node: ast.AST) -> bool:
        match node:
            case ast.FunctionDef(defined) | ast.ClassDef(defined):
                return defined == name
            case ast.Name() | ast.Subscript() | ast.Attribute() if isinstance(node.ctx, ast.Store):
                return _root(node) == name
            case ast.Expr(ast.Call(ast.Attribute() as method)):
                return _root(method) == name
            case ast.Lambda() | ast.comprehension():
                return False
        return any(map(affects, ast.iter_child_nodes(node)))

    found = list(filter(affects, _parsed(source).body))
    plain = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr
    defines = found and not isinstance(found[0], ast.Expr)
    return found if defines and all(isinstance(each, plain) for each in found) else []


def settings(source: str) -> list[ast.stmt]:
    """The calls with which a module seeds a library or sets JAX up for all of its code."""
    return [
        each
        for each in _parsed(source).body
        if isinstance(each, ast.Expr)
        and isinstance(each.value, ast.Call)
        and ast.unparse(each.value.func).endswith(("seed", "config.update"))
    ]


def imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    """The full name of everything that the code imports, each after its parent packages."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                above = package.split(".")[: package.count(".") + 2 - level] if level else []
                names = [".".join([*above, module or "", alias.name]) for alias in aliases]
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                names = [name] if ast.unparse(function).endswith("import_module") else []
            case _:
                names = []
        for name in names:
            parts = list(filter(None, name.split(".")))
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code itself, and that of all functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def global_names(code: types.CodeType) -> Iterator[tuple[str, ...]]:
    """Each global that the code loads, with the attributes that it then takes: (helper, SCALE)."""
    chain: tuple[str, ...] = ()
    for step in _steps(code):
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            chain = (step.argval,) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ()


def assigned_outside(code: types.CodeType) -> set[str]:
    """The names that the code assigns through `global` or `nonlocal`."""
    return {
        step.argval
        for step in _steps(code)
        if step.opname == "STORE_GLOBAL"
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    }


def disassembled(code: types.CodeType) -> str:
    """The bytecode as text, for code without source. It differs between versions of Python."""

    def operand(step: dis.Instruction) -> str:
        if isinstance(step.argval, frozenset):
            return str(sorted(map(repr, step.argval)))
        return "" if isinstance(step.argval, types.CodeType) else step.argrepr

    return "\n    ".join([f"{code.co_name}:", *(f"{x.opname} {operand(x)}" for x in _steps(code))])


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (step for each in nested(code) for step in dis.get_instructions(each))


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    """The source's AST, without docstrings and annotations."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file is half edited, so its functions count by their bytecode.
        return ast.Module([], [])
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.copy_location(ast.Pass(), node)]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.copy_location(ast.Constant(...), node)
    return tree
