"""Finds one language's file under `data.dir`, downloading it if that is a URL."""

import dataclasses
import os
from pathlib import Path

from tformer.config.experiment import DataConfig
from tformer.data.files import COMPRESSIONS, cache_folder
from tformer.errors import InputError

_SUFFIXES = ("", *COMPRESSIONS)


def with_absolute_dir(config: DataConfig) -> DataConfig:
    """The same data, named so that a run finds it from any working directory."""
    if _is_url(config.dir):
        return config
    return dataclasses.replace(config, dir=os.path.abspath(os.path.expanduser(config.dir)))


def locate(config: DataConfig, split: str, language: str) -> Path:
    """The local file `PREFIX.language`, under that name or a compressed one."""
    name = f"{getattr(config, split)}.{language}"
    if _is_url(config.dir) and not os.path.isabs(name):
        return _download(config, name)
    path = Path(os.path.expanduser(config.dir), os.path.expanduser(name))
    for suffix in _SUFFIXES:
        if (found := Path(f"{path}{suffix}")).is_file():
            return found
    raise InputError(
        f"there is no file {path}, compressed or not: --data.{split} is the prefix that two files "
        "share, from --data.dir on, and --data.source and --data.target are their extensions"
    )


def _is_url(folder: str) -> bool:
    return folder.startswith(("http://", "https://"))


def _download(config: DataConfig, name: str) -> Path:
    import pooch

    checksums = dict(entry.rsplit("=", 1) for entry in config.checksums)
    listed = [name + suffix for suffix in _SUFFIXES if name + suffix in checksums]
    if not listed:
        raise InputError(
            f"data.dir is the URL {config.dir}, and data.checksums does not list {name}: "
            "add NAME=SHA256 to it, or give a local folder as --data.dir"
        )
    url = f"{config.dir.rstrip('/')}/{listed[0]}"
    try:
        path = pooch.retrieve(url, f"sha256:{checksums[listed[0]]}", path=cache_folder("downloads"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download {url}; to use a local copy, pass --data.dir=FOLDER ({error})"
        ) from None
    return Path(path)
