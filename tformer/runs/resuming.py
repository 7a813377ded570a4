"""Whether a launch may go on with the run in a folder, and whether anything is left to do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tformer.config.experiment import Experiment, has_role, own_parts
from tformer.config.fields import Role
from tformer.config.objectives import objective_spec
from tformer.config.record import (
    DEFAULTS,
    Record,
    given_values,
    record_values,
    to_record,
)
from tformer.config.sections import budget_among
from tformer.data.cache import file_fingerprint
from tformer.data.mixture import text_digests
from tformer.errors import RunError
from tformer.runs.code import check_own_code, is_edited
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.provenance import is_upgraded

FILLED_IN = {"data.commits", "data.date"}  # A launch sets these, if the user has not.


def changes(record: Record, experiment: Experiment) -> dict[str, tuple[Any, Any]]:
    """Each field in which the experiment differs from the record, with both values."""
    current = to_record(experiment)
    # A field that is newer than the folder had its default then.
    before, now = DEFAULTS | record_values(record), record_values(current)
    before["train.select"] = before["train.select"] or "min:loss"
    now["train.select"] = now["train.select"] or before["train.select"]
    default = objective_spec(experiment.model).name  # Naming it is the same as leaving it unset.
    for values in (before, now):
        values["train.objective"] = values["train.objective"] or default
    irrelevant = set(current["ignored"])
    if experiment.task or not experiment.model.vocab_size:
        irrelevant.add("model.vocab_size")
    budget = experiment.train.budget
    if budget and budget == budget_among(before) and before[budget] == now[budget]:
        irrelevant.add("train.steps")  # They follow from the budget, once the data is read.
    return {
        name: (before.get(name), now.get(name))
        for name in before | now
        if before.get(name) != now.get(name) and name not in irrelevant
    }


def recorded_run(experiment: Experiment, run: RunFolder) -> RunFolder:
    """The run whose record and tokenizer apply: `run`, or its parent until a branch has saved."""
    branch = experiment.origin.branch
    return RunFolder(branch.parent) if branch and not saved_steps(run) else run


def check_usable(
    run: RunFolder, experiment: Experiment, fingerprints: dict[str, str] | None
) -> None:
    """Refuses a folder unless it is new, empty, or holds an earlier part of this very run.

    Without `fingerprints`, the data is not compared.
    """
    if not run.config_file.exists():
        names = [entry.name for entry in run.path.iterdir()] if run.path.exists() else []
        if any(not name.startswith(".lock") and not name.endswith(".draft") for name in names):
            raise RunError(f"{run.path} holds files but no run: choose another --workdir")
        return
    record, steps = run.record(), experiment.train.steps
    if not run.has_begun():
        return
    changed, known = changes(record, experiment), record.get("inputs", {}).get("tokenizer.file")
    if known and (digest := tokenizer_digest(experiment)):  # Its contents count, so it may move.
        changed.pop("tokenizer.file", None)
        changed |= {"tokenizer.file's hash": (known[:8], digest[:8])} if digest != known else {}
    if is_upgraded(record) and experiment.data.keep_overlap:
        changed.pop("data.keep_overlap", None)  # This version may find too much overlap to go on.
    fixed = [name for name in changed if not has_role(name, Role.FREE_ON_RESUME)]
    if run.is_scored(steps):  # No step is left to apply them to.
        fixed += [name for name in changed if has_role(name, Role.ARITHMETIC)]
    differences = ["{} was {!r} and is {!r}".format(name, *changed[name]) for name in fixed]
    if (before := record.get("own_code", [])) != (now := list(own_parts(experiment))):
        differences.append(f"its own code was {before} and is {now}")
    if fingerprints is not None:
        differences += data_changes(record, experiment, fingerprints)
    if differences:
        cure = "undo that to resume it, pass --restart, or choose another --workdir"
        if fixed and not before:
            flags = f"--experiment={run.config_file} --workdir={run.path}"
            cure += f". It goes on as it was with {flags}"
        raise RunError(f"{run.path} holds another run ({'; '.join(differences)}): {cure}")
    if saved := saved_steps(run):
        if saved[-1] > steps:
            raise RunError(f"{run.path} is at step {saved[-1]} already, past train.steps={steps}")
        check_own_code(run, record, experiment)
        if "train.select" in changed:
            _check_selection(run, *changed["train.select"], saved)


def state_of(
    run: RunFolder, launch: Experiment | None = None, splits: tuple[str, ...] = ("valid",)
) -> str:
    """Whether the run is "finished", "failed", "pruned" or "unfinished".

    For a `launch` with other settings or code it is unfinished, unless they leave its results on
    these `splits` as they are. A failure no longer counts once anything was changed.
    """
    if not run.config_file.exists():
        return run.stopped().get("state", "unfinished")
    record = run.record()
    changed = changes(record, launch).keys() - FILLED_IN if launch else set()
    if run.is_scored(steps := given_values(record)["train.steps"], splits):
        saved = saved_steps(run)
        # If a damaged checkpoint was moved away, a launch goes on from another.
        has_lost_steps = saved and not (saved[-1] == steps and run.scored_step())
        if not launch or not (
            has_lost_steps or "train.steps" in changed or scores_otherwise(run, record, launch)
        ):
            return "finished"
    state = run.stopped().get("state", "unfinished")
    is_mended = changed or (launch and is_edited(run, record, launch))
    return "unfinished" if state == "failed" and is_mended else state


def scores_otherwise(run: RunFolder, record: Record, experiment: Experiment) -> bool:
    """Whether the experiment may score the run's saved weights differently than the run did."""
    changed = changes(record, experiment).keys() - {"decode.batch_size"}
    in_config = any(has_role(name, Role.SCORING) for name in changed)
    return in_config or bool(saved_steps(run)) and is_edited(run, record, experiment)


def data_changes(
    record: Record, experiment: Experiment, fingerprints: Mapping[str, str]
) -> list[str]:
    """A phrase for each split that the record knows by another fingerprint.

    That of "train" covers what is left out of it, and another version may leave out more. So after
    an upgrade it is enough that all of the text is the same.
    """
    known = record.get("fingerprints", {})
    changed = [split for split in known if fingerprints.get(split) != known[split]]
    if changed == ["train"] and "test" in fingerprints and "test" not in known:
        return ["the train data is not the same, or the new data.test overlaps it"]
    text = record.get("inputs", {}).get("data.train")
    if changed == ["train"] and is_upgraded(record) and text:
        changed = [] if text == text_digests(experiment).get("data.train") else changed
    return [f"the {split} data is not the same" for split in changed]


def repeated_tokenizer(experiment: Experiment) -> str | None:
    """The copy of `tokenizer.file` in the run that the experiment was read from, if any."""
    origin, name = experiment.origin, experiment.tokenizer.file
    if not (name and origin.repeated) or "tokenizer.file" in origin.overridden:
        return None
    copy = RunFolder(origin.repeated.folder).tokenizer_file
    is_same = name == origin.repeated.record["tokenizer"]["file"]
    return str(copy) if is_same and copy.exists() else None


def tokenizer_digest(experiment: Experiment) -> str | None:
    """The fingerprint of `tokenizer.file`. None if it is gone, or a repeat uses its run's copy."""
    path = Path(experiment.tokenizer.file)
    return file_fingerprint(path) if path.is_file() and not repeated_tokenizer(experiment) else None


def _check_selection(run: RunFolder, before: str, select: str, saved: list[int]) -> None:
    """Refuses a new `train.select` whose metric was never validated, or whose best step is gone."""
    best = run.best_step(range(saved[-1] + 1), select)
    if best is None and run.was_validated():
        raise RunError(f"train.select={select} names no metric that {run.path} has validated")
    if best is not None and best not in saved:
        raise RunError(
            f"train.select={select} chooses step {best}, which {run.path} has not kept: choose "
            f"another --workdir, or stay with --train.select={before}"
        )
