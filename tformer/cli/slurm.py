"""Reads what `srun` tells a task, where JAX's own reading of it falls short.

JAX gives the nth task of a node the nth GPU, however many that task sees, and has the coordinator
listen on every interface. It still finds the count of tasks, their ids and the first node itself.
"""

import os
import re
from typing import Any

from tformer.errors import ConfigError


def is_task() -> bool:
    """Whether `srun` started this process. A batch script's own commands are not tasks."""
    return "SLURM_STEP_NODELIST" in os.environ


def settings() -> dict[str, Any]:
    """Arguments for `jax.distributed.initialize`, where JAX's own variables do not set them."""
    found: dict[str, Any] = {}
    if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        found["local_device_ids"] = _own_gpus()
    if os.environ["SLURM_STEP_NUM_NODES"] == "1" and not os.environ.get("JAX_COORDINATOR_ADDRESS"):
        port_of_job = 61440 + int(os.environ["SLURM_JOB_ID"]) % 4096  # The one that JAX takes.
        address = f"127.0.0.1:{os.environ.get('JAX_COORDINATOR_PORT') or port_of_job}"
        found["coordinator_address"] = found["coordinator_bind_address"] = address
    return found


def _own_gpus() -> list[int]:
    """This task's GPUs, as indices into those that it sees. JAX reads an empty list as all."""
    tasks, index = _tasks_on_node(), int(os.environ["SLURM_LOCALID"])
    if tasks == 1:
        return []
    allocated = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if not allocated:  # There are none, or Slurm does not manage them: one for each task.
        return [index]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    seen = len(visible.split(",")) if visible else allocated
    if seen * tasks <= allocated:  # Slurm has shared them out, as for --gpus-per-task.
        return []
    if allocated % tasks:
        raise ConfigError(
            f"{tasks} tasks on a node cannot share its {allocated} GPU(s) evenly: ask Slurm for "
            "one task per GPU, or one per node"
        )
    if seen < allocated:
        raise ConfigError(
            f"each of {tasks} tasks sees {seen} of its node's {allocated} GPUs, so some would "
            "take the same: give srun --gpu-bind=none"
        )
    share = seen // tasks
    return list(range(index * share, (index + 1) * share))


def _tasks_on_node() -> int:
    """The number of tasks on this node. Slurm writes nodes with 4, 4, 4 and 2 as `4(x3),2`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])]
