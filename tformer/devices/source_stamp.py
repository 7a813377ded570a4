"""Fingerprints the source code that traces depend on, so that an edit invalidates them."""

import importlib.util
import os
from collections.abc import Iterator, Sequence

import tformer
from tformer.data.cache import fingerprint

_PACKAGES = ("tformer", "jax", "jaxlib", "optax", "flax", "numpy")
_TICK_NS = 2 * 10**9  # Some file systems note a change no more exactly than this.


def source_stamp(others: Sequence[str]) -> str | None:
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
