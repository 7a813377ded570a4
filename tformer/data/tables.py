"""Examples from TSV and CSV files. Every cell stays the string that it is."""

import csv
import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tformer.config.sections import DataConfig
from tformer.data.columns import HEAD_ROWS, Columns, Example
from tformer.data.files import MOST_CHARACTERS, read_lines
from tformer.errors import InputError

# `csv` ends a row at a lone CR. Strictly decoded text never holds this stand-in for one.
_CR = "\ud800"
_ESCAPED = re.compile(r'"(?:[^"]*+""){2,}+[^"]*+"')  # How CSV writes a cell with a quotation in it.
_warn_once = functools.cache(logging.getLogger(__name__).warning)  # A file is read several times.


def read_table(path: Path, kind: str, columns: Columns, config: DataConfig) -> Iterator[Example]:
    """`kind` is csv, tsv or text. Columns by name need a header; those by number mean none.

    Text read by name is what a spreadsheet saves, with quotes. Text read by number has none, nor
    has a TSV file, unless its header is quoted.
    """
    quoted = kind == "csv" or (kind == "text" and not columns.numbered)
    lines = read_lines(path, config.encoding, corpus=True)
    head = list(itertools.islice(lines, HEAD_ROWS))
    if not "".join(head).strip():
        head += itertools.islice(filter(str.strip, lines), 1)
        if not "".join(head).strip():
            return
    delimiters = config.delimiter or (",\t;" if kind == "csv" else "\t,;")
    stated = None if config.delimiter else re.fullmatch('"?sep=(.)"?', head[0])
    if stated:
        delimiters, head[0] = stated[1], ""
    if columns.numbered:
        start = 0
        delimiter = _even_delimiter(head, delimiters, path) if kind == "csv" else delimiters[0]
        header = _cells(next(filter(str.strip, head), ""), delimiter, quoted)
        if not columns.names and kind == "csv":  # Its first row may or may not be a header.
            raise columns.unnamed(_find_header(head, delimiters, columns)[2], path)
        columns = Columns(columns.count, columns.names or ("1", "2")[: columns.count])
    else:
        start, delimiter, header = _find_header(head, delimiters, columns)
        quoted |= header != _cells(head[start], delimiter, False)
    hint = f" (read with --data.delimiter={delimiter!r})" if len(header) == 1 else ""
    places, width = columns.find(header, f"{path}{hint}", nested=False), len(header)
    if "".join(head[:start]).strip():
        _warn_once(f"{path}: line {start + 1} is the header, so what is above it is left out")

    rest = itertools.chain(head[start:], lines)
    if quoted:
        rows = _quoted_rows(rest, delimiter, start + 1, path)
    else:
        rows = _plain_rows(rest, delimiter, start + 1, path, config.format != "auto")
    if not columns.numbered:
        next(rows)
    for line, cells in rows:
        # Without quotes and without a header, nothing says how many cells a row should have.
        if (quoted or not columns.numbered) and "".join(cells[width:]).strip():
            also = "" if quoted else " and pass --data.format=csv"
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, where the first row has {width}. Quote "
                f"a cell that holds {delimiter!r}{also}, or set --data.delimiter"
            )
        if "".join(cells).strip():
            yield tuple(cells[place] if place < len(cells) else "" for place in places)


def _even_delimiter(head: list[str], delimiters: str, path: Path) -> str:
    """With no header to go by, the one that gives all rows the same several cells."""
    widths = {
        each: {len(_cells(line, each, True)) for line in head if line.strip()}
        for each in delimiters
    }
    even = [each for each, found in widths.items() if len(found) == 1 and min(found) > 1]
    if len(even) > 1:
        raise InputError(f"{path} can be split at {even[0]!r} or {even[1]!r}: set --data.delimiter")
    return even[0] if even else delimiters[0]


def _find_header(head: list[str], delimiters: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The first row that holds the columns, so not a title; failing that, the likeliest."""
    candidates = [
        (index, delimiter, _cells(line, delimiter, True))
        for index, line in enumerate(head)
        for delimiter in delimiters
        if line.strip()
    ]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple:
        index, _, cells = candidate
        found = sum(map(bool, columns.matches(cells, nested=False)))
        return found, sum(map(bool, map(str.strip, cells))) > 1, -index, len(cells)

    return max(candidates, key=merit, default=(0, delimiters[0], []))


def _cells(line: str, delimiter: str, quoted: bool) -> list[str]:
    if not quoted:
        return line.split(delimiter)
    return next(_reader([line], delimiter, strict=False), [])


def _plain_rows(
    lines: Iterable[str], delimiter: str, first_line: int, path: Path, is_stated: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line. A cell that pandas may have quoted needs the format to be stated."""
    for number, line in enumerate(lines, first_line):
        cells = line.split(delimiter)
        if not is_stated and '""' in line and any(map(_ESCAPED.fullmatch, cells)):
            raise InputError(
                f"{path}, line {number}: a cell's quotes are doubled. If quotes enclose cells, as "
                "pandas and spreadsheets write them, pass --data.format=csv and choose the "
                "columns; if they are text, pass --data.format=tsv"
            )
        yield number, cells


def _quoted_rows(
    lines: Iterable[str], delimiter: str, first_line: int, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    reader, line = _reader((f"{line}\n" for line in lines), delimiter, strict=True), first_line
    try:
        for cells in reader:
            yield line, [cell.replace(_CR, "\r") for cell in cells]
            line = first_line + reader.line_num  # type: ignore[attr-defined]
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quoted cell does not close properly ({error}). If quotes are "
            "ordinary text in this file, pass --data.format=tsv"
        ) from None


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    protected = (line.replace("\r", _CR) for line in lines)
    return csv.reader(protected, delimiter=delimiter, strict=strict)
