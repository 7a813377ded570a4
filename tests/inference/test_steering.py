"""`tap=` on the methods of `Model`, against a model whose weights were changed to the same end."""

import copy
import dataclasses

import numpy as np
import pytest

import tformer
from tests.helpers import normal, random_model

TEXTS = ["a cat", "b", "the dog sat"]
SHORT = {"max_new_tokens": 6}
USES = {
    "translate": (1, lambda model, **tap: model.translate(TEXTS, **SHORT, **tap)),
    "generate": (0, lambda model, **tap: model.generate(TEXTS, **SHORT, **tap)),
    "stream": (0, lambda model, **tap: list(model.stream("a cat", beam_size=1, **SHORT, **tap))),
    "score": (0, lambda model, **tap: [round(x.log_prob, 2) for x in model.score(TEXTS, **tap)]),
}


def model_of_letters(letters, encoder_layers):
    model = random_model(letters, encoder_layers=encoder_layers, decoder_layers=1, num_kv_heads=1)
    model.params["embedding"]["tokens"][:260] *= 0.01  # Keeps the output to whole characters.
    return model


@pytest.mark.parametrize("use", USES)
def test_a_tap_acts_as_a_change_of_the_weights_would(letters, use):
    encoder_layers, run = USES[use]
    model, shift = model_of_letters(letters, encoder_layers), normal(0, 16)
    changed, silence = copy.deepcopy(model.params), tformer.ablate({"*/self_attention": 1})
    for stack in changed.keys() - {"embedding"}:
        changed[stack]["blocks"]["self_attention"]["output"]["kernel"][:, 8:] = 0
        changed[stack]["blocks"]["feed_forward"]["contract"]["bias"] += shift[None]

    def tap(name, value):
        is_shifted = name.endswith("feed_forward/output")
        return value + shift[None, None] if is_shifted else silence(name, value)

    assert run(model, tap=tap) == run(dataclasses.replace(model, params=changed)) != run(model)


def test_a_tap_sees_the_present_value_of_a_variable(letters):
    model, found = model_of_letters(letters, 0), []

    def tap(name, value):
        return value.at[..., letters.encode(letter)[0]].add(99) if name == "logits" else value

    for letter in "xy":  # noqa: B007
        found += model.generate(["a"], tap=tap, beam_size=1, max_new_tokens=2)
    assert found == ["xx", "yy"]


def test_a_tap_that_cannot_act_is_refused(letters):
    model = model_of_letters(letters, 0)
    with pytest.raises(tformer.InputError, match="no tap is named 'decoder/7"):
        model.stream("a", tap=tformer.ablate({"decoder/7/self_attention": 0}))
    with pytest.raises(tformer.InputError, match="must return shape"):
        model.generate(["a"], tap=lambda name, value: np.zeros(3))
