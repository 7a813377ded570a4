"""Estimates how long an H100 takes for a program that XLA has compiled, from the program's text.

A kernel takes 2 µs to launch, and then as long as its memory traffic or its matmuls need, whichever
is more. Collectives add their bytes at the speed of NVLink, as if none ran beside a kernel. What a
bias costs cuDNN is not seen. The rates are what large kernels are known to reach, not the peaks.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from tformer.devices.compiled import Instruction, executed

LAUNCH, BANDWIDTH, NVLINK = 2e-6, 3e12, 350e9
FLOPS = {"16 bits": 750e12, "tf32": 370e12, "float32": 55e12, "attention": 400e12}

_NO_KERNEL = "parameter constant tuple get-tuple-element bitcast after-all opt-barrier".split()
_NO_KERNEL += ["partition-id", "replica-id"]
_PARTLY_READING = "slice", "dynamic-slice", "gather"


class Work(NamedTuple):
    """What all runs of one instruction amount to. `traffic` is in bytes."""

    instruction: Instruction
    kernels: int
    traffic: int
    seconds: float


def works(text: str) -> Iterator[Work]:
    """The work of each kernel and each collective in a program."""
    for each, times in executed(text):
        if each.collective:
            yield Work(each, 0, 0, times * each.sent / NVLINK)
        elif each.kind not in _NO_KERNEL and not each.kind.endswith("-done"):
            traffic = _traffic_of_fusion(each.called) if each.called else _traffic(each)
            multiplying = sum(map(_seconds_of_matmul, each.called or [each]))
            seconds = LAUNCH + max(traffic / BANDWIDTH, multiplying)
            yield Work(each, times, times * traffic, times * seconds)


def _traffic(kernel: Instruction) -> int:
    workspace = sum(
        shape[0] for dtype, shape in kernel.arrays if dtype[1:] == "8" and len(shape) == 1
    )
    return kernel.size - workspace + sum(each.size for each in kernel.operands)


def _traffic_of_fusion(body: list[Instruction]) -> int:
    """Of an input that is sliced, or updated in place, only that part moves."""

    def readers(value: Instruction) -> Iterator[tuple[Instruction, bool]]:
        for each in body:
            if any(x is value for x in each.operands):
                is_first = each.operands[0] is value
                yield from readers(each) if each.kind == "bitcast" else [(each, is_first)]

    def moved(given: Instruction) -> int:
        found = [*readers(given)]
        for each, is_first in found:
            if is_first and each.kind == "dynamic-update-slice":
                return each.operands[1].size - given.size  # The result is not written whole either.
        if found and all(is_first and x.kind in _PARTLY_READING for x, is_first in found):
            return min(given.size, sum(x.size for x, _ in found))
        return given.size

    return max(0, body[-1].size + sum(moved(each) for each in body if each.kind == "parameter"))


def _seconds_of_matmul(step: Instruction) -> float:
    notes = step.attributes
    if "__cudnn$fmha" in notes and step.kind == "custom-call":
        queries, keys = (each.arrays[0][1] for each in step.operands[:2])
        products = (5 if "Backward" in notes else 2) / (2 if "CAUSAL" in notes else 1)
        return 2 * products * math.prod(queries) * keys[1] / FLOPS["attention"]
    if not (summed := re.search(r"lhs_contracting_dim\w*\W*?[{\[](.*?)[}\]]", notes)):
        return 0
    dtype, shape = step.operands[0].arrays[0]
    depth = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", summed[1]))
    rate = "16 bits" if dtype != "f32" else "float32" if "highest" in notes.lower() else "tf32"
    return 2 * depth * math.prod(step.arrays[0][1]) / FLOPS[rate]
