"""A command's absl flags, made from its own options and from the config's fields."""

import dataclasses
import difflib
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from absl import flags

from tformer.config.experiment import Experiment, flatten, specs, with_origin
from tformer.config.fields import FieldSpec
from tformer.config.loading import load_experiment
from tformer.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Option:
    """A command's own flag, as opposed to a config field.

    A `default` of False makes it a switch, () lets it be repeated, and "" allows empty text. If it
    is given twice the last value counts, unless `once` refuses that. With `at_least`, it is a whole
    number.
    """

    doc: str
    default: Any = None
    required: bool = False
    once: bool = False
    at_least: int | None = None


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A parsed command line.

    `options` are the command's own flags, and `overrides` the config fields that were given.
    `experiment` is that of `--experiment`, without the overrides. `typed` are the words of the
    command line, with the command among them.
    """

    options: dict[str, Any]
    overrides: dict[str, Any]
    experiment: Experiment | None
    typed: Sequence[str]

    def flagfiles(self) -> list[str]:
        """The files that `--flagfile` names."""
        return re.findall(r"(?:^|\0)--?flagfile[=\0]([^\0]+)", "\0".join(self.typed))


SHARED_OPTIONS = {
    "accept_code_change": Option(
        "Use a run's weights even though its code has changed since it ran.", False
    ),
    "jax_debug_nans": Option("Stop with a traceback at the operation that makes a NaN.", False),
    "jax_disable_jit": Option(
        "Run eagerly, without jit, so that print and a debugger see the arrays' values.", False
    ),
    "help": Option("Show the commands and flags.", False),
    "version": Option("Show tformer's version.", False),
}
MODEL_OPTIONS = {
    "checkpoint": Option(
        "The model to load: a run folder, RUN@STEP, a Hugging Face folder or a hub id.",
        required=True,
        once=True,
    ),
    "step": Option(
        "The run's checkpoint to load: best, latest or a step's number. Unset: the step that "
        "results.json describes."
    ),
    "experiment": Option("The experiment's name or file, if the run used its own layer or task."),
}
MODEL_FIELDS = ("model.", "options.", "data.context")  # Trained weights can run under others.
DTYPE_OPTION = {
    "dtype": Option(
        "The dtype of the weights: float32, or bfloat16 for half the memory. Unset: float32 "
        "weights, with which an accelerator computes in bfloat16."
    )
}
PREDICTING_OPTIONS = (
    MODEL_OPTIONS
    | DTYPE_OPTION
    | {
        "ensemble": Option(
            "Further checkpoints with the same vocabulary, whose probabilities are averaged with "
            "those of --checkpoint. Repeat the flag, or put commas between them.",
            (),
        )
    }
)
_PATHS = ("checkpoint", "experiment", "input", "output", "sources", "workdir")


class CommandLine:
    """A first pass over a command line: the command's `name`, its `options` and their `values`.

    The command may stand anywhere in the line. An experiment may add flags of its own, and the
    process must be set up before the experiment is loaded. So this pass skips unknown flags, and
    `arguments` refuses them.
    """

    def __init__(self, argv: Sequence[str], commands: Mapping[str, ModuleType]) -> None:
        every = {name: x for each in commands.values() for name, x in each.OPTIONS.items()}
        _, rest = _parsed(argv, SHARED_OPTIONS | every, _specs_of(None, ("",)), known_only=True)
        words = [
            word
            for before, word in zip(["", *rest], rest, strict=False)
            # After a flag that is unknown so far, a word may be its value.
            if word in commands or not (word.startswith("-") or re.fullmatch("-[^=]*", before))
        ]
        self.name, self._argv = (words[0], [*argv]) if words else ("train", ["train", *argv])
        if self.name not in commands:
            nearest = difflib.get_close_matches(self.name, commands, n=1)
            hint = (
                f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(commands)}"
            )
            raise ConfigError(f"there is no command {self.name!r}; {hint}")
        self.options = commands[self.name].OPTIONS | SHARED_OPTIONS
        self._fields = commands[self.name].FIELDS
        self.values = _parsed(argv, self.options, {}, known_only=True)[0].flag_values_dict()

    def arguments(self) -> Arguments:
        """Loads the experiment, and parses and checks all flags."""
        name = self.values.get("experiment")
        experiment = load_experiment(name) if name else None
        chosen = _specs_of(experiment, self._fields)
        values, words = _parsed(self._argv, self.options, chosen, known_only=False)
        if words != [self.name]:
            extra = words[words[0] == self.name] if words else self.name
            raise ConfigError(f"{extra!r} is not a flag: write --name=value")
        given = {name: _value(name, values) for name in self.options}
        for name, option in self.options.items():
            missing = option.required and given[name] is None and not given["help"]
            if missing or given[name] == "" != option.default:
                raise ConfigError(f"--{name} needs a value. {option.doc}")
            if option.once and values[name].present > 1:
                raise ConfigError(f"--{name} is given more than once, and takes one value")
        present = [name for name in chosen if values[name].present]
        overrides = {name: chosen[name].parse(str(values[name].value)) for name in present}
        accepts = given["accept_code_change"]
        experiment = experiment and with_origin(experiment, accepts_code_change=accepts)
        return Arguments(given, overrides, experiment, self._argv)


def _value(name: str, values: flags.FlagValues) -> Any:
    """An option's value, with ~ expanded in a path: a shell leaves it in --output=~/page.html."""
    value = values[name].value
    return os.path.expanduser(value) if value and name in _PATHS else value


def _specs_of(experiment: Experiment | None, fields: tuple[str, ...]) -> dict[str, FieldSpec]:
    """The experiment's config fields whose dotted names start with one of `fields`."""
    known = specs(experiment or Experiment())
    return {name: spec for name, spec in known.items() if name.startswith(fields)}


def _parsed(
    argv: Sequence[str],
    options: Mapping[str, Option],
    fields: Mapping[str, FieldSpec],
    known_only: bool,
) -> tuple[flags.FlagValues, list[str]]:
    """Parses `argv` with absl, and returns the flags and the words that are left."""
    values = flags.FlagValues()
    for name, option in options.items():
        if isinstance(option.default, bool):
            flags.DEFINE_bool(name, option.default, option.doc, flag_values=values)
        elif option.at_least is not None:
            flags.DEFINE_integer(
                name, option.default, option.doc, option.at_least, flag_values=values
            )
        elif isinstance(option.default, tuple):
            flags.DEFINE_multi_string(name, [], option.doc, flag_values=values)
        else:
            flags.DEFINE_string(name, option.default, option.doc, flag_values=values)
    for name, spec in fields.items():
        define: Any = (
            flags.DEFINE_bool if spec.kind is bool and not spec.many else flags.DEFINE_string
        )
        define(name, None, spec.doc, flag_values=values)
    try:
        words = ["tformer", *("--help" if word == "-h" else word for word in argv)]
        _, *extra = values(words, known_only=known_only)
    except flags.UnrecognizedFlagError as error:
        meant = [f"--{name}" for name in fields if name.endswith(f".{error.flagname}")]
        own = "".join(f", --{name}" for name in options if name not in SHARED_OPTIONS)
        hint = f"did you mean {' or '.join(meant)}?" if meant else f"the command has --help{own}"
        raise ConfigError(f"{error} ({hint})") from None
    except (flags.Error, UnicodeDecodeError) as error:
        raise ConfigError(str(error).removeprefix("ERROR:: ")) from None
    return values, extra


def describe(
    options: Mapping[str, Option], fields: tuple[str, ...], experiment: Experiment | None
) -> str:
    """The flags for `--help`, with the values of `experiment` if there is one."""
    entries = [
        _entry(f"{name}={option.default}" if option.default else name, option.doc)
        for name, option in options.items()
    ]
    entries.append(_entry("flagfile", "A file with more flags, one on a line."))
    values, section = flatten(experiment) if experiment else {}, ""
    for name, spec in _specs_of(experiment, fields).items():
        if section != (section := name.partition(".")[0]) or spec.heading:
            entries.append(f"\n{section.capitalize()}: {spec.heading.lower()}".rstrip(": ") + ":")
        shown = values.get(name) is not None and not spec.many
        entries.append(_entry(f"{name}={values[name]}" if shown else name, spec.described))
    return "\n".join(entries)


def _entry(flag: str, doc: str) -> str:
    return f"  --{flag}\n" + textwrap.indent(textwrap.fill(doc, 90), " " * 6)
