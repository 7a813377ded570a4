"""Resolves the relative paths in `--data.train`, `--data.valid` and `--data.test`."""

import dataclasses
import glob
import os
from collections.abc import Mapping
from typing import Any

from tformer.config.sections import SPLIT_FIELDS, DataConfig


def resolve_data_paths(
    overrides: Mapping[str, Any], data: DataConfig, *, always: bool
) -> dict[str, Any]:
    """The overrides, with data paths taken from the current folder unless `--data.dir` is given.

    Without `always`, a path that does not exist in the current folder stays relative to `data.dir`.
    """
    typed = [name for name in SPLIT_FIELDS if overrides.get(name)]
    if not typed or "data.dir" in overrides or os.path.abspath(data.dir) == os.getcwd():
        return dict(overrides)
    from tformer.data.readers.locate import exists, named_sets, names_in

    columns = {x: overrides.get(f"data.{x}", getattr(data, x)) for x in ("source", "target")}
    here = dataclasses.replace(data, dir="", **columns)

    def from_here(name: str, before: str) -> str:
        if before and os.path.abspath(name) == os.path.abspath(os.path.join(data.dir, before)):
            return before
        if "" not in (sets := named_sets(here, name)):
            return ",".join(f"{label}={from_here(each, '')}" for label, each in sets.items())
        if name.startswith("hf:") and "," not in name:
            folder, _, rest = name.removeprefix("hf:").partition(":")
            return f"hf:{os.path.abspath(folder)}:{rest}" if os.path.isdir(folder) else name
        if len(several := names_in(here, name)) > 1:
            return ",".join(from_here(each, "") for each in several)
        if name.startswith(("numbers:", "hf:")) or not (always or exists(here, name)):
            return name
        is_pattern = glob.escape(name) != name and not os.path.exists(name)
        start = glob.escape(os.getcwd()) if is_pattern else os.getcwd()
        return os.path.join(start, os.path.expanduser(name))

    return {
        **overrides,
        **{
            name: from_here(overrides[name], getattr(data, name.removeprefix("data.")))
            for name in typed
        },
    }
