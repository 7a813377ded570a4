"""A comparison as records for programs, and as columns of rounded text for people."""

import math
import os
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tformer.config.fields import as_text
from tformer.config.ranking import is_number
from tformer.reports.comparison import COSTS, ChoiceError, Comparison, Row
from tformer.reports.formats import Cells, printable
from tformer.reports.settings import GROUP
from tformer.reports.significance import (
    CONFIDENCE,
    Bootstrap,
    Difference,
    bootstrapped_metric,
    difference,
)
from tformer.runs.folder import StoragePath

STATES = ("finished", "failed", "pruned", "unfinished")

_COUNT = re.compile(r"[^ ]+[./](dropped|cut|split)_\w+")  # Counts of lost text. Hidden if 0.
_LEADING_WIDTH = 48  # Characters that may stand between the rank and the metric.
_UNRELATED = 8  # Fields.
_PAPERS_WIDTH = 24  # And those that leave room for the metric in one of a paper's two columns.


class Column(NamedTuple):
    """A table's column: its header, each row's text, and the keys by which the page sorts it."""

    header: str
    texts: list[str]
    keys: list[Any]


def records(comparison: Comparison, p_values: Mapping[Row, Bootstrap]) -> list[dict[str, Any]]:
    """The comparison's rows as dicts of unrounded values, with None for what is unknown."""
    latest = [*_latest(comparison)] if any(row.running for row in comparison.rows) else []

    def estimate(row: Row, name: str) -> dict[str, Any]:
        mean, error, _ = row.metrics.get(name) or (None, None, 0)
        return {name: mean, f"{name}.stderr": error}

    def record(row: Row) -> dict[str, Any]:
        found = {"rank": comparison.rank(row)} | row.values | estimate(row, comparison.metric)
        if comparison.baseline:
            names = [
                "difference",
                *(f"difference.{x}" for x in ("stderr", "low", "high", "p", "paired")),
            ]
            found |= zip(names, difference(comparison, row) or [None] * len(names), strict=True)
        if p_values:
            names = [f"bootstrap.{bootstrapped_metric(comparison)}.{x}" for x in Bootstrap._fields]
            found |= zip(names, p_values.get(row, [None, None]), strict=True)
        for name in comparison.other_metrics:
            found |= estimate(row, name)
        found |= {f"latest.{x}.{name}": row.latest(x, name) for x, name in latest}
        found["step"] = statistics.mean(row.steps) if row.steps else None
        return found | {
            **{state: row.count(state) for state in STATES},
            **{name: row.cost(name) for name in COSTS},
            "best_run": str(comparison.best_run(row).path),
            "runs": " ".join(run.name for run in row.runs),
            "causes": " | ".join(run.cause for run in row.runs if run.cause),
        }

    return list(map(record, comparison.rows))


def columns(comparison: Comparison, p_values: Mapping[Row, Bootstrap]) -> list[Column]:
    """The table's columns, without the empty ones.

    The ranking metric stands near the left: after the varied fields if they are narrow enough, or
    else after the runs' names if those are, or else first.
    """
    rows = comparison.rows
    settings = [_of_field(comparison, field) for field in comparison.fields if field != GROUP]
    groups = [_of_field(comparison, GROUP)] if GROUP in comparison.fields else []
    names = [_names(comparison)]
    answer = [
        _metric(comparison, comparison.metric),
        *_differences(comparison, p_values),
        *(_latest_column(rows, *each) for each in _latest(comparison)),
    ]
    rest = [
        *(_column(x, [row.count(x) or None for row in rows], _or_blank(str)) for x in STATES[1:]),
        _column("cause", [*map(_cause, rows)], str),
        _column("finished", [row.count("finished") for row in rows], str),
        Column(
            "step", [_span(row.steps) for row in rows], [max(x.steps, default=None) for x in rows]
        ),
        *(_metric(comparison, name) for name in comparison.other_metrics),
        *_costs(rows),
    ]
    if _width(settings) <= _LEADING_WIDTH:
        ordered = [*settings, *answer, *rest, *names]
    elif _width(names) <= _LEADING_WIDTH:
        ordered = [*names, *answer, *rest, *settings]
    else:
        ordered = [*answer, *settings, *rest, *names]
    return [column for column in (*groups, _ranks(comparison), *ordered) if any(column.texts)]


def for_a_paper(comparison: Comparison) -> list[Column]:
    """What varies, the metric with its error, the difference, and the metric on any test text.

    Where that would be too wide, the fields that the other fields give away are left out. Runs
    that differ in very many go by their names.
    """
    fields = {
        name: _of_field(comparison, name, _paper_name(comparison, name))
        for name in comparison.fields
    }
    names, needed = _names(comparison), {*comparison.best_over, GROUP}
    if len(fields) > _UNRELATED and not comparison.best_over and _width([names]) <= _PAPERS_WIDTH:
        fields = {name: x for name, x in fields.items() if name == GROUP} | {"": names}
    elif _width([*fields.values()]) > _PAPERS_WIDTH:
        said = {name: (len({*x.texts}), -_width([x])) for name, x in fields.items()}
        for name in sorted((x for x in fields if x not in needed), key=said.__getitem__):
            others = (x.texts for field, x in fields.items() if field not in {name, *needed})
            if len({*zip(*others, strict=True)}) == len(comparison.rows):
                del fields[name]
    metrics = [
        _metric(comparison, f"{split}.{comparison.ranking.name}") for split in ("valid", "test")
    ]
    found = [*fields.values(), metrics[0], _differences(comparison, {})[0], metrics[1]]
    return [column for column in found if any(column.texts)]


def named(comparison: Comparison, columns: list[Column], names: Sequence[str]) -> list[Column]:
    """The columns that `--columns` names: by a header of either table, or a field's whole name."""

    def spelt(text: str) -> str:
        return re.sub("[ _]", ".", text.lower().rstrip(" ↑↓"))

    known = {spelt(column.header): column for column in columns}
    for field in comparison.fields:
        column = _of_field(comparison, field, _paper_name(comparison, field))
        known |= {spelt(field): column, spelt(column.header): column}
    for name in (name for name in names if spelt(name) not in known):
        headers = ", ".join(column.header.rstrip(" ↑↓") for column in columns)
        raise ChoiceError(f"--columns names {name!r}, and the table has {headers}")
    return [known[spelt(name)] for name in names]


def cells(columns: list[Column]) -> Cells:
    """The table line by line, with the header first."""
    return [[*line] for line in zip(*([x.header, *x.texts] for x in columns), strict=True)]


def number(value: float, decimals: int = 8, sign: str = "") -> str:
    """A number as text with that many decimals, or with fewer if it would have over five digits."""
    if 0 < abs(value) < 1e-5 and decimals == 8:
        return format(value, f"{sign}.2e").replace("-", "−")
    decimals = min(decimals, max(0, 4 - math.floor(math.log10(abs(value) or 1e-9))))
    return format(value, sign + (f".{decimals}f" if abs(value) < 1e7 else ".2e")).replace("-", "−")


def large(count: float) -> str:
    """A large count as text with three digits and an SI prefix, as in 1.23M."""
    count = float(f"{count:.3g}")
    power = min(7, max(0, int(math.log10(count) // 3)))
    return f"{count / 1000**power:g}{' kMGTPEZ'[power]}".rstrip()


def shown_path(path: StoragePath) -> str:
    """The path as text, relative to the current folder if it lies under it."""
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))


def _column(header: str, values: list[Any], write: Callable[[Any], str]) -> Column:
    keys = [x if x is None or is_number(x) else as_text(x) for x in values]
    return Column(printable(header), [printable(write(x)) for x in values], keys)


def _of_field(comparison: Comparison, field: str, header: str = "") -> Column:
    empty = {"stages": "unbroken"}.get(field, '""')
    values = [row.values[field] for row in comparison.rows]
    return _column(header or comparison.short(field), values, lambda x: as_text(x) or empty)


def _paper_name(comparison: Comparison, field: str) -> str:
    usual = {"optimizer.learning_rate": "LR", "optimizer.name": "optimizer"}
    return usual.get(field, comparison.short(field))


def _names(comparison: Comparison) -> Column:
    return _column("best run", [comparison.best_run(row).name for row in comparison.rows], str)


def _cause(row: Row) -> str:
    """The start of why the row's first failed run did so."""
    cause = next((run.cause for run in row.runs if run.state == "failed"), "")
    return cause if len(cause) <= _LEADING_WIDTH else f"{cause[: _LEADING_WIDTH - 1]}…"


def _width(some: list[Column]) -> int:
    return sum(max(map(len, [header, *texts])) for header, texts, _ in some)


def _ranks(comparison: Comparison) -> Column:
    """The column of ranks. Until a run has finished, it has provisional ones in brackets.

    Those go by the latest logs, and are shown only if all runs are validated on the same text.
    """
    ranks = [*map(comparison.rank, comparison.rows)]
    if any(ranks) or len({run.validation for row in comparison.rows for run in row.runs}) > 1:
        return _column("rank", ranks, _or_blank(str))
    standings = [*map(comparison.standing, comparison.rows)]
    so_far = [standings.index(x) + 1 if min(x) < math.inf else None for x in standings]
    return _column("rank", so_far, _or_blank("({})".format))


def _metric(comparison: Comparison, name: str) -> Column:
    """A metric's column of mean ± standard error. A mean that lacks runs says how many it has."""
    decimals = _decimals(comparison.rows, name)

    def text(row: Row) -> str:
        if name not in row.metrics:
            is_lost = name == comparison.metric and not row.running
            return next((x for x in STATES[1:3] if row.count(x)), "") if is_lost else ""
        mean, error, runs = row.metrics[name]
        # An error that would be rounded to nothing gets up to two more decimals.
        own = min(max(decimals, -math.floor(math.log10(error or 1))), decimals + 2)
        spread = "" if error is None else f" ± {number(error, own)}"
        among = len(row.runs) if name == comparison.metric else row.count("finished")
        return number(mean, own) + spread + f" ({runs} of {among})" * (runs < among)

    means = [row.metrics[name].mean if name in row.metrics else None for row in comparison.rows]
    arrow = " ↓" if comparison.ranking.is_lower_better else " ↑"
    header = name.replace(".", " ", 1) + arrow * (name == comparison.metric)
    is_idle = _COUNT.fullmatch(name) and not any(means)
    return Column(printable(header), [] if is_idle else [*map(text, comparison.rows)], means)


def _differences(comparison: Comparison, p_values: Mapping[Row, Bootstrap]) -> list[Column]:
    """The columns that compare each row with the baseline: difference, interval and p-values."""
    rows, decimals = comparison.rows, _decimals(comparison.rows, comparison.metric)
    found = [difference(comparison, row) for row in rows]

    def mean(row: Row, x: Difference | None) -> str:
        return (
            "baseline" if row is comparison.baseline else number(x.mean, decimals, "+") if x else ""
        )

    def interval(x: Difference | None) -> str:
        if x is None or x.low is None or x.high is None:
            return ""
        return (
            f"[{number(x.low, decimals, '+')}, {number(x.high, decimals, '+')}]"
            + " paired" * bool(x.paired)
        )

    def p_value(p: float) -> str:
        return f"{p:.3f}" if p >= 0.001 else "<0.001"

    def bootstrap(x: Bootstrap | None) -> str:
        return f"{p_value(x.p)} for {number(x.difference, 2, '+')}" if x else ""

    tests = [*map(p_values.get, rows)]
    name = {"bleu": "BLEU", "chrf": "chrF"}[bootstrapped_metric(comparison)]
    means = [
        0 if row is comparison.baseline else x and x.mean
        for row, x in zip(rows, found, strict=True)
    ]
    return [
        Column("difference", [*map(mean, rows, found)], means),
        Column(
            f"{CONFIDENCE:.0%} interval", [*map(interval, found)], [x and x.high for x in found]
        ),
        _column("p", [x and x.p for x in found], _or_blank(p_value)),
        Column(f"{name} bootstrap p", [*map(bootstrap, tests)], [x and x.p for x in tests]),
    ]


def _latest(comparison: Comparison) -> list[tuple[str, str]]:
    """The splits and metrics whose latest values are shown for runs that are still training."""
    return [("valid", comparison.ranking.name), ("train", "loss"), ("train", "step")]


def _latest_column(rows: list[Row], split: str, name: str) -> Column:
    header, write = f"latest {split} {name}", "{:.4g}".format
    if name == "step":
        header, write = "at step", "{:.0f}".format
    return _column(header, [row.latest(split, name) for row in rows], _or_blank(write))


def _costs(rows: list[Row]) -> list[Column]:
    is_sparse = any(row.cost("active_parameters") != row.cost("parameters") for row in rows)
    headers = "parameters", "active", "tokens", "FLOPs", "time"
    return [
        _column(header, [row.cost(name) for row in rows], _or_blank(write))
        for name, header, write in zip(COSTS, headers, (*[large] * 4, _duration), strict=True)
        if is_sparse or name != "active_parameters"
    ]


def _or_blank(write: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: "" if value is None else write(value)


def _decimals(rows: list[Row], name: str) -> int:
    """A metric's number of decimals: enough for four digits of the best row's value."""
    size = next((abs(x.metrics[name].mean) for x in rows if x.metrics.get(name, [0])[0]), 1)
    return 0 if _COUNT.fullmatch(name) else min(8, max(0, 3 - math.floor(math.log10(size))))


def _span(steps: list[int]) -> str:
    return " to ".join(map(str, sorted({min(steps), max(steps)}))) if steps else ""


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 6000 else (60, "min") if seconds >= 100 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
