"""Writes one translated line for each line that it reads."""

from tformer.cli.arrivals import in_parts
from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import input_encoding, open_model
from tformer.cli.output import open_output
from tformer.data.files import read_lines

OPTIONS = MODEL_OPTIONS | {
    "input": Option("A text file, compressed or not; - is stdin.", "-", once=True),
    "output": Option("The file to write; - is stdout.", "-"),
}
FIELDS = ("decode.", "mesh.", "data.encoding", "data.prefix")


def run(arguments: Arguments) -> None:
    """Works in parts, so memory stays bounded, and answers whenever the input pauses."""
    options = arguments.options
    model, _ = open_model(arguments)
    from tformer.inference.texts import checked_texts
    from tformer.inference.translating import translate_lines, warn_of_cuts

    model.translate([])  # Refuses a model of another kind before any input is awaited.
    rows = zip(read_lines(options["input"], input_encoding(arguments)))
    with open_output(options["output"]) as output:
        for first, part in in_parts(rows, options["input"]):
            lines = checked_texts((line for (line,) in part), "lines", first)
            translations = translate_lines(model, lines, first)
            warn_of_cuts(translations, first)
            print(*translations.lines, sep="\n", file=output, flush=True)
