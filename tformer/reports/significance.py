"""What in a comparison is more than chance: differences from the baseline, and fields' effects."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from tformer.config.ranking import is_number
from tformer.reports.comparison import Comparison, Row
from tformer.reports.settings import GROUP
from tformer.reports.summaries import Summary

CONFIDENCE = 0.95
MOST_BOOTSTRAPPED = 20  # Rows. Each takes about half a second for a thousand lines.
# The tokenizers of `data.bleu_tokenizer`. Any other name in a file could make sacreBLEU download.
_BLEU_TOKENIZERS = {f"tok:{name}" for name in ("13a", "intl", "zh", "char", "none")}
_MOST_LINES = 20_000  # sacreBLEU holds all of its resamples at once.
_MOST_VALUES = 8  # A numeric field with more values, as in a random search, is cut into quartiles.


class Difference(NamedTuple):
    """A row's difference from the baseline. With one run on either side, only `mean` is known."""

    mean: float
    error: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    paired: bool | None = None


def difference(comparison: Comparison, row: Row) -> Difference | None:
    """A row's difference from the baseline, or None if the two cannot be compared.

    Its test is the paired t-test if both rows finished the same seeds, and else Welch's.
    """
    if not (baseline := comparison.against_baseline(row)):
        return None
    own, theirs = (each.metrics[comparison.metric] for each in (row, baseline))
    mean = own.mean - theirs.mean
    if own.error is None or theirs.error is None:
        return Difference(mean)
    ours, others = (_by_seed(each, comparison.metric) for each in (row, baseline))
    freedom: float = own.runs - 1
    if paired := ours.keys() == others.keys() and len(ours) == own.runs == theirs.runs:
        error = statistics.stdev(ours[seed] - others[seed] for seed in ours) / own.runs**0.5
    elif error := math.hypot(own.error, theirs.error):
        freedom = 1 / sum(((x.error or 0) / error) ** 4 / (x.runs - 1) for x in (own, theirs))
    if error <= 1e-9 * abs(mean):  # With no spread, as a coarse metric may have, t is undefined.
        return Difference(mean, 0.0, paired=paired)
    from scipy import stats

    low, high = map(float, stats.t.interval(CONFIDENCE, freedom, mean, error))
    p = 2 * float(stats.t.sf(abs(mean) / error, freedom))
    return Difference(mean, error, low, high, p, paired)


def explained_shares(comparison: Comparison) -> dict[str, float | None]:
    """For each field, the share of the variance in the rows' ranks that it explains; largest first.

    The share is Kelley's ε², which subtracts what chance explains. Using ranks keeps a diverged run
    from dominating it. It is None unless there are two rows for each value, and more rows than
    fields. It covers only the rows of the first group, which were scored on the same text.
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


def bootstrapped_metric(comparison: Comparison) -> str:
    """The metric that the bootstrap tests: chrF if the rows are ranked by it, and else BLEU."""
    return "chrf" if comparison.ranking.name == "chrf" else "bleu"


def bootstrap_p_values(comparison: Comparison) -> dict[Row, float]:
    """sacreBLEU's paired bootstrap on the validation text, for the best rows that translated it.

    It compares two runs: those of the lowest seed that both rows have, or else each one's lowest.
    """
    found, rows = {}, [row for row in comparison.rows if comparison.against_baseline(row)]
    for row in rows[:MOST_BOOTSTRAPPED]:
        assert comparison.baseline
        own, theirs = _bleu_runs_by_seed(row), _bleu_runs_by_seed(comparison.baseline)
        if own and theirs:
            seed = min(own.keys() & theirs.keys(), default=None)
            pair = (runs[min(runs) if seed is None else seed] for runs in (theirs, own))
            if (p := _bootstrap(*pair, metric=bootstrapped_metric(comparison))) is not None:
                found[row] = p
    return found


def _by_seed(row: Row, metric: str) -> dict[int, float]:
    return {x.values["train.seed"]: x.results[metric] for x in row.runs if metric in x.results}


def _bleu_runs_by_seed(row: Row) -> dict[int, Summary]:
    """The row's runs that have a BLEU score from a known tokenizer, by seed."""
    runs = (
        run
        for run in row.runs
        if "valid.bleu" in run.results and run.bleu_tokenizer in _BLEU_TOKENIZERS
    )
    return {run.values["train.seed"]: run for run in runs}


def _bootstrap(baseline: Summary, run: Summary, *, metric: str) -> float | None:
    """The paired bootstrap's p-value. None unless both runs kept translations of the same text."""
    import sacrebleu
    from sacrebleu.significance import PairedTest

    def lines(summary: Summary, kind: str) -> list[str]:
        file = summary.path / "scored" / f"valid.{kind}.txt"
        try:
            return file.read_bytes().decode().split("\n")[:-1]
        except (OSError, ValueError):  # A run may lack the files, or keep them private.
            return []

    references = lines(baseline, "references")
    systems = [lines(x, "translations") for x in (baseline, run)]
    is_whole = all(len(each) == len(references) for each in systems)
    is_same_text = references == lines(run, "references")
    if not (is_whole and is_same_text and 0 < len(references) <= _MOST_LINES):
        return None
    if systems[0] == systems[1]:  # sacreBLEU would give these its lowest p-value.
        return 1.0
    tokenize = baseline.bleu_tokenizer.removeprefix("tok:")
    scorer = sacrebleu.CHRF() if metric == "chrf" else sacrebleu.BLEU(tokenize=tokenize, force=True)
    named = [*zip(("baseline", "row"), systems, strict=True)]
    _, results = PairedTest(named, {metric: scorer}, [references], test_type="bs")()  # type: ignore[arg-type]
    return next(x for name, x in results.items() if name != "System")[1].p_value  # type: ignore[union-attr]
