"""An experiment as the JSON of a run's `config.json`, and back."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tformer.config.experiment import SECTIONS, Experiment, flatten, override, sections
from tformer.config.fields import cleaned_values
from tformer.config.model import SLOTS
from tformer.errors import ConfigError

if TYPE_CHECKING:
    from etils import epath

FORMAT_VERSION = 1
Record = dict[str, Any]

_SECTIONS = (*SECTIONS, "options")
_BOOKKEEPING = ("train.log_", "train.checkpoint_", "train.keep_", "train.profile_")
_DEFAULTS = flatten(Experiment())


def resolve(experiment: Experiment, vocab_size: int | None) -> Experiment:
    """Fills in the model's derived fields, once all overrides are in."""
    model = experiment.model
    model = dataclasses.replace(
        model,
        vocab_size=vocab_size or model.vocab_size,
        d_k=model.key_width,
        d_v=model.value_width,
        num_kv_heads=model.key_value_heads,
    )
    return dataclasses.replace(experiment, model=model)


def to_record(experiment: Experiment, vocab_size: int | None = None) -> Record:
    """The resolved sections.

    `derived` names what was filled in, so a repeat can derive it anew, and `own_code` the parts
    that JSON cannot hold.
    """
    resolved = resolve(experiment, vocab_size)
    given, filled = flatten(experiment), flatten(resolved)
    return {
        "format_version": FORMAT_VERSION,
        **{name: cleaned_values(section, name) for name, section in sections(resolved).items()},
        "derived": [name for name in given if given[name] is None and filled[name] is not None],
        "own_code": _own_code(experiment),
    }


def record_values(record: Record) -> dict[str, Any]:
    """Every value that a record holds, by its dotted name."""
    return {
        f"{section}.{key}": tuple(value) if isinstance(value, list) else value
        for section in _SECTIONS
        for key, value in record.get(section, {}).items()
    }


def given_values(record: Record) -> dict[str, Any]:
    """The same as they were given: what was derived is unset, and a newer field at its default."""
    return _DEFAULTS | record_values(record) | dict.fromkeys(record.get("derived", ()))


def deciding(values: dict[str, Any]) -> dict[str, Any]:
    """Without the fields that only say how a run keeps its books."""
    return {name: value for name, value in values.items() if not name.startswith(_BOOKKEEPING)}


def from_record(
    record: Record, code: Experiment | None = None, *, again: bool = False
) -> Experiment:
    """The experiment as it ran or, to run it `again`, as it was given.

    The run's own layers and task, if it had any, are taken from `code`.
    """
    values, used = record_values(record), record.get("own_code", [])
    needed = [part for part in used if again or part != "optimizer"]
    if code is None:
        if needed:
            raise ConfigError(
                f"this run used its own {' and '.join(needed)}, which a run folder does not hold: "
                "name the experiment's file with --experiment=FILE, or in Python with experiment="
            )
        code, values = Experiment(), record_values(record | {"options": {}})
    offered = [f"layer {each.name}" for each in code.model.own_layers] + _own_code(code)
    if missing := [part for part in needed if part not in offered]:
        raise ConfigError(f"this run used its own {missing[0]}, which that experiment lacks")
    if again:
        values |= dict.fromkeys(record.get("derived", ()))
    blank = Experiment(
        model=dataclasses.replace(Experiment.model, own_layers=code.model.own_layers),
        options=code.options,
        task=code.task if "task" in used else None,
    )
    return override(blank, values)


def read_record(path: "Path | epath.Path") -> Record:
    """Reads a `config.json`, and refuses any other JSON."""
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
    kinds = dict.fromkeys([*_SECTIONS, "fingerprints", "costs", "versions"], dict) | {
        "format_version": int,
        "derived": list,
        "own_code": list,
        "git_commit": object,
    }
    for name, value in record.items():
        if not isinstance(value, kinds.get(name, ())):
            raise ConfigError(f"{path}: {name!r} is unknown, or holds the wrong kind of value")
    try:
        if not record.get("own_code"):
            from_record(record)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return record


def _own_code(experiment: Experiment) -> list[str]:
    names = {getattr(experiment.model, slot) for slot in SLOTS}
    layers = [f"layer {each.name}" for each in experiment.model.own_layers if each.name in names]
    functions = {"task": experiment.task, "optimizer": experiment.make_optimizer}
    return layers + [name for name, function in functions.items() if function]
