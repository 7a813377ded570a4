"""Repeats a run from its folder: on the same data, with the same code, and stage by stage."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from tformer.config.experiment import Experiment, has_role, with_origin, with_values
from tformer.config.fields import Role
from tformer.config.objectives import objective_spec, recorded_objective
from tformer.config.record import given_values, of_older_format, record_values
from tformer.config.sections import SPLIT_FIELDS
from tformer.data.mixture import fingerprint_of, open_splits
from tformer.errors import RunError
from tformer.runs.code import ACCEPT, own_edits, recorded_code
from tformer.runs.folder import RunFolder, saved_steps
from tformer.runs.resuming import FILLED_IN, changes, data_changes
from tformer.runs.stages import Stage, trained_stages


def check_repeat(
    experiment: Experiment, fingerprints: Mapping[str, str], inputs: Mapping[str, str | None]
) -> None:
    """Refuses to repeat or vary a run with data or starting weights that have changed since.

    What the user names again, or asks to read in another way, is taken as it is now.
    """
    if not experiment.origin.repeated:
        return
    (folder, record), asked = experiment.origin.repeated, _changed_fields(experiment)
    objective = objective_spec(experiment.model, experiment.train.objective)
    is_read_alike = not any(has_role(name, Role.READING) for name in asked)
    is_read_alike &= objective == recorded_objective(given_values(record))
    differences = []
    is_varied = any(not has_role(x, Role.FREE_ON_RESUME) for x in changes(record, experiment))
    if is_read_alike and not (is_varied or asked.intersection(SPLIT_FIELDS)):
        differences = data_changes(record, experiment, fingerprints)
    elif "inputs" not in record and not experiment.task:  # Its text must be split as it was.
        former = {name: given_values(record)[name] for name in of_older_format(record)}
        if not any(has_role(x, Role.READING | Role.SPLITTING) for x in asked - former.keys()):
            splits = open_splits(with_values(experiment, former))
            known = {split: fingerprint_of(parts) for split, parts in splits.items()}
            differences = data_changes(record, experiment, known)
    compared = {
        x: f"the weights of {x} are not the same" for x in ("train.init_from", "train.branch_from")
    }
    if is_read_alike and not differences:
        compared |= {
            name: f"the {name.removeprefix('data.')} data is not the same" for name in SPLIT_FIELDS
        }
    for name in sorted(compared.keys() & inputs.keys() - asked):
        if record.get("inputs", {}).get(name) not in (None, inputs[name]):
            differences.append(compared[name])
    if differences:
        raise RunError(
            f"cannot repeat {folder} ({'; '.join(differences)}): restore that, or to take it as it "
            "is now, name it again with its flag, such as --data.train"
        )


def _changed_fields(experiment: Experiment) -> set[str]:
    """The fields that the user has set, or that differ from the repeated run's in another way."""
    assert experiment.origin.repeated
    record = experiment.origin.repeated.record
    alike = {name for name in of_older_format(record) if not has_role(name, Role.SPLITTING)}
    changed = changes(record, experiment).keys() - FILLED_IN - alike
    return changed | experiment.origin.overridden.keys()


def stages_of(experiment: Experiment, run: RunFolder) -> Iterator[tuple[Experiment, int | None]]:
    """The experiment of each launch that is left, with its last step, or None for the final one.

    There are several only when repeating a run that had several stages, to the same number of
    steps.
    """
    origin = experiment.origin
    if not origin.repeated or RunFolder(origin.repeated.folder).path == run.path:
        yield experiment, None
        return
    record, original = origin.repeated.record, RunFolder(origin.repeated.folder)
    last = (stages := record.get("stages", [{}]))[-1]
    if any(has_role(name, Role.BUDGET) for name in changes(record, experiment)):
        known = (x for x in stages if not own_edits(original, x.get("code", {}), experiment))
        yield _in_stage(experiment, next(known, last), {}, run), None
        return
    followed = {
        name
        for name in record_values(record)
        if has_role(name, Role.BUDGET)
        or (has_role(name, Role.OF_TRAINING) and name not in origin.overridden)
    }
    before: Stage = {}
    for stage, end in trained_stages(record):
        if max(saved_steps(run), default=0) < end:
            values = {name: x for name, x in stage["values"].items() if name in followed}
            yield _in_stage(with_values(experiment, values), stage, before, run), end
        before = stage
    yield _in_stage(experiment, last, before, run), None


def _in_stage(experiment: Experiment, stage: Stage, before: Stage, run: RunFolder) -> Experiment:
    """The experiment for repeating one stage. Refuses code that differs from that stage's.

    A change of code that the original run made too needs no `--accept_code_change`.
    """
    origin = experiment.origin
    assert origin.repeated
    difference = own_edits(RunFolder(origin.repeated.folder), stage.get("code", {}), experiment)
    if difference and not origin.accepts_code_change:
        file = Path(origin.repeated.folder, stage["code"]["file"] or "FILE")
        cure = f"to follow it, launch again with --experiment={file}"
        if file == origin.file:
            cure = "undo that, in this file or in a module that it imports"
        raise RunError(
            f"from step {stage['start']} on, {origin.repeated.folder} ran other code "
            f"({difference}): {cure}, or to use this code {ACCEPT}"
        )
    so_far = recorded_code(run.record()) if run.config_file.exists() else {}
    follows = before and so_far.get("definitions") == before.get("code", {}).get("definitions")
    return with_origin(experiment, accepts_code_change=origin.accepts_code_change or bool(follows))
