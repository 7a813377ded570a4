"""The texts that `--input` names: lines, or a column of whatever training can read."""

import dataclasses
import os
from collections.abc import Iterable, Iterator

from tformer.cli.flags import Arguments
from tformer.cli.opening import check_not_read, typed_data
from tformer.config.sections import DataConfig
from tformer.data.normalizing import is_blank
from tformer.data.readers.columns import Example
from tformer.data.readers.files import read_lines
from tformer.errors import ConfigError, InputError

READING_FIELDS = ("data.source", "data.format", "data.delimiter", "data.encoding")


def input_rows(arguments: Arguments, column: str, second: str | None = None) -> Iterable[Example]:
    """The rows of `--input`: the lines of plain text, or the `column` of any other format.

    With a `second` column, each row is a pair, and plain text has a tab between the two. Only a TSV
    file can do without the names of its columns.
    """
    from tformer.data.corpus import format_of, open_corpus
    from tformer.data.readers import locate

    # Only the flags count: the training files' format and encoding say nothing about the input's.
    name, typed = arguments.options["input"], typed_data(arguments)
    data: DataConfig = dataclasses.replace(
        typed, test=name, source=column, target=second or "", documents="lines"
    )
    are_pairs = second is not None
    asks_for_column = typed.source or typed.target or typed.delimiter
    if name == "-" or (os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name))):
        if asks_for_column or typed.format not in ("auto", "text"):
            raise ConfigError("a pipe is read as lines of text: give a table as --input=FILE")
        return _of_lines(read_lines(name, data.encoding), are_pairs)
    is_prefix = not os.path.exists(name) and locate.aligned_files(data, name, (column,))
    if not (is_prefix or name.startswith(("hf:", "numbers:"))):
        if not locate.exists(data, name):
            raise InputError(f"cannot read {name}: there is no such file, compressed or not")
        paths = [*filter(locate.holds_text, locate.files(data, "test", name, ()))]
        check_not_read(arguments, paths)
        formats = {format_of(path, data) for path in paths}
        if formats == {"text"} and not asks_for_column:
            lines = (line for path in paths for line in read_lines(path, data.encoding))
            return _of_lines(lines, are_pairs)
        if not column and formats - {"text", "tsv"}:
            flags = "--data.source" + " and --data.target" * are_pairs
            raise ConfigError(f"say with {flags} which column of {name} to read")
    data = dataclasses.replace(data, source=column or "1", target=second or "2" * are_pairs)
    corpus = open_corpus(data, "test", 1 + are_pairs, is_input=True)
    check_not_read(arguments, corpus.files)
    if corpus.holds_ids:
        raise InputError(f"{name} holds token ids, and this command reads text")
    return corpus.examples()


def tabbed_pairs(lines: Iterable[str], wanted: str) -> Iterator[tuple[str, str]]:
    """Splits each line at its one tab. `wanted` tells the error what a line should hold."""
    for number, line in enumerate(lines, 1):
        if not is_blank(line) and (tabs := line.count("\t")) != 1:
            raise InputError(f"line {number} of --input has {tabs} tabs: write {wanted}")
        first, _, second = line.partition("\t")
        yield first, second


def _of_lines(lines: Iterable[str], are_pairs: bool) -> Iterable[Example]:
    return tabbed_pairs(lines, "a text, one tab and the other text") if are_pairs else zip(lines)
