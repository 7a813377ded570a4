"""From a folder of runs to a table, in the terminal and in files."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from tformer.runs.storage import place_of, write_whole
from tformer.sweeps import tables
from tformer.sweeps.comparison import Comparison
from tformer.sweeps.page import to_html
from tformer.sweeps.ranking import Ranking
from tformer.sweeps.summaries import summarise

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
    metric: str = "loss",
    baseline: str | None = None,
    output: str | Path | None = None,
) -> Report:
    """Compares all runs in or under `workdir`, as the command does, whose flags these are."""
    root, ranking = place_of(workdir), Ranking(metric)
    validated = [f"valid.{name}" for name in ("loss", ranking.name, f"sample_{ranking.name}")]
    runs, unreadable = summarise(root, ["train.loss", *validated])
    comparison = Comparison(runs, ranking, baseline)
    notes = list(map(tables.printable, _notes(comparison, unreadable)))
    rows, cells = tables.records(comparison), tables.cells(comparison)
    files = {
        "table.csv": tables.to_csv(rows),
        "table.md": tables.to_markdown(cells, notes),
        "table.tex": tables.to_latex(cells, notes),
        "index.html": to_html(tables.printable(root.name), comparison, cells, notes),
    }
    folder = root / "report" if output is None else place_of(output)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_whole(folder / name, text)
    _log.info("Wrote %s in %s", ", ".join(files), folder)
    return Report(rows, tables.to_text(cells, notes))


def _notes(comparison: Comparison, unreadable: list[str]) -> list[str]:
    notes = ["Metrics are the mean ± standard error over a row's finished runs; costs are of one."]
    other_tokens = any(name.startswith("tokenizer.") for name in comparison.fields)
    if other_tokens and comparison.ranking.name in ("loss", "perplexity"):
        notes.append("Tokenizers differ, so losses do not compare: rank by bits_per_byte or bleu.")
    for rank, row in enumerate(comparison.rows, 1):
        if len({run.values["train.seed"] for run in row.runs}) < len(row.runs):
            notes.append(f"Row {rank} has runs of one seed, so its error is too small.")
    runs = [run for row in comparison.rows for run in row.runs]
    notes += [f"Failed: {run.name}: {run.cause}" for run in runs if run.state == "failed"]
    return notes + [f"Left out: {reason}" for reason in unreadable]
