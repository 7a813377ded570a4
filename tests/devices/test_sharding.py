import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import tformer
from tests.helpers import MODERN, small_config
from tformer.devices.mesh import abstract_mesh, mesh_shape
from tformer.devices.sharding import shardings
from tformer.training.optimizers import optimizer_for


def specs(tree, shape):
    leaves = jax.tree.leaves_with_path(shardings(tree, abstract_mesh(shape)))
    return {jax.tree_util.keystr(at, simple=True, separator="/"): x.spec for at, x in leaves}


def shapes(config):
    return jax.eval_shape(lambda: tformer.init_model(jax.random.key(0), config))


def test_tensor_splits_heads_and_hidden_units_and_never_layers():
    found = specs(shapes(small_config(vocab_size=24, **MODERN)), (1, 2, 2))
    block = "decoder/blocks"
    for name in ("self_attention/query", "cross_attention/value", "feed_forward/gate"):
        assert found[f"{block}/{name}/kernel"] == P(None, "fsdp", "tensor")
    for name in ("self_attention/output", "feed_forward/contract"):
        assert found[f"{block}/{name}/kernel"] == P(None, "tensor", "fsdp")
    assert found[f"{block}/feed_forward_norm/scale"] == P(None, None)


@pytest.mark.parametrize(
    "tree, expected",
    [
        ({"mine": np.ones((2, 4))}, P(None, "fsdp")),
        ({"mine": np.ones((8, 4, 9))}, P("fsdp", None, None)),
        ({"mine": np.ones((3, 5))}, P(None, None)),
        ({"blocks": {"variant": np.ones((8, 4, 2))}}, P(None, "fsdp", None)),
        ({"query": {"kernel": np.ones((3, 8))}}, P(None, ("tensor", "fsdp"))),
        ({"embedding": {"tokens": np.ones((23, 8))}}, P(None, "fsdp")),
    ],
)
def test_fsdp_splits_any_matrix_that_divides(tree, expected):
    assert list(specs(tree, (1, 4, 2)).values()) == [expected]


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_an_optimizers_state_lies_where_its_parameter_does(name):
    params = shapes(small_config())
    optimizer = optimizer_for(tformer.load_experiment("numbers", {"optimizer.name": name}))
    state = specs(jax.eval_shape(optimizer(0.0).init, params), (1, 2, 2))
    for path, spec in specs(params, (1, 2, 2)).items():
        assert {own for at, own in state.items() if at.endswith(path)} == {spec}


@pytest.mark.parametrize("devices", [1, 6, 8])
def test_a_mesh_that_does_not_fit_is_refused_with_one_that_would(devices):
    assert mesh_shape(tformer.MeshConfig(), devices) == (devices, 1, 1)
    for wrong in ({"data": 5}, {"fsdp": 16}, {"fsdp": 4, "tensor": 4}, {"data": 2, "tensor": 2}):
        with pytest.raises(tformer.ConfigError, match=f"there are {devices}") as refusal:
            mesh_shape(tformer.MeshConfig(**wrong), devices)
        flags = (flag.split("=") for flag in str(refusal.value).split("--mesh.")[1:])
        advised = tformer.MeshConfig(**{name: int(size) for name, size in flags})
        assert np.prod(mesh_shape(advised, devices)) == devices
