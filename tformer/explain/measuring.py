"""Runs a model on a sentence, and gathers the numbers that the page shows."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from tformer.config.model import ModelConfig
from tformer.data.tokenizer import Tokenizer
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.explain.tapping import capture
from tformer.layers.attention import attention_weights
from tformer.layers.embedding import to_logits
from tformer.layers.linear import Params
from tformer.layers.masks import Visibility
from tformer.layers.placing import place
from tformer.layers.slots import Call
from tformer.models.stack import final_norm
from tformer.models.tokens import Tokens
from tformer.models.transformer import final_vectors

Reading = dict[str, list[int]]  # The ids that each stack reads, the encoder's first.
Seen = dict[str, Any]

_CANDIDATES = 8


@on_mesh_of_first_argument
def measure(
    params: Params,
    config: ModelConfig,
    tokenizer: Tokenizer,
    reading: Reading,
    other: list[int] | None,
    layers: Collection[int],
) -> dict[str, Any]:
    """`other` is a second sentence for the first stack. Only `layers` get their attentions."""
    first, last = list(reading)[0], list(reading)[-1]
    unplaced = dataclasses.replace(config, positions="none")
    seen, without = (_run(params, each, reading) for each in (config, unplaced))
    stacks = {name: _stack(params, config, name, tokenizer, ids) for name, ids in reading.items()}

    def journey(run: Seen, stack: str) -> Float[np.ndarray, "stages length d_model"]:
        outputs = (f"{stack}/{layer}/output" for layer in range(stacks[stack]["layers"]))
        return np.stack([run[name] for name in (f"{stack}/input", *outputs)])

    own, own_without = journey(seen, first), journey(without, first)
    contexts = {"stack": first, "unplaced": _cosines(own, own_without).diagonal(0, 1, 2)}
    if other is not None:
        second = [journey(_run(params, each, {first: other}), first) for each in (config, unplaced)]
        contexts["words"] = tokenizer.labels(other)
        contexts["special"] = [token in tokenizer.special_ids for token in other]
        contexts["between"] = _cosines(own, second[0])
        contexts["betweenUnplaced"] = _cosines(own_without, second[1])
    stages = [*journey(seen, last), journey(without, last)[-1]]
    return {
        "stacks": stacks,
        "attentions": [
            _attention(config, seen, name, stacks[name], layer, cross)
            for name in reading
            for layer in range(stacks[name]["layers"])
            for cross in ((False, True) if name != first else (False,))
            if layer in layers
        ],
        "memory": seen["encoder/output"] if config.is_encoder_decoder else None,
        "contexts": contexts,
        "predictions": _predictions(params, config, tokenizer, last, stages),
    }


def _run(params: Params, config: ModelConfig, reading: Reading) -> Seen:
    """Not compiled as a whole, which would take longer than the pass itself."""
    if "decoder" not in reading:
        config = dataclasses.replace(config, decoder_layers=0)
    *source, tokens = (Tokens(jnp.array(ids)) for ids in reading.values())
    inputs = tokens, source[0] if source else None
    _, seen = capture(final_vectors)(params, config, *inputs, jnp.float32, "plain")
    return jax.device_get(seen)


def _stack(
    params: Params, config: ModelConfig, name: str, tokenizer: Tokenizer, ids: list[int]
) -> dict[str, Any]:
    places, causal = jnp.arange(len(ids)), name == "decoder"
    return {
        "words": tokenizer.labels(ids),
        "special": [token in tokenizer.special_ids for token in ids],
        "layers": getattr(config, f"{name}_layers"),
        "mask": Visibility(causal, window=config.window).dense(len(ids), len(ids)),
        "bias": place(params[name].get("positions", {}), config, places, places, causal).bias,
    }


def _attention(
    config: ModelConfig, seen: Seen, stack: str, shared: dict[str, Any], layer: int, cross: bool
) -> dict[str, Any]:
    name = f"{stack}/{layer}/{'cross' if cross else 'self'}_attention"
    found = {part: seen[f"{name}/{part}"] for part in ("input", "queries", "keys", "values")}
    queries, keys = found["queries"], found["keys"]
    weights = seen.get(f"{name}/weights", ())
    tapped = np.shape(weights) == (*queries.shape[:2], keys.shape[1])
    if not tapped:  # A user's own attention need not offer any.
        mask, bias = (None if cross else shared[part] for part in ("mask", "bias"))
        keys = keys.repeat(len(queries) // len(keys), 0)
        weights = attention_weights(queries * config.query_scale, keys, mask, bias=bias)
    where = {"name": name, "stack": stack, "layer": layer, "cross": cross}
    return found | where | {"weights": weights, "tapped": tapped}


def _cosines(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, "stages n m"]:
    first, second = (
        x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-30) for x in (first, second)
    )
    return first @ second.swapaxes(-1, -2)


def _predictions(
    params: Params, config: ModelConfig, tokenizer: Tokenizer, stack: str, stages: list[np.ndarray]
) -> dict[str, Any]:
    """The best tokens if each stage's vectors went straight to the last norm and linear layer."""
    call = Call(layer=len(stages) - 2, causal=stack == "decoder")
    vectors = final_norm(params[stack], config, jnp.stack(stages), call)

    @jax.jit
    def best_of(embedding: Params, x: jax.Array) -> tuple[jax.Array, ...]:
        logits = to_logits(embedding, config, x)
        best = jax.lax.top_k(logits, min(_CANDIDATES, logits.shape[-1]))
        return *best, jax.nn.logsumexp(logits, -1)

    found = [best_of(params["embedding"], x) for x in vectors]
    logits, best, totals = map(np.stack, zip(*found, strict=True))
    ids, places = np.unique(best, return_inverse=True)
    tokens = tokenizer.pieces(ids.tolist())
    return {
        "tokens": tokens,
        "best": places.reshape(best.shape),
        "logits": logits,
        "logTotals": totals,
    }
