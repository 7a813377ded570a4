"""Prints a model's metrics on a split, as JSON."""

import contextlib
import json
from collections.abc import Collection
from typing import TYPE_CHECKING

from tformer.cli import cluster
from tformer.cli.flags import MODEL_FIELDS, PREDICTING_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model
from tformer.cli.output import show
from tformer.config.experiment import Experiment, has_role, with_origin, with_values
from tformer.config.fields import Role
from tformer.config.record import given_values, require_code
from tformer.errors import ConfigError, RunError, TformerError

if TYPE_CHECKING:
    from tformer.data.mixture import Parts
    from tformer.inference.model import Model
    from tformer.runs.folder import Metrics, RunFolder

OPTIONS = (
    PREDICTING_OPTIONS
    | {
        "split": Option(
            "The split to score: test, valid or train. Unset: the one whose --data.* flag you "
            "give, or else test if there is one, or else valid."
        )
    }
    | cluster.OPTIONS
)
FIELDS = ("data.", "decode.", "mesh.", *MODEL_FIELDS)


def run(arguments: Arguments) -> None:
    """Scores the model on the run's own data, unless `--data.*` names other files."""
    model, opened = open_model(arguments)
    experiment, run = opened.experiment, opened.run
    if not (run or any(x.test or x.valid or x.train for x in experiment.data.mixed)):
        raise ConfigError("an imported model has no data of its own: give --data.test=FILE")
    if run and "task" in run.record().get("own_code", ()):
        metrics = _by_own_task(arguments, model, experiment, run)
    else:  # The built-in task would need the training data too.
        metrics = _on_text(arguments, model, experiment, run)
    from tformer.runs.folder import without_texts

    changes = {x: y for x, y in arguments.overrides.items() if x.startswith(MODEL_FIELDS)}
    show(json.dumps(({"overrides": changes} if changes else {}) | without_texts(metrics), indent=2))


def _on_text(
    arguments: Arguments, model: "Model", experiment: Experiment, run: "RunFolder | None"
) -> "Metrics":
    """The metrics of the model's built-in objective on the chosen split."""
    from tformer.data.mixture import fingerprint_of, open_split, open_unfiltered
    from tformer.tasks.evaluation import evaluate_sets
    from tformer.tasks.objectives import objective_for

    model.require_head("evaluate")
    has_test = any(source.test for source in experiment.data.mixed)
    split = _chosen_split(arguments, experiment, ("test", "valid", "train"), has_test)
    if is_named := split in _named_splits(arguments):
        sets = open_unfiltered(with_values(experiment, {"data.reader_version": 2}), split)
    else:
        _check_no_source_is_chosen(arguments, run)
        sets = open_split(experiment, split)
        _check_unchanged(arguments, experiment, run, split, fingerprint_of(sets))
    metrics = evaluate_sets(objective_for(model.config), model, sets, final=True)
    if run and is_named:
        metrics |= _seen_in_training(sets, experiment, run)
    if _named_splits(arguments):
        names = ", ".join(corpus.name for _, corpus in sets.values())
        return {"data": names if is_named else f"held out of {names}"} | metrics
    return metrics


def _check_no_source_is_chosen(arguments: Arguments, run: "RunFolder | None") -> None:
    """Refuses a per-source flag for a run on a mixture, whose sources keep their own values."""
    flags = [name for name in arguments.overrides if has_role(name, Role.PER_SOURCE)]
    if flags and run and any(run.record()["data"].get(x) for x in ("mixture", "weights")):
        raise ConfigError(
            f"each source of this run has its own {flags[0]}, and is scored with it: leave the "
            "flag out, or name the text to score with --data.test=FILE"
        )


def _seen_in_training(sets: "Parts", experiment: Experiment, run: "RunFolder") -> "Metrics":
    """Counts the examples of `sets` that the run trained on, if its data is still on this disk."""
    from tformer.data.mixture import fingerprint_of, open_split
    from tformer.data.overlap import Scored

    record = run.record()
    data = {name: x for name, x in given_values(record).items() if name.startswith("data.")}
    ran = with_values(experiment, data)
    names = [name for x in ran.data.mixed for name in (x.train, x.valid, x.test)]
    if "hf:" in "".join(names) or "://" in ran.data.dir:
        return {}
    with contextlib.suppress(TformerError):
        sources = open_split(ran, "train")
        scored, trained = ([x.corpus for x in parts.values()] for parts in (sets, sources))
        forms = {(bool(x.mapped), x.holds_ids) for x in [*scored, *trained]}
        if len(forms) == 1 and fingerprint_of(sources) == record["fingerprints"]["train"]:
            return {"seen_in_training": Scored({"test": scored}).count_in(trained)}
    return {}


def _by_own_task(
    arguments: Arguments, model: "Model", experiment: Experiment, run: "RunFolder"
) -> "Metrics":
    """The metrics of a run that has a task of the user's own, which that task computes."""
    from tformer.devices.processes import by_first
    from tformer.runs.code import check_own_code, edited_files
    from tformer.tasks.selection import build_task
    from tformer.tasks.task import evaluate
    from tformer.training.job import make_job
    from tformer.training.probing import check_code

    model.require_one("be scored by a task of your own")
    record = run.record()
    require_code(record, arguments.experiment, ["task"])
    check_own_code(run, record, experiment, ["task"])
    experiment = with_origin(experiment, package=by_first(lambda: experiment.origin.package))
    if edited_files(record, experiment):  # Only the task knows which of those files it runs.
        of_machine = Role.LOCAL | Role.INCIDENTAL
        asked = [name for name in arguments.overrides if not has_role(name, of_machine)]
        ran = with_values(experiment, {name: given_values(record)[name] for name in asked})
        check_code(run, ran, lambda: make_job(ran, run))
    if {"valid", "test"} & {*_named_splits(arguments)}:
        # Nothing is trained, so nothing need be left out.
        experiment = with_values(experiment, {"data.keep_overlap": True})
    task = build_task(experiment, run)
    split = _chosen_split(arguments, experiment, task.splits, "test" in task.splits)
    if split in _named_splits(arguments):
        named = {"data": getattr(experiment.data, split)}
        return named | evaluate(task, model.params, split, final=True)
    _check_unchanged(arguments, experiment, run, split, task.fingerprints.get(split, ""))
    return evaluate(task, model.params, split, final=True)


def _named_splits(arguments: Arguments) -> list[str]:
    """The splits whose files the command line names."""
    return [x for x in ("test", "valid", "train") if arguments.overrides.get(f"data.{x}")]


def _chosen_split(
    arguments: Arguments, experiment: Experiment, splits: Collection[str], has_test: bool
) -> str:
    """The split to score. Refuses one that reads none of the text that the user has named."""
    typed, valid = _named_splits(arguments), "valid" if experiment.data.valid else "train"
    read_from = {"test": "test", "valid": valid, "train": "train"}
    read = [split for split, named in read_from.items() if named in typed]
    split = arguments.options["split"] or [*read, "test" if has_test else "valid"][0]
    if split not in splits:
        raise ConfigError(f"--split must be one of {', '.join(splits)}, not {split!r}")
    if typed and split not in read:
        raise ConfigError(
            f"--split={split} would not score --data.{typed[0]}: leave one of them out"
        )
    return split


def _check_unchanged(
    arguments: Arguments,
    experiment: Experiment,
    run: "RunFolder | None",
    split: str,
    fingerprint: str,
) -> None:
    """Refuses a split whose fingerprint is not the run's, unless a flag asks to read it anew."""
    from tformer.runs.resuming import data_changes

    known = run.record().get("fingerprints", {}) if run else {}
    is_held_out = split == "valid" and any(x.train and not x.valid for x in experiment.data.mixed)
    is_asked = not is_held_out and any(has_role(x, Role.READING) for x in arguments.overrides)
    now = known | {split: fingerprint}
    if not run or is_asked or not data_changes(run.record(), experiment, now):
        return
    cause = f"the {split} data is not what it was when the run trained"
    if is_held_out:
        cause = (
            "the training data is not what it was, or is read in another way, so the text that "
            "was held out of it cannot be told from text that was trained on"
        )
    raise RunError(f"{cause}: restore it, or name the text to score with --data.{split}=FILE")
