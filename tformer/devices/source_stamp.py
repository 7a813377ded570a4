"""Names the code that a trace runs through, so that none is used after that code has changed."""

import functools
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

import tformer
from tformer.data.cache import fingerprint

_PACKAGES = ("tformer", "jax", "jaxlib", "optax", "flax", "numpy")
_TICK_NS = 2 * 10**9  # Some file systems note a change no more exactly than this.
_TRACED = tuple(
    f"tformer.{name}."
    for name in "kernels layers models decoding inference objectives training".split()
)


def source_stamp() -> str | None:
    """It changes with each file of tformer or its libraries, and with tformer's constants.

    None means that this process runs other code than those files hold: one was edited after the
    import, or a function of the user's has replaced one of tformer's.
    """
    if not (files := _files_stamp()):
        return None
    constants = set()
    for name, value in _globals():
        function = value.func if isinstance(value, functools.partial) else value
        if inspect.isfunction(function) and not function.__code__.co_filename.startswith(_homes()):
            return None
        if isinstance(value, int | float):
            constants.add((name, value))
    return fingerprint(files, sorted(constants))


def _globals() -> Iterator[tuple[str, Any]]:
    """Of the modules that are traced, with the members of their classes and tables."""
    for module_name, module in [*sys.modules.items()]:
        for name, value in [*vars(module).items()] if module_name.startswith(_TRACED) else ():
            if name.startswith("__"):
                continue
            yield f"{module_name}.{name}", value
            is_own = inspect.isclass(value) and value.__module__ == module_name
            members = vars(value) if is_own else value if isinstance(value, dict) else {}
            for member in members.values():
                if callable(apply := getattr(member, "apply", member)):
                    yield name, apply


@functools.cache
def _homes() -> tuple[str, ...]:
    """Where the functions of tformer's modules come from. Dataclasses' are from "<string>"."""
    return *_folders(), sysconfig.get_path("stdlib") + os.sep, "<string>", "<frozen "


def _folders() -> list[str]:
    specs = map(importlib.util.find_spec, _PACKAGES)
    return [x + os.sep for spec in specs if spec for x in spec.submodule_search_locations or ()]


@functools.cache
def _files_stamp() -> str | None:
    files = sorted(each for folder in _folders() for each in _files(folder))
    is_as_imported = max(changed for *_, changed in files) + _TICK_NS < tformer._IMPORTED_NS
    return fingerprint(files) if is_as_imported else None


def _files(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.is_dir() and entry.name not in ("__pycache__", "tests"):
            yield from _files(entry.path)
        elif entry.name.endswith((".py", ".so", ".pyd")):
            yield entry.path, entry.stat().st_size, entry.stat().st_ctime_ns
