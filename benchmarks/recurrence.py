"""How a training step and the decoding state grow with the length, for each mixer.

python -m benchmarks.recurrence
"""

import dataclasses

import jax

from benchmarks.decoder_step import BASE, Step, median_seconds
from tformer import ModelConfig, init_cache, init_model
from tformer.devices.allocator import keep_freed_memory

_SHORT, _LONG = 1024, 8192


def state_megabytes(config: ModelConfig, capacity: int) -> float:
    """The size of one row's decoding state."""
    cache = jax.eval_shape(
        lambda: init_cache(init_model(jax.random.key(0), config), config, 1, capacity)
    )
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)) / 1e6


def main() -> None:
    """Prints each figure for one row of both lengths, and its growth."""
    keep_freed_memory()
    for mixer in ("gated_delta", "attention"):
        config = dataclasses.replace(ModelConfig(**BASE), decoder_layers=2, mixer=mixer)
        steps = {length: Step(config, 1, length) for length in (_SHORT, _LONG)}
        figures = {
            "seconds a step": median_seconds(steps, rounds=5),
            "MB in a step": {length: step.megabytes for length, step in steps.items()},
            "MB of decoding state": {length: state_megabytes(config, length) for length in steps},
        }
        for name, each in figures.items():
            short, long = each[_SHORT], each[_LONG]
            print(f"{mixer}, {name}: {short:.4g} and {long:.4g}, {long / short:.2f}×")


if __name__ == "__main__":
    main()
