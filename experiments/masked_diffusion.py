"""Masked diffusion on Shakespeare, with the loss and the sampler of LLaDA (Nie et al., 2025).

An encoder predicts tokens that were masked at a random rate t. With each weighted by 1/t, the loss
bounds the text's negative log-likelihood. `generate` starts from masks, and reveals one in a step.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from tformer import Experiment, Task, apply_model, cross_entropy, load_experiment, text_task


def task(experiment: Experiment) -> Task:
    text, config = text_task(experiment), experiment.model
    gap, forward = getattr(text.tokenizer, "mask_id", 0), jax.jit(apply_model, static_argnums=1)

    def loss(params: dict, batch: dict, keys: Any) -> tuple:
        ids, is_real = batch["unmasked"], batch["segment_ids"] != 0
        noise = jax.vmap(lambda key: jax.random.uniform(key, [1 + ids.shape[1]]))(keys)
        is_masked = is_real & (noise[:, 1:] < (t := 0.001 + 0.999 * noise[:, :1]))
        noisy = batch | {"tokens": jnp.where(is_masked, gap, ids)}
        x, added = text.hidden_states(params, noisy, keys)
        return cross_entropy(params, config, x, ids, is_masked / t) + added, is_real.sum(), {}

    def generate(params: dict, prompt: Any, key: Any, decode: Any) -> Any:
        ids = jnp.append(prompt, jnp.full(decode.max_new_tokens, gap))
        for at in len(prompt) + jax.random.permutation(key, decode.max_new_tokens):
            logits = forward(params, config, ids)[at].at[gap].set(-jnp.inf)
            noise = jax.random.gumbel(jax.random.fold_in(key, at), logits.shape)
            ids = ids.at[at].set((logits + decode.temperature * noise).argmax())
        return ids[len(prompt) :]

    return replace(text, loss=loss, generate=generate)


changes = {"model.encoder_layers": 3, "model.decoder_layers": 0, "decode.max_new_tokens": 100}
experiment = replace(load_experiment("shakespeare", changes), task=task)
