"""Runs that train adapters or freeze single layers, and what their folders hold."""

import shutil

import jax
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import assert_trees_close, contents, normal, rows_of, tiny_experiment
from tests.training import toy
from tformer.models.parameters import by_path
from tformer.training.parameter_groups import frozen_layers

LORA = {"train.lora_rank": 2, "train.steps": 6, "train.checkpoint_every": 3}


def test_only_the_adapters_train_and_the_folder_gives_them_merged(tmp_path):
    settings = {"optimizer.name": "sgd", "optimizer.warmup_steps": 0}
    model = tformer.train(toy.toy(LORA | settings | {"train.steps": 1}), tmp_path)
    before, after = by_path(toy.init(None)), by_path(model.params)
    change = after.pop(path := "decoder/blocks/feed_forward/kernel") - before.pop(path)
    assert np.linalg.matrix_rank(change, tol=1e-6).tolist() == [2, 2]
    assert_trees_close(after, before, 0)
    merged = toy.loss(model.params, {"x": normal(0, 8, 3)}, None)[0]
    assert model.results["valid"]["loss"] == pytest.approx(float(merged), 1e-5)


@pytest.mark.slow
def test_a_resume_and_a_branch_go_on_exactly_and_the_base_is_written_once(tmp_path):
    whole, parts, branch = (tmp_path / name for name in ("whole", "parts", "branch"))
    kept = LORA | {"train.select": "last", "train.keep_every": 3, "train.average_decay": 0.5}
    expected = tformer.train(toy.toy(kept), whole).params
    assert not np.allclose(*(jax.tree.leaves(x)[1] for x in (expected, toy.init(None))))
    tformer.train(toy.toy(kept | {"train.steps": 3}), parts)
    base = contents(parts / "checkpoints/base")
    assert_trees_close(tformer.train(toy.toy(kept), parts).params, expected, 0)
    assert contents(parts / "checkpoints/base") == base
    tformer.train(toy.toy(kept | {"train.branch_from": f"{whole}@3"}), branch)
    assert rows_of(branch)[-3:] == rows_of(whole)[-3:]
    with pytest.raises(tformer.TformerError, match="train.lora_rank was 2"):
        changed = {"train.branch_from": f"{whole}@3", "train.lora_rank": 3}
        tformer.train(toy.toy(kept | changed), tmp_path / "other")
    shutil.rmtree(whole)
    assert_trees_close(tformer.load(branch, experiment=toy.toy()).params, expected, 0)
    shutil.rmtree(branch / "checkpoints/base")
    with pytest.raises(tformer.RunError, match="every step of this LoRA run needs it"):
        tformer.load(branch, experiment=toy.toy())


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_frozen_layer_stays_as_it_is_under_weight_decay_and_averaging(name, tmp_path):
    settings = {"optimizer.name": name, "optimizer.weight_decay": 0.5, "train.average_decay": 0.5}
    model = tformer.train(toy.toy(settings | {"train.freeze": ("decoder/0",)}), tmp_path)
    for before, after in zip(
        *(jax.tree.leaves(x["decoder"]) for x in (toy.init(None), model.params)), strict=True
    ):
        assert np.array_equal(before[0], after[0]) and not np.allclose(before[1], after[1])


def test_a_range_of_layers_is_one_of_numbers_and_not_of_digits():
    params = {"decoder": {"blocks": {"kernel": np.zeros((13, 2))}}}
    for pattern, expected in {"[0-10]": range(11), "[9-12]": range(9, 13), "[10]": [10]}.items():
        [mask] = frozen_layers(params, (f"decoder/{pattern}",), tformer.ModelConfig()).values()
        assert np.flatnonzero(mask).tolist() == [*expected]


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--train.freeze=decoder/9", "train.freeze=decoder/9 fits no parameter"),
        (r"--decode.stop=\n", "a JSON list"),
        ("--decode.stop=['a']", "a JSON list"),
        ("--dtype=bfloat16", "it is for LoRA"),
        ("--train.lora_rank=2 --train.lora_paths=*/querry", "did you mean */query"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(cli, flag, message):
    result = cli("--print_config", *flag.split())
    assert result.status == 2 and message in result.err


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_encoder_decoder_learns_with_lora_opens_alone_and_exports(
    dtype, corpus_dir, copy_of_trained, tmp_path, cli
):
    original = tformer.load(copy_of_trained)
    overrides = {"train.init_from": str(copy_of_trained), "train.base_dtype": dtype}
    overrides |= {"data.source": "nl", "data.target": "en", "train.eval_samples": 0}
    overrides |= {"train.lora_rank": 2, "train.steps": 40, "data.test": ""}
    tformer.train(tiny_experiment(corpus_dir, overrides), run := tmp_path / "run")
    assert rows_of(run)[-1]["loss"] < 0.8 * rows_of(run)[0]["loss"]
    shutil.rmtree(copy_of_trained)
    tuned = tformer.load(run)
    table = original.params["embedding"]["tokens"].astype(dtype).astype("float32")
    np.testing.assert_array_equal(tuned.params["embedding"]["tokens"], table)
    step, base = (
        sum(map(len, contents(run / "checkpoints" / x).values())) for x in ("40/params", "base")
    )
    assert step < base and optax.tree.size(tuned.params) == optax.tree.size(original.params)
    assert cli("export", f"--checkpoint={run}", f"--output={tmp_path}/hf").status == 0
    [found], [expected] = (
        model.score(["ten"], sources=["tien"]) for model in (tformer.load(tmp_path / "hf"), tuned)
    )
    assert found.log_prob == pytest.approx(expected.log_prob, abs=1e-3)
