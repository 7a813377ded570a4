"""Writes one translated line for each line that it reads."""

import dataclasses
import os
from collections.abc import Iterable

from tformer.cli.arrivals import in_parts
from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import check_not_read, open_model
from tformer.cli.output import open_output
from tformer.config.experiment import Experiment, override
from tformer.config.sections import DataConfig
from tformer.data.columns import Example
from tformer.data.files import read_lines
from tformer.errors import ConfigError, InputError

OPTIONS = MODEL_OPTIONS | {
    "input": Option(
        "Lines of text, or what --data.train takes, with the text in --data.source. - is stdin.",
        "-",
        once=True,
    ),
    "output": Option("The file to write; - is stdout.", "-"),
}
FIELDS = (
    *("decode.", "mesh.", "data.prefix"),
    *("data.source", "data.format", "data.delimiter", "data.encoding"),
)


def run(arguments: Arguments) -> None:
    """Works in parts, so memory stays bounded, and answers whenever the input pauses."""
    options = arguments.options
    model, opened = open_model(arguments)
    from tformer.inference.texts import checked_texts
    from tformer.inference.translating import translate_lines, warn_of_cuts

    model.translate([])  # Refuses a model of another kind before any input is awaited.
    rows = _rows(arguments, opened.experiment.data.mixed[0].source)
    with open_output(options["output"]) as output:
        for first, part in in_parts(rows, options["input"]):
            lines = checked_texts((line for (line,) in part), "lines", first)
            translations = translate_lines(model, lines, first)
            warn_of_cuts(translations, first)
            print(*translations.lines, sep="\n", file=output, flush=True)


def _rows(arguments: Arguments, column: str) -> Iterable[Example]:
    """Plain text is read by lines, and anything else by the `column` that training read."""
    from tformer.data import locate
    from tformer.data.corpus import format_of, open_corpus

    # How the training files were saved says nothing of these.
    name, typed = arguments.options["input"], override(Experiment(), arguments.overrides).data
    data: DataConfig = dataclasses.replace(typed, test=name, source=column, documents="lines")
    asks_for_column = typed.source or typed.delimiter
    if name == "-" or (os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name))):
        if asks_for_column or typed.format not in ("auto", "text"):
            raise ConfigError("a pipe is read as lines of text: give a table as --input=FILE")
        return zip(read_lines(name, data.encoding))
    is_prefix = not os.path.exists(name) and locate.aligned_files(data, name, (column,))
    if not (is_prefix or name.startswith(("hf:", "numbers:"))):
        if not locate.exists(data, name):
            raise InputError(f"cannot read {name}: there is no such file, compressed or not")
        paths = [*filter(locate.holds_text, locate.files(data, "test", name, ()))]
        check_not_read(arguments, paths)
        formats = {format_of(path, data) for path in paths}
        if formats == {"text"} and not asks_for_column:
            return ((line,) for path in paths for line in read_lines(path, data.encoding))
        if not column and formats - {"text", "tsv"}:
            raise ConfigError(f"say with --data.source which column of {name} to translate")
    corpus = open_corpus(dataclasses.replace(data, source=column or "1"), "test", 1)
    check_not_read(arguments, corpus.files)
    if corpus.holds_ids:
        raise InputError(f"{name} holds token ids, and translate reads text")
    return corpus.examples()
