"""Writes an HTML page that visualises a model's attention on a sentence."""

import re
from pathlib import Path

from tformer.cli.flags import MODEL_FIELDS, MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model
from tformer.cli.output import is_stream, open_output, show
from tformer.data.writing import check_replaceable
from tformer.errors import ConfigError

OPTIONS = MODEL_OPTIONS | {
    "checkpoint": Option(
        f"{MODEL_OPTIONS['checkpoint'].doc} Unset: three made-up word vectors.", once=True
    ),
    "text": Option(
        "The sentence to explain. For a masked language model, it may hold [MASK].", once=True
    ),
    "target": Option(
        "For an encoder-decoder: the translation to follow. Unset: the model's own.", once=True
    ),
    "compare": Option(
        "A second sentence, to compare how the model treats a word that is in both.", once=True
    ),
    "layers": Option("The layers whose attention to show, such as 0,5,11. Unset: all."),
    "output": Option("The HTML file to write; - is stdout.", "page.html"),
}
FIELDS = ("decode.", "data.prefix", *MODEL_FIELDS)


def run(arguments: Arguments) -> None:
    """Writes the page, and prints its path."""
    from tformer.explain.rendering import PAGE_MARK

    options = arguments.options
    with open_output(name := options["output"]) as output:
        page = _of_model(arguments) if options["checkpoint"] else _of_toy(arguments)
        if not is_stream(name):
            check_replaceable(Path(name), PAGE_MARK)
        output.write(page)
    if options["output"] != "-":
        show(options["output"])


def _of_model(arguments: Arguments) -> str:
    text, layers = arguments.options["text"], arguments.options["layers"]
    if text is None:
        raise ConfigError(f"--text needs a value. {OPTIONS['text'].doc}")
    if layers and not re.fullmatch(r" *\d{1,6}( *, *\d{1,6})* *", layers):
        raise ConfigError(f"--layers must be whole numbers with commas between, not {layers!r}")
    model, _ = open_model(arguments)
    texts = {name: arguments.options[name] for name in ("target", "compare")}
    return model.explain(text, **texts, layers=layers and [*map(int, layers.split(","))]).html


def _of_toy(arguments: Arguments) -> str:
    from tformer.explain.rendering import toy_page

    of_a_model = ("step", "experiment", "target", "compare", "layers")
    if given := [*(name for name in of_a_model if arguments.options[name]), *arguments.overrides]:
        raise ConfigError(f"--{given[0]} needs a --checkpoint")
    return toy_page(arguments.options["text"] or "the river bank").html
