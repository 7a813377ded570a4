"""Keeps JAX's compiled programs in tformer's cache, and mends entries that are damaged."""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tformer.data.cache import cache_folder

_FAULT = "Error (?:reading|writing) persistent compilation cache entry for '([^']*)'"
_SETTINGS = threading.Lock()  # No thread may take another's settings for the user's.


def use_compilation_cache() -> None:
    """Puts JAX's persistent compilation cache in tformer's cache, for the rest of the process.

    Does nothing if the user has chosen a folder for it, or turned it off.
    """
    # In a cluster only the first process fills the cache, and would then leave the others waiting.
    if jax.config.values["jax_compilation_cache_dir"] or jax.distributed.is_initialized():
        return
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    # A model can be used where nothing can be written, and by a user who has no home folder.
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder("compiled")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # XLA's cache of autotuned kernels would lie there too, and workers cannot share it.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        _delete_damaged_entries(folder)


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """`use_compilation_cache` inside a user's program, whose own settings return afterwards."""
    with _SETTINGS:
        before, show = jax.config.values, warnings.showwarning
        use_compilation_cache()
        changed = {name: x for name, x in jax.config.values.items() if x != before[name]}
        if changed:
            reset_cache()  # JAX looks for its folder only once.
    try:
        yield
    finally:
        with _SETTINGS:
            for name, value in changed.items():
                if jax.config.values[name] == value:  # Or else another thread has chosen since.
                    jax.config.update(name, before[name])
            if changed:
                reset_cache()
                warnings.showwarning = show


def _delete_damaged_entries(folder: Path) -> None:
    """Hooks JAX's warning about a damaged cache entry, so that the entry is deleted.

    JAX compiles anew when a full disk has cut an entry short, but never replaces it. Its warning
    names only the function, so all of that function's entries go.
    """
    show = warnings.showwarning

    def on_warning(message: Warning | str, *where: Any, **keywords: Any) -> None:
        if not (fault := re.match(_FAULT, str(message))):
            show(message, *where, **keywords)
            return
        with contextlib.suppress(OSError):
            for path in folder.iterdir():
                if path.name.startswith(f"{fault[1]}-"):
                    path.unlink()

    # Each change of the filters makes Python repeat the warnings that it shows only once.
    if not any(message and message.pattern == _FAULT for _, message, *_ in warnings.filters):
        warnings.filterwarnings("always", _FAULT)
    warnings.showwarning = on_warning
