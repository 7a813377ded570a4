"""From a folder of runs to a table, in the terminal and in files."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tformer.config.ranking import ranking_for
from tformer.data.writing import check_replaceable
from tformer.explain.inline import inline_frame
from tformer.reports import formats, notes, tables
from tformer.reports.comparison import Comparison, Row
from tformer.reports.page import to_html
from tformer.reports.scaling import Scaling, scaling_of
from tformer.reports.significance import bootstrap_p_values
from tformer.reports.summaries import AXES, summarise
from tformer.runs.folder import StoragePath, storage_path, write_whole

# A report's files end in this comment, by which they are told from files of the user's own.
_STAMP = "Written by tformer report"
_COMMENTS = {"table.md": "\n<!-- {} -->\n", "table.tex": "% {}\n", "index.html": "\n<!-- {} -->\n"}
# How to know the files that lack it: CSV, which has no comments, and those of tformer 0.1 and 0.2.
_UNSTAMPED = {
    "table.csv": r"\Arank,.*,runs,causes\n",
    "table.md": r"\n- Metrics are the mean",
    "table.tex": r"\A% Needs the package booktabs\.\n% Metrics are the mean",
    "index.html": r'aria-label="Colour of the curves"',
}
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A comparison of runs, which prints as the ranked table. A notebook shows its page inline.

    `rows` are those of the CSV file, best first, each with its runs' `folders` too. `scaling` is
    None unless the runs differ in size and in FLOPs.
    """

    rows: list[dict[str, Any]]
    text: str
    scaling: Scaling | None
    _compared: list[Row] = dataclasses.field(compare=False)
    _page: str = dataclasses.field(compare=False)

    @functools.cached_property
    def curves(self) -> dict[str, np.ndarray]:
        """Every logged value as one long table, by column. Its `row` is an index into `rows`."""
        return _long_table(self._compared)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return inline_frame("Report", self._page)


def report(
    workdir: str | Path,
    *,
    metric: str | None = None,
    baseline: str | Path | None = None,
    best_over: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    output: str | Path | None = None,
) -> Report:
    """Compares all runs in or under `workdir`, and writes the table and the page to `output`.

    The keywords are the flags of the command. The result prints as the ranked table, and has its
    `rows`, the `curves` of all runs, and any `scaling` laws.

    >>> [row["rank"] for row in tformer.report("runs/numbers", output="report").rows]
    [1]
    """
    root = storage_path(workdir)
    check_report_folder(folder := root / "report" if output is None else storage_path(output))
    found = summarise(root)
    ranking = ranking_for(metric, (run.values["train.select"] for run in found.runs if run.results))
    baseline = None if baseline is None else str(baseline)
    comparison = Comparison(found.runs, ranking, baseline, listed(best_over))
    p_values, scaling = bootstrap_p_values(comparison), scaling_of(comparison)
    rows, whole = tables.records(comparison, p_values), tables.columns(comparison, p_values)
    chosen = tables.named(comparison, whole, listed(columns))
    words = {
        "remarks": notes.remarks(comparison, p_values),
        "failures": notes.failures(found),
        "scaling": notes.of_scaling(scaling, found),
        "headlines": notes.headlines(comparison, found),  # Last, where a terminal leaves off.
    }
    words = {kind: [*map(formats.printable, lines)] for kind, lines in words.items()}
    brief = tables.cells(chosen or tables.for_a_paper(comparison) or whole)
    said = [line for lines in words.values() for line in lines]
    files = {
        "table.csv": formats.to_csv(rows),
        "table.md": formats.to_markdown(brief, said),
        "table.tex": formats.to_latex(brief, said),
        "index.html": to_html(formats.printable(root.name), comparison, whole, words, scaling),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_whole(folder / name, text + _COMMENTS.get(name, "").format(_STAMP))
    _log.info("Wrote %s in %s", ", ".join(files), folder)
    for record, row in zip(rows, comparison.rows, strict=True):
        record["folders"] = [str(run.path) for run in row.runs]
    text = formats.to_text(tables.cells(chosen or whole), said)
    return Report(rows, text, scaling, comparison.rows, files["index.html"])


def listed(names: str | Sequence[str] | None) -> list[str]:
    """Names that were given as a list, or as text with commas."""
    parts = names.split(",") if isinstance(names, str) else names or ()
    return [name.strip() for name in parts if name.strip()]


def check_report_folder(folder: StoragePath) -> None:
    """Refuses a folder in which a report would replace a file that is not an earlier report's."""
    for name, pattern in _UNSTAMPED.items():
        check_replaceable(folder / name, rf"{_STAMP}\W*\Z|{pattern}")


def _long_table(rows: list[Row]) -> dict[str, np.ndarray]:
    parts: list[dict[str, Any]] = []
    headers = "row", "run", "seed", "split", "metric", *AXES, "value"
    for number, row in enumerate(rows):
        for run, split in ((each, split) for each in row.runs for split in each.logs):
            along = dict.fromkeys(AXES, np.nan) | run.along(split)
            names = {
                "row": number,
                "run": run.name,
                "seed": run.values["train.seed"],
                "split": split,
            }
            for metric, values in run.logs[split].items():
                if metric not in AXES:
                    columns = names | {"metric": metric} | along | {"value": values}
                    parts.append(
                        {name: _column(x, ~np.isnan(values)) for name, x in columns.items()}
                    )
    return {name: np.concatenate([part[name] for part in parts] or [[]]) for name in headers}


def _column(values: Any, kept: np.ndarray) -> np.ndarray:
    return np.broadcast_to(
        np.array(values, object if isinstance(values, str) else None), kept.shape
    )[kept]
