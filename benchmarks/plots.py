"""What the manual's plots share."""

from pathlib import Path
from typing import Any

import matplotlib

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DOCS = Path(__file__).parents[1] / "docs"


def save_svg(figure: Any, path: Path) -> None:
    """Saves a plot as SVG, with its text as text, and the same bytes for the same plot."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tformer"}):
        figure.savefig(path, metadata={"Date": None})
