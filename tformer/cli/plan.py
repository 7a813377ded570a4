"""Prints an experiment's parameters, FLOPs per token and memory per device, without training."""

import json
from typing import Any

from tformer.cli import train
from tformer.cli.flags import Arguments, Option
from tformer.cli.output import show
from tformer.config.experiment import Experiment, override
from tformer.devices.gpus import Gpu, gpu_named
from tformer.errors import ConfigError

OPTIONS = {
    "experiment": train.OPTIONS["experiment"],
    "platform": Option(
        "The hardware whose precision and attention kernel to assume: cpu, gpu or tpu. Unset: "
        "this machine's."
    ),
    "device": Option(
        "Compiles the training step for this GPU, such as h100, a100 or rtx4090, which need not be "
        "here. Adds the compiler's memory, whether that fits, and the bytes of collectives."
    ),
}
FIELDS = ("",)


def run(arguments: Arguments) -> None:
    """Prints the plan. The mesh need not exist, and an unset `mesh.data` is this machine's or 1."""
    if (platform := arguments.options["platform"]) not in (None, "cpu", "gpu", "tpu"):
        raise ConfigError(f"--platform must be cpu, gpu or tpu, not {platform!r}")
    if (device := arguments.options["device"]) and platform not in (None, "gpu"):
        raise ConfigError(f"--device names a GPU, so it cannot go with --platform={platform}")
    assert arguments.experiment, "--experiment has a default"
    experiment = override(arguments.experiment, arguments.overrides)
    from tformer.planning.estimates import plan

    found = _compiled_plan(experiment, gpu_named(device)) if device else plan(experiment, platform)
    show(json.dumps(found, indent=2))


def _compiled_plan(experiment: Experiment, gpu: Gpu) -> dict[str, Any]:
    import jax

    from tformer.planning.compiling import compile_for

    jax.config.update("jax_platforms", "cpu")  # No GPU of this machine is needed, or touched.
    return compile_for(experiment, gpu).plan
