"""From a folder of runs to a table, in the terminal and in files."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from tformer.config.ranking import ranking_for
from tformer.data.writing import check_replaceable
from tformer.runs.storage import Place, place_of, write_whole
from tformer.sweeps import tables
from tformer.sweeps.comparison import GROUP, Comparison
from tformer.sweeps.page import to_html
from tformer.sweeps.summaries import summarise

# By these, the files of a report of any version are told from the user's own.
_MARKS = {
    "table.csv": r"\Arank,.*,runs,causes\n",
    "table.md": r"\n- Metrics are the mean",
    "table.tex": r"\A% Needs the package booktabs\.\n% Metrics are the mean",
    "index.html": r'aria-label="Colour of the curves"',
}
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`rows` are those of the CSV file, best first. Printed, it is the table."""

    rows: list[dict[str, Any]]
    text: str

    def __repr__(self) -> str:
        return self.text


def report(
    workdir: str | Path,
    *,
    metric: str | None = None,
    baseline: str | None = None,
    output: str | Path | None = None,
) -> Report:
    """Compares all runs in or under `workdir`, as the command does, whose flags these are."""
    root = place_of(workdir)
    check_report_folder(folder := root / "report" if output is None else place_of(output))
    runs, unreadable = summarise(root)
    ranking = ranking_for(metric, (run.values["train.select"] for run in runs if run.results))
    comparison = Comparison(runs, ranking, baseline)
    notes = list(map(tables.printable, _notes(comparison, unreadable)))
    rows, cells = tables.records(comparison), tables.cells(comparison)
    files = {
        "table.csv": tables.to_csv(rows),
        "table.md": tables.to_markdown(cells, notes),
        "table.tex": tables.to_latex(cells, notes),
        "index.html": to_html(tables.printable(root.name), comparison, cells, notes),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_whole(folder / name, text)
    _log.info("Wrote %s in %s", ", ".join(files), folder)
    return Report(rows, tables.to_text(cells, notes))


def check_report_folder(folder: Place) -> None:
    """Refuses a folder in which a report would replace a file that is not an earlier report's."""
    for name, mark in _MARKS.items():
        check_replaceable(folder / name, mark)


def _notes(comparison: Comparison, unreadable: list[str]) -> list[str]:
    notes = ["Metrics are the mean ± standard error over a row's finished runs; costs are of one."]
    selections = {
        run.values["train.select"] or "min:loss"
        for row in comparison.rows
        for run in row.runs
        if run.results
    }
    if len(selections) == 1 and (select := selections.pop()) != str(comparison.asked):
        notes.append(f"Each run is scored at the step that train.select={select} chose.")
    if comparison.ranking is not comparison.asked:
        notes.append(
            f"Tokenizers differ, so {comparison.asked.name} per token does not compare: the rows "
            f"are ranked by {comparison.ranking.name}."
        )
    if GROUP in comparison.fields:
        notes.append(
            "Each group was scored on other text, or in other tokens, so rows are ranked only "
            "within their group."
        )
    for fields in map(" and ".join, comparison.idle_fields()):
        notes.append(f"{fields} did nothing: runs that differ only there logged identical losses.")
    for number, row in enumerate(comparison.rows, 1):
        if len({run.values["train.seed"] for run in row.runs}) < len(row.runs):
            names = ", ".join(run.name for run in row.runs)
            notes.append(f"Row {number} has runs of one seed, so its error is too small: {names}.")
    runs = [run for row in comparison.rows for run in row.runs]
    notes += [f"Failed: {run.name}: {run.cause}" for run in runs if run.state == "failed"]
    return notes + [f"Left out: {reason}" for reason in unreadable]
