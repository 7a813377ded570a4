"""What sets each run apart from the others. Runs that are alike but for their seed share a row."""

import dataclasses
from typing import Any

from tformer.config.experiment import has_role
from tformer.config.fields import Role
from tformer.config.model import SLOTS
from tformer.config.ranking import Ranking
from tformer.reports.summaries import Summary, comparability_key

GROUP = "group"  # The column that tells apart rows which cannot be ranked together.


def settings_of(runs: list[Summary], ranking: Ranking) -> list[dict[str, Any]]:
    """Each run's config values, plus whatever else sets it apart: stages, commit, data or code."""
    runs = _without_incidentals(runs)
    keys = [comparability_key(ranking, run) if run.results else None for run in runs]
    numbers = {each: n for n, each in enumerate(dict.fromkeys(filter(None, keys)), 1)}
    others: dict[str, list[Any]] = {
        "train.select": [
            run.values["train.select"] or ("min:loss" if run.results else None) for run in runs
        ],
        "stages": [run.history for run in runs],
        "commit": [run.commit or None for run in runs],
    }
    if len(numbers) > 1:
        others[GROUP] = [each and numbers[each] for each in keys]
    # Other data or code needs a column of its own only if no field gives it away.
    if _vary_within(runs, ("data.", "options."), [run.data for run in runs]):
        others["data"] = [run.data or None for run in runs]
    slots = ("own_code", "model.pattern", *(f"model.{slot}" for slot in SLOTS))
    has_two_tformers = len({run.package for run in runs if run.code}) > 1
    if has_two_tformers or _vary_within(runs, slots, [run.code for run in runs]):
        others["code"] = [run.code or None for run in runs]

    # What is not known of a run that has not finished is taken from another seed of its config.
    configs = [
        frozenset((run.values | {"train.seed": 0, "train.select": ""}).items()) for run in runs
    ]
    settings = [dict(run.values) for run in runs]
    for name, column in others.items():
        known = {config: x for config, x in zip(configs, column, strict=True) if x is not None}
        is_shared = name == "train.select" or (name == "commit" and len({*known.values()}) == 1)
        usual = next(iter(known.values()), None) if is_shared else None
        for values, config, x in zip(settings, configs, column, strict=True):
            values[name] = known.get(config, usual) if x is None else x
    return settings


def _vary_within(runs: list[Summary], fields: tuple[str, ...], hashes: list[str]) -> bool:
    """Whether runs that agree in the fields with these prefixes have different `hashes`."""
    found: dict[tuple, set[str]] = {}
    for run, each in zip(runs, hashes, strict=True):
        key = tuple(value for name, value in run.values.items() if name.startswith(fields))
        found.setdefault(key, set()).update([each] if each else [])
    return any(len(each) > 1 for each in found.values())


def _without_incidentals(runs: list[Summary]) -> list[Summary]:
    """The runs without the `INCIDENTAL` fields that no study varies, such as `data.dir`.

    Such a field stays only if it differs between runs that agree in all other fields and the seed.
    """
    twins: dict[frozenset, list[Summary]] = {}
    for run in runs:
        deciding = (x for x in run.values.items() if not has_role(x[0], Role.INCIDENTAL))
        twins.setdefault(frozenset(deciding), []).append(run)
    idle = {
        name
        for name in runs[0].values
        if has_role(name, Role.INCIDENTAL)
        and all(len({run.values[name] for run in each}) == 1 for each in twins.values())
    }
    return [
        dataclasses.replace(run, values={k: x for k, x in run.values.items() if k not in idle})
        for run in runs
    ]
