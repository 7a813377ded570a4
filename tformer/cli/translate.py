"""Writes one translated line for each line that it reads."""

import itertools
import sys

from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import input_encoding, open_model, open_output
from tformer.data.files import read_lines

OPTIONS = MODEL_OPTIONS | {
    "input": Option("A text file, compressed or not; - is stdin.", "-", once=True),
    "output": Option("The file to write; - is stdout.", "-"),
}
FIELDS = ("decode.", "mesh.", "data.encoding", "data.prefix")

_LINES_AT_ONCE = 10_000


def run(arguments: Arguments) -> None:
    """Works in parts, so memory stays bounded. A line typed at a terminal is answered at once."""
    options = arguments.options
    model, _ = open_model(arguments)
    from tformer.inference.translating import translate_lines, warn_of_cuts

    model.translate([])  # Refuses a model of another kind before any input is awaited.
    lines = read_lines(options["input"], input_encoding(arguments))
    size = 1 if options["input"] == "-" and sys.stdin.isatty() else _LINES_AT_ONCE
    with open_output(options["output"]) as output:
        first = 0
        while part := list(itertools.islice(lines, size)):
            translations = translate_lines(model, part, first)
            warn_of_cuts(translations, first)
            print(*translations.lines, sep="\n", file=output, flush=True)
            first += len(part)
