"""Sets a run folder up for a launch, and keeps the record of the launches before it.

A stage begins with the first launch, and with each later one that changes how the run is trained
or scored, or its code. Its `values` are those in which it differs from the last stage.
"""

import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tformer import __version__
from tformer.config.experiment import Experiment, has_role, own_parts, with_values
from tformer.config.fields import Role, as_text
from tformer.config.record import Record, given_values, record_values, to_record
from tformer.config.schedules import learning_rate, learning_rate_at
from tformer.data.cache import fingerprint
from tformer.data.tokenizer import Tokenizer
from tformer.runs.code import Code, code_digest, own_edits
from tformer.runs.folder import RunFolder, write_whole
from tformer.runs.provenance import installation
from tformer.runs.resuming import changes, scores_otherwise

Stage = dict[str, Any]

_REPLAYED_STEPS = 300
_log = logging.getLogger(__name__)


def write_setup(
    run: RunFolder,
    experiment: Experiment,
    tokenizer: Tokenizer | None,
    start: int = 0,
    probes: dict[str, Any] | None = None,
    computes_otherwise: bool = False,
    **facts: Any,
) -> None:
    """Writes `config.json`, the tokenizer and the code, for a launch that starts after `start`.

    `probes` are the numbers that its code computes, and `computes_otherwise` says that the code
    before it gave others. `facts` go into `config.json` as they are.
    """
    record = to_record(experiment, tokenizer.vocab_size if tokenizer else None)
    before = run.record() if start > experiment.origin.start else {}
    stages = _stages(run, before, experiment, start, computes_otherwise)
    latest = stages[-1]["code"]["folder"]
    # Code that computes the same is the same version, under the source that it has now.
    for stage in (each for each in stages if each.get("code", {}).get("folder") == latest):
        stage["code"] = _code(experiment, latest, probes or {})
    is_stale = before and (computes_otherwise or scores_otherwise(run, before, experiment))
    if is_stale or (before and not run.scored_step()):
        run.results_file.unlink(missing_ok=True)  # First: old scores must not outlive the record.
    run.stopped_file.unlink(missing_ok=True)
    record |= facts | installation() | {"has_tokenizer": bool(tokenizer), "stages": stages}
    run.write_record(record | {"package": experiment.origin.package})
    run.write_tokenizer(tokenizer)
    folder = run.path / Path(latest).name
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


def warn_of_changed_batches(run: RunFolder, rows_digest: str, batch: Callable, start: int) -> None:
    """Warns if a resumed run has other training rows, because this version reads files otherwise.

    The fingerprints must have matched already, so that the cause cannot be an edited file.
    """
    known = run.record().get("inputs", {}).get("rows")
    has_changed = known != rows_digest if known else _counts_differ(run, batch)
    if has_changed is None:
        _log.info(
            "This run kept no record of its batches. They are the same as before, unless "
            "CHANGELOG.md lists one of its files as read differently now"
        )
    elif has_changed:
        _log.warning(
            "the run's batches changed: this version reads its files differently than the one that "
            "trained it to step %d did. It goes on with the new reading, in validation too",
            start,
        )


def _counts_differ(run: RunFolder, batch: Callable) -> bool | None:
    """Whether the first batches hold other numbers of tokens than the run logged.

    This is for a run whose record has no digest of its rows. Returns None where the counts
    tell nothing, as when running text fills every batch.
    """
    rows = [x for x in run.metrics() if x["split"] == "train" and x["step"] <= _REPLAYED_STEPS]
    if not rows:
        return None
    counts = [round(float(batch(x)["weights"].sum())) for x in range(1, rows[-1]["step"] + 1)]
    if any(sum(counts[: row["step"]]) != row["tokens"] for row in rows):
        return True
    return False if len(set(counts)) > 1 else None


def warn_of_new_rate(run: RunFolder, experiment: Experiment, start: int) -> None:
    """Warns that another length moves the learning rate of a run whose decay has begun."""
    before = with_values(experiment, {"train.steps": run.record()["train"]["steps"]})
    _log.warning(
        "the schedule now spans %d steps and not %d, so after step %d the learning rate goes from "
        "%.3g to %.3g. To avoid that, branch from a step before the decay: "
        "--train.branch_from=%s@STEP --optimizer.schedule=wsd --train.steps=%d",
        *(experiment.train.steps, before.train.steps, start, learning_rate(before, start)),
        *(learning_rate(experiment, start + 1), run.path, experiment.train.steps),
    )


def code_versions(record: Record) -> str:
    """A short hash of each version of the run's code, in order. Empty if none is known."""
    codes = (stage["code"] for stage in record.get("stages", ()) if "code" in stage)
    return "+".join({code.get("folder"): code_digest(code) for code in codes}.values())


def _stages(
    run: RunFolder, before: Record, experiment: Experiment, start: int, computes_otherwise: bool
) -> list[Stage]:
    """The stages in the record `before`, and a new one if this launch begins one."""
    stages, origin = before.get("stages", []), experiment.origin
    code = stages[-1].get("code") if stages else None
    # Without probes, nothing shows that the code is the same.
    if code and (computes_otherwise or "probes" not in code or own_edits(run, code, experiment)):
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
    count = len({stage.get("code", {}).get("folder") for stage in stages} - {None})
    code = code or {"folder": f"code_{count + 1}" if count else "code"}
    new = {"start": start, "values": {}, **origin.launch, "versions": installation()["versions"]}
    return [*stages, new | {"code": code}]


def _code(experiment: Experiment, folder: str, probes: dict[str, Any]) -> Code:
    """The record of the experiment's code, whose files are copied into `folder`."""
    origin = experiment.origin
    return {
        "folder": folder,
        "file": f"{folder}/{origin.file.name}" if origin.file else None,
        "built_in": __version__ if origin.is_built_in else None,
        "definitions": {part: origin.definitions[part] for part in own_parts(experiment)},
        "package": fingerprint(origin.package)[:12],
        "probes": probes,
    }
