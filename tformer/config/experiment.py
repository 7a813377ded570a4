"""An experiment: its sections, the user's own code, and overrides by dotted name."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from typing import Any

from tformer.config.fields import FieldSpec, cleaned_values, field_specs
from tformer.config.model import ModelConfig
from tformer.config.sections import (
    DataConfig,
    DecodeConfig,
    MeshConfig,
    OptimizerConfig,
    TokenizerConfig,
    TrainConfig,
)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """All that decides a run. Each field of each section is a flag, `--section.field`.

    The rest is optional code of your own:
    - `options`: an instance of a dataclass, whose fields become the flags `--options.field`.
    - `task(experiment)` returns a `Task`, in place of `text_task`.
    - `make_optimizer(experiment, learning_rate)` returns an optax transformation. The rate is the
      schedule's at each step, and is traced.
    - `on_metrics(row)` is called with each row of metrics, and with the results.
    - `sweeps` are lists of overrides, by name. A file's own `sweeps` end up here.
    """

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    mesh: MeshConfig = MeshConfig()
    options: Any = None
    task: Callable[["Experiment"], Any] | None = None
    make_optimizer: Callable[["Experiment", Any], Any] | None = None
    on_metrics: Callable[[dict[str, Any]], object] | None = None
    sweeps: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, section in SECTIONS.items():
            if not isinstance(getattr(self, name), section):
                raise ConfigError(f"an experiment's {name} must be a {section.__name__}")
        for name in ("task", "make_optimizer", "on_metrics"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ConfigError(f"an experiment's {name} must be a function")
        if not isinstance(self.sweeps, Mapping):
            raise ConfigError("an experiment's sweeps must be a dict from names to sweeps")
        if self.options is not None:
            if isinstance(self.options, type) or not dataclasses.is_dataclass(self.options):
                raise ConfigError("an experiment's options must be an instance of a dataclass")
            options: Any = self.options
            cleaned = dataclasses.replace(options, **cleaned_values(options, "options"))
            object.__setattr__(self, "options", cleaned)


def sections(experiment: Experiment) -> dict[str, Any]:
    """The dataclass of each section by name, with the options if there are any."""
    names = [*SECTIONS] if experiment.options is None else [*SECTIONS, "options"]
    return {name: getattr(experiment, name) for name in names}


def specs(experiment: Experiment) -> dict[str, FieldSpec]:
    """Every field by its dotted name."""
    return {
        spec.name: spec
        for name, section in sections(experiment).items()
        for spec in field_specs(section.__class__, name).values()
    }


def spec_named(name: str, known: Mapping[str, FieldSpec]) -> FieldSpec:
    """That field, or a refusal that names the nearest."""
    if name not in known:
        meant = [each for each in known if each.endswith(f".{name}")]
        meant = meant or difflib.get_close_matches(str(name), known, n=1, cutoff=0)
        raise ConfigError(f"there is no field {name!r}; did you mean {' or '.join(meant)}?")
    return known[name]


def flatten(experiment: Experiment) -> dict[str, Any]:
    """Every value by its dotted name."""
    return {
        f"{name}.{key}": value
        for name, section in sections(experiment).items()
        for key, value in cleaned_values(section, name).items()
    }


def override(experiment: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """A copy with values replaced by dotted name. They are checked together, in no order."""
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
