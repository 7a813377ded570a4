"""Repeats a run from its folder: on the same data, with the same code, and stage by stage."""

from collections.abc import Iterator, Mapping

from tformer.config.experiment import Experiment, with_origin, with_values
from tformer.config.origin import Repeated
from tformer.config.record import record_values
from tformer.errors import RunError
from tformer.runs.checkpoints import saved_steps
from tformer.runs.folder import RunFolder
from tformer.runs.resuming import (
    ACCEPT,
    FREE_ON_RESUME,
    OF_TRAINING,
    changes,
    code_changes,
    data_changes,
    last_stage,
)
from tformer.runs.stages import Stage, trained_stages

# With another value in one of these, the rows are meant to be others.
_OF_THE_ROWS = (
    *("data.train", "data.valid", "data.test", "data.source", "data.target", "data.commits"),
    *("data.format", "data.delimiter", "data.encoding", "data.documents", "data.held_out"),
    *("data.max_rows", "data.keep_overlap", "options."),
)


def on_same_data(experiment: Experiment) -> Repeated | None:
    """The run that the experiment was read from, unless the user has asked for other data."""
    if not (repeated := experiment.origin.repeated):
        return None
    changed = changes(repeated.record, experiment)
    asked = any(name.startswith(_OF_THE_ROWS) for name in (*changed, *experiment.origin.overridden))
    stacks = (changed.get(f"model.{name}_layers", ()) for name in ("encoder", "decoder"))
    # A task of one's own may make its data from any field.
    by_task = experiment.task and not all(name.startswith(FREE_ON_RESUME) for name in changed)
    return None if asked or by_task or any(0 in layers for layers in stacks) else repeated


def check_repeat(
    experiment: Experiment, fingerprints: Mapping[str, str], inputs: Mapping[str, str]
) -> None:
    """Refuses to start a repeat on data or from weights that have changed since."""
    origin = experiment.origin
    if not origin.repeated:
        return
    folder, record = origin.repeated
    differences = data_changes(record, fingerprints) if on_same_data(experiment) else []
    name = "train.init_from"
    is_same_start = name not in (*origin.overridden, *changes(record, experiment))
    if is_same_start and inputs and record.get("inputs", {}).get(name) not in (None, inputs[name]):
        differences.append(f"the weights of {name} are not the same")
    if differences:
        raise RunError(
            f"cannot repeat {folder} ({'; '.join(differences)}): restore that, or to take it as it "
            "is now, name it again with its flag, such as --data.train"
        )


def stages_of(experiment: Experiment, run: RunFolder) -> Iterator[tuple[Experiment, int | None]]:
    """The launches that are left, each but the last with the step after which it stops.

    There is more than one only in the repeat of a run that had several, with as many steps in all.
    """
    origin = experiment.origin
    if not origin.repeated or RunFolder(origin.repeated.folder).path == run.path:
        yield experiment, None
        return
    record, last = origin.repeated.record, last_stage(origin.repeated.record)
    if experiment.train.steps != record_values(record)["train.steps"]:
        known = (
            each for each in record.get("stages", ()) if not code_changes(each, origin.definitions)
        )
        yield _in_stage(experiment, next(known, last), {}, run), None
        return
    before: Stage = {}
    for stage, end in trained_stages(record):
        if max(saved_steps(run), default=0) < end:
            given = stage["values"].keys() & {*OF_TRAINING} - (
                origin.overridden.keys() - {"train.steps"}
            )
            staged = with_values(experiment, {name: stage["values"][name] for name in given})
            yield _in_stage(staged, stage, before, run), end
        before = stage
    yield _in_stage(experiment, last, before, run), None


def _in_stage(experiment: Experiment, stage: Stage, before: Stage, run: RunFolder) -> Experiment:
    """Refuses code other than the stage's. A change that the original made needs no accepting."""
    origin = experiment.origin
    assert origin.repeated
    if (difference := code_changes(stage, origin.definitions)) and not origin.accepts_code_change:
        file = stage["code"]["file"] and f"{origin.repeated.folder}/{stage['code']['file']}"
        raise RunError(
            f"from step {stage['start']} on, {origin.repeated.folder} ran other code "
            f"({difference}): to follow it, launch again with --experiment={file or 'FILE'}, or "
            f"to use this code {ACCEPT}"
        )
    so_far = last_stage(run.record()).get("code", {}) if run.config_file.exists() else {}
    follows = before and so_far.get("definitions") == before.get("code", {}).get("definitions")
    return with_origin(experiment, accepts_code_change=origin.accepts_code_change or bool(follows))
