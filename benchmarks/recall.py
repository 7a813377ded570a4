"""Recall against the number of pairs, for attention, a recurrent mixer and their hybrid.

    python -m benchmarks.recall WORKDIR

Runs what is missing of the sweep `mixers` of `recall` in WORKDIR, and draws docs/recall.svg.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import tformer
from benchmarks.plots import COLOURS, DOCS, save_svg

_LINES = {  # By the length of the pattern.
    0: ("Attention in both blocks", "o-"),
    1: ("Gated DeltaNet in both", "s-"),
    2: ("Gated DeltaNet, then attention", "x--"),
}


def main() -> None:
    """Prints each mixer's accuracies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    rows = tformer.sweep(
        "recall", parser.parse_args().workdir, "mixers", metric="max:accuracy"
    ).rows
    axes = Figure((6, 3.2), layout="constrained").subplots()
    for (blocks, (label, form)), colour in zip(_LINES.items(), COLOURS, strict=False):
        own = (row for row in rows if len(row["model.pattern"]) == blocks)
        points = sorted((row["options.pairs"], 100 * row["valid.accuracy"]) for row in own)
        pairs, accuracies = zip(*points, strict=True)
        axes.semilogx(pairs, accuracies, form, color=colour, label=label, fillstyle="none")
        print(label, *(f"{count} pairs: {accuracy:.1f}%" for count, accuracy in points), sep="; ")
    axes.set(xlabel="key-value pairs in a row", ylabel="values recalled (%)", ylim=(0, 105))
    axes.set_xticks(pairs, list(map(str, pairs)))
    axes.minorticks_off()
    axes.legend(frameon=False, loc="lower left")
    save_svg(axes.figure, DOCS / "recall.svg")


if __name__ == "__main__":
    main()
