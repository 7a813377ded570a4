"""What a report says in words, beside its table."""

import shlex
from collections.abc import Mapping

from tformer.reports.comparison import Comparison, Row
from tformer.reports.scaling import Law, Scaling
from tformer.reports.settings import GROUP
from tformer.reports.significance import (
    CONFIDENCE,
    MOST_BOOTSTRAPPED,
    Bootstrap,
    difference,
    explained_shares,
)
from tformer.reports.summaries import Found
from tformer.reports.tables import large, shown_path


def headlines(comparison: Comparison, found: Found) -> list[str]:
    """Lines that say how many runs have finished, what the table lacks, and which run is best."""
    states, lines = [run.state for run in found.runs], []
    counts = {x: states.count(x) for x in ("failed", "pruned", "unfinished")}
    counts |= {"not begun": found.waiting, "unreadable and left out": len(found.unreadable)}
    if others := ", ".join(f"{count} {name}" for name, count in counts.items() if count):
        total = len(states) + found.waiting + len(found.unreadable)
        lines.append(f"{states.count('finished')} of {total} finished; {others}.")
    if (baseline := comparison.baseline) and comparison.metric not in baseline.metrics:
        run = comparison.best_run(baseline)
        state = "has not finished" if run.state == "unfinished" else f"has no result ({run.state})"
        lines.append(f"The baseline, {run.name}, {state}, so there are no differences.")
    if lacking := [
        x.name for x in found.runs if x.state == "finished" and comparison.metric not in x.results
    ]:
        lines.append(
            f"{len(lacking)} finished without a finite {comparison.metric}, as {lacking[0]}."
        )
    so_far = " so far" if "unfinished" in states or found.waiting else ""
    for row in comparison.rows:
        method = {name: x for name, x in row.values.items() if name not in comparison.best_over}
        for name in comparison.edges(row):
            value, of = comparison.label({name: row.values[name]}), comparison.label(method)
            lines.append(
                f"{value} is at the edge of what was tried{of and f' for {of}'}: go beyond it."
            )
    sound = [row for row in comparison.rows if comparison.rank(row) and not row.has_mostly_failed]
    winners = {row.group: row for row in sound[::-1]}
    for group, row in sorted(winners.items()):
        among = f" in group {group}" if GROUP in comparison.fields else ""
        best = comparison.best_run(row)
        path = shlex.quote(shown_path(best.path))
        ties = sum(x.group == group and comparison.rank(x) == 1 for x in comparison.rows)
        among += f", of {ties} rows that tie" if ties > 1 else ""
        code = ", with its --experiment" if best.has_own_code else ""
        lines.append(f"Best{so_far}{among}{code}: --checkpoint={path}")
    return lines


def remarks(comparison: Comparison, p_values: Mapping[Row, Bootstrap]) -> list[str]:
    """Notes on how to read the table, and on what in it may mislead."""
    notes = ["Metrics are the mean ± standard error over a row's finished runs; costs are of one."]
    selections = {
        run.values["train.select"] or "min:loss"
        for row in comparison.rows
        for run in row.runs
        if run.results
    }
    if len(selections) == 1 and (select := selections.pop()) != str(comparison.asked):
        notes.append(f"Each run is scored at the step that train.select={select} chose.")
    if comparison.best_over:
        tuned = " and ".join(comparison.best_over)
        is_idle = all(len(rows) == 1 for rows in comparison.tried.values())
        idle = f"No two rows differ in {tuned} alone, so --best_over has left none out."
        notes.append(idle if is_idle else f"Each row is at its own best {tuned}.")
    ranked = [row for rows in comparison.tried.values() for row in rows if row.metrics]
    if len(ranked) > 1 and not any(name.startswith("test.") for name in comparison.other_metrics):
        notes.append(
            "A winner that is chosen on validation text looks a little better there than it is. "
            "Confirm it on the test text, by the sweep's --score_test."
        )
    if any(comparison.rank(row) and row.has_mostly_failed for row in comparison.rows):
        notes.append(
            "A row whose runs mostly failed is ranked after the others, whatever its mean."
        )
    if comparison.ranking is not comparison.asked:
        notes.append(
            f"Tokenizers differ, so {comparison.asked.name} per token does not compare: the rows "
            f"are ranked by {comparison.ranking.name}."
        )
    if GROUP in comparison.fields:
        notes.append(
            "Each group was scored on other text, in other tokens or by another loss, so rows are "
            "ranked only within their group. What mattered, and scaling, are those of the first."
        )
    has_own_loss = any(run.own_loss for row in comparison.rows for run in row.runs)
    if has_own_loss and comparison.ranking.name == "loss":
        notes.append(
            "Where a task has a loss of its own, that is the loss here, and its options may change "
            "it. To rank by the model's plain loss, pass --metric=cross_entropy."
        )
    for fields in map(" and ".join, comparison.idle_fields()):
        notes.append(f"{fields} did nothing: runs that differ only there logged identical losses.")
    for number, row in enumerate(comparison.rows, 1):
        if len({run.values["train.seed"] for run in row.runs}) < len(row.runs):
            names = ", ".join(run.name for run in row.runs)
            notes.append(f"Row {number} has runs of one seed, so its error is too small: {names}.")
    tested = [x for x in comparison.rows if (y := difference(comparison, x)) and y.p is not None]
    if tested:
        notes.append(
            "Intervals and p are of the paired t-test where a row finished the baseline's seeds, "
            "and else of Welch's. They are not corrected for the number of rows."
        )
    if any(sum(run.state == "finished" for run in row.runs) == 2 for row in tested):
        notes.append("With two seeds an interval is very wide. A third narrows it most.")
    if p_values:
        notes.append(
            "The bootstrap is sacreBLEU's, between one run of the row and one of the baseline, for "
            f"the best {MOST_BOOTSTRAPPED} rows. It covers the choice of lines, not that of seeds. "
            "Beside p is the difference between those two runs."
        )
    shares = [(name, x) for name, x in explained_shares(comparison).items() if x and x >= 0.005]
    if shares:
        listed = ", ".join(f"{name} {share:.0%}" for name, share in shares[:5])
        notes.append(f"The share of the ranking that a field explains alone: {listed}.")
    return notes


def of_scaling(scaling: Scaling | None, found: Found) -> list[str]:
    """Lines that give each FLOP budget's compute-optimal size, and the fitted scaling laws."""
    lines = []
    for each in scaling.budgets if scaling else ():
        best = f"{large(each.parameters)} parameters on {large(each.tokens)} tokens"
        lines.append(f"At {large(each.flops)} FLOPs the best size is {best}.")
        if each.edge:
            lines[-1] += (
                f" That is at the edge of the sweep: try sizes beyond the {each.edge}. The fit "
                "leaves this budget out."
            )
    if scaling and scaling.parameters and scaling.tokens:
        lines.append(
            f"The best size grows as FLOPs^{_exponent(scaling.parameters)}, and its tokens as "
            f"FLOPs^{_exponent(scaling.tokens)}."
        )
    if lines and (found.waiting or any(run.state == "unfinished" for run in found.runs)):
        lines.append("Runs are still missing, which may move these sizes and edges.")
    return lines


def failures(found: Found) -> list[str]:
    """A line for each run that failed or cannot be read, with the cause."""
    failed = [f"Failed: {run.name}: {run.cause}" for run in found.runs if run.state == "failed"]
    return failed + [f"Left out: {reason}" for reason in found.unreadable]


def _exponent(law: Law) -> str:
    if law.low is None:
        return f"{law.exponent:.2f} (from two budgets, so with no interval)"
    return f"{law.exponent:.2f} ({CONFIDENCE:.0%} interval {law.low:.2f} to {law.high:.2f})"
