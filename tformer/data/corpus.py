"""The sentence pairs of a split, read as a stream."""

import dataclasses
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tformer.config.experiment import DataConfig
from tformer.data.files import zip_lines
from tformer.data.locate import locate
from tformer.data.number_words import number_pairs
from tformer.errors import ConfigError, InputError

Pair = tuple[str, str]

_GENERATED = {f"numbers:{split}": split for split in ("train", "valid", "test")}
_MOST_HELD_OUT = 1000
_HELD_OUT_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class Corpus:
    """`pairs()` reads from the start each time. The fingerprint changes whenever they may have."""

    name: str
    fingerprint: str
    pairs: Callable[[], Iterable[Pair]]


def open_split(config: DataConfig, split: str) -> Corpus:
    """`train`, `valid` or `test`. With no `data.valid`, the first two divide `data.train`."""
    if config.valid or split == "test":
        return _open(config, split)
    return _held_out(_open(config, "train"), split)


def fingerprint(*parts: object) -> str:
    """A hash of JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _open(config: DataConfig, split: str) -> Corpus:
    name = getattr(config, split)
    for field in (split, "source", "target"):
        if not getattr(config, field):
            raise ConfigError(f"data.{field} is empty: set it with --data.{field}")
    if name in _GENERATED:
        return _generated(config, name)
    paths = [locate(config, split, language) for language in (config.source, config.target)]

    def pairs() -> Iterator[Pair]:
        has_text = False
        for number, pair in enumerate(zip_lines(paths[0], paths[1], config.encoding), 1):
            for path, line in zip(paths, pair, strict=True):
                if "\0" in line:
                    raise InputError(
                        f"{path}, line {number}: a NUL character; the file is binary, or needs "
                        "--data.encoding=utf-16-le"
                    )
            has_text = has_text or all(line.strip() for line in pair)
            yield pair
        if not has_text:
            raise InputError(f"{paths[0]} and {paths[1]} have no line with text on both sides")

    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return Corpus(name, fingerprint(hashes, config.encoding), pairs)


def _generated(config: DataConfig, name: str) -> Corpus:
    if {config.source, config.target} != {"en", "nl"}:
        raise ConfigError(f"{name} is English and Dutch: data.source and data.target are en and nl")
    pairs = number_pairs(_GENERATED[name])
    pairs = pairs if config.source == "en" else [(dutch, english) for english, dutch in pairs]
    return Corpus(name, fingerprint(pairs), lambda: pairs)


def _held_out(whole: Corpus, split: str) -> Corpus:
    """Validation gets the sources with the lowest hashes, so no source is on both sides."""

    def rank(pair: Pair) -> int:
        return zlib.crc32(pair[0].strip().encode())

    def complete() -> Iterator[Pair]:
        return (pair for pair in whole.pairs() if all(line.strip() for line in pair))

    def pairs() -> Iterator[Pair]:
        ranks = np.unique(np.fromiter(map(rank, complete()), np.uint32))
        if len(ranks) < 2:
            raise InputError(f"{whole.name} is too small to hold a part out: set --data.valid")
        bound = int(ranks[np.clip(int(len(ranks) * _HELD_OUT_SHARE), 1, _MOST_HELD_OUT)])
        if split == "valid":
            return (pair for pair in complete() if rank(pair) < bound)
        return (pair for pair in whole.pairs() if rank(pair) >= bound)

    return Corpus(whole.name, fingerprint(whole.fingerprint, split), pairs)
