"""A comparison as records for programs, and as cells for people in four formats."""

import csv
import io
import math
import re
import statistics
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from tformer.config.fields import as_text
from tformer.sweeps.comparison import COSTS, Comparison, Estimate, Row

Cells = list[list[str]]  # The first row is the header.

_COUNT = re.compile(r"\w+\.(dropped|cut|split)_\w+")  # Of text that was left out: shown if not 0.
_MARKDOWN = re.compile(r"[][\\`*<>|&~$@#!]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")
_GREEK = "alpha beta gamma delta epsilon eta theta lambda mu mu sigma"
_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{'"': r'\texttt{"}', "±": r"$\pm$", "−": "$-$", "↑": r"$\uparrow$", "↓": r"$\downarrow$"},
    **{letter: f"$\\{name}$" for letter, name in zip("αβγδεηθλμµσ", _GREEK.split(), strict=True)},
}


def records(comparison: Comparison) -> list[dict[str, Any]]:
    """Unrounded, with None for what is unknown."""

    def record(row: Row) -> dict[str, Any]:
        found = {"rank": comparison.rank(row)} | row.values
        estimates = {comparison.metric: row.metrics.get(comparison.metric)}
        estimates |= {"difference": comparison.difference(row)} if comparison.baseline else {}
        estimates |= {name: row.metrics.get(name) for name in comparison.other_metrics}
        for name, estimate in estimates.items():
            found[name], found[f"{name}.stderr"] = estimate or (None, None)
        found["step"] = statistics.mean(row.steps) if row.steps else None
        found |= {each: row.count(each) for each in ("finished", "failed", "pruned", "unfinished")}
        return found | {
            **{name: row.cost(name) for name in COSTS},
            "runs": " ".join(run.name for run in row.runs),
            "causes": " | ".join(run.cause for run in row.runs if run.cause),
        }

    return list(map(record, comparison.rows))


def cells(comparison: Comparison) -> Cells:
    """Rounded, and without the columns that would be empty."""
    rows, metric = comparison.rows, comparison.metric
    columns: list[list[str]] = []

    def add(header: str, texts: list[str]) -> None:
        if any(texts):
            columns.append(list(map(printable, [header, *texts])))

    decimals = {name: _decimals(rows, name) for name in (metric, *comparison.other_metrics)}

    def estimates(name: str) -> list[str]:
        return [_estimate(row.metrics.get(name), decimals[name]) for row in rows]

    add("rank", [str(comparison.rank(row) or "") for row in rows])
    for field in comparison.fields:
        empty = "unbroken" if field == "stages" else '""'
        add(comparison.short(field), [as_text(row.values[field]) or empty for row in rows])
    arrow = "↓" if comparison.ranking.is_lower_better else "↑"
    add(f"{metric.replace('.', ' ', 1)} {arrow}", estimates(metric))
    add(
        "difference",
        [
            "baseline"
            if row is comparison.baseline
            else _estimate(comparison.difference(row), decimals[metric], "+")
            for row in rows
        ],
    )
    add("step", [_span(row.steps) for row in rows])
    for name in comparison.other_metrics:
        if not _COUNT.fullmatch(name) or any(row.metrics.get(name, [0])[0] for row in rows):
            add(name.replace(".", " ", 1), estimates(name))
    add("finished", [str(row.count("finished")) for row in rows])
    for state in ("failed", "pruned", "unfinished"):
        add(state, [str(row.count(state) or "") for row in rows])
    is_sparse = any(row.cost("active_parameters") != row.cost("parameters") for row in rows)
    headers = "parameters", "active", "tokens", "FLOPs", "time"
    for name, header, write in zip(COSTS, headers, (*[_large] * 4, _duration), strict=True):
        if is_sparse or name != "active_parameters":
            add(header, [write(cost) if (cost := row.cost(name)) else "" for row in rows])
    return [list(line) for line in zip(*columns, strict=True)]


def printable(text: str) -> str:
    """With escapes for line breaks, and for what a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def to_text(table: Cells, notes: list[str]) -> str:
    """Aligned for a terminal."""
    return "\n".join([*("  ".join(line).rstrip() for line in _aligned(table)), "", *notes])


def to_markdown(table: Cells, notes: list[str]) -> str:
    """GitHub's."""

    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", text)

    header, *lines = _aligned(table, escape)
    rule = ["-" * max(1, cell_len(text) - 1) + ":" for text in header]
    rows = [f"| {' | '.join(line)} |" for line in (header, rule, *lines)]
    return "\n".join([*rows, "", *(f"- {escape(note)}" for note in notes), ""])


def to_latex(table: Cells, notes: list[str]) -> str:
    """A tabular for `booktabs`, to be put in with \\input. The notes are comments."""

    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    header, *lines = (f"{{}}{' & '.join(line)} \\\\" for line in _aligned(table, escape))
    opening = f"\\begin{{tabular}}{{{'r' * len(table[0])}}}"
    body = [opening, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(
        [*(f"% {note}" for note in ["Needs the package booktabs.", *notes]), *body, ""]
    )


def to_csv(rows: list[dict[str, Any]]) -> str:
    """An apostrophe precedes a text that a spreadsheet would take for a formula."""

    def cell(value: Any) -> Any:
        if value is None or type(value) in (int, float):
            return value
        text = printable(as_text(value))
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text

    file = io.StringIO()
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    csv.writer(file, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return file.getvalue()


def _aligned(table: Cells, escape: Callable[[str], str] = str) -> Cells:
    table = [list(map(escape, line)) for line in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return [
        [" " * (width - cell_len(text)) + text for text, width in zip(line, widths, strict=True)]
        for line in table
    ]


def _decimals(rows: list[Row], name: str) -> int:
    """Enough for four digits of the best row's value, or of a typical one if that is larger."""
    if _COUNT.fullmatch(name):
        return 0
    sizes = [abs(row.metrics[name].mean) for row in rows if name in row.metrics] or [1]
    size = max(sizes[0], statistics.median_low(sizes)) or 1
    return min(8, max(0, 3 - math.floor(math.log10(size))))


def _estimate(estimate: Estimate | None, decimals: int, sign: str = "") -> str:
    def number(value: float, sign: str = "") -> str:
        form = f".{decimals}f" if abs(value) < 1e7 else ".2e"
        return format(value, sign + form).replace("-", "−")

    if estimate is None:
        return ""
    error = "" if estimate.error is None else f" ± {number(estimate.error)}"
    return number(estimate.mean, sign) + error


def _span(steps: list[int]) -> str:
    return " to ".join(map(str, sorted({min(steps), max(steps)}))) if steps else ""


def _large(count: float) -> str:
    count = float(f"{count:.3g}")
    power = min(7, max(0, int(math.log10(count) // 3)))
    return f"{count / 1000**power:g}{' kMGTPEZ'[power]}".rstrip()


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 6000 else (60, "min") if seconds >= 100 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
