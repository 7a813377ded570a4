"""Finds a Hugging Face model by its folder or its hub id, and downloads it if need be."""

import contextlib
import functools
import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tformer.data.tokenizer import TEMPLATE_FILE
from tformer.errors import InputError, RunError
from tformer.interop.families import FAMILIES
from tformer.interop.family import Family, Values

VOCABULARY_FILES = [
    "tokenizer.json",
    "vocab.*",
    "merges.txt",
    "*.spm",
    "spiece.model",
    "tokenizer.model",
]
ADAPTER_FILE = "adapter_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FILES = [
    *("config.json", "generation_config.json", _WEIGHTS, _INDEX, *VOCABULARY_FILES),
    *("tokenizer_config.json", "added_tokens.json"),
]
# Few models or commands need these. The last three are those of sentence-transformers.
_OPTIONAL = [
    *("special_tokens_map.json", TEMPLATE_FILE, ADAPTER_FILE),
    *("modules.json", "*sentence_*.json", "*_Pooling/config.json"),
]
_IN_OTHER_FOLDERS = "[!0-9]*/*"  # The modules of sentence-transformers start with their number.


def find_pretrained(name: str) -> Path | None:
    """The folder of a Hugging Face model, or None if `name` can only mean a run folder.

    A local path takes precedence over a hub id, which is downloaded.
    """
    path = Path(name).expanduser()
    if (config := path / "config.json").is_file():
        return path if b'"model_type"' in config.read_bytes() and not _is_run(config) else None
    return _download(name, *found) if (found := _hub_id(name)) else None


def find_tokenizer(name: str) -> str:
    """The `tokenizer.json` that a file's name, a folder or a hub id means. That is downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder / "tokenizer.json")
    if name.lower().endswith(".json") or not (found := _hub_id(name)):
        return name
    import huggingface_hub

    with _hub_errors(name):
        file = Path(huggingface_hub.hf_hub_download(found[0], "tokenizer.json", revision=found[1]))
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(found[0], TEMPLATE_FILE, revision=file.parent.name)
    return str(file)


def _hub_id(name: str) -> tuple[str, str | None] | None:
    """The repository and any revision that a name means on the hub, or None if it is a path."""
    path, bare = Path(name).expanduser(), name.removeprefix("https://huggingface.co/").rstrip("/")
    parts = re.fullmatch(r"((\w[\w.-]*)(?:/\w[\w.-]*)?)(?:@(.+))?", bare, re.ASCII)
    if not parts or path.exists() or (Path(parts[2]).exists() and not parts[3]):
        return None
    return parts[1], parts[3]


def model_files(folder: Path) -> list[Path]:
    """The files in a model's folder that an import may read."""
    return sorted(
        {
            *weight_files(folder),
            *(path for x in (*_FILES, *_OPTIONAL) for path in folder.glob(x)),
        }
    )


def weight_files(folder: Path) -> list[Path]:
    """The single file of weights, or else the shards that the index names."""
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    names = sorted({*map(Path, read_json(folder / _INDEX).get("weight_map", {}).values())})
    if outside := [name for name in names if name.is_absolute() or ".." in name.parts]:
        raise InputError(f"{_INDEX} names {outside[0]}, which is outside its folder")
    return [folder / name for name in names]


def family_of(keys: Values) -> Family:
    """The family that the `model_type` of a `config.json` names."""
    if (name := keys.get("model_type")) not in list(FAMILIES):
        raise InputError(f"model_type={name!r} is unknown: tformer imports {', '.join(FAMILIES)}")
    return FAMILIES[name]


def read_json(path: Path) -> Values:
    """The object in a JSON file, or an empty one if the file is absent."""
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def _is_run(config: Path) -> bool:
    return "format_version" in read_json(config)


def _download(name: str, repository: str, revision: str | None) -> Path:
    """Downloads a model from the hub, and returns its folder in the cache.

    The config comes first, so that no weights are fetched for an unknown family. The other files
    come from the config's commit. Without a network, the hub's client falls back on its cache.
    """
    import huggingface_hub.utils

    class DelayedBar(huggingface_hub.utils.tqdm):
        """A progress bar that waits two seconds, so that cached files show none."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"delay": 2})

    with _hub_errors(name):
        config = Path(
            huggingface_hub.hf_hub_download(
                repository, "config.json", revision=revision, tqdm_class=DelayedBar
            )
        )
        family_of(read_json(config))
        folder, commit = config.parent, config.parent.name
        fetch = functools.partial(
            huggingface_hub.snapshot_download, repository, revision=commit, tqdm_class=DelayedBar
        )
        try:
            fetch(allow_patterns=[*_FILES, *_OPTIONAL], ignore_patterns=_IN_OTHER_FOLDERS)
        except huggingface_hub.errors.LocalEntryNotFoundError:
            # Offline, a model opens from a cache that lacks only optional files.
            fetch(allow_patterns=_FILES, ignore_patterns="*/*")
        if shards := [x.relative_to(folder) for x in weight_files(folder) if not x.exists()]:
            fetch(allow_patterns=[glob.escape(shard.as_posix()) for shard in shards])
        if not weight_files(folder):  # `snapshot_download` hides a failed listing; this raises it.
            huggingface_hub.list_repo_files(repository, revision=commit)
        return folder


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    """Turns a failure to download `name` into an error that says why."""
    import huggingface_hub

    try:
        yield
    except huggingface_hub.errors.RemoteEntryNotFoundError as error:
        absent = Path(error.response.url.path).name
        raise InputError(f"{name} has no {absent}: tformer reads what transformers saves") from None
    except InputError:
        raise
    except Exception as error:  # The hub, the network and the cache each raise their own kinds.
        reason = str(error).strip().partition("\n")[0]
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            reason = "HF_HUB_OFFLINE is set"
        raise RunError(
            f"{name} is no folder here, is not in the Hugging Face cache, and cannot be downloaded "
            f"({reason}): check the name and the network, and for a gated model set HF_TOKEN"
        ) from error
