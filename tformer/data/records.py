"""Examples from records with named fields, as JSON, Parquet and Hugging Face data sets have."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tformer.data.columns import CONVERSATIONS, HEAD_ROWS, IDS, Columns, Example, UnnamedColumnError
from tformer.data.conversations import Conversation, is_conversation, with_folded_keys
from tformer.data.files import MOST_CHARACTERS, seekable
from tformer.errors import InputError

MOST_NESTING = 100
_OTHER_LABELS = (
    f"its labels differ from its {IDS}, all of which would be learned: drop that column, or give "
    "prompts and completions as text"
)
# The items of a nested list or object that become columns. One with more is data, such as a vector.
_MOST_PARTS = 100


def examples_of(
    records: Iterable[tuple[int, Any]],
    columns: Columns,
    origin: object,
    chosen: list[str],
    unit: str = "row",
) -> Iterator[Example]:
    """The examples in numbered records. A field that is missing or null is empty text.

    Errors name a record by `origin`, `unit` and its number. `chosen` is filled with the fields'
    names, and shared between files, so that a later file may list them in another order.
    """

    def refusal(number: int, fault: str) -> InputError:
        return InputError(f"{origin}, {unit} {number}: {fault}")

    def fields(number: int, value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        """A value's leaves by dotted name, such as translation.en or turns.2.text."""
        if name == IDS and isinstance(value, list):
            yield name, value
            return
        if not isinstance(value, dict | list):
            yield name or "text", value
            return
        if depth == MOST_NESTING:
            raise refusal(number, f"values may nest at most {MOST_NESTING} deep")
        parts = value.items() if isinstance(value, dict) else enumerate(value, 1)
        for key, part in itertools.islice(parts, _MOST_PARTS if depth else None):
            yield from fields(number, part, f"{name}.{key}" if name else str(key), depth + 1)

    def text(number: int, name: str, value: Any) -> str:
        if isinstance(value, bytes):
            raise refusal(number, f"{name!r} holds bytes, not text")
        value = "" if value is None else str(value).lower() if type(value) is bool else str(value)
        if len(value) > MOST_CHARACTERS:
            raise refusal(number, f"a text may have at most {MOST_CHARACTERS:,} characters")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise refusal(number, f"{name!r} holds half of a surrogate pair") from None
        return value

    def flat(number: int, record: Any) -> dict[str, Any]:
        row = dict(fields(number, record, "", 0))
        if columns.are_ids and isinstance(row.get(IDS), list):
            row[IDS] = _unpadded(record, refusal(number, _OTHER_LABELS))
        return row

    first = list(itertools.islice(records := iter(records), HEAD_ROWS))
    records, chat = itertools.chain(first, records), _chat_column(first, columns)
    if chat and not columns.names:
        raise UnnamedColumnError(origin, "conversations", chat)
    if chat:
        for number, record in records:
            cell = Conversation.of_record(record, chat, f"{origin}, {unit} {number}")
            text(number, chat, cell)
            yield (cell,)
        return
    rows = ((number, flat(number, record)) for number, record in records)
    head = list(itertools.islice(rows, HEAD_ROWS))
    header = list(dict.fromkeys(name for _, row in head for name in row))
    if header and not (chosen and set(chosen) <= set(header)):
        chosen[:] = [header[index] for index in columns.find(header, origin)]
    for number, row in itertools.chain(head, rows) if header else ():
        yield tuple(text(number, name, row.get(name)) for name in chosen)


def _chat_column(records: list[tuple[int, Any]], columns: Columns) -> str | None:
    """The column in which these records hold chat messages, if any.

    It is the column that the user named, or else one of `CONVERSATIONS` in a record that has
    neither `text` nor token ids.
    """
    wanted = [columns.conversation] if columns.names else CONVERSATIONS * (columns.count == 1)
    for cells in (with_folded_keys(record) for _, record in records):
        if columns.names or not cells.keys() & {"text", IDS}:
            for name in (name for name in wanted if name and is_conversation(cells.get(name))):
                return name
    return None


def _unpadded(record: dict[str, Any], other_labels: InputError) -> str:
    """A record's token ids as one cell, without the padding that its `attention_mask` marks.

    It raises `other_labels` if the record has `labels` that differ from the ids. Values are
    compared as text, because JSON's numbers are read as text.
    """
    ids, mask, labels = (record.get(x) for x in (IDS, "attention_mask", "labels"))
    cells = [*map(str, ids or ())]
    mask = mask if isinstance(mask, list) and len(mask) == len(cells) else [1] * len(cells)
    shown = [str(x) not in ("0", "False") for x in mask]
    kept = [*itertools.compress(cells, shown)]
    if isinstance(labels, list) and [*map(str, itertools.compress(labels, shown))] != kept:
        raise other_labels
    return " ".join(kept)


def read_parquet(path: Path, columns: Columns, chosen: list[str]) -> Iterator[Example]:
    """The examples of a Parquet file, which is read a few rows at a time."""
    import pyarrow.parquet

    try:
        with seekable(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from examples_of(enumerate(rows, 1), columns, path, chosen)
    except InputError:
        raise
    except Exception as error:  # Arrow and each decompressor have classes of their own.
        raise InputError(f"cannot read {path} as Parquet: {error}") from None
