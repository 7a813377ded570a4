"""Examples from a JSON array or from JSON Lines, whatever the file's name, read as a stream."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tformer.data.readers.columns import Columns, Example
from tformer.data.readers.conversations import chat_column
from tformer.data.readers.files import MOST_CHARACTERS, read_text
from tformer.data.readers.records import MOST_NESTING, examples_of
from tformer.errors import InputError

# Numbers stay as they were written. NaN is how some tools write a missing cell.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_BETWEEN = re.compile(r"[ \t\r\n,]*")
_ARRAY_OF_ROWS = re.compile(r"\[\s*[\[{\]]")
_MOST_IN_ONE_OBJECT = 500_000_000  # Characters of a file that is one object, which is read whole.


def read_json(path: Path, columns: Columns, encoding: str, chosen: list[str]) -> Iterator[Example]:
    """The examples of a JSON file, whose rows are objects, lists of cells or strings."""
    # ["a", "b"] is two texts if one unnamed column is wanted, and otherwise the cells of a row.
    opening = re.compile(r"\[") if columns == Columns(1, ()) else _ARRAY_OF_ROWS
    rows = _rows(path, encoding, opening)
    head = list(itertools.islice(rows, 2))
    if len(head) == 1 and (inner := _rows_inside(head[0][1], columns, path)) is not None:
        return examples_of(enumerate(inner, 1), columns, path, chosen)
    return examples_of(itertools.chain(head, rows), columns, path, chosen, "line")


def _rows_inside(whole: Any, columns: Columns, path: Path) -> Iterable[Any] | None:
    """The rows in a file's only value, or None if that is a row itself.

    They may lie in a list, as in {"data": […]}, or in the forms of pandas' `to_json`.
    """

    def are_named(keys: Iterable[str]) -> bool:
        return not columns.numbered and all(columns.matches([*keys], nested=False))

    match whole:
        case {"columns": [*names], "data": [list(), *_] as rows}:
            return (dict(zip(names, row, strict=False)) for row in rows)
        case {"input_ids": [str(first_id), *_]} if first_id.isdecimal():
            return None
        case dict() if chat_column(whole, columns):
            return None
        case dict():
            parts = {key: x for key, x in whole.items() if isinstance(x, dict | list) and x}
        case _:
            return None
    lists = [x for x in parts.values() if isinstance(x, list) and len(x) > 1]
    if len(tables := [x for x in lists if isinstance(x[0], dict | list)]) == 1:
        return tables[0]
    if not parts:  # pandas writes a Series as an object of texts, keyed by row number.
        return whole.values() if columns.count == 1 and all(map(str.isdecimal, whole)) else None
    if len(parts) < len(whole) and (columns.numbered or are_named(whole.keys() - parts.keys())):
        return None
    if len(lists) == len(parts):
        if len(lengths := sorted({*map(len, lists)})) > 1:
            raise InputError(f"{path} has columns of {lengths[0]} and of {lengths[-1]} cells")
        return (dict(zip(parts, row, strict=True)) for row in zip(*lists, strict=True))
    first, *others = inner = list(parts.values())
    if not all(isinstance(x, dict) for x in inner):
        return None
    if not others and not are_named(parts):
        return _rows_inside(first, columns, path)
    # Where no name decides, a table is taken to have more rows than columns.
    is_table = all(map(str.isdecimal, first)) or all(map(str.isdecimal, parts))
    is_table |= columns.numbered and len(first) > 1
    if are_named(parts) or (is_table and not are_named(first) and len(parts) <= len(first)):
        index = dict.fromkeys(itertools.chain(*inner))
        return ({name: parts[name].get(key) for name in parts} for key in index)  # type: ignore[union-attr]
    return inner if is_table or are_named(first) else None


def _rows(path: Path, encoding: str, opening: re.Pattern) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each element of an outer array, with the line on which it starts.

    `opening` matches the start of an outer array.
    """
    blocks = read_text(path, encoding, corpus=True)
    text, cursor, line, in_array, is_first = "", 0, 1, False, True

    def read_more() -> bool:
        nonlocal text, cursor
        # Blocks have about 2**16 characters, so this doubles the text that is still to parse.
        more = "".join(itertools.islice(blocks, 2 + (len(text) - cursor >> 16)))
        text, cursor = text[cursor:] + more, 0
        return bool(more)

    def advance(end: int) -> None:
        nonlocal cursor, line
        cursor, line = end, line + text.count("\n", cursor, end)

    while True:
        advance(_BETWEEN.match(text, cursor).end())  # type: ignore[union-attr]
        if len(text) - cursor < 1024 and read_more():
            continue
        if cursor == len(text):
            break
        if text[cursor] == "]" if in_array else opening.match(text, cursor):
            cursor, in_array = cursor + 1, not in_array
            continue
        try:
            row, end = _DECODER.raw_decode(text, cursor)
        except RecursionError:
            fault = f"values may nest at most {MOST_NESTING} deep"
            raise InputError(f"{path}, line {line}: {fault}") from None
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            may_hold_all = is_first and not in_array and len(text) - error.pos <= MOST_CHARACTERS
            most = _MOST_IN_ONE_OBJECT if may_hold_all else MOST_CHARACTERS
            if cut_off and len(text) - cursor > most:
                fault = f"a value may have at most {most:,} characters"
                fault += ": save its rows as JSON Lines" * may_hold_all
                raise InputError(f"{path}, line {line}: {fault}") from None
            wrong_line = line + text.count("\n", cursor, error.pos)
            if cut_off and read_more():
                continue
            start = f", in the row from line {line}" if wrong_line > line else ""
            raise InputError(f"{path}, line {wrong_line}{start}: not JSON ({error.msg})") from None
        yield line, row
        advance(end)
        is_first = False
    if in_array:
        raise InputError(f"{path}, line {line}: the JSON array never closes; is the file cut off?")
