"""Launches on eight virtual devices, against the same run on one."""

import json

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import (
    BRIEF,
    LAUNCH,
    LITTLE_SCORING,
    assert_trees_close,
    cpus,
    repeating,
    rows_of,
    run,
)
from tformer.decoding.search import top_k

pytestmark = pytest.mark.slow


def mesh(shape):
    return [f"--mesh.{axis}={n}" for axis, n in zip(("data", "fsdp", "tensor"), shape, strict=True)]


def losses(workdir):
    return [row["loss"] for row in rows_of(workdir)]


@pytest.mark.parametrize("shape", ["811", "181", "222", "142"])
def test_a_mesh_gives_the_losses_of_one_device_with_dropout_on(eight, trained, tmp_path, shape):
    """Neither the batch's 10 rows nor the vocabulary of 330 divides by 4 or 8."""
    eight.cli(*repeating(trained, tmp_path), *LITTLE_SCORING, "--train.steps=20", *mesh(shape))
    assert losses(tmp_path) == pytest.approx(losses(trained)[:20], abs=1e-3)


def test_a_run_goes_on_on_other_meshes_and_decodes_alike_on_all(cli, eight, trained, tmp_path):
    spare = "--train.micro_batches=3", "--train.remat"
    common = *repeating(trained, tmp_path), *LITTLE_SCORING
    optimized = cpus(4) | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "false"}
    on_four = run([*LAUNCH, *common, "--train.steps=5", *mesh("122")], env=optimized)
    assert on_four.returncode == 0, on_four.stderr
    assert "from step 5" in eight.cli(*common, "--train.steps=10", *mesh("142"), *spare).err
    assert "from step 10" in cli(*common, "--train.steps=15").err
    assert losses(tmp_path) == pytest.approx(losses(trained)[:15], abs=1e-3)
    evaluated = eight.cli("evaluate", f"--checkpoint={trained}", *mesh("222"))
    expected = tformer.load(trained).results["test"]
    assert json.loads(evaluated.out) | {"step": 0, "trained_steps": 0} == pytest.approx(
        expected | {"step": 0, "trained_steps": 0}, abs=1e-4
    )


def top_two_of_a_row_on_every_device():
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P())
    rows = jax.device_put(np.float32([[1, 4, 2, 3]]), everywhere)
    return jax.jit(top_k, static_argnums=1)(rows, 2)[1].tolist()


def test_top_k_compiles_for_rows_that_a_mesh_does_not_split(eight):
    assert eight.call(top_two_of_a_row_on_every_device) == [[1, 3]]


def shares_after_the_first_step(config, workdir):
    """The share that one device holds of each large array, and the shape of its embeddings."""
    earlier, shares = {id(x): x for x in jax.live_arrays()}, []

    def held(row):
        if row["step"] == 1 and row["split"] == "train":
            large = [x for x in jax.live_arrays() if x.size >= 1024 and id(x) not in earlier]
            shares.extend(x.addressable_shards[0].data.size / x.size for x in large)

    flags = {"mesh.fsdp": 8, "train.steps": 1, "train.eval_samples": 0, "data.test": ""}
    model = tformer.train(tformer.load_experiment(config, flags), workdir, on_metrics=held)
    return shares, model.params["embedding"]["tokens"].addressable_shards[0].data.shape


def test_under_fsdp_a_device_holds_an_eighth_from_the_first_moment(eight, trained, tmp_path):
    shares, table = eight.call(shares_after_the_first_step, trained / "config.json", tmp_path)
    assert len(shares) >= 4 * 17 and set(shares) == {1 / 8}  # Weights, average, two moments.
    assert table == (330, 4)


@pytest.mark.parametrize("experiment", ["language_model", "cloze", "grokking"])
def test_other_tasks_give_the_results_of_one_device(cli, eight, corpus_dir, tmp_path, experiment):
    flags = f"--experiment={experiment} --train.steps=4 --train.log_every=1 --model.d_model=16"
    flags += " --model.d_ff=32 --model.dropout=0.1 --train.precision=float32"
    flags += " --train.batch_tokens=99 --optimizer.warmup_steps=0"
    flags += f" --model.{'encoder' if experiment == 'cloze' else 'decoder'}_layers=1"
    argv = flags.split()
    if experiment != "grokking":
        argv += [
            f"--data.train={corpus_dir}/train.nl",
            "--data.max_length=16",
            "--train.eval_samples=0",
        ]
    one = cli(*argv, f"--workdir={tmp_path}/1")
    many = eight.cli(*argv, f"--workdir={tmp_path}/8", *mesh("222"))
    assert losses(tmp_path / "8") == pytest.approx(losses(tmp_path / "1"), abs=1e-3)
    assert_trees_close(*(json.loads(each.out)["valid"]["loss"] for each in (many, one)), 1e-3)
    if experiment == "language_model":
        argv = "generate", f"--checkpoint={tmp_path}/8", "--decode.max_new_tokens=9"
        assert eight.cli(*argv, *mesh("222")).out == cli(*argv).out != ""


def test_a_mixture_and_its_diagnostics_hold_across_a_kill_and_in_a_branch_on_a_mesh(
    eight, corpus_dir, tmp_path, launch_until
):
    argv = [*LAUNCH, "--experiment=language_model", *BRIEF, f"--data.dir={corpus_dir}"]
    argv += "--data.train=train.en,train.nl --data.weights=3,1 --data.max_length=16".split()
    argv += (
        "--train.batch_tokens=160 --train.steps=40 --train.keep_every=5 --train.diagnostics".split()
    )
    argv += (
        "--optimizer.name=adafactor --optimizer.rate_scales=embedding=3 --model.d_model=128".split()
    )
    assert run([*argv, f"--workdir={tmp_path}/whole"]).returncode == 0
    # The save of step 10 has waited for that of step 5.
    (killed := launch_until([*argv, f"--workdir={tmp_path}/parts"], tmp_path / "parts", 12)).kill()
    assert killed.wait() < 0 and "Resuming" in run([*argv, f"--workdir={tmp_path}/parts"]).stderr
    assert rows_of(tmp_path / "parts") == (rows := rows_of(tmp_path / "whole"))
    flags = f"--train.branch_from={tmp_path}/whole@35", f"--workdir={tmp_path}/branch"
    eight.cli(*flags, *mesh("222"))
    for found, row in zip(rows_of(tmp_path / "branch"), rows[35:], strict=True):
        assert found | {"split": 0} == pytest.approx(row | {"split": 0}, rel=2e-3)


def test_hundreds_of_validation_batches_do_not_wait_for_each_other_for_ever(
    eight, corpus_dir, tmp_path
):
    (tmp_path / "valid.txt").write_text((corpus_dir / "train.en").read_text() * 12)
    flags = "--experiment=shakespeare --model.d_model=16 --model.num_heads=2 --model.d_ff=16"
    flags += " --model.decoder_layers=1 --model.feed_forward=experts --data.max_length=64"
    flags += " --train.steps=1 --train.eval_samples=0 --train.batch_tokens=320"
    texts = f"--data.train={corpus_dir}/train.nl", f"--data.valid={tmp_path}/valid.txt"
    result = eight.cli(*flags.split(), *texts, f"--workdir={tmp_path}/run")
    assert json.loads(result.out)["valid"]["loss"] > 0
