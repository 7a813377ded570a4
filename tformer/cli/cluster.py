"""`--distributed`: joins the other processes of a launch. Without it, no port is opened."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from tformer.cli import slurm
from tformer.cli.flags import Option
from tformer.errors import ConfigError, RunError

HEARTBEAT_SECONDS = 60  # The other processes give up on one that is silent for this long.

OPTIONS = {
    "distributed": Option(
        "Run on several hosts or processes: join a Slurm job, a TPU pod, or the processes that "
        "meet at --coordinator.",
        False,
    ),
    "coordinator": Option(
        "The HOST:PORT on which process 0 listens, for --distributed outside Slurm and TPU pods."
    ),
    "num_processes": Option("How many processes join the coordinator."),
    "process_id": Option("This process's rank among those that join the coordinator, from 0."),
}


def join(options: Mapping[str, Any]) -> None:
    """Waits for the other processes. From then on only process 0 prints results and progress."""
    settings = _settings(options)
    import jax

    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)  # Gloo writes its progress to stdout.
    try:
        jax.distributed.initialize(**settings, heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
        is_first = jax.process_index() == 0  # This opens the devices, which may fail too.
    except (ValueError, RuntimeError) as error:
        cure = "" if settings else ": start it with srun or on a TPU pod, or name a --coordinator"
        raise RunError(f"cannot join the cluster ({str(error).splitlines()[0]}){cure}") from None
    sys.stdout = open(results if is_first else os.devnull, "w")  # noqa: SIM115
    logging.getLogger("tformer").setLevel(logging.INFO if is_first else logging.ERROR)


def has_joined() -> bool:
    """Whether this process is part of a cluster."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def leave(status: int) -> int:
    """Returns the exit status, or in a cluster exits at once: a normal exit awaits the others."""
    if has_joined():
        sys.stderr.flush()
        os._exit(status)
    return status


def _settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the cluster's flags, and returns the arguments for `jax.distributed.initialize`."""
    address, count, index = (options[name] for name in list(OPTIONS)[1:])
    if not options["distributed"]:
        raise ConfigError("--coordinator, --num_processes and --process_id need --distributed")
    if address is count is index is None:
        return slurm.settings() if slurm.is_task() else {}
    host, _, port = (address or "").rpartition(":")
    numbers = all(text and text.isdecimal() for text in (port, count, index))
    if not (host and numbers and int(port) < 2**16 and int(index) < int(count)):
        raise ConfigError(
            "give all of --coordinator=HOST:PORT, --num_processes=N and --process_id, below N"
        )
    return {
        "coordinator_address": address,
        # JAX would listen on every interface, even for a launch that stays on this machine.
        "coordinator_bind_address": address
        if host in ("localhost", "127.0.0.1", "[::1]")
        else None,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
    }
