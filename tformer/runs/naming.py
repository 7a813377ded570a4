"""Reads RUN@STEP, and tells a mistyped run folder from a hub id before the hub is asked."""

import contextlib
import difflib
import glob
import os
import re

from tformer.config.record import has_record
from tformer.errors import RunError
from tformer.runs.folder import storage_path

# The similarity from which a name counts as a typo. That of "numbres" to "numbers" is 0.86, and of
# "gpt2" to "gpt2-nl" 0.73.
_LIKENESS = 0.8


def split_step(name: str) -> tuple[str, str | None]:
    """Splits RUN@STEP into the folder and the step. Any other name gets None for a step.

    A name with @ means an existing path first, then a run with a step, and then a hub revision.
    """
    parts = re.fullmatch(r"(.+)@(\d+|best|latest)", name, re.S | re.ASCII)
    if not parts or name.startswith("https://") or storage_path(name).exists():
        return name, None
    if has_record(storage_path(parts[1])):
        return parts[1], parts[2]
    refuse_mistyped(parts[1])
    return name, None


def absolute_name(name: str) -> str:
    """The same folder and step, named so that a run finds them from any working directory."""
    folder, step = split_step(name)
    path = os.path.abspath(os.path.expanduser(folder))
    return path + (f"@{step}" if step else "") if os.path.isdir(path) else name


def refuse_mistyped(name: str) -> None:
    """Refuses a name that is no folder, if a nearby model's folder has a similar name.

    A hub id passes if it is in the Hugging Face cache, has a revision, or is written as a URL.
    """
    path = os.path.normpath(os.path.expanduser(name))
    if "://" in name or "@" in name or os.path.exists(path):
        return
    parent = os.path.dirname(path)
    patterns = ("*", "runs/*", os.path.join(glob.escape(parent), "*"))
    configs = (x for each in patterns for x in sorted(glob.glob(f"{each}/config.json")))
    folders = {x if parent else os.path.basename(x): x for x in map(os.path.dirname, configs)}
    nearest = difflib.get_close_matches(path, folders, n=1, cutoff=_LIKENESS)
    if nearest and not _is_downloaded(name):
        may_be_id = not (os.path.exists(parent) or os.path.isabs(path))
        hub = f" For a model on the hub, write {name}@main" if may_be_id else ""
        raise RunError(f"there is no folder {name}: did you mean {folders[nearest[0]]}?{hub}")


def _is_downloaded(name: str) -> bool:
    import huggingface_hub

    with contextlib.suppress(ValueError):  # It is no hub id at all.
        return isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str)
    return False
