"""`benchmarks.accelerator` passes what is sound, and tells of each fault."""

import sys

import jax
import jax.numpy as jnp
import pytest

from benchmarks.accelerator.__main__ import failure_of
from benchmarks.accelerator.kernels import all_agree
from benchmarks.accelerator.resuming import BREAK, resumes_soundly
from benchmarks.accelerator.twins import Twins, all_twins
from tests.helpers import normal

FAULTS = {
    "a wrong value": lambda x, w: x * w + 0.01,
    "a wrong gradient of the weights": lambda x, w: x * jax.lax.stop_gradient(w),
    "a NaN in the last gradient": lambda x, w: x * w + jnp.sqrt(0 * w),
    "an error": lambda x, w: x.no_such_attribute,
}


def product(name, kernel):
    return Twins(name, kernel, jnp.multiply, (normal(0, 9),), (normal(1, 9),), ("float32",))


def test_a_kernel_that_only_rounds_differently_agrees():
    assert all_agree([product("sound", lambda x, w: (x / 3) * (3 * w))])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_disagrees_and_hides_no_other(fault, capsys):
    assert not all_agree([product(fault, FAULTS[fault]), product("sound", jnp.multiply)])
    _, faulty, sound = capsys.readouterr().out.splitlines()
    assert "DIFFERS" in faulty or "FAILED: AttributeError" in faulty
    assert sound.split() == ["sound", "float32", "0e+00", "0e+00", "1e-04"]


@pytest.mark.slow
def test_the_real_kernels_agree_with_xlas_attention_in_cudnns_place(monkeypatch):
    real = jax.nn.dot_product_attention
    stand_in = lambda *arrays, implementation=None, **how: real(*arrays, **how)  # noqa: E731
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    assert all_agree(all_twins(["cudnn"]))


@pytest.mark.parametrize(
    "first_difference, is_sound, words",
    [(99, True, "was exact"), (BREAK + 1, False, "not exact"), (BREAK, True, "deterministic_ops")],
)
def test_a_resume_is_blamed_only_if_the_runs_agreed_until_the_break(
    first_difference, is_sound, words, capsys
):
    unbroken = dict.fromkeys(range(1, BREAK + 5), 1.0)
    broken = {step: 1.0 + 1e-7 * (step >= first_difference) for step in unbroken}
    assert resumes_soundly(unbroken, broken) == is_sound and words in capsys.readouterr().out


@pytest.mark.parametrize(
    "code, seconds, failure",
    [
        ("pass", 60, None),
        ("raise SystemExit(3)", 60, "failed with status 3"),
        ("import signal; signal.pause()", 0, "ran out of time"),
    ],
)
def test_a_part_that_fails_or_hangs_is_ended_and_reported(code, seconds, failure):
    assert failure_of([sys.executable, "-c", code], seconds) == failure
