"""Runs trained weights under another config, such as with more loops or a longer context."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tformer.config.experiment import Experiment, flatten, has_role, override
from tformer.config.fields import Role
from tformer.config.model import SLOTS
from tformer.errors import ConfigError
from tformer.models.parameters import added_parameters
from tformer.models.reading import is_unread

_OF_MODEL = ("model.", "options.")


def reconfigured(
    ran: Experiment, overrides: Mapping[str, Any], code: Experiment | None
) -> Experiment:
    """A trained model's experiment with overrides, which may name the layers and options of `code`.

    A change of the model is refused if the weights do not fit it, or if it would do nothing.
    """
    ran = dataclasses.replace(ran, derive=None)  # The weights have their sizes already.
    if not any(name.startswith(_OF_MODEL) for name in overrides):
        return override(ran, overrides)
    ran = _with_layers_of(code, ran) if code else ran
    changed, labels = override(ran, overrides), len(ran.model.labels)
    if (count := len(changed.model.labels)) != labels:
        raise ConfigError(f"--model.labels renames the model's {labels} labels, and has {count}")
    if added := added_parameters(ran.model, changed.model):
        raise ConfigError(
            f"this model adds {added[0]}, which is untrained: train it by --train.init_from"
        )
    before, length = flatten(ran), changed.data.context or changed.data.max_length
    for name in changes_of_model(changed):
        may_be_idle = name.startswith(_OF_MODEL) and not ran.task  # A task may read any field.
        is_idle = may_be_idle and is_unread(changed.model, name, before[name], length, trains=False)
        if is_idle or (name.startswith("model.") and has_role(name, Role.RECIPE)):
            raise ConfigError(f"{name} would do nothing: no layer reads it outside training")
    return changed


def changes_of_model(experiment: Experiment) -> dict[str, Any]:
    """The overrides under which trained weights compute something else, with their values."""
    values = flatten(experiment)
    return {
        name: values[name]
        for name, before in experiment.origin.overridden.items()
        if name.startswith((*_OF_MODEL, "data.context")) and name != "model.labels"
        if values.get(name) != before
    }


def _with_layers_of(code: Experiment, ran: Experiment) -> Experiment:
    """The run's experiment with further layers and options, none of which changes its model."""
    in_use = {getattr(each, slot) for each in ran.model.block_configs for slot in SLOTS}
    layers = [x for x in code.model.own_layers if x.name not in in_use or x in ran.model.own_layers]
    model = dataclasses.replace(ran.model, own_layers=layers)
    return dataclasses.replace(ran, model=model, options=ran.options or code.options)
