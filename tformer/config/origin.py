"""Where an experiment came from, which its values cannot say."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Repeated(NamedTuple):
    """The run that an experiment was read from, and its `config.json`."""

    folder: str
    record: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """Loading fills in the first five fields, and a launch the rest."""

    # The fields that a flag or an override of the user's has set, each with its value before.
    overridden: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    file: Path | None = None
    # The text of that file and of the local ones that it reads, by their paths in `code/`.
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_built_in: bool = False
    repeated: Repeated | None = None

    # Whether its run began in format 1, whose rules it then keeps. `format_1.py` lists them.
    format_1: bool = False
    accepts_code_change: bool = False
    # By part of the user's own code, as `definitions.py` gives them.
    definitions: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    # The command, the folder that it was typed in, and the user's repository.
    launch: Mapping[str, Any] = dataclasses.field(default_factory=dict)
