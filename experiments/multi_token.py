"""`shakespeare` with multi-token prediction at a depth of one (DeepSeek-AI, 2024).

One more block reads each hidden state beside the next token's embedding, and predicts the token
after that. Only training uses it.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import tformer


def task(experiment: tformer.Experiment) -> tformer.Task:
    text, config, d = tformer.text_task(experiment), experiment.model, experiment.model.d_model

    def init(key: Any) -> dict:
        keys = jax.random.split(key, 5)
        join = {"kernel": jax.nn.initializers.glorot_uniform()(keys[3], (2 * d, d))}
        return text.init(key) | {"join": join, "ahead": tformer.init_stack(keys[4], config, 1)}

    def loss(params: dict, batch: dict, keys: Any) -> tuple:
        ids, targets, weights = batch["segment_ids"], batch["targets"], batch["weights"]
        hidden, added = text.hidden_states(params, batch, keys)
        next_one = params["embedding"]["tokens"][targets]
        next_one *= jax.lax.rsqrt(jnp.mean(next_one**2, -1, keepdims=True) + config.norm_epsilon)
        x = (jnp.concatenate([hidden, next_one], -1) @ params["join"]["kernel"]).astype(
            hidden.dtype
        )
        x = tformer.stack(params["ahead"], config, x, causal=True, segment_ids=ids)[:, :-1]
        later = targets[:, 1:], weights[:, 1:] * (ids[:, 1:] == ids[:, :-1])
        first = tformer.cross_entropy(params, config, hidden, targets, weights)
        second = tformer.cross_entropy(params, config, x, *later)
        return first + 0.3 * second + added, weights.sum(), {"second_token_loss": second}

    return replace(text, init=init, loss=loss)


experiment = replace(tformer.load_experiment("shakespeare"), task=task)
