"""Examples from TSV and CSV files. Every cell stays the string that it is."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from tformer.config.sections import DataConfig
from tformer.data.readers.columns import HEAD_ROWS, Columns, Example, warn_of_title
from tformer.data.readers.files import read_lines
from tformer.data.readers.quoting import Row, plain_rows, quoted_rows, role_of_quotes, split_line
from tformer.data.readers.records import examples_in
from tformer.errors import InputError


def read_table(path: Path, kind: str, columns: Columns, config: DataConfig) -> Iterator[Example]:
    """The examples of a table whose `kind` is csv, tsv or text.

    Columns that are chosen by name need a header; by number, the table is taken to have none.
    """
    is_strict = config.reader_version > 1
    lines = read_lines(path, config.encoding, corpus=True)
    head = list(itertools.islice(lines, HEAD_ROWS))
    if not "".join(head).strip():
        head += itertools.islice(filter(str.strip, lines), 1)
        if not "".join(head).strip():
            return
    if head[0].startswith("<?xml") and is_strict:
        raise InputError(f"{path} is XML, not a table. Of XML, only TMX is read: --data.format=tmx")
    start, delimiter = _layout(head, kind, columns, config, path)
    header = [] if columns.numbered else split_line(head[start], delimiter, True)
    below = start + bool(header)

    # A text file with a header, or any file whose header has quotes, is taken for a spreadsheet's
    # export, in which quotes enclose cells.
    quoted = kind == "csv" or bool(header and kind == "text")
    quoted |= bool(header) and header != head[start].split(delimiter)
    if not quoted and config.format == "auto":
        role = role_of_quotes(path, config.encoding, delimiter, below, len(header) or columns.count)
        if role == "unknown" and is_strict:
            raise InputError(
                f"the quotes in {path} can be read in two ways. If they enclose cells, as pandas "
                "and spreadsheets write them, pass --data.format=csv and choose the columns; if "
                "they are text, pass --data.format=tsv"
            )
        quoted = role == "enclose"
    rest = itertools.chain(head[below:], lines)
    if quoted:
        padded = len(header) > 1 and head[start].count(f"{delimiter} ") == len(header) - 1
        rows = quoted_rows(rest, delimiter, below + 1, path, padded)
    else:
        rows = plain_rows(rest, delimiter, below + 1)

    if header:
        warn_of_title(path, f"line {start + 1}", head[:start])
    else:
        first = list(itertools.islice((row for row in rows if "".join(row[1]).strip()), HEAD_ROWS))
        if not first:
            return
        rows, header = itertools.chain(first, rows), first[0][1]
        if is_strict and not columns.names and _has_index([x for _, x in first], columns.count):
            raise columns.unnamed(header, path)
        columns = Columns(columns.count, columns.names or ("1", "2")[: columns.count])
    hint = f" (read with --data.delimiter={delimiter!r})" if len(header) == 1 else ""
    # Without quotes and without a header, nothing says how many cells a row should have.
    if quoted or not columns.numbered:
        rows = _no_wider(rows, len(header), delimiter, quoted, path)
    elif is_strict:
        rows = _unmerged(rows, len(header), path)
    yield from examples_in((cells for _, cells in rows), header, columns, f"{path}{hint}")


def _layout(
    head: list[str], kind: str, columns: Columns, config: DataConfig, path: Path
) -> tuple[int, str]:
    """The index of the header or the first row, and the delimiter. A `sep=` line is blanked."""
    delimiters = config.delimiter or (",\t;" if kind == "csv" else "\t,;")
    stated = None if config.delimiter else re.fullmatch('"?sep=(.)"?', head[0])
    if stated:
        delimiters, head[0] = stated[1], ""
    if columns.numbered and kind != "csv":
        return 0, delimiters[0]
    if columns.numbered and columns.names:
        return 0, _even_delimiter(head, delimiters, path)
    candidates = [(index, x) for index, line in enumerate(head) for x in delimiters if line.strip()]
    rows = [split_line(head[index], delimiter, True) for index, delimiter in candidates]
    if not rows:
        raise InputError(f"{path} has no header")
    best = max(
        range(len(rows)),
        key=lambda at: (columns.header_score(rows[at]), -candidates[at][0], len(rows[at])),
    )
    if not columns.names:  # The first row of a CSV file may or may not be a header.
        raise columns.unnamed(rows[best], path)
    return candidates[best]


def _even_delimiter(head: list[str], delimiters: str, path: Path) -> str:
    """The delimiter of a table without a header: the one that gives all rows equally many cells.

    It must give more than one cell. If none does so, the first of `delimiters` is taken.
    """
    widths = {
        each: {len(split_line(line, each, True)) for line in head if line.strip()}
        for each in delimiters
    }
    even = [each for each, found in widths.items() if len(found) == 1 and min(found) > 1]
    if len(even) > 1:
        raise InputError(f"{path} can be split at {even[0]!r} or {even[1]!r}: set --data.delimiter")
    return even[0] if even else delimiters[0]


def _has_index(rows: list[list[str]], needed: int) -> bool:
    """Whether the first column looks like row numbers, as pandas, R and databases write them."""
    has_no_name, is_spare = not rows[0][0].strip(), max(map(len, rows)) > needed
    holds_numbers = len(rows) > 1 and all(cells[0].strip(' "').isdecimal() for cells in rows[1:])
    return (has_no_name and holds_numbers) or (is_spare and (has_no_name or holds_numbers))


def _unmerged(rows: Iterator[Row], width: int, path: Path) -> Iterator[Row]:
    """Passes rows on, and refuses a line that holds several rows, which each end in CR alone."""
    for line, cells in rows:
        if len(cells) > width and any("\r" in cell for cell in cells):
            raise InputError(f"{path}, line {line}: rows end in CR alone here: save it with LF")
        yield line, cells


def _no_wider(
    rows: Iterator[Row], width: int, delimiter: str, quoted: bool, path: Path
) -> Iterator[Row]:
    """Passes rows on, and refuses one that has text past the first `width` cells."""
    for line, cells in rows:
        if "".join(cells[width:]).strip():
            also = "" if quoted else " and pass --data.format=csv"
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, where the first row has {width}. Quote "
                f"a cell that holds {delimiter!r}{also}, set --data.delimiter, or give row names "
                "a header"
            )
        yield line, cells
