"""Each job through tformer's public names, in a process with no setting of its own."""

import os
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import tformer
from benchmarks.interfaces.peers import NEW_TOKENS, Run


def embed(name: str) -> Run:
    """A vector for each text."""
    return tformer.load(name).embed


def classify(name: str) -> Run:
    """Each text's best label."""
    model = tformer.load(name)
    return lambda texts: [labels[0].label for labels in model.classify(texts)]


def fill(name: str) -> Run:
    """The probability of the best token for each text's one mask."""
    model = tformer.load(name)
    return lambda texts: [each.gaps[0][0].probability for each in model.fill(texts)]


def score(name: str) -> Run:
    """Each text's log-probability."""
    model = tformer.load(name)
    return lambda texts: [each.log_prob for each in model.score(texts)]


def generate(name: str, chats: bool = False) -> Run:
    """Each prompt's greedy continuation, or the reply to it."""
    model, how = tformer.load(name), dict[str, Any](max_new_tokens=NEW_TOKENS)
    if chats:
        return lambda texts: [model.chat([{"role": "user", "content": x}], **how) for x in texts]
    return lambda texts: model.generate(texts, **how)


def harness(name: str) -> Any:
    """The back end for `lm-eval`."""
    from examples.lm_eval_adapter import TformerLM

    return TformerLM(name)


def block_gradients(implementation: Any) -> Callable[[int], None]:
    """The gradients of the paper's block under a user's own `jit`, for eight rows."""
    import jax

    config = tformer.ModelConfig()
    params = tformer.init_block(jax.random.key(0), config)

    def loss(params: dict, x: jax.Array) -> jax.Array:
        return (tformer.block(params, config, x, implementation=implementation) ** 2).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))

    def run(length: int) -> None:
        jax.block_until_ready(gradients(params, jax.numpy.ones((8, length, 512))))

    return run


def prepare(name: str) -> Callable[[str], None]:
    """All that a launch does to a file before its first step, from an empty cache."""
    from tformer import load_experiment, text_task  # Imports are not timed, as the peer's are not.

    def run(path: str) -> None:
        flags = {"data.train": path, "data.documents": "lines", "tokenizer.file": name}
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, XDG_CACHE_HOME=folder),
        ):
            text_task(load_experiment("language_model", flags)).batch(1)

    return run
