"""Ranks all runs under a folder in a table, and writes it as CSV, Markdown, LaTeX and a page."""

from tformer.cli.flags import Arguments, Option
from tformer.cli.output import show

METRIC = Option(
    "The validation metric to rank by; min:NAME or max:NAME for one of your own. Unset: the "
    "one that chose the runs' best checkpoints, which is the loss by default."
)
OF_TABLE = {
    "baseline": Option(
        "The row that the others are compared with: a run's folder or name, or FIELD=VALUE,…"
    ),
    "best_over": Option(
        "FIELD,…: one row for each method, at its own best values of these fields, such as "
        "optimizer.learning_rate."
    ),
    "columns": Option(
        "The columns to print and to write as LaTeX and Markdown, by their headers with commas "
        "between. Unset: those two have what varies, the metric and the difference."
    ),
}
OPTIONS = {
    "workdir": Option(
        "The folder to report on: a sweep, a run, or any with runs under it.",
        required=True,
        once=True,
    ),
    "metric": METRIC,
    **OF_TABLE,
    "output": Option("The folder for the report's files. Unset: report/ in the workdir."),
}
FIELDS = ()


def run(arguments: Arguments) -> None:
    """Writes the report's files, and prints its table."""
    from tformer.reports.reporting import report

    show(report(**{name: arguments.options[name] for name in OPTIONS}))
