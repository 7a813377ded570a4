"""The sharded step of large models becomes a program for hardware that is not here."""

import sys
from unittest import mock

import jax
import pytest

import tformer
from tests.abstract_step import abstract_step
from tests.helpers import MODERN, ROOT, cpus, run
from tformer.devices.mesh import make_mesh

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
BIG = tformer.load_experiment("wmt14_big", {"mesh.fsdp": 2, "mesh.tensor": 2})


def lower(experiment, millions):
    experiment = tformer.load_experiment(experiment, {"train.precision": "bfloat16"})
    # JAX lowers cuDNN's attention only if it finds a cuDNN, and has no public way to pretend.
    cudnn = mock.patch(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200
    )
    for device, platform, kernel in (
        ("tpu", "tpu", "tpu_custom_call"),
        ("gpu", "cuda", "__cudnn$"),
    ):
        with cudnn, jax.set_mesh(mesh := make_mesh(experiment.mesh)):
            step, arguments = abstract_step(experiment, mesh, device)
            program = step.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert round(sum(x.size for x in jax.tree.leaves(arguments[0].params)) / 1e6) == millions
        assert f"mhlo.num_partitions = {jax.device_count()} " in program and kernel in program


@pytest.mark.slow
@pytest.mark.parametrize("call, devices", [("BIG, 214", 8), ("SEVEN_BILLION, 6738", 256)])
def test_the_sharded_step_is_lowered_for_tpu_and_cuda(call, devices):
    script = f"from tests.devices.test_lowering import *; lower({call})"
    result = run([sys.executable, "-c", script], env=cpus(devices), cwd=ROOT)
    assert result.returncode == 0, result.stderr
