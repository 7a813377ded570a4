"""The report as one HTML file that needs no network. Its scripts in `web/` draw with Plotly."""

import importlib.resources
import json
import time
from typing import Any

import jinja2
import numpy as np

from tformer.config.fields import as_text
from tformer.config.ranking import is_number
from tformer.reports.comparison import Comparison, Row
from tformer.reports.formats import printable
from tformer.reports.scaling import Scaling
from tformer.reports.settings import GROUP
from tformer.reports.significance import explained_shares
from tformer.reports.summaries import AXES, Summary
from tformer.reports.tables import Column

_SCRIPTS = ("drawing", "table", "curves", "fields", "layers", "scaling")
_MOST_NUMBERS = 500_000  # In all curves together: about 3.5 MB, beside Plotly's 5.
_FEWEST_POINTS, _MOST_POINTS = 5, 400  # In one curve.
_LONGEST_LABEL = 60
_SPIKE = 8  # So many times a curve's usual change from step to step.


def to_html(
    title: str,
    comparison: Comparison,
    columns: list[Column],
    words: dict[str, list[str]],
    scaling: Scaling | None,
) -> str:
    """The report's page. Jinja escapes its texts, and `plain` in `drawing.js` those in charts."""
    from plotly.offline import get_plotlyjs

    def read(name: str) -> str:
        return importlib.resources.files("tformer.reports").joinpath("web", name).read_text("utf-8")

    runs = [run for row in comparison.rows for run in row.runs]
    curves = sum(len(log) for run in runs for log in run.logs.values())
    points = min(_MOST_POINTS, max(_FEWEST_POINTS, _MOST_NUMBERS // max(1, curves)))
    data = {
        "metric": comparison.metric,
        "isLowerBetter": comparison.ranking.is_lower_better,
        "fields": [
            {"name": name, "short": comparison.short(name), "share": share}
            for name, share in explained_shares(comparison).items()
        ],
        "keys": [column.keys for column in columns],
        "rows": [_row(comparison, row, points) for row in comparison.rows],
        "scaling": scaling and _scaling(scaling),
    }
    template = jinja2.Template(read("page.html"), autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        title=title,
        columns=columns,
        words=words,
        written=time.strftime("%Y-%m-%d %H:%M %Z") * any(row.running for row in comparison.rows),
        style=read("page.css"),
        plotly=get_plotlyjs(),
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
        scripts=[read(f"{name}.js") for name in _SCRIPTS],
    )


def _row(comparison: Comparison, row: Row, points: int) -> dict[str, Any]:
    mean, error, _ = row.metrics.get(comparison.metric) or (None, None, 0)
    label, best = comparison.label(row.values), comparison.best_run(row)
    return {
        "label": printable(
            label if 0 < len(label) <= max(_LONGEST_LABEL, len(best.name)) else best.name
        ),
        "values": {
            name: x if is_number(x) else printable(as_text(x) or '""')
            for name, x in row.values.items()
        },
        "texts": {name: printable(as_text(x)) for name, x in row.values.items()},
        "mean": mean,
        "error": error,
        "group": row.values.get(GROUP),
        "hasFailed": row.has_failed,
        "isBaseline": row is comparison.baseline,
        "runs": [_run(run, points) for run in sorted(row.runs, key=lambda run: run is not best)],
    }


def _run(run: Summary, points: int) -> dict[str, Any]:
    """One run's curves for the page. FLOPs and seconds are each sent as a factor on the tokens."""
    tokens = run.costs.get("tokens")
    return {
        "name": printable(run.name),
        "state": run.state,
        "perToken": {x: run.costs[x] / tokens for x in AXES[1:] if tokens and x in run.costs},
        "logs": {
            split: {
                name: _thinned(x, points, is_axis=name in AXES)
                for name, x in (log | run.along(split)).items()
                if name not in AXES[2:]
            }
            for split, log in run.logs.items()
        },
    }


def _thinned(values: np.ndarray, points: int, is_axis: bool) -> list[float | None]:
    """A curve downsampled to `points` by averaging neighbours. Spikes and its last value stay."""
    if len(values) > points:
        starts = np.append(
            np.linspace(0, len(values) - 1, points).astype(int)[:-1], len(values) - 1
        )
        known = np.isfinite(values)
        sums, counts = (
            np.add.reduceat(x, starts) for x in (np.where(known, values, 0), 1.0 * known)
        )
        means, peaks = sums / np.where(counts, counts, np.nan), np.fmax.reduceat(values, starts)
        noise = np.median(abs(np.diff(values[known], prepend=0))) if known.any() else 0
        usual = np.fmax(means, np.append(peaks[0], peaks[:-1]))
        values = means if is_axis else np.where(peaks > usual + _SPIKE * noise, peaks, means)
    digits = 9 if is_axis else 5
    return [float(f"{x:.{digits}g}") if is_number(x) else None for x in values.tolist()]


def _scaling(scaling: Scaling) -> dict[str, Any]:
    def named(points: list) -> list[dict[str, Any]]:
        return [point._asdict() for point in points]

    return {
        "metric": scaling.metric,
        "points": named(scaling.points),
        "frontier": named(scaling.frontier),
        "budgets": [vars(each) | {"points": named(each.points)} for each in scaling.budgets],
        "law": scaling.parameters and scaling.parameters._asdict(),
    }
