"""Loss against learning rate at three widths on `shakespeare`, with and without µP.

    python -m benchmarks.width_transfer WORKDIR [--data FOLDER]

Runs what is missing of two sweeps in WORKDIR, and draws docs/width_transfer.svg.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import tformer
from benchmarks.plots import COLOURS, DOCS, save_svg

SHORT = {"train.steps": 200, "train.batch_tokens": 1024, "train.eval_samples": 0}
RATE = "optimizer.learning_rate"


def main() -> None:
    """Prints each width's best rate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--data", help="a folder with input.txt, in place of the download")
    arguments = parser.parse_args()
    values = (
        SHORT | {"data.held_out": 0.03} | ({"data.dir": arguments.data} if arguments.data else {})
    )
    figure = Figure((8, 3.2), layout="constrained")
    kinds = ("plain", "Without µP", None), ("mup", "With model.mup_base_width=32", 32)
    for axes, (name, title, base) in zip(figure.subplots(1, 2, sharey=True), kinds, strict=True):
        experiment = tformer.load_experiment("shakespeare", values | {"model.mup_base_width": base})
        rows = tformer.sweep(experiment, arguments.workdir / name, "width").rows
        for width, colour in zip(sorted({x["model.d_model"] for x in rows}), COLOURS, strict=False):
            points = [(x[RATE], x["valid.loss"]) for x in rows if x["model.d_model"] == width]
            rates, losses = zip(*sorted(points), strict=True)
            axes.semilogx(rates, losses, ".-", color=colour, label=f"d_model {width}")
            axes.plot(*points[0], "*", color=colour, markersize=13)
            print(f"{title}, width {width}: loss {points[0][1]:.3f} at a rate of {points[0][0]}")
        axes.set(title=title, xlabel="learning rate (a star marks the best)")
        axes.set_xticks(rates, list(map(str, rates)))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("validation loss")
    figure.axes[1].legend(frameon=False)
    save_svg(figure, DOCS / "width_transfer.svg")


if __name__ == "__main__":
    main()
