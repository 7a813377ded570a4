"""A table as text, Markdown, LaTeX and CSV. Each format escapes what the user wrote."""

import re
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from tformer.config.fields import as_text

Cells = list[list[str]]  # The first row is the header.

_MARKDOWN = re.compile(r"[][\\`*<>|&~$@#!]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")
_GREEK = "alpha beta gamma delta epsilon eta theta lambda mu mu sigma"
_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{'"': r'\texttt{"}', "±": r"$\pm$", "−": "$-$", "↑": r"$\uparrow$", "↓": r"$\downarrow$"},
    **{letter: f"$\\{name}$" for letter, name in zip("αβγδεηθλμµσ", _GREEK.split(), strict=True)},
}


def printable(text: str) -> str:
    """The text with its line breaks and control characters escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def to_text(table: Cells, notes: list[str]) -> str:
    """The table with its columns aligned for a terminal, and the notes below it."""
    return "\n".join([*("  ".join(line).rstrip() for line in _aligned(table)), "", *notes])


def to_markdown(table: Cells, notes: list[str]) -> str:
    """The table in GitHub's Markdown, with the notes as a list."""

    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", text)

    header, *lines = _aligned(table, escape)
    rule = ["-" * max(1, cell_len(text) - 1) + ":" for text in header]
    rows = [f"| {' | '.join(line)} |" for line in (header, rule, *lines)]
    return "\n".join([*rows, "", *(f"- {escape(note)}" for note in notes), ""])


def to_latex(table: Cells, notes: list[str]) -> str:
    """The table as a `booktabs` tabular, to be included with \\input. The notes are comments."""

    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    header, *lines = (f"{{}}{' & '.join(line)} \\\\" for line in _aligned(table, escape))
    opening = f"\\begin{{tabular}}{{@{{}}{'r' * len(table[0])}@{{}}}}"
    body = [opening, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(
        [*(f"% {note}" for note in ["Needs the package booktabs.", *notes]), *body, ""]
    )


def to_csv(rows: list[dict[str, Any]]) -> str:
    """The rows as CSV, with an apostrophe before text that a spreadsheet would run as a formula.

    Some spreadsheets split cells at semicolons too, so a text that has one is quoted, which the
    `csv` module cannot do.
    """

    def cell(value: Any) -> str:
        if value is None or type(value) in (int, float):
            return "" if value is None else repr(value)
        text = printable(as_text(value))
        text = f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
        return '"{}"'.format(text.replace('"', '""')) if re.search('[,;"]', text) else text

    lines = [list(rows[0]), *(row.values() for row in rows)]
    return "".join(",".join(map(cell, line)) + "\n" for line in lines)


def _aligned(table: Cells, escape: Callable[[str], str] = str) -> Cells:
    table = [list(map(escape, line)) for line in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return [
        [" " * (width - cell_len(text)) + text for text, width in zip(line, widths, strict=True)]
        for line in table
    ]
