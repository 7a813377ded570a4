"""Examples from the records of JSON, Parquet or a Hugging Face data set, or a table's rows."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tformer.data.readers.columns import (
    HEAD_ROWS,
    IDS,
    OF_INSTRUCTIONS,
    Columns,
    Example,
    UnnamedColumnError,
)
from tformer.data.readers.conversations import Conversation, chat_column
from tformer.data.readers.fields import (
    SWITCHES,
    switch,
    unknown_fields,
    unread_error,
    with_folded_keys,
)
from tformer.data.readers.files import MOST_CHARACTERS, seekable
from tformer.errors import InputError

MOST_NESTING = 100
# Beside token ids, each of these has a 0 for an id that carries no loss.
_LOSS_MASKS = (
    *(f"{x}_mask{s}" for x in ("loss", "label", "assistant", "completion") for s in ("", "s")),
    *("weights", "loss_weights"),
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
            try:
                row[IDS] = _as_cell(with_folded_keys(record), columns.ignored or ())
            except InputError as error:
                raise refusal(number, str(error)) from None
        return row

    first = list(itertools.islice(records := iter(records), HEAD_ROWS))
    records = itertools.chain(first, records)
    chat = next(filter(None, (chat_column(record, columns) for _, record in first)), None)
    if chat and not columns.names:
        raise UnnamedColumnError(origin, "conversations", chat)
    if not columns.names and any(_masks_ids(record, columns.ignored) for _, record in first):
        raise UnnamedColumnError(origin, "token ids with a mask", IDS)
    if chat:
        for number, record in records:
            location = f"{origin}, {unit} {number}"
            cell = Conversation.of_record(record, chat, location, columns.ignored or ())
            text(number, chat, cell)
            yield (cell,)
        return
    rows = ((number, flat(number, record)) for number, record in records)
    head = list(itertools.islice(rows, HEAD_ROWS))
    header = list(dict.fromkeys(name for _, row in head for name in row))
    if header and not (chosen and set(chosen) <= set(header)):
        chosen[:] = [header[index] for index in columns.find(header, origin)]
    for number, row in itertools.chain(head, rows) if header else ():
        others = with_folded_keys({name: row[name] for name in row if name not in chosen})
        row = row if not others or columns.carries_loss(others, origin) else {}
        yield tuple(text(number, name, row.get(name)) for name in chosen)


def examples_in(
    rows: Iterable[list[str]], header: Sequence[str], columns: Columns, origin: object
) -> Iterator[Example]:
    """The `columns` of each row of a table that is not blank.

    A missing cell is empty text, and so is each cell of a row that carries no loss.
    """
    indices = columns.find(header, origin, nested=False)
    rows = (row + [""] * (len(header) - len(row)) for row in rows if "".join(row).strip())
    names = {} if columns.numbered else {x.strip().casefold(): at for at, x in enumerate(header)}
    if columns.conversation:  # Any cell beside a conversation may matter, as a system prompt does.
        records = ({name: row[at] for name, at in names.items() if name} for row in rows)
        yield from examples_of(enumerate(records, 1), columns, origin, [])
        return
    others = [x for x in SWITCHES + OF_INSTRUCTIONS if x in names and names[x] not in indices]
    for row in rows:
        is_learned = not others or columns.carries_loss({x: row[names[x]] for x in others}, origin)
        yield tuple(row[index] if is_learned else "" for index in indices)


def _masks_ids(record: Any, ignored: Collection[str] | None) -> bool:
    """Whether a record to learn from has token ids and a mask, which its text would not show."""
    if ignored is None or "*" in ignored:
        return False
    lists = {x: y for x, y in with_folded_keys(record).items() if isinstance(y, list)}
    lists = {x: lists[x] for x in lists if x not in ignored}
    has_mask = lists.keys() & {*_LOSS_MASKS} or "-100" in map(str, lists.get("labels", ()))
    return IDS in lists and bool(has_mask)


def _as_cell(record: dict[str, Any], ignored: Collection[str]) -> str:
    """A record's token ids as text, with a ~ before each that a mask or `labels` gives no loss.

    What `attention_mask` hides is left out. JSON's numbers are read as text, and compared so.
    """
    ids = [*map(str, record.pop(IDS))]
    lists = {x: y for x, y in record.items() if isinstance(y, list) and x not in ignored}

    def mask(name: str, values: list) -> list[bool | None]:
        found = [switch("weight", value) for value in values]
        if len(found) != len(ids) or None in found:
            raise InputError(f"its {name} must have a 0 or a 1 for each of its {IDS}")
        return found

    shown = mask("attention_mask", lists.get("attention_mask", [1] * len(ids)))
    masks = [mask(name, lists[name]) for name in _LOSS_MASKS if name in lists]
    labels = [*map(str, lists.get("labels", ids))]
    rows = [*itertools.compress(zip(ids, labels, *masks, strict=False), shown)]
    if len(labels) != len(ids) or any(label not in (x, "-100") for x, label, *_ in rows):
        raise InputError(f"its labels differ from its {IDS}: each must be the same id, or -100")
    read = {"attention_mask", "labels", *_LOSS_MASKS} & lists.keys()
    if names := unknown_fields(record, [*ignored, *read]):
        raise unread_error("it", names)
    return " ".join(x if x == label and all(rest) else f"~{x}" for x, label, *rest in rows)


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
