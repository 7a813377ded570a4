"""Prints an embedding vector for each text, as JSON Lines."""

from tformer.cli.arrivals import in_parts
from tformer.cli.flags import DTYPE_OPTION, MODEL_FIELDS, MODEL_OPTIONS, Arguments, Option
from tformer.cli.inputs import READING_FIELDS, input_rows
from tformer.cli.opening import open_model
from tformer.cli.output import open_output

OPTIONS = (
    MODEL_OPTIONS
    | DTYPE_OPTION
    | {
        "input": Option(
            "Lines of text, or a table with the text in --data.source. - is stdin.", "-", once=True
        ),
        "output": Option("The file to write; - is stdout.", "-"),
    }
)
FIELDS = (*READING_FIELDS, "mesh.", *MODEL_FIELDS)


def run(arguments: Arguments) -> None:
    """Writes one list of numbers for each input row."""
    options = arguments.options
    model, _ = open_model(arguments)
    from tformer.inference.embedding import embed
    from tformer.inference.texts import checked_texts

    model.embed([])  # Refuses a model that cannot embed, before any input is awaited.
    rows = input_rows(arguments, arguments.overrides.get("data.source", ""))
    with open_output(options["output"]) as output:
        for first, part in in_parts(rows, options["input"]):
            texts = checked_texts((text for (text,) in part), "texts", first)
            for vector in embed(model, model.pooling, texts, first):
                print(f"[{', '.join(map(str, vector))}]", file=output)
            output.flush()
