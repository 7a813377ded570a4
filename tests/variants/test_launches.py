"""Whole launches with today's parts: on a mesh, across a restart, in a report and on the page."""

import json

import jax
import pytest

import tformer
from tests.helpers import assert_trees_close, random_model, rows_of
from tformer.devices.mesh import abstract_mesh
from tformer.devices.sharding import bytes_per_device
from tformer.layers.experts import init_experts

HYBRID = [{"mixer": "gated_delta"}, {"window": 5, "feed_forward": "experts"}]
PARTS = {
    "experts and a recurrence": {
        "model.pattern": HYBRID,
        "model.num_experts": 4,
        "model.positions": "alibi",
        "model.zero_init_outputs": True,
        "train.z_loss": 0.01,
    },
    "latent attention and the rest": {
        "model.pattern": [{"mixer": "latent"}, {"block": "parallel"}],
        "model.rotary_fraction": 0.5,
        "model.attention_bias": "qkv",
        "model.norm_placement": "sandwich",
        "model.logit_cap": 3.0,
    },
}
SMALL = {
    **{"data.train": "train.nl", "data.checksums": [], "data.max_length": 40},
    **{"model.d_model": 16, "model.d_ff": 15, "model.num_heads": 2, "model.decoder_layers": 2},
    **{"train.steps": 6, "train.log_every": 1, "train.batch_tokens": 400, "train.eval_samples": 0},
    **{"train.precision": "float32", "model.dropout": 0.1, "optimizer.warmup_steps": 0},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_it_resumes_exactly_and_trains_alike_on_a_mesh_of_eight(eight, corpus_dir, tmp_path, name):
    values = SMALL | PARTS[name] | {"data.dir": str(corpus_dir)}
    experiment = tformer.load_experiment("architectures", values)
    whole = tformer.train(experiment, tmp_path / "whole")

    def stop(row):
        assert row["step"] != 3, "stop"

    with pytest.raises(AssertionError, match="stop"):
        tformer.train(experiment, tmp_path / "broken", on_metrics=stop)
    assert len(rows_of(tmp_path / "broken")) < 6
    assert_trees_close(tformer.train(experiment, tmp_path / "broken").params, whole.params, 0)
    assert rows_of(tmp_path / "broken") == (rows := rows_of(tmp_path / "whole"))

    flags = [
        f"--{x}={json.dumps(y) if x == 'model.pattern' else y or 0}"
        for x, y in values.items()
        if y != []
    ]
    flags += ["--data.checksums=", "--train.remat", "--train.micro_batches=2"]
    flags += ["--mesh.fsdp=2", "--mesh.tensor=2"]
    result = eight.cli("--experiment=architectures", *flags, f"--workdir={tmp_path}/mesh")
    assert "check_contract" not in result.err
    assert rows_of(tmp_path / "mesh") == [pytest.approx(row, abs=2e-3) for row in rows]
    assert json.loads(result.out)["valid"]["loss"] == pytest.approx(
        whole.results["valid"]["loss"], abs=2e-3
    )

    [row] = tformer.report(tmp_path / "whole").rows
    has_experts = "model.num_experts" in values
    assert row["parameters"] - row["active_parameters"] == has_experts * 2 * 3 * 16 * 15
    assert sum(rows[0].get(f"expert_load/{e}", 0) for e in range(4)) == pytest.approx(
        1 * has_experts
    )


def test_the_experts_are_split_over_the_mesh():
    config = tformer.ModelConfig(feed_forward="experts")
    params = jax.eval_shape(lambda: init_experts(jax.random.key(0), config))
    del params["router"]
    assert bytes_per_device(params, abstract_mesh((1, 4, 2))) == 4 * 3 * 512 * 2048


@pytest.mark.browser
def test_the_page_of_a_hybrid_shows_its_attention_and_names_the_rest(letters, tmp_path, open_page):
    traits = dict(encoder_layers=0, decoder_layers=3, positions="rotary", rotary_fraction=0.5)
    model = random_model(letters, pattern=HYBRID, **traits)
    model.explain("a b c").save(tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert [" ".join(x.split()) for x in page.locator(".block").all_inner_texts()] == [
        "0 Gated DeltaNet feed-forward",
        "1 self-attention 2 of 8 experts",
        "2 Gated DeltaNet feed-forward",
    ]
    assert "layer 1" in page.inner_text("#choice") and page.locator("#recurrent").is_visible()
    with pytest.raises(tformer.InputError, match="these layers have model.mixer=gated_delta"):
        model.explain("a b c", layers=[0])
