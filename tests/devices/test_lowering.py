"""The sharded step of large models becomes a program for hardware that is not here."""

import jax
import pytest

import tformer
from tests.helpers import MODERN
from tformer.devices.mesh import abstract_mesh
from tformer.training.plan import abstract_step

SEVEN_BILLION = tformer.Experiment(
    model=tformer.ModelConfig(
        **MODERN | {"num_kv_heads": 32},
        **dict(d_model=4096, d_ff=11008, num_heads=32, encoder_layers=0, decoder_layers=32),
    ),
    data=tformer.DataConfig(max_length=4096),
    tokenizer=tformer.TokenizerConfig(vocab_size=32000),
    train=tformer.TrainConfig(batch_tokens=2**21, remat=True),
)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    "experiment, shape, millions",
    [("wmt14_big", (2, 2, 2), 214), (SEVEN_BILLION, (4, 16, 4), 6738)],
    ids=["wmt14_big", "7B"],
)
def test_the_sharded_step_is_lowered(experiment, shape, millions, platform):
    experiment = tformer.load_experiment(experiment, {"train.precision": "bfloat16"})
    mesh = abstract_mesh(shape)
    # cuDNN's attention can be lowered only where cuDNN is, so CUDA gets the portable kernels.
    step, arguments = abstract_step(experiment, mesh, "tpu" if platform == "tpu" else "cpu")
    with jax.sharding.use_abstract_mesh(mesh), jax.default_matmul_precision("default"):
        program = step.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert round(sum(x.size for x in jax.tree.leaves(arguments[0].params)) / 1e6) == millions
    assert f"mhlo.num_partitions = {mesh.size} " in program
    assert ("tpu_custom_call" in program) == (platform == "tpu")
