"""The report as one HTML file that needs no network."""

import importlib.resources

import jinja2

from tformer.sweeps.charts import COLOURS, charts
from tformer.sweeps.comparison import Comparison
from tformer.sweeps.tables import Cells


def to_html(title: str, comparison: Comparison, cells: Cells, notes: list[str]) -> str:
    """Every text is escaped, by Jinja or, inside a chart, by Matplotlib."""
    source = importlib.resources.files("tformer.sweeps").joinpath("page.html").read_text("utf-8")
    curves, effects = charts(comparison)
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=title, cells=cells, notes=notes, colours=COLOURS, curves=curves, effects=effects
    )
