"""Which heads of GPT-2 name the indirect object? Activation patching, after Wang et al. (2022)."""

from typing import Any

import jax
import numpy as np

import tformer

model = tformer.load("openai-community/gpt2")
params, config, encode = model.params, model.config, model.tokenizer.encode
PROMPT = "When{} and{} went to the store,{} gave a drink to"
PAIRS = [(" Mary", " John"), (" Tom", " James"), (" Amy", " Dan"), (" Martin", " Anna")]
clean = np.array([encode(PROMPT.format(right, wrong, wrong)) for right, wrong in PAIRS])
corrupted = np.array([encode(PROMPT.format(right, wrong, right)) for right, wrong in PAIRS])
names = np.array([encode(right + wrong) for right, wrong in PAIRS])


def logit_difference(params: dict, ids: Any, **tap: Any) -> jax.Array:
    """How far the model prefers the right name to the wrong one, on average."""
    logits = tformer.apply_model(params, config, ids, **tap)[:, -1]
    return (logits[np.arange(len(ids))[:, None], names] @ np.array([1, -1])).mean()


def patched(params: dict, context: dict, head: jax.Array) -> jax.Array:
    return logit_difference(params, corrupted, tap=tformer.patch(context, heads=head))


best, seen = tformer.capture(logit_difference, "*/context")(params, clean)
worst = logit_difference(params, corrupted)
of_each_head = jax.jit(jax.vmap(patched, (None, None, 0)))
contexts = [f"decoder/{layer}/self_attention/context" for layer in range(config.decoder_layers)]
found = [of_each_head(params, {name: seen[name]}, np.arange(config.num_heads)) for name in contexts]
restored = (np.array(found) - worst) / (best - worst)  # [layers, heads]
print(f"Mean logit difference: {best:.2f}. The percentage of it that each head restores:")
print(np.round(100 * restored).astype(int))
