"""Divides a machine's cores and GPUs among a sweep's workers, without loading JAX."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

Part = TypeVar("Part")


class Share(NamedTuple):
    """A worker's `label` in the log, its `cores`, and the `environment` that gives it its GPUs."""

    label: str = ""
    cores: Sequence[int] = ()
    environment: tuple[tuple[str, str], ...] = ()

    def take(self) -> None:
        """Confines this process to the share. JAX must not have started yet."""
        os.environ.update(self.environment)
        if self.cores:
            os.sched_setaffinity(0, self.cores)


def shares_of_machine(workers: int) -> list[Share]:
    """A share for each worker. With more workers than cores or GPUs, several have the same one."""
    if workers == 1:
        return [Share()]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gpus, shares = _gpus(), []
    for worker in range(workers):
        own = {"TTY_COMPATIBLE": "0"}  # Or their progress bars would overwrite each other.
        own |= {"CUDA_VISIBLE_DEVICES": ",".join(_part(gpus, worker, workers))} if gpus else {}
        if 0 < len(gpus) < workers:  # Or the first would take three quarters of its memory.
            own["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        shares.append(Share(f"worker {worker}: ", _part(cores, worker, workers), (*own.items(),)))
    return shares


def _gpus() -> list[str]:
    """The GPUs that CUDA would show to this process, by the names that it takes for them."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in named.split(",") if name]
    return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def _part(parts: list[Part], worker: int, workers: int) -> list[Part]:
    """Equally many for each worker, so that a trial's mesh does not depend on who takes it."""
    count = max(1, len(parts) // workers)
    first = worker * count % max(1, len(parts))
    return parts[first : first + count]
