"""Where an experiment came from, which its values cannot say."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Repeated(NamedTuple):
    """The run that an experiment repeats: its folder, and the contents of its `config.json`."""

    folder: str
    record: dict[str, Any]


class Branch(NamedTuple):
    """The `parent` run from which a run has branched, and that parent's `values` by dotted name.

    `batches` describes the steps before the branch, as pairs of a number of steps and their
    `train.batch_tokens`.
    """

    parent: str
    batches: list[list[int]]
    values: Mapping[str, Any]

    @property
    def step(self) -> int:
        """The parent's step after which the branch begins."""
        return sum(count for count, _ in self.batches)


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """Where an experiment came from. Loading fills in the first six fields, a launch the rest."""

    # The fields that a flag or an override of the user's has set, each with its value before.
    overridden: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    file: Path | None = None
    # The text of that file and of the local ones that it reads, by their paths in `code/`.
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_built_in: bool = False
    recipe: str | None = None  # The built-in experiment that it is, or that it builds on.
    repeated: Repeated | None = None

    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    accepts_code_change: bool = False
    branch: Branch | None = None
    # The definitions of each part of the user's own code, as `definitions.py` gives them.
    definitions: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    # The command line, its working directory, and the user's git repository.
    launch: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def start(self) -> int:
        """The step after which the run begins, which is 0 unless it is a branch."""
        return self.branch.step if self.branch else 0
