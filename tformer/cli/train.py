"""Trains, evaluates and saves; the same command resumes. This is the default command."""

import json
import logging
from pathlib import Path

from tformer.cli import cluster
from tformer.cli.flags import Arguments, Option
from tformer.cli.process import set_up_jax
from tformer.config.experiment import Experiment, override
from tformer.config.record import to_record
from tformer.errors import ConfigError

OPTIONS = {
    "experiment": Option("A name from `list`, a Python file, or a run's config.json.", "numbers"),
    "workdir": Option(
        "The run folder. Unset: runs/ and the experiment's name, or a run's with _again."
    ),
    "print_config": Option("Print the config as JSON, with all overrides in, and stop.", False),
} | cluster.OPTIONS
FIELDS = ("",)

_log = logging.getLogger(__name__)


def run(arguments: Arguments) -> None:
    """Prints the results as JSON."""
    options = arguments.options
    experiment, workdir = chosen_experiment(arguments), chosen_workdir(arguments, "runs")
    if experiment.train.init_from:
        from tformer.runs.folder import RunFolder
        from tformer.training.finetuning import check_overrides, with_starting_model

        set_up_jax(options)
        experiment = with_starting_model(experiment, RunFolder(workdir))
        check_overrides(experiment, arguments.overrides)
    if options["print_config"]:
        print(json.dumps(to_record(experiment), indent=2))
        return
    set_up_jax(options)
    from tformer.training.run import run_experiment

    print(json.dumps(run_experiment(experiment, workdir), indent=2))


def chosen_workdir(arguments: Arguments, parent: str) -> str | Path:
    """That of `--workdir`, or one under `parent` that is named for the experiment."""
    file = Path(arguments.options["experiment"])
    # Every run's file has this name. Its own folder says which run it is.
    name = f"{file.resolve().parent.name}_again" if file.name == "config.json" else file.stem
    return arguments.options["workdir"] or Path(parent, name)


def chosen_experiment(arguments: Arguments) -> Experiment:
    """That of `--experiment`, with the flags' values."""
    assert arguments.experiment, "--experiment has a default"
    experiment, given = override(arguments.experiment, arguments.overrides), arguments.overrides
    for split in ("valid", "test"):
        name = getattr(experiment.data, split)
        if name and "data.train" in given and f"data.{split}" not in given:
            if name == "numbers:valid":  # Most likely, --experiment was forgotten.
                raise ConfigError(
                    "the experiment `numbers` would validate your --data.train on number words: "
                    "add --experiment=translation, language_model or cloze"
                )
            _log.warning(
                "--data.train is yours, but data.%s is still the experiment's %s: "
                "give your own, or clear it with --data.%s=",
                *(split, name, split),
            )
    return experiment
