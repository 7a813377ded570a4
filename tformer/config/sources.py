"""The user's own Python files: which they are, how they are run, and their text when they ran.

A file is often edited while a launch of it is still going. So its text is read when it is run, and
kept in its module as `__source__`.
"""

import ast
import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tformer.errors import InputError, TformerError, one_line

_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_folders: list[str] = []  # Folders that were added to `sys.path` for their experiment files.


def is_own_path(path: str | Path) -> bool:
    """Whether a file is neither Python's, an installed library's nor tformer's."""
    path = Path(path).resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or {_PACKAGE, _STANDARD_LIBRARY} & {path, *path.parents})


def is_own(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of an experiment file, a local module or a notebook."""
    if "__source__" in namespace:
        return True
    if path := namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None):
        return is_own_path(path)
    return namespace.get("__name__") == "__main__" or namespace.get("__name__") not in sys.modules


def source_of(namespace: dict[str, Any], filename: str) -> str:
    """The text of a module's file or of a notebook's cell. Empty if there is none."""
    is_file = filename == namespace.get("__file__")
    # A module that is reloaded keeps its globals, but gets a new loader.
    loader, text = namespace.get("__source__", (False, ""))
    if is_file and loader is namespace.get("__loader__"):
        return text
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename))
    if is_file and namespace.get("__name__") == "__main__":
        namespace["__source__"] = namespace.get("__loader__"), text
    return text


def run_file(path: Path, *, imports_from: bool, first: bool) -> tuple[dict, dict[str, str]]:
    """Runs a file, and returns its globals and the text of it and of its local imports.

    With `imports_from` it may, like a script, import the modules beside it. They are found before
    the installed ones if `first`, and else after them.
    """
    text, folder = _read(path), str(path.parent.resolve())
    if imports_from:
        others = [entry for entry in sys.path if entry not in _folders]
        if folder not in others:
            _folders[:] = dict.fromkeys([folder, *_folders])
        sys.path[:] = others + _folders
    with _importing(folder if first else None):
        if imports_from:
            _forget_stale_modules(folder if first else None)
        defined = runpy.run_path(str(path), {"__source__": (None, text)})
        return defined, imported_files(text, {path.name: text})


@functools.lru_cache(maxsize=64)
def syntax_tree(source: str) -> ast.Module:
    """The source's syntax tree without docstrings and annotations. Empty if it does not parse."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])
    for node in ast.walk(tree):
        has_body = isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef)
        if has_body and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            node.body = node.body[1:] or [ast.copy_location(ast.Pass(), node.body[0])]  # type: ignore[attr-defined]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.copy_location(ast.Constant(...), node)
    return tree


def imported_files(text: str, found: dict[str, str], package: str = "") -> dict[str, str]:
    """Adds to `found` the text of each local module that `text` imports, recursively.

    The keys are the modules' paths relative to their entry of `sys.path`.
    """
    for name in _imported_names(syntax_tree(text), package):
        root, stem = _own_root(name), name.replace(".", "/")
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if root and file not in found and (root / file).is_file():
                found[file] = _read(root / file)
                imported_files(found[file], found, ".".join(file.split("/")[:-1]))
    return found


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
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


def _own_root(name: str) -> Path | None:
    """The folder from which a local module's top package is imported. Nothing is run."""
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return None
    file = spec.origin if spec and spec.has_location else None
    location = next(iter(spec and spec.submodule_search_locations or ()), file)
    return Path(location).parent if location and is_own_path(location) else None


class _FolderFinder(importlib.abc.MetaPathFinder):
    """Finds modules in one folder before any other, whatever a file puts on `sys.path`."""

    def __init__(self, folder: str | None) -> None:
        self._folders = [folder] if folder else []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return None if path else importlib.machinery.PathFinder.find_spec(name, self._folders)


@contextlib.contextmanager
def _importing(first: str | None) -> Iterator[None]:
    """Within it, imported local modules keep their text in `__source__`, and get no bytecode."""
    before, writes_none = sys.modules.copy(), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, finder := _FolderFinder(first))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_none
        sys.meta_path.remove(finder)
        for module in [x for name, x in sys.modules.copy().items() if x is not before.get(name)]:
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            if file.endswith(".py") and is_own_path(file):
                vars(module)["__source__"] = module.__loader__, _read(Path(file))


def _forget_stale_modules(first: str | None) -> None:
    """Drops the user's modules from `sys.modules` if one was edited, or is shadowed by another."""

    def is_stale(name: str, namespace: dict[str, Any]) -> bool:
        finders = () if "." in name else (_FolderFinder(first), importlib.machinery.PathFinder)
        spec = next(filter(None, (finder.find_spec(name) for finder in finders)), None)
        hidden = spec is not None and spec.origin != namespace["__file__"]
        return hidden or _read(Path(namespace["__file__"])) != namespace["__source__"][1]

    namespaces = {name: getattr(each, "__dict__", {}) for name, each in sys.modules.copy().items()}
    imported = {
        name: namespace
        for name, namespace in namespaces.items()
        if "__source__" in namespace and namespace["__name__"] not in ("__main__", "<run_path>")
    }
    if any(map(is_stale, imported, imported.values())):
        packages = {name.partition(".")[0] for name in imported}
        for name in namespaces:
            if name.partition(".")[0] in packages:
                del sys.modules[name]


def _read(path: Path) -> str:
    return importlib.util.decode_source(path.read_bytes()) if path.is_file() else ""


@contextlib.contextmanager
def blaming(subject: str, *arguments: Any) -> Iterator[None]:
    """Turns a slip in the user's code, such as a wrong shape, into one line that says where it is.

    The traceback would be mostly JAX's and tformer's. It stays the `__cause__` of the new error.
    """
    try:
        yield
    except TformerError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if x.line and is_own_path(x.filename)]
        where = "".join(f" in {x.filename}, line {x.lineno}, `{x.line}`" for x in own[-1:])
        shapes = ", ".join(str(x.shape) for x in arguments if hasattr(x, "shape"))
        given = shapes and f" (it was given arrays of {shapes})"
        raise InputError(f"{subject} failed{where}: {one_line(error)}{given}") from error
