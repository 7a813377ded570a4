import json
import operator

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import MODERN, small_config
from tformer.devices.mesh import make_mesh
from tformer.models.costs import flops_per_token
from tformer.planning.compiling import abstract_step
from tformer.planning.estimates import plan, planned


def test_the_papers_base_model_on_a_mesh_that_is_not_here(cli):
    flags = "--experiment=wmt14_base", "--mesh.data=4", "--mesh.fsdp=64", "--platform=tpu"
    found = json.loads(cli("plan", *flags).out)
    assert found["parameters"] == 63_082_496 and found["devices"] == 256
    assert (found["precision"], found["implementation"]) == ("bfloat16", "splash")
    memory = found["gigabytes_per_device"]
    assert memory["weights"] == pytest.approx(4 * 63e6 / 64 / 1e9, abs=0.001)
    assert memory["optimizer"] == pytest.approx(
        3 * memory["weights"], abs=0.002
    )  # And the average.


def test_a_task_of_ones_own_is_asked_for_its_parameters(cli):
    found = json.loads(cli("plan", "--experiment=grokking").out)
    assert found["parameters"] == 54 * 64 + 4 * 65 * 64 + 65 * 256 + 257 * 64 + 4 * 64
    assert "total" not in found["gigabytes_per_device"]


@pytest.mark.parametrize("traits", [{"d_k": 3}, MODERN | {"encoder_layers": 0}])
def test_flops_are_three_times_those_of_the_forward_pass_matmuls(traits):
    config, tokens = small_config(**traits), np.zeros(10, int)
    params = jax.eval_shape(lambda: tformer.init_model(jax.random.key(0), config))
    source = tokens if config.is_encoder_decoder else None
    program = jax.make_jaxpr(lambda own: tformer.apply_model(own, config, tokens, source))(params)
    total = 0
    for equation in program.eqns:
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            depth = np.prod([equation.invars[0].aval.shape[axis] for axis in summed] or [0])
            total += 2 * equation.outvars[0].aval.size * depth
    assert flops_per_token(config, 10, 1) == 3 * total / 10


def planned_over_compiled_memory(name, overrides):
    experiment = tformer.load_experiment(name, overrides | {"train.precision": "float32"})
    with jax.set_mesh(mesh := make_mesh(experiment.mesh)):
        step, arguments = abstract_step(*planned(experiment), mesh)
        found = step().lower(*arguments).compile().memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    estimate = plan(experiment)["gigabytes_per_device"]["total"] * 1e9
    return estimate / (held + found.temp_size_in_bytes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, overrides, devices",
    [
        ("multi30k", {}, 1),
        ("wmt14_base", {}, 1),
        ("language_model", {"model.decoder_layers": 16, "train.batch_tokens": 8192}, 1),
        ("wmt14_big", {"mesh.fsdp": 4, "mesh.tensor": 2}, 8),
        (
            "language_model",
            {"data.max_length": 4096, "train.remat": True, "model.d_model": 1024},
            1,
        ),
    ],
)
def test_memory_is_within_a_fifth_of_the_compilers_analysis(eight, name, overrides, devices):
    call = eight.call if devices == 8 else operator.call
    assert 0.8 < call(planned_over_compiled_memory, name, overrides) < 1.2


def test_a_classifiers_step_is_traced_without_its_data():
    experiment, task = planned(tformer.load_experiment("classification"))
    step, arguments = abstract_step(experiment, task, make_mesh(experiment.mesh))
    assert step().eval_shape(*arguments)[1]["loss"].shape == ()
