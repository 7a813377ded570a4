"""Prints a run's loss, BLEU and chrF on a split, as JSON."""

import json

from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model
from tformer.errors import ConfigError

OPTIONS = MODEL_OPTIONS | {
    "split": Option("test, valid or train. Unset: test if the run has one, else valid.")
}
FIELDS = ("data.", "decode.")


def run(arguments: Arguments) -> None:
    """The data is the run's own, unless `--data.*` names other files."""
    split = arguments.options["split"]
    if split not in (None, "test", "valid", "train"):
        raise ConfigError(f"--split must be test, valid or train, not {split!r}")
    model, experiment = open_model(arguments)
    from tformer.data.corpus import open_split
    from tformer.training.evaluation import evaluate_pairs

    data = experiment.data
    pairs = list(open_split(data, split or ("test" if data.test else "valid")).pairs())
    print(json.dumps(evaluate_pairs(model, pairs, data.target), indent=2))
