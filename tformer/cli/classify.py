"""Prints a classifier's labels for each text or pair, with probabilities, as JSON Lines."""

from typing import TYPE_CHECKING

from tformer.cli.arrivals import in_parts
from tformer.cli.flags import MODEL_FIELDS, PREDICTING_OPTIONS, Arguments, Option
from tformer.cli.inputs import READING_FIELDS, input_rows
from tformer.cli.opening import open_model
from tformer.cli.output import json_line, open_output

if TYPE_CHECKING:
    from tformer.runs.loading import Checkpoint

OPTIONS = PREDICTING_OPTIONS | {
    "input": Option(
        "Lines of text, or a table with the columns that training read. - is stdin.", "-", once=True
    ),
    "pairs": Option(
        "Read each line as two texts with a tab between. This is implied if the model was trained "
        "on pairs.",
        False,
    ),
    "top": Option(
        "How many of the most probable labels to print for each input. Unset: all.", at_least=1
    ),
    "output": Option("The file to write; - is stdout.", "-"),
}
FIELDS = (*READING_FIELDS, "data.target", "mesh.", *MODEL_FIELDS)


def run(arguments: Arguments) -> None:
    """Writes one line for each input row, with the most probable label first."""
    options = arguments.options
    model, opened = open_model(arguments)
    from tformer.inference.classifying import classify

    model.classify([])  # Refuses a model of another kind before any input is awaited.
    rows = input_rows(arguments, *_columns(arguments, opened))
    with open_output(options["output"]) as output:
        for first, part in in_parts(rows, options["input"]):
            found = classify(model, part, options["top"], first)
            print(*map(json_line, found), sep="\n", file=output, flush=True)


def _columns(arguments: Arguments, opened: "Checkpoint") -> list[str]:
    """The input's columns: by default, those that training read.

    Either of `--data.source` and `--data.target` replaces a single column, and both make a pair.
    """
    data, ran = opened.experiment.data.mixed[0], opened.run.record()["data"] if opened.run else {}
    typed = [name for x in ("source", "target") if (name := arguments.overrides.get(f"data.{x}"))]
    was_pair = ran.get("source") and ran.get("target")
    named = typed if typed and not was_pair else [x for x in (data.source, data.target) if x]
    return ["", ""] if arguments.options["pairs"] and len(named) < 2 else named or ["text"]
