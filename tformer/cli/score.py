"""Prints the log-probability of given text, per line and per token, as JSON Lines."""

import json
from collections.abc import Iterator

from tformer.cli.arrivals import in_parts
from tformer.cli.flags import MODEL_FIELDS, PREDICTING_OPTIONS, Arguments, Option
from tformer.cli.inputs import tabbed_pairs
from tformer.cli.opening import input_encoding, open_model
from tformer.cli.output import open_output
from tformer.data.readers.files import read_lines, zip_lines

OPTIONS = PREDICTING_OPTIONS | {
    "input": Option(
        "Lines of text to score. For an encoder-decoder without --sources, each has a source, a "
        "tab and its translation. - is stdin.",
        "-",
        once=True,
    ),
    "sources": Option(
        "A file of sources or prompts, line-aligned with the texts of --input.", once=True
    ),
    "end": Option(
        "Have a language model score the end token (EOS) too. A translation's score always "
        "includes it.",
        False,
    ),
    "output": Option("The file to write; - is stdout.", "-"),
}
FIELDS = ("data.encoding", "data.prefix", "mesh.", *MODEL_FIELDS)


def run(arguments: Arguments) -> None:
    """Writes one line for each input line. Like `translate`, it answers when the input pauses."""
    options, encoding = arguments.options, input_encoding(arguments)
    model, _ = open_model(arguments)
    from tformer.inference.scoring import score_texts

    needs_sources = model.objective.needs_source
    rows: Iterator[tuple[str, ...]]
    if options["sources"]:
        rows = zip_lines(options["sources"], options["input"], encoding)
    elif needs_sources:
        wanted = "a source, one tab and its translation, or give the sources as --sources=FILE"
        rows = tabbed_pairs(read_lines(options["input"], encoding), wanted)
    else:
        rows = zip(read_lines(options["input"], encoding))
    paired, end = options["sources"] or needs_sources, options["end"]
    model.score([], sources=[] if paired else None, end=end)  # Refuses before input is awaited.
    with open_output(options["output"]) as output:
        for first, part in in_parts(rows, options["input"], options["sources"] or options["input"]):
            sources = [row[0] for row in part] if paired else None
            texts = [row[-1] for row in part]
            for score in score_texts(model, texts, sources, end, first):
                print(json.dumps(vars(score), ensure_ascii=False), file=output)
            output.flush()
