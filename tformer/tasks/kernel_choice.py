"""Resolves `train.implementation`."""

from tformer.config.experiment import Experiment
from tformer.devices.features import compute_dtype
from tformer.errors import ConfigError
from tformer.kernels.implementation import Implementation
from tformer.models.kernel_choice import best_kernel, obstacle


def choose_implementation(experiment: Experiment) -> tuple[Implementation, str]:
    """The path on which the experiment trains, and the reason if `auto` had to skip a kernel."""
    asked, dtype = experiment.train.implementation, compute_dtype(experiment.train)
    if asked == "auto":
        length = experiment.train.lengthened(experiment.data.max_length)
        return best_kernel(experiment.model, dtype, length)
    if found := obstacle(experiment.model, dtype, asked):
        raise ConfigError(f"train.implementation={asked} cannot be used: {found}")
    return asked, ""
