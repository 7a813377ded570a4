"""Caches traced programs on disk, so that a later launch need not trace them again.

JAX's compilation cache is keyed by the traced program, and tracing a model takes seconds.
"""

import contextlib
import functools
import importlib.util
import os
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

import tformer
from tformer.data.cache import cache_folder, fingerprint
from tformer.data.writing import write_atomically
from tformer.devices.allocator import return_freed_memory
from tformer.kernels.hardware import has_native_bfloat16, on_one_cpu

_MOST_ENTRIES, _MOST_LOADED = 500, 32  # Traces on the disk, and programs that a `CachedJit` holds.
_PACKAGES = ("tformer", "jax", "jaxlib", "optax", "flax", "numpy")
_TICK_NS = 2 * 10**9  # Some file systems note a change no more exactly than this.
_own_files: list[str] | None = None  # None until `keep_traces` turns the cache on.


def keep_traces(own_files: list[str]) -> None:
    """Turns the cache of traces on, for the rest of the process.

    That is safe only if no code of the user's can have replaced a function. `own_files` are those
    that the user's settings came from: editing one invalidates the traces.
    """
    global _own_files
    _own_files = own_files


class CachedJit:
    """`jax.jit(function, **options)`, with its traces cached on disk. Keywords are static.

    `describe(*arguments)` gives all that the trace depends on beside its arguments, or None if that
    includes code of the user's. Then, and until `keep_traces`, no trace is kept. Call it with
    concrete arrays: under a JAX transformation, use `function` or `jitted`.
    """

    def __init__(self, function: Any, describe: Callable[..., str | None], **options: Any) -> None:
        self.function, self.jitted = function, jax.jit(function, **options)
        self.__name__ = getattr(function, "func", function).__name__
        self._describe, self._loaded = describe, dict[tuple, Any]()
        self._options = {name: x for name, x in options.items() if name != "static_argnames"}

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        program = self.load(*arguments, **static)
        return program(*arguments) if program else self.jitted(*arguments, **static)

    def load(self, *arguments: Any, **static: Any) -> Callable | None:
        """The compiled program for arguments like these, or None if its trace cannot be kept."""
        if not _may_keep() or (description := self._describe(*arguments)) is None:
            return None
        leaves, tree = jax.tree.flatten(arguments)
        types = [x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves]
        shapes = tuple((x.shape, x.dtype, x.weak_type) for x in types)
        mesh = jax.sharding.get_abstract_mesh()
        settings = repr((description, static, mesh, sorted(jax.config.values.items())))
        if (call := (tree, shapes, settings)) not in self._loaded:
            path = _entry(self.__name__, call)
            program = self._compiled(path, arguments, static) if path else None
            self._loaded = dict([*self._loaded.items()][-_MOST_LOADED:]) | {call: program}
        return self._loaded.get(call)

    def _compiled(self, path: Path, arguments: tuple, static: dict) -> Callable | None:
        """Compiles the trace at `path`, after making and saving it if it is not there."""
        function = functools.partial(self.function, **static)
        try:
            trace, results = _read(path) or _write(path, _traced(function, arguments))
        except (NotImplementedError, ValueError):
            return None  # `jax.export` refuses some programs, as those with `jax.debug.print`.
        exported = jax.export.deserialize(trace)

        def program(*arguments: Any) -> Any:
            return jax.tree.unflatten(results, exported.call(*jax.tree.leaves(arguments)))

        program.__name__ = self.__name__
        compiled = jax.jit(program, **self._options).lower(*arguments).compile()
        return_freed_memory()  # The compiler's threads leave hundreds of MB that no other can use.
        return compiled


def _may_keep() -> bool:
    if _own_files is None:
        return False
    config = jax.config.values
    is_cached = config["jax_compilation_cache_dir"] and config["jax_enable_compilation_cache"]
    is_debugged = config["jax_disable_jit"] or config["jax_debug_nans"] or config["jax_debug_infs"]
    # `jax.export` refuses cuDNN's calls, and has not been tried with the rest on an accelerator.
    return is_cached and on_one_cpu() and not is_debugged


def _entry(name: str, call: tuple) -> Path | None:
    """The cache file for this call's trace, or None if it cannot be cached.

    The arguments' static fields are in the key too, through the `repr` of their tree.
    """
    if not (source := _source_stamp(_own_files or [])):
        return None
    key = fingerprint(re.sub(" at 0x[0-9a-f]+", "", repr(call)), source, has_native_bfloat16())
    with contextlib.suppress(OSError):  # A model can be used where nothing can be written.
        return cache_folder("traced") / f"{name}-{key}"
    return None


def _source_stamp(others: list[str]) -> str | None:
    """A fingerprint of the source files of tformer and its libraries, and of the `others`.

    It covers their sizes and times. None if one changed after the import, since the files may then
    differ from the code that runs.
    """
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    try:
        paths = sorted([*others, *(path for folder in folders for path in _sources(folder))])
        files = [(path, (x := os.stat(path)).st_size, x.st_ctime_ns) for path in paths]
    except OSError:  # An editor is replacing one just now.
        return None
    is_as_imported = max(changed for *_, changed in files) + _TICK_NS < tformer._IMPORTED_NS
    return fingerprint(files) if is_as_imported else None


def _sources(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.is_dir() and entry.name not in ("__pycache__", "tests"):
            yield from _sources(entry.path)
        elif entry.name.endswith((".py", ".so", ".pyd")) and entry.is_file():
            yield entry.path


def _traced(function: Callable, arguments: tuple) -> tuple[bytearray, Any]:
    """The serialized trace of `function`, from leaves to leaves, and the tree of its results."""
    (leaves, tree), results = jax.tree.flatten(arguments), list[Any]()

    def flat(*leaves: Any) -> list:
        results[:] = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves)))
        return results[0]

    return jax.export.export(jax.jit(flat))(*leaves).serialize(), results[1]


def _read(path: Path) -> tuple[bytearray, Any] | None:
    """A cache entry, which is marked as just used. None if it is absent or damaged."""
    with contextlib.suppress(OSError, zlib.error):
        os.utime(path)
        return pickle.loads(zlib.decompress(path.read_bytes()))
    return None


def _write(path: Path, entry: tuple[bytearray, Any]) -> tuple[bytearray, Any]:
    """Saves and returns a cache entry, and evicts the least recently used beyond the limit."""
    with contextlib.suppress(OSError):
        with write_atomically(path) as file:
            file.buffer.write(zlib.compress(pickle.dumps(entry), 1))
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_ENTRIES]:
            old.unlink()
    return entry
