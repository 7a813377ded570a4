"""What JAX makes of a task's environment, with its server and its client mocked.

The variables are those that Slurm 22.05 sets for each request.
"""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax._src import distributed

TASK = {
    "SLURM_JOB_ID": "4103",
    "SLURM_STEP_NODELIST": "node7",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "SLURM_NTASKS": "2",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
SECOND = {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
ONLY = {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_NTASKS": "1"}
FOUR_NODES = {
    "SLURM_STEP_NODELIST": "node[07-10]",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2,1",
    "SLURM_NTASKS": "11",
}


def gpus(on_node, visible):
    return {"SLURM_GPUS_ON_NODE": str(on_node), "CUDA_VISIBLE_DEVICES": visible}


@pytest.fixture
def join(cli, monkeypatch):
    """Runs a command as a task. `gpus` are the indices that JAX would open, or "all"."""
    runtime, config = mock.Mock(), mock.Mock()
    monkeypatch.setattr(distributed, "_jax", runtime)
    monkeypatch.setattr(distributed, "config", config)
    monkeypatch.setattr(jax.distributed, "initialize", distributed.State().initialize)
    monkeypatch.setattr("tformer.cli.train.run", lambda arguments: None)
    monkeypatch.setattr("tformer.cli.main.keep_freed_memory", lambda: None)

    def join(variables):
        with (
            mock.patch.dict(os.environ, TASK | variables, clear=True),
            mock.patch("tformer.cli.cluster.os"),  # These three keep the test's stdout.
            mock.patch("tformer.cli.cluster.open"),
            mock.patch.object(sys, "stdout", sys.stdout),
        ):
            result = cli("train", "--distributed")
        updates = dict(call.args for call in config.update.call_args_list)
        return SimpleNamespace(
            **vars(result),
            gpus=updates.get("jax_cuda_visible_devices", "all"),
            listens=[x.args[0] for x in runtime.get_distributed_runtime_service.call_args_list],
            connects=[x.args[0] for x in runtime.get_distributed_runtime_client.call_args_list],
        )

    return join


REQUESTS = {
    "one GPU per task": (SECOND | gpus(2, "1"), "all"),
    "one GPU per task, which a cgroup renumbers": (SECOND | gpus(2, "0"), "all"),
    "two GPUs per task": (SECOND | gpus(4, "2,3"), "all"),
    "one task with four GPUs": (ONLY | gpus(4, "0,1,2,3"), "all"),
    "one task where Slurm manages no GPUs": (ONLY, "all"),
    "two tasks where Slurm manages no GPUs": (SECOND, "1"),
    "two tasks that see two GPUs": (SECOND | gpus(2, "2,3"), "1"),
    "two tasks that see four GPUs": (SECOND | gpus(4, "0,1,2,3"), "2,3"),
    "--gpu-bind=none": (SECOND | {"SLURM_GPUS_ON_NODE": "4"}, "2,3"),
    "AMD": (SECOND | {"SLURM_GPUS_ON_NODE": "2", "ROCR_VISIBLE_DEVICES": "1"}, "all"),
    "a node of four tasks": (FOUR_NODES | {"SLURM_NODEID": "1"} | gpus(4, "0,1,2,3"), "0"),
    "a node of two tasks": (FOUR_NODES | {"SLURM_NODEID": "2"} | gpus(4, "0,1,2,3"), "0,1"),
    "the user's own choice": (gpus(1, "0") | {"JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_task_takes_its_share_of_the_gpus(join, name):
    variables, expected = REQUESTS[name]
    task = join(variables)
    assert (task.status, task.gpus) == (0, expected), task.err


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (gpus(1, "0"), "2 tasks on a node cannot share its 1 GPU"),
        (gpus(3, "0,1,2"), "2 tasks on a node cannot share its 3 GPU"),
        (FOUR_NODES | gpus(4, "0,1"), "each of 4 tasks sees 2 of its node's 4 GPUs"),
    ],
)
def test_gpus_that_cannot_be_shared_out_are_refused_before_joining(join, variables, cause):
    task = join(variables)
    assert task.status == 2 and cause in task.err and task.err.count("\n") == 1
    assert not task.connects


def test_a_gpu_that_does_not_open_is_one_line(join, monkeypatch):
    failure = RuntimeError("Unable to initialize backend 'cuda'\nat length")
    monkeypatch.setattr(jax, "process_index", mock.Mock(side_effect=failure))
    task = join(SECOND)
    assert task.status == 1
    assert task.err == "error: cannot join the cluster (Unable to initialize backend 'cuda')\n"


@pytest.mark.parametrize(
    ("variables", "listens", "connects"),
    [
        ({}, "127.0.0.1:61447", "127.0.0.1:61447"),
        ({"JAX_COORDINATOR_PORT": "8476"}, "127.0.0.1:8476", "127.0.0.1:8476"),
        ({"JAX_COORDINATOR_ADDRESS": "node7:8476"}, "[::]:8476", "node7:8476"),
        (FOUR_NODES, "[::]:61447", "node07:61447"),
    ],
)
def test_the_coordinator_of_one_node_listens_only_on_loopback(join, variables, listens, connects):
    task = join(variables)
    assert (task.listens, task.connects) == ([listens], [connects])
