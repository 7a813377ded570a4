"""Prints the log-probability of given text, per line and per token, as JSON Lines."""

import dataclasses
import json
from collections.abc import Iterator

from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import input_encoding, open_model, open_output
from tformer.data.files import read_lines, zip_lines
from tformer.errors import InputError

OPTIONS = MODEL_OPTIONS | {
    "input": Option(
        "Lines of text; for a translator, of a source, a tab and it. - is stdin.", "-", once=True
    ),
    "sources": Option(
        "A file of sources or prompts, line-aligned with the texts of --input.", once=True
    ),
    "end": Option(
        "Have a language model score the end token too. A translator always does.", False
    ),
    "output": Option("The file to write; - is stdout.", "-"),
}
FIELDS = ("data.encoding", "data.prefix", "mesh.")


def run(arguments: Arguments) -> None:
    """One line out for each line in."""
    options, encoding = arguments.options, input_encoding(arguments)
    model, _ = open_model(arguments)
    rows: list[tuple[str, ...]]
    if options["sources"]:
        rows = list(zip_lines(options["sources"], options["input"], encoding))
    elif model.config.translates:
        rows = list(_tabbed_pairs(options["input"], encoding))
    else:
        rows = list(zip(read_lines(options["input"], encoding)))
    paired = options["sources"] or model.config.translates
    sources = [row[0] for row in rows] if paired else None
    with open_output(options["output"]) as output:
        for score in model.score([row[-1] for row in rows], sources=sources, end=options["end"]):
            print(json.dumps(dataclasses.asdict(score), ensure_ascii=False), file=output)


def _tabbed_pairs(path: str, encoding: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip() and (tabs := line.count("\t")) != 1:
            raise InputError(
                f"line {number} of --input={path} has {tabs} tabs: write a source, one tab and its "
                "translation, or give the sources as --sources=FILE"
            )
        source, _, text = line.partition("\t")
        yield source, text
