"""Which columns of a table or a record hold the text."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tformer.config.sections import DataConfig
from tformer.data.readers.fields import (
    WEIGHTS,
    is_switched_off,
    unknown_fields,
    unread_error,
)
from tformer.data.readers.files import warn_once
from tformer.errors import ConfigError, InputError

Example = tuple[str, ...]  # A text alone, or a source and its target; then any label.

IDS = "input_ids"  # A column of this name holds token ids.
CONVERSATIONS = ("messages", "conversations", "conversation")  # Such columns may hold chat.
HEAD_ROWS = 100  # The header, or the columns of records, must show within this many rows.
OF_INSTRUCTIONS = ("input", "context", "system")  # These belong to the prompt beside them.


class UnnamedColumnError(InputError):
    """No column was named, and the one to read holds no plain text: token ids, or messages."""

    def __init__(self, origin: object, holds: str, column: str) -> None:
        super().__init__(f"{origin} holds {holds}: pass --data.target={column}")
        self.column = column


@dataclasses.dataclass(frozen=True)
class Columns:
    """The `count` columns to read from a file.

    Each of `names` is a header's name or a number from 1. With no `names`, the file must make the
    choice obvious. If they are `labelled`, the last column holds the label.

    In data to learn from, other columns can turn a row's loss off, unless they are `ignored`. In a
    model's input they cannot, and `ignored` is None.
    """

    count: int
    names: tuple[str, ...]
    labelled: bool = False
    ignored: tuple[str, ...] | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, config: DataConfig, count: int, labelled: bool = False) -> "Columns":
        """The columns that `data.source`, `data.target` and, if `labelled`, `data.label` name.

        A single column of text may be named by either of the first two.
        """
        names = tuple(name for name in (config.source, config.target) if name)
        if len(names) > count:
            raise ConfigError(
                "a model without a decoder reads one text: clear data.source with --data.source="
            )
        if 0 < len(names) < count:
            raise ConfigError("translation needs both --data.source and --data.target")
        names = (*(names or ["text"]), config.label or "label") if labelled else names
        if any(name.isdecimal() and not int(name) for name in names):
            raise ConfigError("data.source and data.target count columns from 1, not from 0")
        if labelled and names[-1].casefold() in (name.casefold() for name in names[:-1]):
            raise ConfigError(f"the column {names[-1]} cannot be both the text and data.label")
        return cls(
            count + labelled, names, labelled, tuple(x.strip().casefold() for x in config.ignore)
        )

    @property
    def numbered(self) -> bool:
        """Whether no column is chosen by name, so that no header is needed."""
        return all(name.isdecimal() for name in self.names)

    @property
    def are_ids(self) -> bool:
        """Whether a chosen column is `input_ids`, which holds token ids and no text."""
        return IDS in (name.strip().casefold() for name in self.names)

    @property
    def conversation(self) -> str | None:
        """The name of the only column, if it is one of `CONVERSATIONS`."""
        names = {name.strip().casefold() for name in self.names} & {*CONVERSATIONS}
        return names.pop() if names and self.count == 1 else None

    def matches(self, header: Sequence[str], nested: bool) -> list[list[int]]:
        """For each of `names`, the indices in `header` that it may mean."""
        return [_matching_indices(name, header, nested) for name in self.names]

    def header_score(self, cells: Sequence[str]) -> tuple[int, bool]:
        """Ranks a row as the header: by the columns found in it, then by not being a lone title."""
        found = sum(map(bool, self.matches(cells, nested=False)))
        return found, sum(map(bool, map(str.strip, cells))) > 1

    def find(self, header: Sequence[str], origin: object, nested: bool = True) -> list[int]:
        """The index in `header` of each column. A missing or ambiguous one is refused."""
        if not self.names and len(header) == self.count and IDS not in header:
            return list(range(self.count))
        if not self.names:
            if self.count == 1 and len(text := _matching_indices("text", header, False)) == 1:
                return text
            if _matching_indices(IDS, header, False):
                raise UnnamedColumnError(origin, "token ids", IDS)
            raise self.unnamed(header, origin)
        matches = self.matches(header, nested)
        for name, indices in zip(self.names, matches, strict=True):
            has_parts = any(x.casefold().startswith(f"{name.casefold()}.") for x in header)
            if nested and has_parts and not indices:
                raise InputError(
                    f"in {origin}, {name!r} holds a list or an object, and no text: choose among "
                    f"{_listed(header)}. For chat, put all of a row's messages in one list, named "
                    "messages, and name no column"
                )
            if len(indices) != 1:
                fault = "several columns named" if indices else "no column"
                flag = " --data.label" if name == self.names[-1] else " --data.target"
                raise InputError(
                    f"{origin} has {fault} {name!r}: choose{flag * self.labelled} by name, or by "
                    f"number from 1, among {_listed(header)}"
                )
        return [indices[0] for indices in matches]

    def carries_loss(self, others: Mapping[str, Any], origin: object) -> bool:
        """Whether a row is learned, by the fields beside its text, which have folded keys."""
        if self.ignored is None:
            return True
        if "instruction" in map(str.casefold, self.names):
            for name in unknown_fields({x: others.get(x) for x in OF_INSTRUCTIONS}, self.ignored):
                raise InputError(
                    f"{origin} has {name!r} beside its instruction: read both with "
                    f"--data.source=instruction+{name}, or pass --data.ignore={name}"
                )
        if names := unknown_fields({x: others.get(x) for x in WEIGHTS}, self.ignored):
            raise unread_error(str(origin), names)
        # Beside a lone text, a label of false is its class.
        is_lone = self.count == 1 and not (self.conversation or self.are_ids)
        return not is_switched_off(others, [*self.ignored, *["label"] * is_lone])

    def unnamed(self, header: Sequence[str], origin: object) -> InputError:
        """The error that asks the user to name the columns, where the choice is not obvious."""
        flags = "--data.source and --data.target" if self.count == 2 else "--data.target"
        return InputError(
            f"say with {flags} where the text is in {origin}: by name, or by number from 1, among "
            f"{_listed(header)}"
        )


def warn_of_title(origin: object, header: str, above: Iterable[str]) -> None:
    """Warns that the text above a table's header, if there is any, is left out."""
    if "".join(above).strip():
        warn_once(f"{origin}: {header} is the header, so what is above it is left out")


def _matching_indices(name: str, header: Sequence[str], nested: bool) -> list[int]:
    """The indices of the cells of `header` that a column's name or number may mean.

    Case and outer spaces do not count. If `nested`, `en` also finds `translation.en`.
    """
    if name.isdecimal():
        return [int(name) - 1] if int(name) <= len(header) else []
    folded, wanted = [cell.strip().casefold() for cell in header], name.strip().casefold()
    whole = [index for index, cell in enumerate(folded) if cell == wanted]
    if whole or not nested:
        return whole
    return [index for index, cell in enumerate(folded) if cell.endswith(f".{wanted}")]


def _listed(header: Sequence[str]) -> str:
    shown = [repr(cell if len(cell) <= 40 else f"{cell[:40]}…") for cell in header[:30]]
    return ", ".join(shown + ["…"] * (len(header) > len(shown)))
