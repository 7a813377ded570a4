"""From an experiment as it was given to the final config, with the source of each value.

`resolve` does it for the command, `tformer.train`, each trial of a sweep and `--print_config`. The
sources end up in `experiment.origin.sources`, and in `config.json`. A value comes as given from:

    default         the field's declaration, in `config/`
    recipe          the built-in experiment that was named, or that the user's file builds on
    repeated run    the `config.json` that was named as the experiment
    file            the user's experiment file or Python program
    override        a flag, a sweep, or the overrides of `load_experiment`

or is filled in, by these steps in turn, from:

    parent          the run that `train.branch_from` names
    this run        the record of the run that resumes, or of an earlier trial of its sweep
    older format    that record, if the value only stands for what an older format did
    launch          this launch: absolute paths, today's date, and the hub's present commits
    starting model  the model that `train.init_from` names
    data            the training data: a classifier's labels
    budget          `train.tokens`, `train.epochs` and the like, which decide `train.steps`
"""

import datetime
from typing import Any

from tformer.config.experiment import (
    Branch,
    Experiment,
    Source,
    filled,
    flatten,
    has_role,
    ignored_fields,
    with_origin,
)
from tformer.config.fields import Role, Suggested, from_json
from tformer.config.record import (
    DEFAULTS,
    Record,
    given_values,
    has_record,
    of_older_format,
    record_values,
    values_to_repeat,
)
from tformer.config.schedules import check_length, with_budget
from tformer.config.sections import BUDGETS
from tformer.data.readers.hub import commits_of
from tformer.data.readers.locate import absolute
from tformer.errors import ConfigError
from tformer.runs.checkpoints import choose_step
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.naming import split_step
from tformer.runs.resuming import recorded_run
from tformer.tasks.finetuning import with_starting_model
from tformer.tasks.selection import row_length_of
from tformer.tasks.task import Task
from tformer.tasks.text_data import with_labels, with_tokenizer_file


def resolve(experiment: Experiment, run: RunFolder, sibling: Record | None = None) -> Experiment:
    """The config with which the experiment trains in `run`. Nothing is written.

    `sibling` is the record of another trial of the same sweep. Two values need more than this
    looks at, and follow when the run starts: see `pin_hub_commits` and `count_steps`.
    """
    experiment = with_origin(experiment, sources=_given_sources(experiment), is_resolved=True)
    experiment = _inherit_from_parent(experiment, run)
    experiment = _keep_recorded_values(experiment, run, sibling)
    experiment = with_tokenizer_file(filled(experiment, "launch", _folder_and_date(experiment)))
    experiment = with_starting_model(experiment, recorded_run(experiment, run))
    experiment = with_labels(experiment)
    # Until the task is built, the size of its rows and epochs is known from the last launch only.
    has_costs = experiment.train.budget and run.config_file.exists()
    costs = run.record().get("costs", {}) if has_costs else {}
    row_length = row_length_of(experiment) or costs.get("row_length", 1)
    return with_budget(experiment, row_length, costs.get("rows_per_epoch"))


def pin_hub_commits(experiment: Experiment) -> Experiment:
    """The experiment with a commit for each hub data set. The hub is asked for missing ones."""
    return filled(experiment, "launch", {"data.commits": commits_of(experiment.data)})


def count_steps(experiment: Experiment, task: Task) -> Experiment:
    """The experiment with the `train.steps` that its budget comes to on the task's data."""
    if (train := experiment.train).counts_epochs and not task.rows_per_epoch:
        raise ConfigError(f"{train.budget} needs a task with rows_per_epoch: use train.steps")
    experiment = with_budget(experiment, task.row_length, task.rows_per_epoch)
    check_length(experiment)
    return experiment


def is_chosen(experiment: Experiment, name: str) -> bool:
    """Whether the user chose the field's value, for this run or for the one that it repeats."""
    return experiment.origin.sources[name] in ("repeated run", "file", "override")


def _given_sources(experiment: Experiment) -> dict[str, Source]:
    """Where each value came from, before any is filled in."""
    origin = experiment.origin
    base = (
        values_to_repeat(origin.repeated.record) if origin.repeated else origin.recipe or DEFAULTS
    )

    def source(name: str, value: Any) -> Source:
        if name in origin.overridden:
            return "override"
        if name not in base or value != base[name]:
            return "file"
        if name in DEFAULTS and value == DEFAULTS[name]:
            return "default"
        return "repeated run" if origin.repeated else "recipe"

    return {name: source(name, value) for name, value in flatten(experiment).items()}


def _inherit_from_parent(experiment: Experiment, run: RunFolder) -> Experiment:
    """Gives a branch its parent's value in each field that the user has not chosen.

    An experiment of the user's own states the whole of a run, so it inherits nothing.
    """
    if not (name := experiment.train.branch_from):
        return experiment
    branch = _recorded_branch(run, name) or _new_branch(name)
    name, values = f"{branch.parent}@{branch.step}", flatten(experiment)
    repeated = experiment.origin.repeated
    if repeated and given_values(repeated.record)["train.branch_from"] != name:
        repeated = None  # The parent's config.json gave the values, and this is no repeat of it.
    experiment = with_origin(experiment, branch=branch, repeated=repeated)

    chosen = {x for x in values if is_chosen(experiment, x) or not experiment.origin.is_built_in}
    inherited = {x: branch.values[x] for x in values.keys() & branch.values.keys() - chosen}
    has_own_length = any(values[x] for x in chosen if has_role(x, Role.BUDGET))
    replaced = {f"train.{each}" for each in BUDGETS} if has_own_length else {"train.branch_steps"}
    inherited |= dict.fromkeys(replaced - chosen)
    return filled(experiment, "parent", inherited | {"train.branch_from": name})


def _keep_recorded_values(
    experiment: Experiment, run: RunFolder, sibling: Record | None
) -> Experiment:
    """Takes what the experiment leaves open from the record of its run, parent or `sibling`."""
    has_begun = run.config_file.exists() and run.has_begun()
    goes_on = has_begun or experiment.origin.branch
    recorded_by = run if has_begun else recorded_run(experiment, run)
    if not (record := recorded_by.record() if goes_on else sibling):
        return experiment
    recorded, data = record_values(record), experiment.data
    kept = {
        "data.date": data.date or recorded.get("data.date", ""),
        "data.commits": tuple(dict.fromkeys((*recorded.get("data.commits", ()), *data.commits))),
    }
    # A later version's recipe may differ in fields that the code does not read.
    unread = ignored_fields(experiment).keys() & recorded.keys() - {*record.get("derived", ())}
    kept |= {x: recorded[x] for x in unread - kept.keys() - experiment.origin.overridden.keys()}
    if has_begun:
        kept["train.select"] = experiment.train.select or recorded.get("train.select", "")
        kept["model.labels"] = experiment.model.labels or recorded.get("model.labels", ())
    experiment = filled(with_origin(experiment, has_begun=has_begun), "this run", kept)
    if not goes_on:
        return experiment
    values = flatten(experiment)
    former = {
        name: recorded[name]
        for name in of_older_format(record)
        if values[name] == recorded[name] or not is_chosen(experiment, name)
    }
    sources = {**experiment.origin.sources, **dict.fromkeys(former, "older format")}
    return with_origin(filled(experiment, "older format", former), sources=sources)


def _folder_and_date(experiment: Experiment) -> dict[str, Any]:
    return {
        "data.dir": absolute(experiment.data.dir),
        "data.date": experiment.data.date or str(datetime.date.today()),
    }


def _new_branch(name: str) -> Branch:
    """The branch point that `name`, such as RUN@STEP, means, read from the parent's folder."""
    folder, step = split_step(name)
    if not has_record((parent := RunFolder(folder)).path):
        raise ConfigError(
            f"train.branch_from={name} names no run folder: write RUN@STEP or RUN@latest"
        )
    record, number = parent.record(), choose_step(parent, step or "latest")
    values, before = given_values(record), record.get("branch", {"step": 0, "batches": []})
    own = [number - before["step"], values["train.batch_tokens"]]
    return Branch(str(parent.path), [*before["batches"], own], values)


def _recorded_branch(run: RunFolder, name: str) -> Branch | None:
    """The branch point in the run's own record, if the run has saved and `name` is its parent.

    So a branch that has a checkpoint no longer needs its parent's folder.
    """
    if not (run.config_file.exists() and saved_steps(run) and "branch" in (record := run.record())):
        return None
    noted: dict[str, Any] = record["branch"]
    spellings = ("", f"@{noted['step']}", "@best", "@latest")
    folders = (name.removesuffix(x) for x in spellings if name.endswith(x))
    if all(str(RunFolder(each).path) != noted["parent"] for each in folders):
        return None
    values = given_values(record) | {x: from_json(value) for x, value in noted["values"].items()}
    values |= {name: Suggested(values[name]) for name in noted.get("suggested", ())}
    return Branch(noted["parent"], noted["batches"], values)
