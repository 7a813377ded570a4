"""Keeps JAX's compiled programs in tformer's cache, and mends entries that are damaged."""

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any

from tformer.cli import cluster
from tformer.data.cache import cache_folder

_FAULT = "Error (?:reading|writing) persistent compilation cache entry for '([^']*)'"


def use_compilation_cache() -> None:
    """Does nothing if the user has placed that cache."""
    import jax

    # In a cluster only the first process fills the cache, and would then leave the others waiting.
    if jax.config.jax_compilation_cache_dir is not None or cluster.has_joined():  # type: ignore[attr-defined]
        return
    with contextlib.suppress(OSError):  # A model can be used where nothing can be written.
        folder = cache_folder("compiled")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _delete_damaged_entries(folder)


def _delete_damaged_entries(folder: Path) -> None:
    """JAX warns of an entry that a full disk cut short and compiles anew, but never replaces it.

    Its warning names only the function, so all of that function's entries go.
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

    warnings.filterwarnings("always", _FAULT)
    warnings.showwarning = on_warning
