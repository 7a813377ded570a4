"""Runs a model on a sentence, and gathers the numbers that the attention page shows."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from tformer.config.model import ModelConfig
from tformer.data.tokenizer import Tokenizer
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.errors import InputError
from tformer.explain.tapping import capture
from tformer.layers.attention import attention_weights
from tformer.layers.call import Call
from tformer.layers.embedding import to_logits
from tformer.layers.linear import Params
from tformer.layers.sequence import encode_positions, for_sequence
from tformer.layers.taps import Tap
from tformer.models.blocks import final_norm
from tformer.models.tokens import Tokens
from tformer.models.transformer import hidden_states

StackIds = dict[str, list[int]]  # The ids that each stack reads, the encoder's first.
Activations = dict[str, Any]  # The activations of one forward pass, by their tap names.

_CANDIDATES = 8
_PARTS = ("input", "queries", "keys", "values")


@on_mesh_of_first_argument
def measure(
    params: Params,
    config: ModelConfig,
    tokenizer: Tokenizer,
    reading: StackIds,
    other: list[int] | None,
    layers: Collection[int],
) -> dict[str, Any]:
    """The data of the attention page, for a model that reads the ids in `reading`.

    `other` is a second sentence for the first stack, to compare with. Attention is gathered only
    for `layers`. The model also runs without positions, to show what they contribute.
    """
    first, last = list(reading)[0], list(reading)[-1]
    no_positions = config.with_layers(positions="none")
    seen, without = (_run(params, each, reading) for each in (config, no_positions))
    stacks = {x: _stack(params, config, x, tokenizer, ids, seen) for x, ids in reading.items()}
    attentions = [
        _attention(config, seen, name, stacks[name]["settings"], block, kind)
        for name in reading
        for block in stacks[name]["applied"]
        for kind in ("self", "cross")
        if block["layer"] in layers
        if all(f"{name}/{block['name']}/{kind}_attention/{part}" in seen for part in _PARTS)
    ]
    if not attentions:
        mixers = ", ".join(sorted({config.block_config(layer).mixer for layer in layers}))
        raise InputError(f"there is no attention to show: these layers have model.mixer={mixers}")

    def residual_stream(run: Activations, stack: str) -> Float[np.ndarray, "stages length d_model"]:
        outputs = (f"{stack}/{name}/output" for name in stacks[stack]["stages"])
        return np.stack([run[name] for name in (f"{stack}/input", *outputs)])

    own, own_without = residual_stream(seen, first), residual_stream(without, first)
    contexts = {"stack": first, "unplaced": _cosines(own, own_without).diagonal(0, 1, 2)}
    if other is not None:
        second = [
            residual_stream(_run(params, each, {first: other}), first)
            for each in (config, no_positions)
        ]
        contexts["words"] = tokenizer.labels(other)
        contexts["special"] = [token in tokenizer.special_ids for token in other]
        contexts["between"] = _cosines(own, second[0])
        contexts["betweenUnplaced"] = _cosines(own_without, second[1])
    stages = [*residual_stream(seen, last), residual_stream(without, last)[-1]]
    return {
        "stacks": stacks,
        "blocks": [_block(each) for each in config.block_configs],
        "attentions": attentions,
        "memory": seen["encoder/output"] if config.is_encoder_decoder else None,
        "contexts": contexts,
        "predictions": _predictions(params, config, tokenizer, last, stages),
    }


def _run(params: Params, config: ModelConfig, reading: StackIds) -> Activations:
    """Captures every activation of one forward pass.

    The pass is not compiled as a whole, which would take longer than running it.
    """
    if "decoder" not in reading:
        config = dataclasses.replace(config, decoder_layers=0)
    *source, tokens = (Tokens(jnp.array(ids)) for ids in reading.values())

    def forward(tap: Tap) -> jax.Array:
        inputs = tokens, source[0] if source else None
        return hidden_states(params, config, *inputs, Call(tap=tap), jnp.float32)

    seen = capture(forward)()[1]  # As a dict, JAX would sort it.
    return dict(zip(seen, jax.device_get([*seen.values()]), strict=True))


def _stack(
    params: Params,
    config: ModelConfig,
    name: str,
    tokenizer: Tokenizer,
    ids: list[int],
    seen: Activations,
) -> dict[str, Any]:
    """The page's data for a stack. `applied` has its blocks in the order in which they ran.

    `stages` names those after which each token has one vector, and not several residual streams.
    A stack of the user's own is the last stage itself.
    """
    paths = (re.match(rf"{name}/((\d+)[.\d]*)/output", path) for path in seen)
    applied = {path[1]: int(path[2]) for path in paths if path}
    shape = seen[f"{name}/input"].shape
    outputs = {x: seen.get(f"{name}/{x}/output", ()) for x in [*applied, "stack"]}
    stages = [x for x, output in outputs.items() if np.shape(output) == shape]
    return {
        "words": tokenizer.labels(ids),
        "special": [token in tokenizer.special_ids for token in ids],
        "applied": [{"name": x, "layer": layer} for x, layer in applied.items()],
        "stages": stages,
        "settings": _settings(params, config, name, len(ids)),
    }


def _block(config: ModelConfig) -> dict[str, Any]:
    """What the page's diagram says of a block whose sub-layers are not the paper's."""
    mixer = None if config.mixer == "attention" else config.mixer
    is_recurrent = mixer == "gated_delta" and not config.own_layer("mixer")
    has_experts = config.feed_forward == "experts" and not config.own_layer("feed_forward")
    experts = (
        f"{config.experts_per_token} of {config.expert_count} experts" if has_experts else None
    )
    return {
        "mixer": "Gated DeltaNet" if is_recurrent else mixer,
        "recurrent": is_recurrent,
        "experts": experts,
    }


def _settings(params: Params, config: ModelConfig, stack: str, length: int) -> list[dict[str, Any]]:
    """The self-attention's mask and position bias, for each block in a period of the pattern."""
    call = for_sequence(Call(), (length,), causal=stack == "decoder")
    own = params[stack].get("positions", {})
    calls = [encode_positions(own, each, call)[1] for each in config.block_configs]
    return [{"mask": each.mask_rule.dense(), "bias": each.bias} for each in calls]


def _attention(
    config: ModelConfig, seen: Activations, stack: str, settings: list[dict], block: dict, kind: str
) -> dict[str, Any]:
    """The page's data for one self- or cross-attention: its input, Q, K, V and weights."""
    name, cross = f"{stack}/{block['name']}/{kind}_attention", kind == "cross"
    setting = block["layer"] % len(settings)
    config, found = config.block_configs[setting], {part: seen[f"{name}/{part}"] for part in _PARTS}
    queries, keys = found["queries"], found["keys"]
    weights = seen.get(f"{name}/weights", ())
    tapped = np.shape(weights) == (*queries.shape[:2], keys.shape[1])
    if not tapped:  # A user's own attention need not pass its weights to the tap.
        mask, bias = (None if cross else settings[setting][part] for part in ("mask", "bias"))
        keys = keys.repeat(len(queries) // len(keys), 0)
        weights = attention_weights(queries, keys, mask, config.score_scale, bias)
    where = {
        "name": name,
        "stack": stack,
        "layer": block["name"],
        "cross": cross,
        "setting": setting,
    }
    own = config.own_layer("attention") or (None if cross else config.own_layer("mixer"))
    how = {"scale": config.score_scale, "qkNorm": config.qk_norm, "own": own and own.name}
    return found | where | how | {"weights": weights, "tapped": tapped}


def _cosines(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, "stages n m"]:
    first, second = (
        x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-30) for x in (first, second)
    )
    return first @ second.swapaxes(-1, -2)


def _predictions(
    params: Params, config: ModelConfig, tokenizer: Tokenizer, stack: str, stages: list[np.ndarray]
) -> dict[str, Any]:
    """The logit lens: the best tokens if each stage's vectors went straight to the output head."""
    vectors = jnp.stack(stages)
    depth = jnp.int32(getattr(config, f"{stack}_layers"))
    call = Call(layer=depth, stack_input=jnp.broadcast_to(stages[0], vectors.shape))
    call = for_sequence(call, vectors.shape[:-1], causal=stack == "decoder")
    vectors = final_norm(params[stack], config, vectors, call)

    @jax.jit
    def best_of(embedding: Params, x: jax.Array) -> tuple[jax.Array, ...]:
        logits = to_logits(embedding, config, x)
        best = jax.lax.top_k(logits, min(_CANDIDATES, logits.shape[-1]))
        return *best, jax.nn.logsumexp(logits, -1)

    found = [best_of(params["embedding"], x) for x in vectors]
    logits, best, totals = map(np.stack, zip(*found, strict=True))
    ids, indices = np.unique(best, return_inverse=True)
    tokens = tokenizer.pieces(ids.tolist())
    return {
        "tokens": tokens,
        "best": indices.reshape(best.shape),
        "logits": logits,
        "logTotals": totals,
    }
