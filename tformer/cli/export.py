"""Writes a model as a folder that Hugging Face `transformers` loads."""

from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model

OPTIONS = MODEL_OPTIONS | {
    "output": Option("The folder to write, which must be new or empty.", required=True),
    "model_type": Option(
        "The Hugging Face model family to write, such as mistral. Unset: an imported model's own, "
        "or else the one that fits best."
    ),
}
FIELDS = ()


def run(arguments: Arguments) -> None:
    """Exports the model of `--checkpoint` into `--output`, and prints nothing."""
    model, _ = open_model(arguments)
    from tformer.runs.exporting import export

    export(model, arguments.options["output"], model_type=arguments.options["model_type"])
