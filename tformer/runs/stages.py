"""Sets a run folder up for a launch, and keeps the record of the launches before it.

A stage begins with the first launch, and with each later one that changes how the run is trained
or scored, or its code. Its `values` are those in which it differs from the last stage.
"""

import itertools
from pathlib import Path
from typing import Any

from tformer import __version__
from tformer.config.experiment import Experiment, has_role, own_parts, with_values
from tformer.config.fields import as_text
from tformer.config.record import Record, given_values, record_values, to_record
from tformer.config.roles import Role
from tformer.config.schedules import learning_rate_at
from tformer.data.cache import fingerprint
from tformer.data.tokenizer import Tokenizer
from tformer.runs.folder import RunFolder
from tformer.runs.provenance import installation
from tformer.runs.resuming import (
    changes,
    code_changes,
    scores_otherwise,
)
from tformer.runs.storage import write_whole

Stage = dict[str, Any]


def write_setup(
    run: RunFolder,
    experiment: Experiment,
    tokenizer: Tokenizer | None,
    start: int = 0,
    **facts: Any,
) -> None:
    """Writes `config.json`, the tokenizer and the code, for a launch that starts after `start`.

    `facts` go into `config.json` as they are.
    """
    record = to_record(experiment, tokenizer.vocab_size if tokenizer else None)
    before = run.record() if start > experiment.origin.start else {}
    stages = _stages(run, before, experiment, start)
    if before and (scores_otherwise(before, experiment) or not run.scored_step()):
        run.results_file.unlink(missing_ok=True)  # First: old scores must not outlive the record.
    run.stopped_file.unlink(missing_ok=True)
    run.write_record(
        record | facts | installation() | {"has_tokenizer": bool(tokenizer), "stages": stages}
    )
    run.write_tokenizer(tokenizer)
    folder = run.path / Path(stages[-1]["code"]["folder"]).name
    for name, text in experiment.origin.files.items():
        path = folder / name
        if not (before and path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, text)


def trained_stages(record: Record) -> list[tuple[Stage, int]]:
    """Each stage before the last that took a step, with the step at which it ended."""
    pairs = itertools.pairwise(record.get("stages", ()))
    return [(stage, after["start"]) for stage, after in pairs if after["start"] > stage["start"]]


def history(record: Record) -> str:
    """What sets a run apart from an unbroken one of its config, as "steps=150 until 150"."""
    now = given_values(record)
    return ", ".join(
        f"{name.partition('.')[2]}={as_text(value)} until {end}"
        for stage, end in trained_stages(record)
        for name, value in stage["values"].items()
        if (has_role(name, Role.ARITHMETIC) and value != now[name])
        or (name == "train.steps" and has_other_rates(record, end, value))
    )


def has_other_rates(record: Record, step: int, steps: int) -> bool:
    """Whether the rates up to `step` would differ if the record's run had that many `steps`."""
    values = given_values(record)
    if "schedule" in record.get("own_code", ()):
        return steps != values["train.steps"]
    config = with_values(
        Experiment(), {k: x for k, x in values.items() if k.startswith("optimizer.")}
    ).optimizer
    return len({learning_rate_at(config, step, x) for x in (steps, values["train.steps"])}) > 1


def code_versions(record: Record) -> str:
    """A short hash of each version of the run's own code, in order. Empty if none is known."""
    known = (stage.get("code", {}).get("definitions") for stage in record.get("stages", ()))
    return "+".join(fingerprint(each)[:6] for each, _ in itertools.groupby(filter(None, known)))


def _stages(run: RunFolder, before: Record, experiment: Experiment, start: int) -> list[Stage]:
    """The stages in the record `before`, and a new one if this launch begins one."""
    stages, origin = before.get("stages", []), experiment.origin
    code = stages[-1].get("code") if stages else None
    if code and code_changes(stages[-1], origin.definitions):
        code = None
    changed = {
        name: values
        for name, values in (changes(before, experiment) if stages else {}).items()
        if has_role(name, Role.BEGINS_STAGE)
    }
    if code and not changed:
        return stages
    if stages and run.is_scored(start) and start == record_values(before)["train.steps"]:
        stages[-1]["results"] = run.results()
    for stage in stages:
        values = {name: was for name, (was, _) in changed.items()} | stage["values"]
        undone = {name for name, (_, now) in changed.items() if values[name] == now}
        stage["values"] = {name: x for name, x in values.items() if name not in undone}
    code = code or _code(experiment, stages)
    new = {"start": start, "values": {}, **origin.launch, "versions": installation()["versions"]}
    return [*stages, new | {"code": code}]


def _code(experiment: Experiment, earlier: list[Stage]) -> dict[str, Any]:
    """The record of a new version of the user's code, in a folder of its own: code, code_2, …"""
    origin = experiment.origin
    count = len({stage.get("code", {}).get("folder") for stage in earlier} - {None})
    folder = f"code_{count + 1}" if count else "code"
    return {
        "folder": folder,
        "file": f"{folder}/{origin.file.name}" if origin.file else None,
        "built_in": __version__ if origin.is_built_in else None,
        "definitions": {part: origin.definitions[part] for part in own_parts(experiment)},
    }
