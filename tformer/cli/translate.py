"""Translates with an encoder-decoder, and writes one line for each line that it reads."""

from tformer.cli.arrivals import in_parts
from tformer.cli.flags import MODEL_FIELDS, PREDICTING_OPTIONS, Arguments, Option
from tformer.cli.inputs import READING_FIELDS, input_rows
from tformer.cli.opening import open_model
from tformer.cli.output import json_line, open_output

OPTIONS = PREDICTING_OPTIONS | {
    "input": Option(
        "Lines of text, or what --data.train takes, with the text in --data.source. - is stdin.",
        "-",
        once=True,
    ),
    "output": Option("The file to write; - is stdout.", "-"),
}
FIELDS = ("decode.", "mesh.", "data.prefix", *READING_FIELDS, *MODEL_FIELDS)


def run(arguments: Arguments) -> None:
    """Translates the input in parts, which bounds memory, and answers whenever the input pauses."""
    options = arguments.options
    model, opened = open_model(arguments)
    from tformer.inference.texts import checked_texts
    from tformer.inference.translating import translate_lines, warn_of_cuts

    model.translate([])  # Refuses a model of another kind before any input is awaited.
    rows = input_rows(arguments, opened.experiment.data.mixed[0].source)
    with open_output(options["output"]) as output:
        for first, part in in_parts(rows, options["input"]):
            lines = checked_texts((line for (line,) in part), "lines", first)
            translations = translate_lines(model, lines, first)
            warn_of_cuts(translations, first)
            has_lists = model.decode.num_outputs
            shown = map(json_line, translations.outputs) if has_lists else translations.lines
            print(*shown, sep="\n", file=output, flush=True)
