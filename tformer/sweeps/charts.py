"""Learning curves, and the metric against each varied field, as SVG."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tformer.config.fields import as_text
from tformer.config.ranking import is_number
from tformer.sweeps.comparison import GROUP, Comparison, Row
from tformer.sweeps.tables import printable

# Okabe and Ito's, which colour-blind readers can tell apart. Later rows are grey.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_GREY = "#c4c4c4"
_MOST_FIELDS, _MOST_TICKS = 24, 14
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tformer",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def charts(comparison: Comparison) -> tuple[dict[str, str], dict[str, str]]:
    """The curves and the effects of fields, by name."""
    runs = [run for row in comparison.rows for run in row.runs]
    ranked = comparison.ranking.name
    shown = dict.fromkeys(["train.loss", "valid.loss", f"valid.{ranked}", f"valid.sample_{ranked}"])
    curves = [name for name in shown if any(name in run.curves for run in runs)]
    scored = [row for row in comparison.rows if comparison.metric in row.metrics]
    fields = [name for name in comparison.fields if scored and name != GROUP][:_MOST_FIELDS]
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        return (
            {name: _curves(comparison, name) for name in curves},
            {field: _effect(comparison, scored, field) for field in fields},
        )


def _curves(comparison: Comparison, name: str) -> str:
    """A line for each run. Those of a row share an id, by which the page finds them."""
    axes, peaks = _axes("step", name.replace(".", " ", 1)), []
    for rank, row in reversed(list(enumerate(comparison.rows))):
        if curves := [run.curves[name] for run in row.runs if name in run.curves]:
            points = np.concatenate([[*curve, (np.nan, np.nan)] for curve in curves])
            colour = COLOURS[rank] if rank < len(COLOURS) else _GREY
            marker = "." if min(map(len, curves)) < 4 else None
            line = Line2D(points[:, 0], points[:, 1], linewidth=1.2, color=colour, marker=marker)
            axes.add_line(line).set_gid(f"{name}-row{rank}")
            peaks += [curve[:, 1].max() for curve in curves]
    axes.autoscale_view()
    if name.endswith("loss") and (low := axes.dataLim.y0) > 0:
        high = min(max(peaks), 20 * np.median(peaks))  # A run that blew up leaves the chart.
        _set_scale(axes, "y", high > 10 * low)
        axes.set_ylim(0.95 * low, 1.05 * high)
    return _svg(axes)


def _effect(comparison: Comparison, rows: list[Row], field: str) -> str:
    """Lines join the rows that differ in this field alone."""
    axes = _axes(field, comparison.metric.replace(".", " ", 1))
    places = _places(axes, list(dict.fromkeys(row.values[field] for row in rows)))
    series: dict[tuple, list[tuple]] = {}
    apart = (field, GROUP) if field.startswith("options.") else (field,)  # It may change the task.
    for row in rows:
        mean, error = row.metrics[comparison.metric]
        others = tuple(item for item in row.values.items() if item[0] not in apart)
        series.setdefault(others, []).append((places[row.values[field]], mean, error or 0))
    joined = [item for item in series.items() if len(item[1]) > 1][: len(COLOURS)]
    drawn = {others for others, _ in joined}
    if rest := [point for key, points in series.items() if key not in drawn for point in points]:
        _points(axes, rest, "o", "grey" if joined else COLOURS[0])
    lines = [
        _points(axes, points, "o-", colour)
        for colour, (_, points) in zip(COLOURS, joined, strict=False)
    ]
    if len(joined) > 1:
        differing = [name for name in rows[0].values if len({dict(x).get(name) for x in drawn}) > 1]
        labels = [comparison.label({name: dict(x)[name] for name in differing}) for x, _ in joined]
        axes.legend(lines, [_cut(label, 60) for label in labels])
    means = [row.metrics[comparison.metric].mean for row in rows]
    _set_scale(axes, "y", 0 < 20 * min(means) < max(means))
    return _svg(axes)


def _points(axes: Axes, points: list[tuple], form: str, colour: str) -> Any:
    x, mean, error = np.transpose(sorted(points))
    return axes.errorbar(x, mean, error, fmt=form, color=colour, markersize=4)


def _places(axes: Axes, values: Sequence[Any]) -> dict[Any, float]:
    """Numbers stand on a scale, and other values side by side."""
    if all(map(is_number, values)):
        places = {value: value for value in values}
        _set_scale(axes, "x", 0 < 8 * min(values) <= max(values))
    else:
        ordered = sorted(values, key=lambda x: (0, x) if is_number(x) else (1, as_text(x)))
        places = {value: place for place, value in enumerate(ordered)}
    spots = np.sort(axes.xaxis.get_transform().transform(np.array([*places.values()], float)))
    if not all(map(is_number, values)) or (np.diff(spots) > np.ptp(spots) / _MOST_TICKS).all():
        labels = [_cut(as_text(value), 16) for value in places]
        tilt = {"rotation": 20} if len(labels) * max(map(len, labels)) > 50 else {}
        axes.set_xticks(list(places.values()), labels, **tilt)  # type: ignore[arg-type]
        axes.set_xticks([], minor=True)
    return places


def _axes(x: str, y: str) -> Axes:
    axes = Figure((5.6, 3.7)).add_axes((0.14, 0.19, 0.82, 0.77))
    axes.set(xlabel=_cut(x, 60), ylabel=_cut(y, 40))
    axes.grid(color="#eeeeee")
    return axes


def _set_scale(axes: Axes, side: str, is_log: bool) -> None:
    """Matplotlib labels a logarithmic axis in TeX, which is off so that text stays text."""
    if is_log:
        axes.set(**{f"{side}scale": "log"})
        axis = axes.xaxis if side == "x" else axes.yaxis
        axis.set_major_formatter("{x:g}")
        sparse = ticker.LogFormatter(minor_thresholds=(1, 0.4))
        sparse.set_axis(axis)

        def label(x: float, place: float) -> str:
            sparse.set_locs()
            return sparse(x) and f"{x:g}"

        axis.set_minor_formatter(label)


def _cut(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"…{text[1 - most :]}"


def _svg(axes: Axes) -> str:
    file = io.StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(file, format="svg", metadata=blank)  # type: ignore[union-attr]
    return file.getvalue()[file.getvalue().index("<svg") :]
