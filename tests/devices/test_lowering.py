"""Sharded and vmapped steps become programs for hardware that is not here."""

import functools
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import MODERN, ROOT, cpus, random_params, run, small_config
from tformer.devices.mesh import make_mesh
from tformer.kernels.hardware import Hardware, assumed
from tformer.planning.compiling import abstract_step
from tformer.planning.estimates import planned
from tformer.sweeps.together import _each

SEVEN_BILLION = tformer.Experiment(
    model=tformer.ModelConfig(
        **MODERN | {"num_kv_heads": 32},
        **dict(d_model=4096, d_ff=11008, num_heads=32, encoder_layers=0, decoder_layers=32),
    ),
    data=tformer.DataConfig(max_length=4096),
    tokenizer=tformer.TokenizerConfig(vocab_size=32000),
    train=tformer.TrainConfig(batch_tokens=2**21, remat=True),
    mesh=tformer.MeshConfig(fsdp=16, tensor=4),
)
# JAX lowers cuDNN's attention only if it finds a cuDNN, and has no public way to pretend.
WITH_CUDNN = mock.patch(
    "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200
)


def lower(experiment, mesh, millions):
    experiment = tformer.load_experiment(experiment, mesh | {"train.precision": "bfloat16"})
    for device, platform, kernel in (
        ("tpu", "tpu", "tpu_custom_call"),
        ("gpu", "cuda", "__cudnn$"),
    ):
        with (
            WITH_CUDNN,
            assumed(Hardware(device)),
            jax.set_mesh(mesh := make_mesh(experiment.mesh)),
        ):
            step, arguments = abstract_step(*planned(experiment), mesh)
            program = step().trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert round(sum(x.size for x in jax.tree.leaves(arguments[0].params)) / 1e6) == millions
        assert f"mhlo.num_partitions = {jax.device_count()} " in program and kernel in program


@pytest.mark.slow
def test_the_sharded_step_is_lowered_for_tpu_and_cuda(eight):
    eight.call(lower, "wmt14_big", {"mesh.fsdp": 2, "mesh.tensor": 2}, 214)


@pytest.mark.slow
def test_so_is_that_of_seven_billion_parameters_on_256_devices():
    script = "from tests.devices.test_lowering import *; lower(SEVEN_BILLION, {}, 6738)"
    result = run([sys.executable, "-c", script], env=cpus(256), cwd=ROOT)
    assert result.returncode == 0, result.stderr


def cudnn_biases(config, length, trials=None, segment_ids=None, causal=False):
    """The rows and heads of each bias that cuDNN gets in a stack's gradient, for five rows."""
    params = random_params(tformer.init_stack, config, 1)

    def step(params, x, ids):
        how = {"segment_ids": ids, "causal": causal, "implementation": "cudnn"}
        return jax.grad(lambda params: tformer.stack(params, config, x, **how).sum())(params)

    trial = params, jnp.ones((5, length, 16), jnp.bfloat16), segment_ids
    with WITH_CUDNN:
        together = jax.jit(functools.partial(_each, step))
        traced = together.trace([trial] * trials) if trials else jax.jit(step).trace(*trial)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in program.splitlines() if "__cudnn$" in line]
    assert len(calls) == 2  # Forward and backward.
    return set(re.findall(r"tensor<(\d+x\d+)x10x10xbf16>", "".join(calls)))


@pytest.mark.parametrize("ids", [np.ones((5, 10), int), None], ids=["packed", "one mask for all"])
def test_cudnn_gets_a_bias_for_each_head_under_vmap_and_only_there(ids):
    config = small_config(window=4)
    assert cudnn_biases(config, 10, segment_ids=ids) == {"5x1"}
    assert cudnn_biases(config, 10, trials=3, segment_ids=ids) == {"15x2"}


@pytest.mark.parametrize("causal, trials", [(True, None), (False, None), (False, 3)])
def test_cudnn_trains_on_unpacked_rows_of_odd_length_without_a_bias(causal, trials):
    assert cudnn_biases(small_config(), 9, trials, causal=causal) == set()
