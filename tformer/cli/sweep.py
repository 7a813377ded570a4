"""Runs a hyperparameter sweep and reports on it; the same command finishes what is missing."""

import json

from tformer.cli import supervisor, train, varying
from tformer.cli.flags import Arguments, Option
from tformer.cli.output import show
from tformer.cli.process import set_up_jax
from tformer.cli.report import METRIC, OF_TABLE
from tformer.errors import ConfigError, RunError

OPTIONS = {
    "experiment": train.OPTIONS["experiment"],
    "workdir": Option(
        "The sweep's folder, which holds trials/ and report/. Unset: sweeps/NAME, after the "
        "experiment."
    ),
    "restart": Option("Move the sweep that is in the folder aside, and start anew.", False),
    "dtype": train.OPTIONS["dtype"],
    **varying.OPTIONS,
    "metric": METRIC,
    **OF_TABLE,
    "trial": Option(
        "Run only the trial with this number, from 0, and print its results.", at_least=0
    ),
    "print_trials": Option(
        "Check the trials, print the number and state of each, and stop.", False
    ),
    "score_test": Option(
        "Score the test split too, also for trials that have already finished.", False
    ),
    "retry": Option("Retry the trials that failed earlier.", False),
    "workers": Option(
        "Train so many trials at a time, in processes that divide this machine's GPUs and cores "
        "among them. Unset: one process has them all.",
        at_least=1,
    ),
    "together": Option(
        "Train up to this many trials at once under vmap. Unset: one by one.", at_least=1
    ),
}
FIELDS = ("",)


def run(arguments: Arguments) -> None:
    """Runs the sweep and prints the report's table. The command fails if every trial failed."""
    options, experiment = arguments.options, train.chosen_experiment(arguments)
    chosen = varying.chosen_sweep(arguments, experiment)
    set_up_jax(arguments)
    from tformer.sweeps import running
    from tformer.sweeps.trials import SweepFolder
    from tformer.sweeps.worker import Worker

    workdir = train.chosen_workdir(arguments, "sweeps")
    table, link = {name: options[name] for name in OF_TABLE}, supervisor.link()
    worker = Worker(options["together"] or 1, options["score_test"], link.pipe.send, link.crashes)
    if options["restart"] and (options["print_trials"] or options["trial"] is not None):
        raise ConfigError(
            "--restart starts a whole sweep anew: leave --trial and --print_trials out"
        )
    if options["workers"] and options["trial"] is not None:
        raise ConfigError("--trial runs one trial, so it has no use for --workers")
    if options["restart"] and link.is_first:
        running.move_aside(experiment, workdir, chosen, worker, options["metric"], table)
    folder = SweepFolder(experiment, workdir)
    retry = options["retry"] and link.is_first
    if options["print_trials"]:
        folder.select_by(options["metric"])
        running.check_trials(trials := running.listed_trials(folder, chosen), options["metric"])
        running.check_table(folder, trials, table)
        for trial in trials:
            show(f"{trial.number}\t{trial.state()}\t{trial.name}")
    elif (number := options["trial"]) is not None:
        results = running.run_one(folder, chosen, worker, options["metric"], number, retry)
        show(json.dumps(results, indent=2))
    else:
        report, trials = running.run_sweep(folder, chosen, worker, options["metric"], retry, table)
        link.pipe.send(report.text)
        if all(trial.state() == "failed" for trial in trials):
            raise RunError("every trial failed")
