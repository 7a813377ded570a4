"""An experiment as the JSON of a run's `config.json`, and back."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tformer.config.experiment import SECTIONS, Experiment, flatten, override
from tformer.errors import ConfigError

FORMAT_VERSION = 1


def resolve(experiment: Experiment, vocab_size: int | None) -> Experiment:
    """Fills in the model's derived fields, once all overrides are in."""
    model = experiment.model
    model = dataclasses.replace(
        model, vocab_size=vocab_size, d_k=model.key_width, d_v=model.value_width
    )
    return dataclasses.replace(experiment, model=model)


def to_record(experiment: Experiment, vocab_size: int | None) -> dict[str, Any]:
    """The resolved sections. `derived` names what was filled in, so a repeat can derive it anew."""
    resolved = resolve(experiment, vocab_size)
    given, filled = flatten(experiment), flatten(resolved)
    derived = [name for name in given if given[name] is None and filled[name] is not None]
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(resolved), "derived": derived}


def from_record(record: dict[str, Any], *, resolved: bool = True) -> Experiment:
    """The experiment as it ran or, without `resolved`, as it was given."""
    values = {
        f"{section}.{key}": value
        for section in SECTIONS
        for key, value in record.get(section, {}).items()
    }
    if not resolved:
        values |= dict.fromkeys(record.get("derived", ()))
    return override(Experiment(), values)


def read_record(path: Path) -> dict[str, Any]:
    """Reads a `config.json`, and refuses any other JSON."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise ConfigError(f"{path} is not a tformer config: it has no format_version")
    if record["format_version"] > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format {record['format_version']}, and this tformer reads up to "
            f"{FORMAT_VERSION}: upgrade tformer"
        )
    layout = dict.fromkeys([*SECTIONS, "fingerprints", "versions"], dict)
    kinds = layout | {"format_version": int, "derived": list, "git_commit": object}
    for name, value in record.items():
        if not isinstance(value, kinds.get(name, ())):
            raise ConfigError(f"{path}: {name!r} is unknown, or holds the wrong kind of value")
    try:
        from_record(record)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return record
