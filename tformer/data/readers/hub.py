"""Examples from a Hugging Face data set: streamed from one commit on the hub, or in a folder."""

import contextlib
import csv
import dataclasses
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tformer.config.sections import DataConfig
from tformer.data.cache import cache_folder, caching, file_fingerprint, fingerprint
from tformer.data.readers.columns import Columns, Example
from tformer.data.readers.locate import files, local, named_sets, names_in
from tformer.data.readers.quoting import role_of_quotes
from tformer.data.readers.records import examples_of
from tformer.data.writing import write_atomically
from tformer.errors import ConfigError, InputError, TformerError

_COMMIT = re.compile("[0-9a-f]{40}")
_MOST_COLUMNS = 16_384  # As in a spreadsheet.


@dataclasses.dataclass(frozen=True)
class HubSplit:
    """A split of a Hugging Face data set, named as hf:NAME[@REVISION]:CONFIG:SPLIT.

    `folder` is where NAME is, if that is on this machine. One that `is_plain` is read as
    `load_dataset` reads it, at no fixed commit.
    """

    name: str
    revision: str | None
    config: str
    split: str
    folder: Path | None
    is_plain: bool

    @classmethod
    def parse(cls, text: str, data: DataConfig) -> "HubSplit":
        """The split that `text` names. CONFIG is empty for a data set that has only one."""
        parts = re.fullmatch(r"hf:([^@:]+)(?:@([^:]+))?:([^:]*):([^:]+)", text)
        if not parts:
            raise ConfigError(
                f"{text!r} must read hf:NAME[@REVISION]:CONFIG:SPLIT, as in "
                "hf:wmt/wmt14:de-en:train or, with no config, hf:bentrevett/multi30k::train"
            )
        is_plain = data.reader_version == 1
        # `datasets` itself prefers a folder of that name in the working directory to the hub.
        candidates = [local(data, parts[1]), *([] if is_plain else [Path(parts[1]).absolute()])]
        folder = next(filter(Path.is_dir, candidates), None)
        return cls(parts[1], parts[2], parts[3], parts[4], folder, is_plain)

    @property
    def reference(self) -> str:
        """NAME[@REVISION], as `data.commits` lists it."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def at_commit(self, data: DataConfig) -> "HubSplit":
        """This split at its commit in `data.commits`, or else at the hub's present one."""
        if self.folder or self.is_plain:
            return self
        known = dict(entry.rsplit("=", 1) for entry in data.commits)
        return dataclasses.replace(self, revision=known.get(self.reference) or self._commit())

    def identity(self) -> list:
        """What the rows depend on, for a fingerprint: the commit or the files, config and split.

        In a folder the files' names count too, because they decide which split a file is in.
        """
        origin: Any = f"{self.name}@{self.revision}"
        if self.folder:
            paths = files(DataConfig(), "train", str(self.folder), ())
            origin = [
                file_fingerprint(path)
                if self.is_plain
                else (path.relative_to(self.folder).as_posix(), file_fingerprint(path))
                for path in paths
                if self.is_plain or not path.match("cache-*.arrow")
            ]
        return [origin, self.config, self.split]

    def examples(self, columns: Columns) -> Iterator[Example]:
        """Streams the split's examples, and downloads no more than is read."""
        return examples_of(enumerate(self._rows(), 1), columns, self.name, [])

    def _rows(self) -> Iterator[Any]:
        try:
            yield from self._saved_to_disk() or self._streamed()
        except Exception as error:  # The hub, the network and each format have their own classes.
            raise InputError(f"cannot read the data set {self.name}: {error}") from error

    def _streamed(self) -> Iterator[Any]:
        import datasets

        name = str(self.folder or self.name)
        builder = datasets.load_dataset_builder(name, self.config or None, revision=self.revision)
        if builder.name == "csv":  # pandas would read 007 as a number, and NA as a missing cell.
            builder.config.converters = dict.fromkeys(range(_MOST_COLUMNS), str)
            builder.config.na_filter = False
            builder.config.features = builder.info.features = None
            if builder.config.sep == "\t" and self.split in builder.config.data_files:
                _keep_quotes_that_are_text(builder.config, self.split)
        return iter(builder.as_streaming_dataset(self.split))

    def _saved_to_disk(self) -> Iterable[Any] | None:
        """The split's rows if `save_to_disk` wrote the folder, and otherwise None.

        `load_dataset` would take the files that `.map()` leaves there for further rows.
        """
        import datasets

        if not self.folder or self.is_plain:
            return None
        root = self.folder / self.config if (self.folder / self.config).is_dir() else self.folder
        saved = {
            "train" if state.parent == root else state.parent.name: state.parent
            for state in (*root.glob("state.json"), *root.glob("*/state.json"))
            if any(state.parent.glob("*.arrow"))
        }
        if saved and self.split not in saved:
            raise TformerError(f"it has no split {self.split!r}, only {', '.join(sorted(saved))}")
        return iter(datasets.load_from_disk(str(saved[self.split]))) if saved else None

    def _commit(self) -> str:
        """The commit that the revision means.

        If the hub cannot be reached, it is the last one seen, whose tokens are cached.
        """
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        import huggingface_hub

        last = cache_folder("commits") / fingerprint(self.reference)
        try:
            commit = huggingface_hub.dataset_info(self.name, revision=self.revision, timeout=30).sha
        except Exception as error:  # The hub and the network have error classes of their own.
            status = getattr(getattr(error, "response", None), "status_code", 500)
            seen = last.read_text(errors="replace") if last.exists() else ""
            if status < 429 or not _COMMIT.fullmatch(seen):
                reason = " ".join(str(error).split())
                raise InputError(f"cannot read the data set {self.name}: {reason}") from error
            return seen
        with caching(), write_atomically(last) as file:
            file.write(str(commit))
        return str(commit)


def _keep_quotes_that_are_text(config: Any, split: str) -> None:
    """Turns quoting off for a split's TSV files, if their quotes are ordinary text.

    pandas takes every opening quote for CSV's. Only a whole file can tell, so they are downloaded.
    """
    import datasets

    paths = config.data_files[split] = datasets.DownloadManager().download(config.data_files[split])
    with contextlib.suppress(InputError):  # `datasets` also opens archives.
        if all(role_of_quotes(Path(x), "utf-8", "\t", 0, 2) == "text" for x in paths):
            config.quoting = csv.QUOTE_NONE


def commits_of(data: DataConfig) -> tuple[str, ...]:
    """The value for `data.commits`: the commit of each hub data set that a split names."""
    texts = (text for x in data.mixed for text in (x.train, x.valid, x.test) if "hf:" in text)
    sets = (each for text in texts for each in named_sets(data, text).values())
    names = (name for each in sets for name in names_in(data, each) if name.startswith("hf:"))
    splits = {each.reference: each for each in (HubSplit.parse(name, data) for name in names)}
    return tuple(
        f"{reference}={split.at_commit(data).revision}"
        for reference, split in splits.items()
        if not (split.folder or split.is_plain)
    )
