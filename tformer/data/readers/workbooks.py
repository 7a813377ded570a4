"""Examples from the sheets of an Excel or OpenDocument workbook."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tformer.data.readers.columns import HEAD_ROWS, Columns, Example, warn_of_title
from tformer.data.readers.files import seekable, warn_once
from tformer.data.readers.records import examples_in
from tformer.errors import InputError

_RANGE = re.compile(rb'<(?:\w+:)?dimension ref="(?:\w+:)?([A-Z]+)(\d+)"')


def read_workbook(path: Path, columns: Columns) -> Iterator[Example]:
    """The examples of a workbook.

    Columns that are chosen by name are read from every visible sheet that has the header. By
    number, only one sheet may have text.
    """
    sheets = _sheets(path)
    if columns.names and columns.numbered:
        if len(sheets) > 1:
            raise InputError(
                f"{path} has text in the sheets {', '.join(map(repr, sheets))}: name the columns "
                "by their header, or save one sheet alone"
            )
        for rows in sheets.values():
            yield from examples_in(rows, rows[0], columns, path)
        return
    starts = {name: _header_index(rows, columns) for name, rows in sheets.items()}
    headers = {name: sheets[name][start] for name, start in starts.items()}
    if sheets and not columns.names:  # The first row may or may not be a header.
        raise columns.unnamed(next(iter(headers.values())), path)
    chosen = [name for name in sheets if all(columns.matches(headers[name], nested=False))]
    for name, rows in sheets.items():
        origin = f"{path}, sheet {name!r}"
        if chosen and name not in chosen:
            warn_once(f"Passing over {origin}, which lacks the columns")
            continue
        start = starts[name]
        warn_of_title(origin, f"row {start + 1}", itertools.chain(*rows[:start]))
        yield from examples_in(rows[start + 1 :], headers[name], columns, origin)


def _header_index(rows: list[list[str]], columns: Columns) -> int:
    return max(
        range(min(len(rows), HEAD_ROWS)), key=lambda index: columns.header_score(rows[index])
    )


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    """The rows of each visible sheet that has any, from cell A1 on."""
    try:
        with seekable(path) as file:
            read = _sparse_sheets if _is_sparse(file) else _dense_sheets
            file.seek(0)
            sheets = read(file)
    except Exception as error:  # The readers and each decompressor have classes of their own.
        raise InputError(
            f"cannot read {path} as a workbook: {error}. If it is text, set --data.format"
        ) from None
    return {name: [[*map(_text, row)] for row in rows] for name, rows in sheets.items() if rows}


def _is_sparse(file: IO[bytes]) -> bool:
    """Whether an .xlsx sheet spans far more cells than it has, as with a stray one far down."""
    if not zipfile.is_zipfile(file):
        return False
    archive = zipfile.ZipFile(file)
    sheets = (x for x in archive.infolist() if x.filename.startswith("xl/worksheets/"))
    ranges = ((x, _RANGE.search(archive.open(x).read(4096))) for x in sheets)
    return any(y and 26 ** (len(y[1]) - 1) * int(y[2]) > x.file_size for x, y in ranges)


def _dense_sheets(file: IO[bytes]) -> dict[str, list]:
    """Reads with Calamine, which is quick, but takes memory for each cell up to the last one."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(file)
    shown = (x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible)
    opened = {x: book.get_sheet_by_name(x, load_merged_cells=False) for x in shown}
    return {name: x.to_python(skip_empty_area=False) for name, x in opened.items()}


def _sparse_sheets(file: IO[bytes]) -> dict[str, list]:
    """Reads with openpyxl, which is slow, but takes only the cells that there are."""
    import openpyxl

    def value(cell: Any) -> Any:
        if isinstance(x := cell.value, datetime.datetime) and x.time() == datetime.time():
            return x.date()
        return "" if x is None or cell.data_type == "e" else x

    sheets = {}
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()
        rows = enumerate(sheet.rows if sheet.sheet_state == "visible" else ())
        sheets[sheet.title] = [[*map(value, row)] for at, row in rows if row or at < HEAD_ROWS]
    return sheets


def _text(value: Any) -> str:
    """A cell as the General format shows it. A workbook stores every number as a float."""
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value).replace("\r\n", "\n")
