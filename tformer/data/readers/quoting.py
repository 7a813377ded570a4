"""Splits a table's lines into cells, and tells whether its quotes enclose cells or are text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from tformer.data.readers.files import MOST_CHARACTERS, read_lines
from tformer.errors import InputError

Row = tuple[int, list[str]]  # The line on which it starts, and its cells.

# `csv` would end a row at a stray CR, and drop every space that opens a cell. It is given these
# stand-ins for them, which strictly decoded text never holds.
_CR, _SPACE = "\ud800", "\ud801"
_QUOTATION = re.compile(r'"(?:[^"]*+""){2,}+[^"]*+"')  # A CSV cell with a quotation in it.
_NUMBER = re.compile(r"[-+]?(\d*\.?\d*(e[-+]?\d+)?|inf)|nan?|true|false", re.IGNORECASE)
# Whether a writer would have put a cell in quotes, or left it bare, as the file has it.
_WRITERS: dict[str, Callable[[str, bool], bool]] = {
    "pandas": lambda cell, is_enclosed: is_enclosed == bool(re.search('["\t\r\n]', cell)),
    "a spreadsheet": lambda cell, is_enclosed: is_enclosed == bool(re.search('["\t\r\n,]', cell)),
    "R, or QUOTE_ALL": lambda cell, is_enclosed: is_enclosed or bool(_NUMBER.fullmatch(cell)),
}


def split_line(line: str, delimiter: str, quoted: bool) -> list[str]:
    """The cells of one line alone, whether or not its quotes close."""
    return next(_parsed([line], delimiter, strict=False)) if quoted else line.split(delimiter)


def plain_rows(lines: Iterable[str], delimiter: str, first_line: int) -> Iterator[Row]:
    """The rows of a table in which each line is a row, and quotes are ordinary text."""
    return enumerate((line.split(delimiter) for line in lines), first_line)


def quoted_rows(
    lines: Iterable[str], delimiter: str, first_line: int, path: Path, padded: bool = False
) -> Iterator[Row]:
    """The rows of a table with CSV's quoting. If it is `padded`, cells lose leading spaces."""
    return (
        (line, cells) for line, cells, _ in _records(lines, delimiter, first_line, path, padded)
    )


def role_of_quotes(
    path: Path, encoding: str, delimiter: str, skipped: int, width: int
) -> Literal["enclose", "text", "unknown"]:
    """What the quotes do in a table of a format that has no rule for them, such as TSV.

    Its rows have at least `width` cells, as has the header that ends any `skipped` lines. Quotes
    may enclose cells only if one CSV writer would have written every row so. That is certain if the
    lines also make no table otherwise, or hold a quotation in doubled quotes.
    """

    def read() -> Iterator[str]:
        return itertools.islice(read_lines(path, encoding, corpus=True), skipped, None)

    if not any('"' in line for line in read()):
        return "text"
    looks_enclosed, line_widths = False, {width} if skipped else set()
    for cells in (line.split(delimiter) for line in read() if line.strip()):
        line_widths.add(max(len(cells), width))
        is_broken_off = len(cells) < width and sum(x.count('"') for x in cells) % 2 == 1
        looks_enclosed |= is_broken_off or any(map(_QUOTATION.fullmatch, cells))
    if _is_written_as_csv(read(), delimiter, width, path):
        return "enclose" if looks_enclosed or len(line_widths) > 1 else "unknown"
    return "unknown" if looks_enclosed else "text"


def _is_written_as_csv(lines: Iterable[str], delimiter: str, width: int, path: Path) -> bool:
    """Whether one of `_WRITERS` would have written every row exactly as the file has it."""
    writers, widths = list(_WRITERS.values()), set[int]()
    try:
        for _, cells, text in _records(lines, delimiter, 1, path, padded=False):
            if '"' not in text and (len(cells) < width or not text.strip()):
                continue  # It is a title or a footer.
            widths.add(len(cells))
            cursor = 0
            for cell in cells:
                is_enclosed = text.startswith('"', cursor)
                written = '"{}"'.format(cell.replace('"', '""')) if is_enclosed else cell
                if not text.startswith(written, cursor):
                    return False
                writers = [each for each in writers if each(cell, is_enclosed)]
                cursor += len(written) + 1
            if not writers or len(widths) > 1 or len(cells) < width:
                return False
    except InputError:
        return False
    return True


def _records(
    lines: Iterable[str], delimiter: str, first_line: int, path: Path, padded: bool
) -> Iterator[tuple[int, list[str], str]]:
    """Each row of CSV: the line on which it starts, its cells, and the text that it came from."""
    taken, line = list[str](), first_line

    def noted() -> Iterator[str]:
        for each in lines:
            taken.append(each)
            yield f"{each}\n"

    try:
        for cells in _parsed(noted(), delimiter, strict=True, padded=padded):
            yield line, cells, "\n".join(taken)
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        fault = f"a quoted cell does not close properly ({error})"
        if "field limit" in str(error):
            fault = f"a quoted cell runs on past the limit of {MOST_CHARACTERS:,} characters"
        raise InputError(
            f"{path}, line {line}: {fault}. If quotes are ordinary text in this file, pass "
            "--data.format=tsv"
        ) from None


def _parsed(
    lines: Iterable[str], delimiter: str, strict: bool, padded: bool = False
) -> Iterator[list[str]]:
    """The cells of each row of CSV. Spaces before an opening quote go, as in `"one", "een"`."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    mark, skips = re.escape(delimiter), delimiter != " "
    # A space at a cell's start, unless a whole cell in quotes follows, or one that spans lines.
    opens_text = re.compile(rf' (?<![^{mark}] )(?! *"(?:[^"]|"")*+(?:"{mark}|"?$))')
    protected = (line.replace("\r", _CR) for line in lines)
    if skips and not padded:
        protected = (opens_text.sub(_SPACE, line) for line in protected)
    for cells in csv.reader(protected, delimiter=delimiter, strict=strict, skipinitialspace=skips):
        yield [cell.replace(_CR, "\r").replace(_SPACE, " ") for cell in cells]
