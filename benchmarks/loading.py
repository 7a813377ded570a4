"""The time and the memory that importing a pretrained model takes, each in a new process.

python -m benchmarks.loading [NAME …]
"""

import multiprocessing
import sys
import time

from benchmarks.contenders import peak_resident

MODELS = [
    "google-t5/t5-small",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
    "facebook/bart-large-cnn",
]


def measure(name: str) -> str:
    """The peak counts from after the imports and the download."""
    import jax

    from tformer import load
    from tformer.interop.fetching import find_pretrained

    folder = find_pretrained(name) or name
    jax.numpy.zeros(1).block_until_ready()
    before, start = peak_resident(), time.perf_counter()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(load(folder).params))
    ratio, seconds = (peak_resident() - before) / size, time.perf_counter() - start
    return f"{name:<40}{size / 1e6:>11,.0f}{ratio:>15.2f}{seconds:>9.1f}"


def main() -> None:
    """Prints a line for each model."""
    print(f"{'':<40} float32 MB  peak / weights  seconds")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for line in pool.imap(measure, sys.argv[1:] or MODELS):
            print(line, flush=True)


if __name__ == "__main__":
    main()
