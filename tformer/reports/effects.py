"""Which of the varied fields mattered most."""

import numpy as np

from tformer.config.ranking import is_number
from tformer.reports.comparison import Comparison
from tformer.reports.settings import GROUP

_MOST_VALUES = 8  # A numeric field with more values, as in a random search, is cut into quartiles.


def explained_shares(comparison: Comparison) -> dict[str, float | None]:
    """For each field, the share of the variance in the rows' ranks that it explains; largest first.

    The share is Kelley's ε², which subtracts what chance explains. Using ranks keeps a diverged run
    from dominating it. It is None unless there are two rows for each value, and more rows than
    fields. Only the first group counts.
    """
    first = comparison.rows[0].group
    ranked = [row for row in comparison.rows if comparison.rank(row) and row.group == first]
    rows = ranked + [row for row in comparison.rows if row.has_failed]  # These tie for last.
    ranks = np.array([comparison.rank(row) or (len(ranked) + 1 + len(rows)) / 2 for row in rows])
    shares = dict[str, float | None]()
    for field in (field for field in comparison.fields if field != GROUP):
        values = [row.values[field] for row in rows]
        if len({*values}) > _MOST_VALUES and all(map(is_number, values)):
            values = np.digitize(values, np.quantile(values, [0.25, 0.5, 0.75])).tolist()
        parts = [ranks[[x == value for x in values]] for value in {*values}]
        if 1 < len(parts) <= len(rows) / 2 and len(comparison.fields) < len(rows) and ranks.var():
            within = sum(len(part) * part.var() for part in parts) / (len(rows) - len(parts))
            shares[field] = max(0.0, float(1 - within / ranks.var(ddof=1)))
        else:
            shares[field] = None
    return dict(sorted(shares.items(), key=lambda item: 1 if item[1] is None else -item[1]))
