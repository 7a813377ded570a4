"""Keeps compiled programs under a name that needs no trace, so that a later launch skips that too.

JAX's own cache goes by the traced program, and tracing a model takes seconds.
"""

import contextlib
import functools
import os
import pickle
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from tformer.data.cache import cache_folder, fingerprint
from tformer.data.writing import write_atomically
from tformer.devices.allocator import return_freed_memory
from tformer.devices.features import processor
from tformer.devices.source_stamp import source_stamp

_MOST_ENTRIES = 200


class Kept:
    """A function under `jit`, whose arguments by keyword are its static ones.

    `describe(*arguments)` gives, as JSON, all else that its trace depends on, or None if that
    includes code of the user's. Then, and on several devices, this is the function itself.
    """

    def __init__(self, jitted: Any, describe: Callable[..., Any]) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self.jitted, self._describe, self._loaded = jitted, describe, dict[tuple, Any]()

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        program = self.load(*arguments, **static)
        return program(*arguments) if program else self.jitted(*arguments, **static)

    def load(self, *arguments: Any, **static: Any) -> Callable | None:
        """The program for arguments like these, from the cache or else compiled and kept."""
        leaves, tree = jax.tree.flatten((arguments, {}))
        if not _may_keep(leaves) or (description := self._describe(*arguments)) is None:
            return None
        types = [x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves]
        shapes = tuple((x.shape, x.dtype, x.weak_type) for x in types)
        settings = repr((description, static, sorted(jax.config.values.items())))
        if (call := (tree, shapes, settings)) not in self._loaded:
            lower = functools.partial(self.jitted.lower, *arguments, **static)
            self._loaded[call] = _from_cache(
                lower, tree, [self.jitted.__name__, repr(shapes), settings]
            )
        return self._loaded[call]


def _may_keep(leaves: list) -> bool:
    config = jax.config.values
    is_cached = config["jax_compilation_cache_dir"] and config["jax_enable_compilation_cache"]
    is_debugged = config["jax_disable_jit"] or config["jax_debug_nans"] or config["jax_debug_infs"]
    is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
    return is_cached and jax.device_count() == 1 and not (is_debugged or is_traced)


def _from_cache(lower: Callable, tree: Any, names: list[str]) -> Callable | None:
    if not (source := source_stamp()):
        return None
    layout = re.sub(" at 0x[0-9a-f]+", "", str(tree))  # It shows the arguments' static fields.
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    try:
        path = cache_folder("programs") / fingerprint(names, layout, source, processor(), flags)
    except OSError:  # A model can be used where nothing can be written.
        return None
    with contextlib.suppress(OSError, EOFError, zlib.error):  # The entry is absent, or damaged.
        program, results = pickle.loads(zlib.decompress(path.read_bytes()))
        os.utime(path)
        return serialize_executable.deserialize_and_load(program, tree, results)
    compiled = lower().compile()
    with contextlib.suppress(OSError):
        program, _, results = serialize_executable.serialize(compiled)
        with write_atomically(path) as file:
            file.buffer.write(zlib.compress(pickle.dumps((program, results)), 1))
        _delete_least_used(path.parent)
    return_freed_memory()  # The compiler's threads leave hundreds of MB that nothing else can use.
    return compiled


def _delete_least_used(folder: Path) -> None:
    for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_ENTRIES]:
        path.unlink()
