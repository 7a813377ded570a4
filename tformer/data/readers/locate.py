"""Finds the files that a split's name means, downloading them if `data.dir` is a URL."""

import glob
import os
import re
from pathlib import Path

from tformer.config.sections import SET_NAME, DataConfig
from tformer.data.cache import cache_folder
from tformer.data.readers.files import COMPRESSIONS
from tformer.errors import ConfigError, InputError

_SUFFIXES = ("", *COMPRESSIONS)
_MOST_PIECES = 16  # Of a file's name, between its commas.
# What file managers and office programs leave in a folder, and pictures, sound, video and fonts.
_NO_TEXT = re.compile(
    r"(eh)?thumbs\.db|desktop\.ini|icon\r|~\$.*|.*:zone\.identifier"
    r"|.*\.(jpe?g|png|gif|bmp|tiff?|webp|heic|ico|svg|lnk|db|sqlite|opf|mp[34]|m4[ab]"
    r"|wav|flac|ogg|mov|[ot]tf|pyc)",
    re.IGNORECASE,
)


def absolute(path: str) -> str:
    """A path made absolute, so that a run finds it from any working directory. A URL is kept."""
    return path if _is_url(path) else os.path.abspath(os.path.expanduser(path))


def names_in(config: DataConfig, name: str) -> list[str]:
    """Splits a list of names at its commas, but not at those inside an existing file's name."""
    if "," not in name:
        return [name] if name else []
    pieces, names = name.split(","), []
    while pieces:
        joined = (
            ",".join(pieces[:count]) for count in range(min(len(pieces), _MOST_PIECES), 1, -1)
        )
        names.append(next((each for each in joined if exists(config, each)), pieces[0]))
        del pieces[: names[-1].count(",") + 1]
    return [each if exists(config, each) else each.strip() for each in names if each.strip()]


def named_sets(config: DataConfig, text: str) -> dict[str, str]:
    """The sets of `news=a.tsv,wiki=b.tsv,c.tsv` by name. Any other text is one set, named ""."""
    if "=" not in text:
        return {"": text}
    sets, label = dict[str, list[str]](), ""
    for name in names_in(config, text):
        if (parts := re.fullmatch(rf"({SET_NAME})\s*=\s*(.+)", name)) and not exists(config, name):
            label, name = parts[1], parts[2]
            if label in sets:
                raise ConfigError(f"two sets in {text} are named {label}: rename one")
        sets.setdefault(label, []).append(name)
    if "" in sets and len(sets) > 1:
        raise ConfigError(f"in {text}, {sets[''][0]} needs a name too: write NAME=FILE,NAME=FILE")
    return {"": text} if "" in sets else {label: ",".join(x) for label, x in sets.items()}


def holds_text(path: Path) -> bool:
    """Whether a file that a folder or a glob brings along may, by its name, be part of a corpus."""
    return not _NO_TEXT.fullmatch(path.name)


def aligned_files(config: DataConfig, name: str, languages: tuple[str, ...]) -> list[Path]:
    """The line-aligned files `name.language`, or an empty list if `name` is no such prefix."""
    found = {language: _file(config, f"{name}.{language}") for language in languages}
    paths = [path for path in found.values() if path]
    if paths and (missing := [language for language, path in found.items() if not path]):
        raise InputError(f"there is {paths[0]}, but no {name}.{missing[0]}, compressed or not")
    return paths


def files(config: DataConfig, split: str, name: str, languages: tuple[str, ...]) -> list[Path]:
    """The files that `name` means: one file, all in and under a folder, or a glob's matches.

    Hidden files are passed over. The train split leaves out the files of the other splits.
    """
    if path := _file(config, name):
        return [path]
    if _is_url(config.dir) and not os.path.isabs(name):
        wanted = " or ".join([name, *(f"{name}.{language}" for language in languages[:1])])
        raise InputError(
            f"data.dir is the URL {config.dir}, and data.checksums does not list {wanted}: "
            "add NAME=SHA256 to it, or give a local folder as --data.dir"
        )
    path = local(config, name)
    if found := _matches(config, name):
        others = (config.valid, config.test) if split == "train" else ()
        names = [each for other in others for each in names_in(config, other)]
        held_out = {each.resolve() for other in names for each in _matches(config, other)}
        return [each for each in found if each.resolve() not in held_out] or found
    if os.path.isdir(path):
        raise InputError(f"the folder {path} holds no file")
    tried = " or ".join([str(path), *(f"{path}.{language}" for language in languages[:1])])
    raise InputError(
        f"there is no file {tried}, compressed or not: --data.{split} is a file, a folder or a "
        "glob, from --data.dir on, or the prefix of files whose extensions are --data.source and "
        "--data.target. Commas part several names"
    )


def exists(config: DataConfig, name: str) -> bool:
    """Whether `name` means any file."""
    prefixed = (f"{name}.{language}" for language in (config.source, config.target) if language)
    return any(_file(config, each) for each in (name, *prefixed)) or bool(_matches(config, name))


def _matches(config: DataConfig, name: str) -> list[Path]:
    if not _is_url(config.dir) and (file := _file(config, name)):
        return [file]
    path = local(config, name)
    root, pattern = (
        (path, "**") if os.path.isdir(path) else (local(config, ""), os.path.expanduser(name))
    )
    matches = sorted(root / each for each in glob.glob(pattern, root_dir=root, recursive=True))
    return [each for each in matches if each.is_file()]


def local(config: DataConfig, name: str) -> Path:
    """Where `name` would be on this machine."""
    return Path(os.path.expanduser(config.dir), os.path.expanduser(name))


def _file(config: DataConfig, name: str) -> Path | None:
    """The file `name` or a compressed version of it, downloaded if `data.dir` is a URL."""
    names = [name + suffix for suffix in _SUFFIXES]
    if _is_url(config.dir) and not os.path.isabs(name):
        checksums = dict(entry.rsplit("=", 1) for entry in config.checksums)
        listed = [each for each in names if each in checksums]
        return _download(config.dir, listed[0], checksums[listed[0]]) if listed else None
    # Unlike `Path.is_file`, this takes a name that is too long for no file's.
    return next(filter(os.path.isfile, (local(config, each) for each in names)), None)


def _is_url(folder: str) -> bool:
    return folder.startswith(("http://", "https://"))


def _download(folder: str, name: str, checksum: str) -> Path:
    import pooch

    url = f"{folder.rstrip('/')}/{name}"
    try:
        path = pooch.retrieve(url, f"sha256:{checksum}", path=cache_folder("downloads"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download {url}; to use a local copy, pass --data.dir=FOLDER ({error})"
        ) from None
    return Path(path)
