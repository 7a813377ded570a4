"""Examples from a JSON array or from JSON Lines, whatever the file's name, read as a stream."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tformer.data.columns import Columns, Example
from tformer.data.files import MOST_CHARACTERS, read_text
from tformer.data.records import MOST_NESTING, examples_of
from tformer.errors import InputError

# Numbers stay as they were written. NaN is how some tools write a missing cell.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_BETWEEN = re.compile(r"[ \t\r\n,]*")
_ARRAY_OF_ROWS = re.compile(r"\[\s*[\[{\]]")


def read_json(path: Path, columns: Columns, encoding: str, chosen: list[str]) -> Iterator[Example]:
    """A row is an object, a list of cells or a string."""
    # ["a", "b"] is two texts if one unnamed column is wanted, and otherwise the cells of a row.
    opening = re.compile(r"\[") if columns == Columns(1, ()) else _ARRAY_OF_ROWS
    return examples_of(_unwrapped(_rows(path, encoding, opening)), columns, path, chosen, "line")


def _unwrapped(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """A file that is one object around one list of objects, as in {"data": […]}, holds those."""
    head = list(itertools.islice(rows, 2))
    if len(head) == 1 and isinstance(only := head[0][1], dict):
        lists = [each for each in only.values() if isinstance(each, list) and len(each) > 1]
        if len(lists) == 1 and isinstance(lists[0][0], dict):
            return ((head[0][0], row) for row in lists[0])
    return itertools.chain(head, rows)


def _rows(path: Path, encoding: str, opening: re.Pattern) -> Iterator[tuple[int, Any]]:
    """Each value, or each element of an outer array, with the line on which it starts."""
    blocks = read_text(path, encoding, corpus=True)
    text, place, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        nonlocal text, place
        more = "".join(itertools.islice(blocks, 2 + (len(text) - place >> 16)))  # Doubles it.
        text, place = text[place:] + more, 0
        return bool(more)

    def advance(end: int) -> None:
        nonlocal place, line
        place, line = end, line + text.count("\n", place, end)

    while True:
        advance(_BETWEEN.match(text, place).end())  # type: ignore[union-attr]
        if len(text) - place < 1024 and read_more():
            continue
        if place == len(text):
            break
        if text[place] == "]" if in_array else opening.match(text, place):
            place, in_array = place + 1, not in_array
            continue
        try:
            row, end = _DECODER.raw_decode(text, place)
        except RecursionError:
            fault = f"values may nest at most {MOST_NESTING} deep"
            raise InputError(f"{path}, line {line}: {fault}") from None
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if cut_off and len(text) - place > MOST_CHARACTERS:
                fault = f"a row may have at most {MOST_CHARACTERS:,} characters"
                raise InputError(f"{path}, line {line}: {fault}") from None
            wrong_line = line + text.count("\n", place, error.pos)
            if cut_off and read_more():
                continue
            start = f", in the row from line {line}" if wrong_line > line else ""
            raise InputError(f"{path}, line {wrong_line}{start}: not JSON ({error.msg})") from None
        yield line, row
        advance(end)
    if in_array:
        raise InputError(f"{path}, line {line}: the JSON array never closes; is the file cut off?")
