"""Examples from the sheets of an Excel or OpenDocument workbook."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tformer.data.columns import HEAD_ROWS, Columns, Example, examples_in, warn_of_title
from tformer.data.files import seekable, warn_once
from tformer.errors import InputError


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
            yield from examples_in(rows, columns.find(rows[0], path, nested=False))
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
        indices, start = columns.find(headers[name], origin, nested=False), starts[name]
        warn_of_title(origin, f"row {start + 1}", itertools.chain(*rows[:start]))
        yield from examples_in(rows[start + 1 :], indices)


def _header_index(rows: list[list[str]], columns: Columns) -> int:
    return max(
        range(min(len(rows), HEAD_ROWS)), key=lambda index: columns.header_score(rows[index])
    )


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    """The rows of each visible sheet that has any, from cell A1 on."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    try:
        with seekable(path) as file:
            book = CalamineWorkbook.from_filelike(file)
        shown = (x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible)
        opened = {x: book.get_sheet_by_name(x, load_merged_cells=False) for x in shown}
        sheets = {name: x.to_python(skip_empty_area=False) for name, x in opened.items()}
    except Exception as error:  # Calamine and each decompressor have classes of their own.
        raise InputError(
            f"cannot read {path} as a workbook: {error}. If it is text, set --data.format"
        ) from None
    return {name: [[*map(_text, row)] for row in rows] for name, rows in sheets.items() if rows}


def _text(value: Any) -> str:
    """A cell as the General format shows it. A workbook stores every number as a float."""
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value).replace("\r\n", "\n")
