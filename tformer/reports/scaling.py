"""How the loss falls with compute: IsoFLOP profiles (Hoffmann et al., 2022, approach 2)."""

import dataclasses
import itertools
import math
import statistics
from typing import NamedTuple

import numpy as np

from tformer.config.ranking import Ranking
from tformer.reports.comparison import Comparison, Row
from tformer.reports.significance import CONFIDENCE
from tformer.reports.summaries import fair_ranking

_SAME_BUDGET = 1.1  # Rows share a budget if their FLOPs differ by at most this factor.
_SAME_SIZE = 1.1
_LEAST_SPREAD = 1.5  # A budget's largest size must be at least this many times its smallest.


class Point(NamedTuple):
    """The costs and the loss of the report's row with the index `row`. `parameters` are active."""

    row: int
    flops: float
    parameters: float
    tokens: float
    loss: float


@dataclasses.dataclass(frozen=True)
class Budget:
    """The compute-optimal size for so many FLOPs: the minimum of a parabola in the log of size.

    At an `edge`, "smallest" or "largest", that size did best, and the true best may lie beyond it.
    `points` are the best row of each size, and `parabola` has NumPy's order of coefficients.
    """

    flops: float
    parameters: float
    tokens: float
    loss: float
    edge: str | None
    points: list[Point] = dataclasses.field(repr=False)
    parabola: list[float] = dataclasses.field(repr=False)


class Law(NamedTuple):
    """The power law coefficient × FLOPs ^ exponent.

    `low` and `high` are the exponent's confidence interval, and None with only two budgets.
    """

    exponent: float
    low: float | None
    high: float | None
    coefficient: float


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The IsoFLOP analysis of a report's rows.

    The `frontier` is the points that no cheaper one beats. `parameters` and `tokens` are the
    scaling laws of the compute-optimal model, which need two budgets.
    """

    metric: str
    points: list[Point] = dataclasses.field(repr=False)
    frontier: list[Point] = dataclasses.field(repr=False)
    budgets: list[Budget]
    parameters: Law | None
    tokens: Law | None


def scaling_of(comparison: Comparison) -> Scaling | None:
    """The IsoFLOP analysis of the rows that were scored on the same text as the first row.

    None unless they differ in size and in FLOPs.
    """
    ranking = comparison.ranking
    if not ranking.is_lower_better:
        ranking = fair_ranking(
            Ranking("loss"), [run for row in comparison.rows for run in row.runs]
        )
    if not ranking.is_lower_better:  # The tokenizers differ, and no loss compares across them.
        return None
    metric = f"valid.{ranking.name}"
    rows = (x for x in enumerate(comparison.rows) if x[1].group == comparison.rows[0].group)
    points = sorted(filter(None, (_point(*each, metric) for each in rows)), key=lambda x: x.flops)
    alike: list[list[Point]] = []
    for point in points:
        if not alike or point.flops > _SAME_BUDGET * alike[-1][0].flops:
            alike.append([])
        alike[-1].append(point)
    if len(alike) < 2 or max(sizes := [x.parameters for x in points]) < _SAME_SIZE * min(sizes):
        return None
    bests = [min(each, key=lambda x: x.loss) for each in alike]
    lowest = itertools.accumulate((point.loss for point in bests), min)
    frontier = [point for point, loss in zip(bests, lowest, strict=True) if point.loss == loss]
    budgets = [*filter(None, map(_budget, alike))]
    inside = [budget for budget in budgets if not budget.edge]
    return Scaling(
        metric, points, frontier, budgets, _law(inside, "parameters"), _law(inside, "tokens")
    )


def _point(index: int, row: Row, metric: str) -> Point | None:
    flops, parameters, tokens = map(row.cost, ("flops", "active_parameters", "tokens"))
    if flops and parameters and tokens and metric in row.metrics:
        return Point(index, flops, parameters, tokens, row.metrics[metric].mean)
    return None


def _budget(alike: list[Point]) -> Budget | None:
    """The optimum of one FLOP budget, from the best row of each size. It needs three sizes."""
    points = sorted(
        {x.parameters: x for x in sorted(alike, key=lambda x: -x.loss)}.values(),
        key=lambda x: x.parameters,
    )
    # A run that went wrong would bend the parabola.
    least, usual = min(x.loss for x in points), statistics.median_low(x.loss for x in points)
    points = [x for x in points if x.loss <= usual + max(10 * (usual - least), abs(usual) / 2)]
    if len(points) < 3 or points[-1].parameters < _LEAST_SPREAD * points[0].parameters:
        return None
    best, losses = min(points, key=lambda x: x.loss), [x.loss for x in points]
    flops = statistics.geometric_mean(x.flops for x in points)
    sizes, tokens = np.log([(x.parameters, x.tokens) for x in points]).T
    parabola = np.polyfit(sizes, losses, 2)
    lowest = -parabola[1] / (2 * parabola[0]) if parabola[0] > 0 else math.nan
    if best in (points[0], points[-1]) or not sizes[0] < lowest < sizes[-1]:
        is_small = best is points[0] or (best is not points[-1] and losses[0] < losses[-1])
        edge = "smallest" if is_small else "largest"
        return Budget(flops, best.parameters, best.tokens, best.loss, edge, points, [])
    seen, loss = np.interp(lowest, sizes, tokens), float(np.polyval(parabola, lowest))
    return Budget(flops, math.exp(lowest), math.exp(seen), loss, None, points, parabola.tolist())


def _law(budgets: list[Budget], name: str) -> Law | None:
    """Fits a power law to the budgets' "parameters" or "tokens", by least squares in log space."""
    if len(budgets) < 2:
        return None
    from scipy import stats

    fit = stats.linregress(*np.log([(each.flops, getattr(each, name)) for each in budgets]).T)
    slope, coefficient = float(fit.slope), math.exp(fit.intercept)
    if len(budgets) == 2:
        return Law(slope, None, None, coefficient)
    reach = float(fit.stderr * stats.t.ppf((1 + CONFIDENCE) / 2, len(budgets) - 2))
    return Law(slope, slope - reach, slope + reach, coefficient)
