"""Four architectures that tformer does not have, each an experiment file with public names only."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import ROOT, random_model, random_params, rows_of

FILES = {
    **{
        name: ROOT / "tests" / "variants" / f"{name}.py"
        for name in ("experts", "local_and_global", "embedding_skip", "all_three")
    },
    "linear_attention": ROOT / "experiments" / "linear_attention.py",
}
each_model = pytest.mark.parametrize("name", ["all_three", "linear_attention"])


def traits_of(name):
    model = tformer.load_experiment(str(FILES[name])).model
    names = ("own_layers", "block", "mixer", "feed_forward", "pattern", "norm_placement")
    return {each: getattr(model, each) for each in names}


@pytest.mark.parametrize("name", FILES)
def test_it_is_short_and_uses_public_names_only(name):
    text = FILES[name].read_text()
    assert len([line for line in text.splitlines() if line]) <= 30
    assert "from tformer" not in text and {*re.findall(r"tformer\.(\w+)", text)} <= {
        *tformer.__all__
    }


@pytest.mark.slow
@each_model
@pytest.mark.parametrize("encoder_layers", [0, 1])
def test_it_keeps_the_contract(name, encoder_layers):
    traits = traits_of(name)
    sizes = dict(d_model=16, d_ff=16, encoder_layers=encoder_layers)
    small = dataclasses.replace(tformer.load_experiment("shakespeare").model, **sizes, **traits)
    assert tformer.check_contract(small) is None


@each_model
@pytest.mark.parametrize("method", ["generate", pytest.param("translate", marks=pytest.mark.slow)])
def test_its_beams_find_what_a_search_over_full_passes_finds(letters, name, method):
    translates, texts = method == "translate", ["ab", "kl mn", "q", "zyx", "tu", "c", "h", "ee"]
    model = random_model(
        letters,
        encoder_layers=1 * translates,
        logit_bias=True,
        tie_embeddings=False,
        **traits_of(name),
    )
    params = jax.tree.map_with_path(  # Large biases would give every input the same output.
        lambda path, x: x * (path[-1].key != "bias"), model.params
    )
    model = dataclasses.replace(model, params=params)
    for leaf in jax.tree.leaves(params["decoder"]["blocks"]["self_attention"]):
        leaf *= 2  # So that what a beam has written counts.
    if translates:
        params["decoder"]["blocks"]["cross_attention"]["value"]["kernel"] *= 5
    is_letter = np.isin(range(letters.vocab_size), letters.encode("abcdefgh"))
    model.params["embedding"]["bias"][:] = np.where(is_letter, 0, -50)

    def padded(rows, before, after):
        return np.array([[-1] * (before - len(row)) + row + [-1] * after for row in rows])

    ids = [letters.encode(text) for text in texts]
    prompts = padded([letters.as_prompt([] if translates else each) for each in ids], 6, 5)
    source = padded([letters.as_source(each) for each in ids], 6, 0)[:, None]
    given = dict(source=source.clip(0), source_segment_ids=source >= 0) if translates else {}

    def step(written, last, position):
        written = written.at[..., 5 + position].set(last)
        logits = tformer.apply_model(
            model.params, model.config, written.clip(0), segment_ids=written >= 0, **given
        )
        return jax.nn.log_softmax(logits[..., 5 + position, :]), written

    how = dict(beam_size=3, max_new_tokens=6)
    expected = tformer.beam_search(step, prompts, prompts[:, 5], end_id=letters.end_id, **how)
    found = getattr(model, method)(texts, batch_size=2, **how)
    assert found == [letters.decode(row) for row in expected.tokens.tolist()]
    assert len(set(found)) > 1


@pytest.mark.slow
@each_model
def test_under_remat_on_a_mesh_it_trains_as_on_one_device(cli, eight, corpus_dir, tmp_path, name):
    flags = f"--experiment={FILES[name]} --data.dir={corpus_dir} --data.train=train.nl"
    flags += " --data.checksums= --data.max_length=16 --model.d_model=16 --model.d_ff=16"
    flags += " --train.steps=6 --train.log_every=1 --train.batch_tokens=160 --model.dropout=0.1"
    flags += " --train.precision=float32 --optimizer.warmup_steps=0 --train.eval_samples=0"
    spread = "--train.remat --train.micro_batches=2 --mesh.fsdp=2 --mesh.tensor=2"
    for launch, devices, more in ((cli, 1, ""), (eight.cli, 8, spread)):
        result = launch(*f"{flags} {more} --workdir={tmp_path}/{devices}".split())
        assert result.status == 0 and "check_contract" not in result.err, result.err
    one, many = rows_of(tmp_path / "1"), rows_of(tmp_path / "8")
    assert many == [pytest.approx(row, abs=2e-3) for row in one]
    assert one[-1]["loss"] < one[0]["loss"] and ("balance" in one[0]) == (name == "all_three")
    assert "balance" not in json.loads(result.out)["valid"]


def test_the_balancing_loss_reaches_a_plain_optax_loop():
    sizes = dict(vocab_size=23, d_model=16, d_ff=8, num_heads=2, encoder_layers=0, decoder_layers=2)
    config = tformer.ModelConfig(**sizes, **traits_of("experts"))
    params, optimizer = random_params(tformer.init_model, config), optax.adam(0.02)
    tokens = jnp.arange(46).reshape(2, 23) % 23

    def balance(params):
        _, aux = tformer.apply_model(params, config, tokens, remat=True, return_aux=True)
        return aux.losses["balance"], aux.metrics["largest_load"] / 2

    def step(carry, _):
        gradient, load = jax.grad(balance, has_aux=True)(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), load

    _, loads = jax.lax.scan(step, (params, optimizer.init(params)), length=60)
    assert loads[0] > 0.6 and loads[-10:].min() < 0.45
