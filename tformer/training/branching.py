"""Branches (`train.branch_from`): runs that continue from another's checkpoint and settings."""

from collections.abc import Mapping
from typing import Any

from tformer.config.experiment import (
    Experiment,
    flatten,
    has_role,
    own_parts,
    with_origin,
    with_values,
)
from tformer.config.fields import Suggested, from_json
from tformer.config.loading import load_experiment
from tformer.config.origin import Branch
from tformer.config.record import given_values, has_record, require_code
from tformer.config.roles import Role
from tformer.config.sections import BUDGETS
from tformer.data.cache import fingerprint
from tformer.errors import ConfigError, RunError
from tformer.runs.checkpoints import choose_step, notes
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.naming import split_step
from tformer.runs.resuming import changes, check_code, data_changes


def as_branch(experiment: Experiment, run: RunFolder) -> Experiment:
    """The experiment with its parent's value in each field that the user has not chosen.

    One without `train.branch_from` is returned as it is.
    """
    if not (name := experiment.train.branch_from) or experiment.origin.branch:
        return experiment
    branch, chosen = _recorded_branch(run, name) or _new_branch(name), _chosen_fields(experiment)
    name, values = f"{branch.parent}@{branch.step}", flatten(experiment)
    repeated = experiment.origin.repeated
    if repeated and given_values(repeated.record)["train.branch_from"] != name:
        repeated = None  # The parent's config.json gave the values, and this is no repeat of it.
    experiment = with_origin(experiment, branch=branch, repeated=repeated)
    record = settling_run(experiment, run).record()
    # A built-in experiment may only be the default, where the user forgot to name the parent's.
    parts = [x for x in record.get("own_code", []) if experiment.origin.is_built_in or _is_fixed(x)]
    require_code(record, experiment, parts)

    inherited = {x: branch.values[x] for x in values.keys() & branch.values.keys() - chosen}
    budgets = {f"train.{each}" for each in BUDGETS}
    has_own_length = any(values[x] for x in chosen if has_role(x, Role.BUDGET))
    inherited |= dict.fromkeys((budgets if has_own_length else {"train.branch_steps"}) - chosen)
    return with_values(experiment, inherited | {"train.branch_from": name})


def settling_run(experiment: Experiment, run: RunFolder) -> RunFolder:
    """The run whose record and tokenizer apply: `run`, or its parent until a branch has saved."""
    branch = experiment.origin.branch
    return RunFolder(branch.parent) if branch and not saved_steps(run) else run


def check_branch(
    experiment: Experiment, run: RunFolder, fingerprints: Mapping[str, str] | None = None
) -> None:
    """Refuses a new branch whose model, tokenizer or task differs from its parent's.

    With `fingerprints`, the data is compared too.
    """
    if experiment.train.branch_steps and not experiment.origin.branch:
        raise ConfigError("train.branch_steps needs a --train.branch_from=RUN@STEP")
    if (parent := settling_run(experiment, run)) is run:
        return
    if parent.path == run.path:
        raise RunError(f"a branch of {run.path} is a new run: give it another --workdir")
    record = parent.record()
    differences = [
        f"{name} was {was!r} and is {now!r}"
        for name, (was, now) in changes(record, experiment).items()
        if has_role(name, Role.OF_WEIGHTS)
        or not (has_role(name, Role.FREE_IN_BRANCH) or name.startswith("options."))
    ]
    parts = [*filter(_is_fixed, own_parts(experiment))]
    differences += [f"its {x} is new" for x in parts if x not in record.get("own_code", ())]
    differences += [] if fingerprints is None else data_changes(record, experiment, fingerprints)
    if differences:
        raise ConfigError(
            f"a branch has the model and the data of {parent.path} ({'; '.join(differences)}): "
            "undo that, or to take only its weights, use --train.init_from"
        )
    check_code(parent, record, experiment, parts)


def parent_digest(experiment: Experiment) -> str | None:
    """The fingerprint of the checkpoint that a branch starts from. None for any other run."""
    branch = experiment.origin.branch
    return branch and fingerprint(notes(RunFolder(branch.parent), branch.step).get("digests"))


def _is_fixed(part: str) -> bool:
    """Whether a branch must keep this part of the user's code as its parent had it."""
    return part not in ("optimizer", "schedule")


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


def _chosen_fields(experiment: Experiment) -> set[str]:
    """The fields that count as the user's choice, which a branch does not inherit.

    Those are all fields of the user's own experiment, and the changed ones of a built-in one.
    """
    values, origin = flatten(experiment), experiment.origin
    if not (origin.is_built_in and origin.file):
        return set(values)
    shipped = flatten(load_experiment(origin.file.stem))
    return {x for x in values if x in origin.overridden or values[x] != shipped.get(x)}
