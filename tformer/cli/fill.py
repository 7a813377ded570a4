"""Prints a masked language model's most probable tokens for each [MASK] in a text."""

from tformer.cli.flags import MODEL_FIELDS, PREDICTING_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model
from tformer.cli.output import candidate_table, open_output

OPTIONS = PREDICTING_OPTIONS | {
    "text": Option("A text with [MASK] for each missing token.", required=True, once=True),
    "top": Option("Candidates to show for each [MASK].", 5, at_least=1),
}
FIELDS = ("mesh.", *MODEL_FIELDS)


def run(arguments: Arguments) -> None:
    """Prints the text with the best candidates in it, then the candidates for each [MASK]."""
    model, _ = open_model(arguments)
    [filled] = model.fill([arguments.options["text"]], top=arguments.options["top"])
    with open_output("-") as output:
        print(filled.text, file=output)
        for number, candidates in enumerate(filled.gaps, 1):
            print(f"\n[MASK] {number}\n{candidate_table(candidates)}", file=output)
