"""Trains, evaluates and saves; the same command resumes. This is the default command."""

import json
import shlex
from pathlib import Path

from tformer.cli import cluster
from tformer.cli.flags import Arguments, Option
from tformer.cli.output import show
from tformer.cli.paths import resolve_data_paths
from tformer.cli.process import set_up_jax
from tformer.config.experiment import Experiment, override, with_origin
from tformer.config.loading import repeated_folder

OPTIONS = {
    "experiment": Option(
        "The experiment: a name from `list`, or a Python file. A run's config.json, or the file "
        "in its code/, repeats that run.",
        "numbers",
    ),
    "workdir": Option(
        "The run folder. Unset: runs/NAME, after the experiment, or for a repeat or a branch "
        "after the original run, with _again or _branch."
    ),
    "restart": Option(
        "Move the run that is in the folder aside, to FOLDER_old_1, and train anew.", False
    ),
    "dtype": Option(
        "Short for --train.base_dtype: bfloat16 halves the memory of the frozen weights under LoRA."
    ),
    "print_config": Option(
        "Check the config, print it as JSON with all overrides applied, and stop.", False
    ),
} | cluster.OPTIONS
FIELDS = ("",)


def run(arguments: Arguments) -> None:
    """Trains and prints the results as JSON, or with `--print_config` prints only the config."""
    options = arguments.options
    experiment, workdir = chosen_experiment(arguments), chosen_workdir(arguments, "runs")
    set_up_jax(arguments)
    from tformer.training.launch import config_of, launch

    action = config_of if options["print_config"] else launch
    show(json.dumps(action(experiment, workdir, options["restart"]), indent=2))


def chosen_workdir(arguments: Arguments, parent: str) -> str | Path:
    """The folder of `--workdir`, or one under `parent` named after the experiment or its run."""
    name = arguments.options["experiment"]
    repeated = repeated_folder(name)
    default = Path(parent, f"{repeated.name}_again" if repeated else Path(name).stem)
    if branch := arguments.overrides.get("train.branch_from"):
        default = Path(parent, f"{Path(branch).name.replace('@', '_')}_branch")
    return arguments.options["workdir"] or default


def chosen_experiment(arguments: Arguments) -> Experiment:
    """The experiment of `--experiment` with the overrides, and the command line for its record."""
    assert arguments.experiment, "--experiment has a default"
    overrides = resolve_data_paths(arguments.overrides, arguments.experiment.data, always=False)
    if dtype := arguments.options["dtype"]:
        overrides = overrides | {"train.base_dtype": dtype}
    launch = {"command": shlex.join(["tformer", *arguments.typed])}
    return with_origin(override(arguments.experiment, overrides), launch=launch)
