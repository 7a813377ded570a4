"""What in a comparison is more than chance: differences from the baseline, and fields' effects."""

import math
import statistics
from typing import Any, NamedTuple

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


class Bootstrap(NamedTuple):
    """The paired bootstrap's p-value, and the `difference` in the score between its two runs."""

    p: float
    difference: float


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

    A field may matter only where the strongest one is well set, as dropout does at a good rate. So
    it is also tried on the better half of the rows, with the strongest one's effect taken out.
    That counts half.
    """
    first = comparison.rows[0].group
    ranked = [row for row in comparison.rows if comparison.rank(row) and row.group == first]
    rows = ranked + [row for row in comparison.rows if row.has_failed]  # These tie for last.
    ranks = np.array([comparison.rank(row) or (len(ranked) + 1 + len(rows)) / 2 for row in rows])
    levels = {name: _levels(rows, name) for name in comparison.fields if name != GROUP}
    is_known = len(comparison.fields) < len(rows)
    shares = {name: _explained(x, ranks, ranks) if is_known else None for name, x in levels.items()}
    if strongest := max(filter(shares.get, shares), key=lambda x: shares[x] or 0, default=None):
        is_good = ranks <= np.median(ranks)
        good, within = ranks[is_good], levels[strongest][is_good]
        rest = good - [good[within == level].mean() for level in within]
        for name, share in shares.items():
            if share is not None:
                shares[name] = max(share, (_explained(levels[name][is_good], rest, good) or 0) / 2)
    return dict(sorted(shares.items(), key=lambda item: 1 if item[1] is None else -item[1]))


def _levels(rows: list[Row], field: str) -> np.ndarray:
    """A number for each row, which is equal where they are alike in the field."""
    values = [row.values[field] for row in rows]
    if len({*values}) > _MOST_VALUES and all(map(is_number, values)):
        return np.digitize(values, np.quantile(values, [0.25, 0.5, 0.75]))
    numbers = {value: number for number, value in enumerate(values)}
    return np.array([numbers[value] for value in values])


def _explained(levels: np.ndarray, values: np.ndarray, whole: np.ndarray) -> float | None:
    """The variance of `values` that `levels` explain beyond chance, over that of `whole`."""
    parts = [values[levels == level] for level in {*levels}]
    if not (1 < len(parts) <= len(values) / 2 and whole.var()):
        return None
    within = sum(len(part) * part.var() for part in parts) / (len(values) - len(parts))
    return max(0.0, float((values.var(ddof=1) - within) / whole.var(ddof=1)))


def bootstrapped_metric(comparison: Comparison) -> str:
    """The metric that the bootstrap tests: chrF if the rows are ranked by it, and else BLEU."""
    return "chrf" if comparison.ranking.name == "chrf" else "bleu"


def bootstrap_p_values(comparison: Comparison) -> dict[Row, Bootstrap]:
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
            if result := _bootstrap(*pair, metric=bootstrapped_metric(comparison)):
                found[row] = result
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


def _bootstrap(baseline: Summary, run: Summary, *, metric: str) -> Bootstrap | None:
    """The paired bootstrap. None unless both runs kept translations of the same text."""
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
        return Bootstrap(1.0, 0.0)
    tokenize = baseline.bleu_tokenizer.removeprefix("tok:")
    scorer = sacrebleu.CHRF() if metric == "chrf" else sacrebleu.BLEU(tokenize=tokenize, force=True)
    named = [*zip(("baseline", "row"), systems, strict=True)]
    _, results = PairedTest(named, {metric: scorer}, [references], test_type="bs")()  # type: ignore[arg-type]
    scores: Any = next(x for name, x in results.items() if name != "System")
    return Bootstrap(scores[1].p_value, scores[1].score - scores[0].score)
