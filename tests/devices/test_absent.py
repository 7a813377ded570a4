"""Steps compiled for GPUs that are not here."""

import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks.roofline import works
from tests.helpers import LAUNCH, ROOT, run
from tformer.devices.absent import _stand_in
from tformer.devices.compiled import collective_bytes

PROGRAM = """
%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  ROOT %add = f32[] add(%a, %a)
}

%body (x: bf16[2,500]) -> bf16[2,500] {
  %x = bf16[2,500]{1,0} parameter(0)
  %start = (bf16[2,500]{1,0}, /*index=1*/bf16[16,500]{1,0}) all-gather-start(%x), dimensions={0}
  ROOT %done = bf16[16,500]{1,0} all-gather-done(%start)
}

ENTRY %main (y: bf16[3000,3000]) -> f32[3000,3000] {
  %y = bf16[3000,3000]{1,0} parameter(0)
  %loop = bf16[2,500]{1,0} while(%y), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %dot = f32[3000,3000]{1,0} dot(%y, %y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT %total = f32[3000,3000]{1,0} all-reduce(%dot), to_apply=%sum
}
"""


def test_collectives_and_kernels_are_counted_as_often_as_they_run():
    assert collective_bytes(PROGRAM) == {"all-gather": 3 * 16_000, "all-reduce": 2 * 36e6}
    [dot] = (work for work in works(PROGRAM) if work.kernels)
    assert (dot.traffic, dot.seconds) == (72e6, pytest.approx(2e-6 + 2 * 3000**3 / 750e12))


def test_the_stand_in_for_cudnn_keeps_its_operands_and_its_result():
    query, key, mask = (
        jnp.ones((2, 8, 4, 16)),
        jnp.ones((2, 8, 2, 16)),
        jnp.ones((2, 1, 8, 8), bool),
    )
    context, back = jax.vjp(lambda *heads: _stand_in(*heads, mask=mask), query, key, key)
    assert [x.shape for x in back(context)] == [query.shape, key.shape, key.shape]
    assert sum(x.size for x in jax.tree.leaves(back)) == 2 * query.size + 2 * key.size + mask.size


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--device=h1000"], "must be one of t4,"),
        (["--device=h100", "--platform=tpu"], "cannot go with --platform=tpu"),
        (["--device=H100"], f"pip install --no-deps jax-cuda12-pjrt=={jax.__version__} "),
    ],
)
def test_a_plan_that_cannot_be_compiled_says_why(cli, flags, message, monkeypatch):
    for version in (12, 13):
        monkeypatch.setitem(sys.modules, f"jax_cuda{version}_plugin", None)
    result = cli("plan", *flags)
    assert result.status == 2 and message in result.err


@pytest.mark.cuda
def test_a_step_is_compiled_for_eight_h100s():
    flags = "--experiment=language_model --device=h100 --mesh.fsdp=8 --model.decoder_layers=2"
    flags += " --model.d_model=256 --data.max_length=1024 --train.batch_tokens=65536"
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix) / "cuda")}
    result = run([*LAUNCH, "plan", *flags.split()], env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    memory, sent = (found["compiled"][x] for x in ("gigabytes_per_device", "collective_gigabytes"))
    assert found["implementation"] == "cudnn" and found["compiled"]["fits"]
    assert memory["available"] == pytest.approx(0.75 * 84.9)
    assert found["gigabytes_per_device"]["total"] == pytest.approx(memory["total"], rel=0.25)
    # Each gradient is summed once in float32, and each weight is gathered twice in bfloat16.
    for kind in ("reduce-scatter", "all-gather"):
        assert sent[kind] == pytest.approx(4 * found["parameters"] / 1e9, rel=0.15)
