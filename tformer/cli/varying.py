"""The sweep that `--sweep`, `--vary` and `--search` describe."""

import csv
import json
import re
from collections.abc import Sequence
from typing import Any

from tformer.cli.flags import Arguments, Option
from tformer.cli.paths import resolve_data_paths
from tformer.config.experiment import Experiment, spec_named, specs
from tformer.config.fields import FieldSpec, FieldValues
from tformer.config.loading import named_sweep
from tformer.errors import ConfigError
from tformer.sweeps.spaces import (
    Adaptive,
    Overrides,
    Range,
    adaptive_sweep,
    check_count,
    checked_sweep,
    grid_sweep,
    random_sweep,
)

OPTIONS = {
    "sweep": Option(
        "The name of one of the experiment's sweeps. With --vary, each of its trials is combined "
        "with each varied value.",
        once=True,
    ),
    "vary": Option(
        'A field and the values to try: FIELD=A,B,C, with "quotes" around a value that holds a '
        "comma. Repeat the flag for more fields. A random or adaptive search also takes "
        "FIELD=LOW..HIGH and FIELD=LOW..HIGH:log.",
        (),
    ),
    "search": Option(
        "The kind of search over --vary's values: grid, random or adaptive (Optuna's TPE, with "
        "pruning).",
        "grid",
    ),
    "count": Option("How many trials a random or adaptive search has.", at_least=1),
}


def chosen_sweep(arguments: Arguments, experiment: Experiment) -> list[Overrides] | Adaptive:
    """The sweep that the flags describe. Refuses a field that is varied twice, or also set."""
    options = arguments.options
    if not options["sweep"] and not options["vary"]:
        names = "".join(f"--sweep={name}, " for name in experiment.sweeps)
        raise ConfigError(f"say what to sweep: {names}or --vary=optimizer.learning_rate=1e-3,3e-3")
    named = checked_sweep(named_sweep(experiment, options["sweep"]) if options["sweep"] else [{}])
    varied = _varied(arguments, experiment)
    if options["sweep"] and options["vary"] and Adaptive in (type(named), type(varied)):
        raise ConfigError("an adaptive search stands alone: give --sweep or --vary, not both")
    fields = [*_fields(named), *_fields(varied), *arguments.overrides]
    if twice := [name for name in fields if fields.count(name) > 1]:
        raise ConfigError(f"{twice[0]} is varied, and set or varied again by another flag")
    if isinstance(named, Adaptive) or isinstance(varied, Adaptive):
        return named if options["sweep"] else varied
    check_count(len(named) * len(varied))
    if "data.dir" not in arguments.overrides:
        varied = [resolve_data_paths(each, experiment.data, always=False) for each in varied]
    return [{**first, **second} for first in named for second in varied]


def _varied(arguments: Arguments, experiment: Experiment) -> list[Overrides] | Adaptive:
    """The sweep of `--vary`, `--search` and `--count`, or without them one unvaried trial."""
    axes, search = dict[str, Any](), arguments.options["search"]
    for text in arguments.options["vary"]:
        name, equals, values = text.partition("=")
        if not equals or (name := name.strip()) in axes:
            raise ConfigError(f"--vary takes FIELD=A,B,C, once for each field, and not {text!r}")
        axes[name] = _values(spec_named(name, specs(experiment)), values)
    count = arguments.options["count"]
    if search == "grid" and count is None:
        return grid_sweep(axes) if axes else [{}]
    if search not in ("random", "adaptive") or not count or not axes:
        raise ConfigError("--search is grid, or else random or adaptive with --count=N and --vary")
    return random_sweep(axes, count) if search == "random" else adaptive_sweep(axes, count)


def _values(spec: FieldSpec, text: str) -> Sequence[Any] | Range:
    """Parses the values of one `--vary` flag: a list, or a range LOW..HIGH."""
    ends = re.fullmatch(r"([^,]+?)\.\.([^,]+?)(:log)?", text)
    if ends and spec.kind in (int, float) and not spec.many:
        return Range(spec.parse(ends[1]), spec.parse(ends[2]), log=bool(ends[3]))
    try:
        if spec.kind is FieldValues:  # JSON has commas and quotes of its own.
            return [spec.clean(each) for each in json.loads(f"[{text}]")]
        [texts] = csv.reader([text], skipinitialspace=True, strict=True)
    except (csv.Error, json.JSONDecodeError) as error:
        raise ConfigError(f"--vary={spec.name}={text} cannot be read: {error}") from None
    return [spec.parse(each) for each in texts]


def _fields(sweep: list[Overrides] | Adaptive) -> set[str]:
    return set(sweep.axes) if isinstance(sweep, Adaptive) else set().union(*sweep)
