"""An experiment: its sections, the user's own code, and overrides by dotted name."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from tformer.config.fields import FieldSpec, Role, cleaned_values, field_specs
from tformer.config.model import ModelConfig
from tformer.config.options import frozen_copy, options_of_experiment
from tformer.config.sections import (
    DataConfig,
    DecodeConfig,
    MeshConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
)
from tformer.config.sources import blaming
from tformer.errors import ConfigError

SECTIONS: dict[str, Any] = {
    each.section: each
    for each in (
        ModelConfig,
        DataConfig,
        TokenizerConfig,
        OptimizerConfig,
        TrainConfig,
        DecodeConfig,
        MeshConfig,
    )
}
# The parts of a user's own code that a run records beside its layers, each with its field.
OWN_FUNCTIONS = {
    "task": "task",
    "optimizer": "make_optimizer",
    "eval_params": "eval_params",
    "schedule": "schedule",
}
Function = TypeVar("Function", bound=Callable)

_ROLES = {
    spec.name: spec.roles | section.roles
    for name, section in SECTIONS.items()
    for spec in field_specs(section, name).values()
}


# Where a field's value came from. `training/resolve.py` says what each one means.
Source = Literal[
    "default", "recipe", "repeated run", "file", "override",
    "parent", "this run", "older format", "starting model", "data", "budget", "launch",
]  # fmt: skip


class Repeated(NamedTuple):
    """The run that an experiment repeats: its folder, and the contents of its `config.json`."""

    folder: str
    record: dict[str, Any]


class Branch(NamedTuple):
    """The `parent` run from which a run has branched, and that parent's `values` by dotted name.

    `batches` describes the steps before the branch, as pairs of a number of steps and their
    `train.batch_tokens`.
    """

    parent: str
    batches: list[list[int]]
    values: Mapping[str, Any]

    @property
    def step(self) -> int:
        """The parent's step after which the branch begins."""
        return sum(count for count, _ in self.batches)


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """Where an experiment came from. Loading fills in the first six fields, a launch the rest."""

    # The fields that a flag or an override of the user's has set, each with its value before.
    overridden: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The values of the built-in experiment that it is, or that it builds on.
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    file: Path | None = None
    # The text of that file and of the local ones that it reads, by their paths in `code/`.
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_built_in: bool = False
    repeated: Repeated | None = None

    sources: Mapping[str, Source] = dataclasses.field(default_factory=dict)
    is_resolved: bool = False  # Whether the values are final: in a launch, or of an opened run.
    branch: Branch | None = None
    has_begun: bool = False  # Whether its run has trained before, under these values.
    accepts_code_change: bool = False
    # The definitions of each part of the user's own code, and a digest of each file of tformer's.
    definitions: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    package: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The command line, its working directory, and the user's git repository.
    launch: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def start(self) -> int:
        """The step after which the run begins, which is 0 unless it is a branch."""
        return self.branch.step if self.branch else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """All that decides a run. Each field of each section is a flag, `--section.field`.

    The rest is optional code of your own:
    - `options`: an instance of a dataclass, whose fields become the flags `--options.field`. Layers
      read them as `config.options`.
    - `derive(options)` returns values by the flags' names, such as a width that follows from
      `options.depth`. It is called when an override changes an option. Other overrides win over it.
    - `task(experiment)` returns a `Task`, in place of `text_task`.
    - `make_optimizer(experiment, learning_rate)` returns an optax transformation. The rate is the
      schedule's at each step, and is traced. It may wrap `built_in_optimizer`.
    - `eval_params(params, optimizer_state)` returns the weights to score and to load, if those are
      not the ones that are trained. Schedule-free optimizers from optax need none.
    - `schedule(experiment, step)` returns the learning rate of a step, counted from 1.
    - `measure(params, gradient, update, batch)` returns a dict of scalars for the `train` rows. It
      is traced, and runs only at steps that log.
    - `on_metrics(row)` is called with each row of metrics, and with the results.
    - `sweeps` are lists of overrides, by name. A file's own `sweeps` end up here.

    `origin` is tformer's own note of where all this came from.
    """

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    mesh: MeshConfig = MeshConfig()
    options: Any = None
    derive: Callable[[Any], Mapping[str, Any]] | None = None
    task: Callable[["Experiment"], Any] | None = None
    make_optimizer: Callable[["Experiment", Any], Any] | None = None
    eval_params: Callable[[Any, Any], Any] | None = None
    schedule: Callable[["Experiment", int], Any] | None = None
    measure: Callable[[Any, Any, Any, Any], Mapping[str, Any]] | None = None
    on_metrics: Callable[[dict[str, Any]], object] | None = None
    sweeps: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    origin: Origin = dataclasses.field(default=Origin(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, section in SECTIONS.items():
            if not isinstance(getattr(self, name), section):
                raise ConfigError(f"an experiment's {name} must be a {section.__name__}")
        for name in (*OWN_FUNCTIONS.values(), "derive", "measure", "on_metrics"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ConfigError(f"an experiment's {name} must be a function")
        if not isinstance(self.sweeps, Mapping):
            raise ConfigError("an experiment's sweeps must be a dict from names to sweeps")
        if (options := options_of_experiment(self.options, self.model.options)) is not None:
            cleaned = dataclasses.replace(options, **cleaned_values(options, "options"))
            model = dataclasses.replace(
                self.model, options=frozen_copy(cleaned, of_experiment=True)
            )
            object.__setattr__(self, "options", cleaned)
            object.__setattr__(self, "model", model)


def ignores(*patterns: str) -> Callable[[Function], Function]:
    """Marks a task, an optimizer, a schedule or a layer's `apply` as leaving fields unread.

    A flag or an override that changes one is then refused, where it would have done nothing.
    Patterns may hold wildcards.

    >>> @tformer.ignores("optimizer.warmup_steps", "optimizer.decay_*")
    ... def schedule(experiment, step):
    ...     return experiment.optimizer.learning_rate / step
    """

    def mark(function: Function) -> Function:
        function.ignored_fields = patterns  # type: ignore[attr-defined]
        return function

    return mark


def own_parts(experiment: Experiment, *, unused_too: bool = False) -> dict[str, dict[str, Any]]:
    """The user's own functions, by part: "layer NAME", "task", "optimizer" and so on."""
    model = experiment.model
    used = set[str]().union(*model.own_slots.values())
    parts: dict[str, dict[str, Any]] = {
        f"layer {layer.name}": {"init": layer.init, "apply": layer.apply}
        | ({"update": layer.update} if layer.update else {})
        for layer in model.own_layers
        if unused_too or layer.name in used
    }
    for part, field in OWN_FUNCTIONS.items():
        if function := getattr(experiment, field):
            parts[part] = {field: function}
    return parts


def ignored_fields(experiment: Experiment) -> dict[str, str]:
    """Each field that `ignores` has marked, with the part of the code that does not read it.

    A layer that a pattern puts in some blocks only leaves the others to read the field.
    """
    blocks = [set[str]().union(*each.own_slots.values()) for each in experiment.model.block_configs]
    in_some = {f"layer {name}" for name in set.union(*blocks) - set.intersection(*blocks)}
    return {
        name: part
        for part, functions in own_parts(experiment).items()
        if part not in in_some
        for function in functions.values()
        for pattern in getattr(function, "ignored_fields", ())
        for name in specs(experiment)
        if fnmatchcase(name, pattern)
    }


def sections(experiment: Experiment) -> dict[str, Any]:
    """The dataclass of each section by name, with the options if there are any."""
    names = [*SECTIONS] if experiment.options is None else [*SECTIONS, "options"]
    return {name: getattr(experiment, name) for name in names}


def specs(experiment: Experiment) -> dict[str, FieldSpec]:
    """The spec of every field of the experiment, by its dotted name."""
    return {
        spec.name: spec
        for name, section in sections(experiment).items()
        for spec in field_specs(section.__class__, name).values()
    }


def has_role(name: str, roles: Role) -> bool:
    """Whether the field of that dotted name has any of these roles.

    A field of `options` counts as `READING`, because it may choose the data.
    """
    return bool(
        roles & (Role.READING if name.startswith("options.") else _ROLES.get(name, Role.NONE))
    )


def spec_named(name: str, known: Mapping[str, FieldSpec]) -> FieldSpec:
    """The spec of the field with that dotted name, or an error that names the nearest field."""
    if name not in known:
        meant = [each for each in known if each.endswith(f".{name}")]
        meant = meant or difflib.get_close_matches(str(name), known, n=1, cutoff=0)
        raise ConfigError(f"there is no field {name!r}; did you mean {' or '.join(meant)}?")
    return known[name]


def flatten(experiment: Experiment) -> dict[str, Any]:
    """The value of every field of the experiment, by its dotted name."""
    return {
        f"{name}.{key}": value
        for name, section in sections(experiment).items()
        for key, value in cleaned_values(section, name).items()
    }


def override(experiment: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """A copy with the user's overrides applied, and their earlier values noted in its origin."""
    changed = with_values(experiment, _derived(experiment, overrides) | dict(overrides))
    before = flatten(experiment)
    replaced = {name: before.get(name) for name in overrides} | dict(experiment.origin.overridden)
    return with_origin(changed, overridden=replaced)


def _derived(experiment: Experiment, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What the experiment's `derive` makes of overridden options, for the fields that are free."""
    options = {name: x for name, x in overrides.items() if name.startswith("options.")}
    if not (experiment.derive and options):
        return {}
    changed = with_values(experiment, options).options
    with blaming("the experiment's derive"):
        values = experiment.derive(changed)
    return {name: x for name, x in values.items() if name not in experiment.origin.overridden}


def filled(experiment: Experiment, source: Source, values: Mapping[str, Any]) -> Experiment:
    """A copy with these values, and with `source` noted for each one that is a change."""
    before, changed = flatten(experiment), with_values(experiment, values)
    new = [name for name, x in flatten(changed).items() if x != before[name]]
    return with_origin(changed, sources={**experiment.origin.sources, **dict.fromkeys(new, source)})


def with_origin(experiment: Experiment, **notes: Any) -> Experiment:
    """A copy with those fields of its `Origin` replaced."""
    return dataclasses.replace(experiment, origin=dataclasses.replace(experiment.origin, **notes))


def with_values(experiment: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """A copy with values replaced by dotted name. All are set before any is checked."""
    known, changes = specs(experiment), dict[str, dict[str, Any]]()
    for name, value in overrides.items():
        if name != "model.own_layers":
            spec_named(name, known)
        section, key = name.split(".")
        changes.setdefault(section, {})[key] = value
    return dataclasses.replace(
        experiment,
        **{
            name: dataclasses.replace(getattr(experiment, name), **values)
            for name, values in changes.items()
        },
    )
