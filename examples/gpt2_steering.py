"""Steers GPT-2 towards a topic, by adding a vector to its residual stream (Turner et al., 2023)."""

import jax
import numpy as np

import tformer

model = tformer.load("openai-community/gpt2")
WHERE = "decoder/6/output"


def vector(text: str) -> jax.Array:
    """The residual stream at the text's last token."""
    ids = np.array(model.tokenizer.encode(text))
    _, seen = tformer.capture(tformer.hidden_states, WHERE)(model.params, model.config, ids)
    return seen[WHERE][-1]


direction = 0.5 * (vector("I talk about weddings") - vector("I talk about things"))


def steer(name: str, value: jax.Array) -> jax.Array:
    return value + direction if name == WHERE else value


prompts = ["I went up to my friend and said"]
[plain] = model.generate(prompts, max_new_tokens=20)
[steered] = model.generate(prompts, max_new_tokens=20, tap=steer)
assert "wedding" in steered and "wedding" not in plain

print(f"Plain: {plain!r}\nSteered: {steered!r}")
