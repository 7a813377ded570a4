"""An experiment as the JSON of a run's `config.json`, and back."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tformer.config.experiment import (
    OWN_FUNCTIONS,
    SECTIONS,
    Experiment,
    flatten,
    has_role,
    ignored_fields,
    own_parts,
    sections,
    with_origin,
    with_values,
)
from tformer.config.fields import Role, Suggested, cleaned_values, from_json
from tformer.config.old_formats import upgraded
from tformer.errors import ConfigError

if TYPE_CHECKING:
    from etils import epath

FORMAT_VERSION = 3
DEFAULTS = flatten(Experiment())
Record = dict[str, Any]

_SECTIONS = (*SECTIONS, "options")
_KINDS = {
    **dict.fromkeys([*_SECTIONS, "fingerprints", "inputs", "costs", "lengths", "versions"], dict),
    "pooling": dict,
    "sources": dict,
    "package": dict,
    **dict.fromkeys(["derived", "suggested", "ignored", "own_code", "stages"], list),
    **{
        "format_version": int,
        "began_in_format": int,
        "given": dict,
        "branch": dict,
        "has_head": bool,
        "has_sampler": bool,
        "has_tokenizer": bool,
        "git_commit": object,
    },
}


def with_derived_fields(experiment: Experiment, vocab_size: int | None) -> Experiment:
    """Fills in the model's derived fields, once all overrides are in."""
    model = experiment.model
    model = dataclasses.replace(model, vocab_size=vocab_size or model.vocab_size)
    if not any("num_heads" in overrides for overrides in model.pattern):  # Else they vary by block.
        model = dataclasses.replace(
            model, d_k=model.key_width, d_v=model.value_width, num_kv_heads=model.key_value_heads
        )
    return dataclasses.replace(experiment, model=model)


def to_record(experiment: Experiment, vocab_size: int | None = None) -> Record:
    """The contents of a run's `config.json`: the resolved sections, and what a repeat needs.

    docs/run_folder.md lists the keys.
    """
    resolved = with_derived_fields(experiment, vocab_size)
    given, filled = flatten(experiment), flatten(resolved)
    record: Record = {
        "format_version": FORMAT_VERSION,
        **{name: cleaned_values(section, name) for name, section in sections(resolved).items()},
        "derived": [name for name in given if given[name] is None and filled[name] is not None],
        "suggested": [name for name in given if isinstance(given[name], Suggested)],
        "sources": {name: x for name, x in experiment.origin.sources.items() if x != "default"},
        "ignored": sorted(ignored_fields(experiment)),
        "own_code": list(own_parts(experiment)),
    }
    for key, own in (("name", experiment.make_optimizer), ("schedule", experiment.schedule)):
        if own:  # The user's function may read the field, so a repeat still needs its value.
            record.setdefault("given", {})[f"optimizer.{key}"] = record["optimizer"][key]
            record["optimizer"][key] = "own"
    if branch := experiment.origin.branch:
        differing = {name: x for name, x in branch.values.items() if given.get(name, x) != x}
        suggested = [name for name, x in branch.values.items() if isinstance(x, Suggested)]
        noted = {"step": branch.step, "values": differing, "suggested": suggested}
        record["branch"] = branch._asdict() | noted
    return record


def record_values(record: Record) -> dict[str, Any]:
    """Every value that a record holds, by its dotted name."""
    values: dict[str, Any] = {
        f"{section}.{key}": from_json(value)
        for section in _SECTIONS
        for key, value in record.get(section, {}).items()
    }
    suggested = (name for name in record.get("suggested", ()) if type(values.get(name)) is int)
    return values | {name: Suggested(values[name]) for name in suggested} | record.get("given", {})


def given_values(record: Record) -> dict[str, Any]:
    """A record's values as they were given: derived ones unset, and missing ones at the default."""
    return DEFAULTS | record_values(record) | dict.fromkeys(record.get("derived", ()))


def of_older_format(record: Record) -> set[str]:
    """The fields whose values only stand for what the run did in an older format."""
    return {name for name in DEFAULTS if record.get("sources", {}).get(name) == "older format"}


def values_to_repeat(record: Record) -> dict[str, Any]:
    """`given_values`, with today's defaults in place of what stands for an older format."""
    # That format's data.max_length is only marked so that it counts as the user's choice.
    former = of_older_format(record) - {"data.max_length"}
    return given_values(record) | {name: DEFAULTS[name] for name in former}


def deciding(values: dict[str, Any]) -> dict[str, Any]:
    """The values that can affect a run's results: all but those of `BOOKKEEPING` fields."""
    return {name: x for name, x in values.items() if not has_role(name, Role.BOOKKEEPING)}


def from_record(
    record: Record, code: Experiment | None = None, *, again: bool = False
) -> Experiment:
    """The experiment of a record: as it ran or, to run it `again`, as it was given.

    The user's own functions come from `code`. To use the trained model, only its layers are needed.
    """
    used = record.get("own_code", [])
    needed = [part for part in used if again or part.startswith("layer ")]
    require_code(record, code, needed)
    blank = Experiment()
    if code and (needed or again or "task" in used and code.task):
        blank = Experiment(
            model=dataclasses.replace(Experiment.model, own_layers=code.model.own_layers),
            options=code.options,
            **{name: getattr(code, name) for part, name in OWN_FUNCTIONS.items() if part in used},
            derive=code.derive,
            measure=code.measure,
            on_metrics=code.on_metrics,
            sweeps=code.sweeps,
            origin=code.origin,
        )
    values = record_values(record | {"options": {}} if blank.options is None else record)
    if again:
        values = {name: x for name, x in values_to_repeat(record).items() if name in values}
    return with_origin(
        with_values(blank, values), overridden={}, has_begun=not again, is_resolved=not again
    )


def require_code(record: Record, code: Experiment | None, parts: list[str]) -> None:
    """Refuses unless `code` has these parts of the user's code. A record never runs code itself."""
    if parts and code is None:
        kept = [stage["code"].get("file") for stage in record.get("stages", ()) if "code" in stage]
        copy = f"; the run folder has a copy, {kept[-1]}" if kept and kept[-1] else ""
        raise ConfigError(
            f"this run used its own {' and '.join(parts)}, and code runs only if you name its "
            f"file: pass --experiment=FILE, or in Python experiment={copy}"
        )
    if code and (missing := [x for x in parts if x not in own_parts(code, unused_too=True)]):
        raise ConfigError(f"this run used its own {missing[0]}, which that experiment lacks")


def has_record(folder: "Path | epath.Path") -> bool:
    """Whether the folder has a `config.json` of tformer's, even a damaged one."""
    config = folder / "config.json"
    return config.is_file() and b'"format_version"' in config.read_bytes()


def read_record(path: "Path | epath.Path") -> Record:
    """Reads a `config.json`, upgraded to the latest format, and refuses any other JSON."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise ConfigError(f"{path} is not a tformer config: it has no format_version or model_type")
    if record["format_version"] > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format {record['format_version']}, and this tformer reads up to "
            f"{FORMAT_VERSION}: upgrade tformer"
        )
    for name, value in record.items():
        if not isinstance(value, _KINDS.get(name, ())):
            raise ConfigError(f"{path}: {name!r} is unknown, or holds the wrong kind of value")
    if not all(map(_is_stage, record.get("stages", ()))):
        raise ConfigError(f"{path}: each of 'stages' must have a 'start' and its 'values'")
    try:
        if not record.get("own_code"):
            from_record(record)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return upgraded(record)


def _is_stage(stage: Any) -> bool:
    match stage:
        case {"start": int(), "values": dict()}:
            return isinstance(stage.get("code", {}), dict)
    return False
