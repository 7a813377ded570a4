"""Prints an experiment's parameters, FLOPs per token and memory per device, without training."""

import json

from tformer.cli import train
from tformer.cli.flags import Arguments, Option
from tformer.cli.output import show
from tformer.config.experiment import override
from tformer.errors import ConfigError

OPTIONS = {
    "experiment": train.OPTIONS["experiment"],
    "platform": Option(
        "The hardware whose precision and attention kernel to assume: cpu, gpu or tpu. Unset: "
        "this machine's."
    ),
}
FIELDS = ("",)


def run(arguments: Arguments) -> None:
    """Prints the plan. The mesh need not exist, and an unset `mesh.data` is this machine's or 1."""
    if (platform := arguments.options["platform"]) not in (None, "cpu", "gpu", "tpu"):
        raise ConfigError(f"--platform must be cpu, gpu or tpu, not {platform!r}")
    from tformer.planning import plan

    assert arguments.experiment, "--experiment has a default"
    show(json.dumps(plan(override(arguments.experiment, arguments.overrides), platform), indent=2))
