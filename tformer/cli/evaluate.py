"""Prints a model's metrics on a split, as JSON."""

import json
import logging

from tformer.cli import cluster
from tformer.cli.flags import MODEL_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model
from tformer.errors import ConfigError

OPTIONS = (
    MODEL_OPTIONS
    | {"split": Option("test, valid or train. Unset: test if the run has one, else valid.")}
    | cluster.OPTIONS
)
FIELDS = ("data.", "decode.", "mesh.", "options.")

_log = logging.getLogger(__name__)


def run(arguments: Arguments) -> None:
    """The data is the run's own, unless `--data.*` names other files."""
    model, opened = open_model(arguments)
    from tformer.data.splits import open_split
    from tformer.training.evaluation import evaluate_text
    from tformer.training.run import build_task
    from tformer.training.task import evaluate

    experiment, run = opened.experiment, opened.run
    if not (run or experiment.data.test or experiment.data.valid or experiment.data.train):
        raise ConfigError("an imported model has no data of its own: give --data.test=FILE")
    if run and experiment.task:
        task = build_task(experiment, run)
        split = _chosen(arguments, task.splits, "test" in task.splits)
        found = task.fingerprints.get(split)
        metrics = evaluate(task, model.params, split, final=True)
    else:  # The built-in task would need the training data too.
        split = _chosen(arguments, ("test", "valid", "train"), bool(experiment.data.test))
        corpus = open_split(experiment, split)
        found = corpus.fingerprint
        metrics = evaluate_text(model, list(corpus.examples()), experiment, final=True)
    known = run.record().get("fingerprints", {}).get(split) if run else found
    if f"data.{split}" not in arguments.overrides and found != known:
        _log.warning("the %s data is not what it was when the run trained", split)
    print(json.dumps(metrics, indent=2))


def _chosen(arguments: Arguments, splits: tuple[str, ...], has_test: bool) -> str:
    split = arguments.options["split"] or ("test" if has_test else "valid")
    if split not in splits:
        raise ConfigError(f"--split must be one of {', '.join(splits)}, not {split!r}")
    return split
