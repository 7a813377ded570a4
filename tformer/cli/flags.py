"""A command's absl flags, made from its own options and from the config's fields."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from tformer.config.experiment import FIELDS, Experiment, flatten
from tformer.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Option:
    """A flag that is no config field. A default of False makes it a switch."""

    doc: str
    default: str | bool | None = None
    required: bool = False


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The options by name, and those config fields that were given."""

    options: dict[str, Any]
    overrides: dict[str, Any]


SHARED_OPTIONS = {
    "jax_debug_nans": Option("Stop with a traceback at the operation that makes a NaN.", False),
    "jax_disable_jit": Option("Run operation by operation, for print and a debugger.", False),
    "help": Option("Show this text.", False),
}
MODEL_OPTIONS = {
    "checkpoint": Option("A run folder.", required=True),
    "step": Option("best, latest or a number. Unset: the step that results.json describes."),
}


def parse(argv: Sequence[str], options: Mapping[str, Option], fields: tuple[str, ...]) -> Arguments:
    """Parses `options`, and the config fields whose names start with one of `fields`."""
    values = flags.FlagValues()
    for name, option in options.items():
        if isinstance(option.default, bool):
            flags.DEFINE_bool(name, option.default, option.doc, flag_values=values)
        else:
            flags.DEFINE_string(name, option.default, option.doc, flag_values=values)
    specs = {name: spec for name, spec in FIELDS.items() if name.startswith(fields)}
    for name, spec in specs.items():
        flags.DEFINE_string(name, None, spec.doc, flag_values=values)
    try:
        _, *extra = values(["tformer", *("--help" if word == "-h" else word for word in argv)])
    except flags.UnrecognizedFlagError as error:
        meant = [f"--{name}" for name in specs if name.endswith(f".{error.flagname}")]
        hint = f"did you mean {' or '.join(meant)}?" if meant else "see `tformer COMMAND --help`"
        raise ConfigError(f"{error} ({hint})") from None
    except (flags.Error, UnicodeDecodeError) as error:
        raise ConfigError(str(error).removeprefix("ERROR:: ")) from None
    if extra:
        raise ConfigError(f"{extra[0]!r} is not a flag: write --name=value")
    given = {name: values[name].value for name in options}
    for name, option in options.items():
        if given[name] == "" or (option.required and given[name] is None and not given["help"]):
            raise ConfigError(f"--{name} needs a value. {option.doc}")
    present = [name for name in specs if values[name].present]
    return Arguments(given, {name: specs[name].parse(str(values[name].value)) for name in present})


def describe(
    options: Mapping[str, Option], fields: tuple[str, ...], experiment: Experiment | None
) -> str:
    """The flags for `--help`, with the values of `experiment` if there is one."""
    entries = [
        (f"{name}={option.default}" if option.default else name, option.doc)
        for name, option in options.items()
    ]
    entries.append(("flagfile", "A file with more flags, one on a line."))
    values = flatten(experiment) if experiment else {}
    for name, spec in FIELDS.items():
        if name.startswith(fields):
            shown = values.get(name) is not None and spec.kind is not tuple
            choices = f" One of {', '.join(spec.choices)}." if spec.choices else ""
            entries.append((f"{name}={values[name]}" if shown else name, spec.doc + choices))
    return "\n".join(
        f"  --{flag}\n" + textwrap.indent(textwrap.fill(doc, 90), " " * 6) for flag, doc in entries
    )
