"""Prints a run's loss, BLEU and chrF on a split, as JSON."""

import json
import logging

from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model
from tformer.errors import ConfigError

OPTIONS = MODEL_OPTIONS | {
    "split": Option("test, valid or train. Unset: test if the run has one, else valid.")
}
FIELDS = ("data.", "decode.")

_log = logging.getLogger(__name__)


def run(arguments: Arguments) -> None:
    """The data is the run's own, unless `--data.*` names other files."""
    split = arguments.options["split"]
    if split not in (None, "test", "valid", "train"):
        raise ConfigError(f"--split must be test, valid or train, not {split!r}")
    model, experiment = open_model(arguments)
    from tformer.data.corpus import open_split
    from tformer.runs.folder import RunFolder
    from tformer.training.evaluation import evaluate_pairs

    split = split or ("test" if experiment.data.test else "valid")
    corpus = open_split(experiment.data, split)
    known = RunFolder(arguments.options["checkpoint"]).record().get("fingerprints", {})
    if f"data.{split}" not in arguments.overrides and corpus.fingerprint != known.get(split):
        _log.warning("the %s data is not what it was when the run trained", split)
    print(json.dumps(evaluate_pairs(model, list(corpus.pairs()), experiment.data.target), indent=2))
