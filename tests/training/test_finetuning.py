import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, rows_of, tiny_experiment
from tests.interop.samples import sample
from tformer.data.batches import UNSCORED, Encoded, continuation, translation
from tformer.models.parameters import by_path
from tformer.tasks.finetuning import with_starting_model

SHORT = {"train.steps": 2, "train.eval_samples": 0, "data.test": "", "decode.max_new_tokens": 2}


@pytest.mark.slow
def test_a_run_starts_from_another_keeps_frozen_parts_and_resumes_without_it(
    corpus_dir, copy_of_trained, tmp_path
):
    original, frozen = tformer.load(copy_of_trained), ("encoder", "*/feed_forward")
    overrides = {"train.init_from": str(copy_of_trained), "train.freeze": frozen}
    overrides |= {"optimizer.name": "muon", "optimizer.weight_decay": 0.1, "model.dropout": 0.05}
    experiment = tiny_experiment(corpus_dir, SHORT | overrides | {"train.eval_every": 1})
    experiment = dataclasses.replace(experiment, model=tformer.ModelConfig(dropout=0.05))
    tformer.train(experiment, tmp_path / "run")
    assert rows_of(tmp_path / "run")[0]["loss"] < 0.5 * rows_of(copy_of_trained)[0]["loss"]
    shutil.rmtree(copy_of_trained)
    tformer.train(tformer.load_experiment(experiment, {"train.steps": 3}), tmp_path / "run")
    tuned = tformer.load(tmp_path / "run", step=3)
    assert (tuned.config.d_model, tuned.config.dropout) == (32, 0.05)
    for path, before in by_path(original.params).items():
        stays = path.startswith("encoder/") or "/feed_forward/" in path
        assert np.array_equal(by_path(tuned.params)[path], before) == stays or "key/bias" in path


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--model.d_model=8", "weights do not fit this model.d_model"),
        (
            "--tokenizer.vocab_size=999",
            "vocab_size would do nothing, because the tokenizer comes from train.init_from",
        ),
        ("--train.freeze=encoder/block", "fits no parameter: did you mean encoder/blocks?"),
        ("--train.freeze=*", "leaves no parameter"),
    ],
)
def test_what_cannot_hold_is_refused_before_a_folder_exists(cli, trained, tmp_path, flag, message):
    flags = f"--experiment={trained}/config.json", f"--train.init_from={trained}"
    result = cli(*flags, flag, f"--workdir={tmp_path}/run")
    assert result.status == 2 and message in result.err and not (tmp_path / "run").exists()


def test_python_refuses_an_override_that_the_starting_model_would_replace(trained, tmp_path):
    changes = {"train.init_from": str(trained), "model.d_model": 8, "train.steps": 1}
    with pytest.raises(tformer.ConfigError, match="weights do not fit this model.d_model"):
        tformer.train(tformer.load_experiment(trained / "config.json", changes), tmp_path)


@pytest.fixture
def like_bart(letters, tmp_path):
    """An import whose sources open with 1, and whose targets with 2 and then 1."""
    tformer.export(sample("bart", letters), folder := tmp_path / "hf")
    tokens = {"decoder_start_token_id": 2, "forced_bos_token_id": 1, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(tokens))
    whole = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    whole["post_processor"] = {"type": "BertProcessing", "sep": ["</s>", 2], "cls": ["<s>", 1]}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    return folder


def test_an_import_is_framed_by_its_own_special_tokens(like_bart, letters):
    tokenizer = tformer.load(like_bart).tokenizer
    assert translation([7], [8], tokenizer) == Encoded([2, 1, 8], [UNSCORED, 8, 2], [1, 7, 2])
    assert continuation([7], [8], letters) == Encoded([1, 7, 8], [UNSCORED, 8, 2], [])


@pytest.mark.slow
def test_a_run_from_an_import_keeps_its_roles_and_prefix_without_it(
    like_bart, corpus_dir, tmp_path
):
    original = tformer.load(like_bart)
    overrides = {
        "train.init_from": str(like_bart),
        "optimizer.learning_rate": 0,
        "data.prefix": "nl ",
    }
    experiment = tiny_experiment(corpus_dir, SHORT | overrides | {"data.max_length": 48})
    tformer.train(experiment, tmp_path / "run")
    shutil.rmtree(like_bart)
    tuned = tformer.load(tmp_path / "run")
    again = tformer.load_experiment("finetune", {"train.init_from": f"{tmp_path}/run"})
    assert with_starting_model(again).data.prefix == "nl "
    assert tuned.tokenizer.roles == original.tokenizer.roles
    assert tuned.score(["tien"], sources=["ten"])[0].log_prob == pytest.approx(
        original.score(["tien"], sources=["nl ten"])[0].log_prob, abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_model_with_one_stack_learns_on(name, letters, corpus_dir, tmp_path):
    tformer.export(sample(name, letters), tmp_path / "hf")
    overrides = {"train.init_from": f"{tmp_path}/hf", "data.train": f"{corpus_dir}/train.en"}
    overrides |= {"train.steps": 30, "train.eval_every": 3, "optimizer.learning_rate": 0.02}
    tformer.train(tformer.load_experiment("finetune", overrides), tmp_path / "run")
    losses = [row["loss"] for row in rows_of(tmp_path / "run", "valid")]
    assert losses[-1] < losses[0] - 1
    assert tformer.load(tmp_path / "run").context == tformer.load(tmp_path / "hf").context > 128


def test_a_task_of_ones_own_keeps_its_head_beside_the_given_parameters(trained, tmp_path):
    def task(experiment):
        return tformer.Task(
            lambda key: tformer.init_model(key, experiment.model) | {"head": jax.numpy.ones(())},
            lambda step: {"x": np.ones(2)},
            lambda params, batch, keys: (params["head"] ** 2, 1, {}),
            lambda params, split, final: {"loss": params["head"] ** 2},
        )

    train = tformer.TrainConfig(steps=1, init_from=str(trained))
    params = tformer.train(tformer.Experiment(task=task, train=train), tmp_path).params
    assert params.pop("head") < 1
    assert_trees_close(params, tformer.load(trained).params, 0)
