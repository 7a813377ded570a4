"""Examples streamed from a Hugging Face data set, on the hub or in a local folder."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tformer.config.sections import DataConfig
from tformer.data.cache import file_fingerprint
from tformer.data.columns import Columns, Example
from tformer.data.locate import files, local
from tformer.data.records import examples_of
from tformer.errors import ConfigError, InputError


@dataclasses.dataclass(frozen=True)
class HubSplit:
    """hf:NAME[@REVISION]:CONFIG:SPLIT. `folder` is where NAME is, if that is under `data.dir`."""

    name: str
    revision: str | None
    config: str
    split: str
    folder: Path | None

    @classmethod
    def parse(cls, text: str, data: DataConfig) -> "HubSplit":
        """CONFIG is empty for a data set that has only one."""
        parts = re.fullmatch(r"hf:([^@:]+)(?:@([^:]+))?:([^:]*):([^:]+)", text)
        if not parts:
            raise ConfigError(
                f"{text!r} must read hf:NAME[@REVISION]:CONFIG:SPLIT, as in "
                "hf:wmt/wmt14:de-en:train or, with no config, hf:bentrevett/multi30k::train"
            )
        folder = local(data, parts[1])
        return cls(parts[1], parts[2], parts[3], parts[4], folder if folder.is_dir() else None)

    def identity(self) -> list:
        """What the rows depend on. The hub is not asked, so only a revision pins them there."""
        paths = files(DataConfig(train=str(self.folder)), "train", ()) if self.folder else []
        origin = [file_fingerprint(path) for path in paths] or f"{self.name}@{self.revision}"
        return [origin, self.config, self.split]

    def examples(self, columns: Columns) -> Iterator[Example]:
        """Downloads no more than is read."""
        return examples_of(enumerate(self._rows(), 1), columns, self.name, [])

    def _rows(self) -> Iterator[Any]:
        import datasets

        try:
            yield from datasets.load_dataset(
                str(self.folder or self.name),
                self.config or None,
                split=self.split,
                revision=self.revision,
                streaming=True,
            )
        except Exception as error:  # The hub, the network and each format have their own.
            raise InputError(f"cannot read the data set {self.name}: {error}") from error
