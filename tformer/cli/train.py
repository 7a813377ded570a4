"""Trains, evaluates and saves; the same command resumes. This is the default command."""

import json
import shlex
from pathlib import Path

from tformer.cli import cluster
from tformer.cli.flags import Arguments, Option
from tformer.cli.output import show
from tformer.cli.paths import typed_here
from tformer.cli.process import set_up_jax
from tformer.config.experiment import Experiment, override, with_origin
from tformer.config.loading import repeated_folder
from tformer.config.record import to_record

OPTIONS = {
    "experiment": Option(
        "A name from `list` or a Python file. A run's config.json, or the file in its code/, "
        "repeats it.",
        "numbers",
    ),
    "workdir": Option(
        "The run folder. Unset: runs/ and the experiment's name, or a run's with _again."
    ),
    "print_config": Option("Print the config as JSON, with all overrides in, and stop.", False),
} | cluster.OPTIONS
FIELDS = ("",)


def run(arguments: Arguments) -> None:
    """Prints the results as JSON."""
    options = arguments.options
    experiment, workdir = chosen_experiment(arguments, "train"), chosen_workdir(arguments, "runs")
    if experiment.train.init_from:
        from tformer.runs.folder import RunFolder
        from tformer.training.finetuning import check_overrides, with_starting_model

        set_up_jax(options)
        experiment = with_starting_model(experiment, RunFolder(workdir))
        check_overrides(experiment, arguments.overrides)
    if options["print_config"]:
        show(json.dumps(to_record(experiment), indent=2))
        return
    set_up_jax(options)
    from tformer.training.run import run_experiment

    show(json.dumps(run_experiment(experiment, workdir), indent=2))


def chosen_workdir(arguments: Arguments, parent: str) -> str | Path:
    """That of `--workdir`, or one under `parent` that is named for the experiment."""
    name = arguments.options["experiment"]
    repeated = repeated_folder(name)
    default = Path(parent, f"{repeated.name}_again" if repeated else Path(name).stem)
    return arguments.options["workdir"] or default


def chosen_experiment(arguments: Arguments, command: str) -> Experiment:
    """That of `--experiment`, with the flags' values, and the command for its record."""
    assert arguments.experiment, "--experiment has a default"
    overrides = typed_here(arguments.overrides, arguments.experiment.data, always=False)
    launch = {"command": shlex.join(["tformer", command, *arguments.typed])}
    return with_origin(override(arguments.experiment, overrides), launch=launch)
