"""What a GPU computes otherwise than a CPU, run on a CPU that is taken for one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, random_model, rows_of, tiny_experiment
from tests.layers.test_gated_delta import inputs, token_by_token
from tformer.config.sections import MeshConfig
from tformer.devices.features import compute_dtype
from tformer.devices.mesh import make_mesh
from tformer.kernels.delta_rule import gated_delta_rule
from tformer.kernels.hardware import Hardware, assumed
from tformer.kernels.routing import routed
from tformer.kernels.vocabulary_loss import vocabulary_loss
from tformer.models.decoder import for_decoding
from tformer.models.parameters import by_path

H100, T4 = Hardware("gpu", 9.0), Hardware("gpu", 7.5)


@pytest.fixture
def gpu(monkeypatch):
    """Gives the keywords of each call to cuDNN, for which XLA's attention stands in."""
    real, calls = jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation=None, **how):
        calls.extend([how] * (implementation == "cudnn"))
        return real(*arrays, **how)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    with assumed(H100):
        yield calls


@pytest.mark.parametrize("offset, loss", [(0, 0), (-300, 0), (300, 100)])
def test_the_vocabulary_loss_needs_no_maximum_wherever_the_logits_lie(gpu, offset, loss):
    x, table = np.c_[normal(0, 9, 6), np.ones((9, 2))], np.c_[normal(1, 37, 6), np.zeros((37, 2))]
    table[:, -2], table[:9, -1] = offset, -loss
    x, table, targets, weights = np.float32(x), np.float32(table), np.arange(9), np.ones(9, "f4")

    def reference(x, table):
        return optax.softmax_cross_entropy_with_integer_labels(x @ table.T, targets).sum()

    def ours(x, table):
        return vocabulary_loss(x, table, targets, weights, 0.0, "tuned")

    assert "reduce_max" not in str(jax.make_jaxpr(ours)(x, table))
    found, expected = (jax.jit(jax.value_and_grad(f, 1))(x, table) for f in (ours, reference))
    assert_trees_close(found, expected, 3e-4)


@pytest.mark.parametrize("terms", [{}, {"z_loss": 0.1, "cap": 3.0}])
def test_the_rows_that_align_the_vocabulary_count_for_nothing(gpu, terms):
    def gradients(path):
        loss = lambda *given: vocabulary_loss(*given, 0.1, path, **terms)  # noqa: E731
        given = normal(0, 9, 8), normal(1, 37, 8), np.arange(9), np.ones(9, "f4")
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(*given)

    assert_trees_close(gradients("tuned"), gradients("plain"), 5e-5)


def test_the_delta_rule_in_bfloat16_follows_the_recurrence(gpu):
    *given, state = inputs(200)
    given += [np.isin(range(200), [63, 64, 130]), state]
    narrow = [x.astype(jnp.bfloat16) for x in given[:3]] + given[3:]
    expected = token_by_token(*(np.float32(x) for x in narrow))
    assert_trees_close(jax.jit(gated_delta_rule)(*given), token_by_token(*given), 2e-5)
    for found, wanted in zip(jax.jit(gated_delta_rule)(*narrow), expected, strict=True):
        assert 1e-4 < np.linalg.norm(np.float32(found) - wanted) / np.linalg.norm(wanted) < 0.01


def compare_routing(mesh, loads):
    """Eight experts against each token's own. Returns the program."""
    chosen = np.random.default_rng(0).choice(8, (64, 2), p=np.array(loads) / sum(loads))
    given = {"contract": normal(0, 8, 24, 24) / 5}, normal(1, 64, 24), normal(2, 64, 2)

    def ours(weights, x, gates):
        return routed(lambda linear, x: linear("contract", x), weights, x, jnp.array(chosen), gates)

    def one_by_one(weights, x, gates):
        return jnp.einsum("tk,ti,tkio->to", gates, x, weights["contract"][chosen])

    found, expected = (
        jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1, 2)))
        for f in (ours, one_by_one)
    )
    with assumed(H100), jax.set_mesh(mesh and make_mesh(mesh)):
        assert_trees_close(found(*given), expected(*given), 1e-4)
        return str(jax.make_jaxpr(ours)(*given))


def test_experts_are_one_batched_matmul():
    program = compare_routing(None, [9, 0, 1, 1, 1, 1, 3, 1])
    assert "length=" not in program.replace("length=1\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("loads", [[1] * 8, [0, 0, 1, 0, 0, 0, 0, 0]], ids=["even", "one expert"])
def test_tokens_travel_to_their_experts_and_none_is_dropped(eight, loads):
    assert "all_to_all" in eight.call(compare_routing, MeshConfig(data=2, fsdp=4), loads)


def muon_update(precision, mesh=None):
    shapes = {"expand": (3, 16, 40), "contract": (3, 40, 16), "gate": (2, 8, 16, 24), "odd": (5, 7)}
    gradient = {"blocks": {name: {"kernel": normal(0, *shape)} for name, shape in shapes.items()}}
    changes = {"optimizer.name": "muon", "train.precision": precision}
    with assumed(H100), jax.set_mesh(mesh and make_mesh(mesh)):
        muon = tformer.built_in_optimizer(tformer.load_experiment(tformer.Experiment(), changes), 1)
        return jax.device_get(jax.jit(lambda x: muon.update(x, muon.init(x), x)[0])(gradient))


def test_muon_in_bfloat16_takes_nearly_the_step_of_float32():
    narrow, wide = (jax.tree.leaves(muon_update(each)) for each in ("bfloat16", "float32"))
    for found, wanted in zip(narrow, wide, strict=True):
        assert 1e-4 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 1), (2, 2, 2)])
def test_muon_takes_the_same_step_when_devices_share_the_matrices(eight, shape):
    mesh = MeshConfig(**dict(zip(("data", "fsdp", "tensor"), shape, strict=True)))
    assert_trees_close(eight.call(muon_update, "float32", mesh), muon_update("float32"), 1e-4)


def losses_on(hardware, corpus_dir, workdir, changes):
    pattern = [{"mixer": "gated_delta"}, {"feed_forward": "experts"}]
    changes = changes | {"model.encoder_layers": 0, "model.decoder_layers": 2}
    changes |= {"model.pattern": pattern, "optimizer.name": "muon", "train.steps": 3}
    changes |= {"model.dropout": 0.0, "train.eval_samples": 0, "data.test": ""}
    with assumed(hardware):
        tformer.train(tiny_experiment(corpus_dir, changes), workdir)
    return [row["loss"] for row in rows_of(workdir)]


@pytest.mark.slow
def test_a_run_has_the_plain_losses_on_the_devices_that_its_ten_rows_need(
    eight, corpus_dir, tmp_path
):
    plain = losses_on(None, corpus_dir, tmp_path / "plain", {"train.implementation": "plain"})
    found = eight.call(losses_on, H100, corpus_dir, tmp_path / "gpu", {"mesh.fsdp": 2})
    assert found == pytest.approx(plain, abs=1e-4)
    assert " on 6 × cpu (data 3 × fsdp 2 " in (tmp_path / "gpu/log.txt").read_text()


def test_a_gpu_without_bfloat16_trains_a_new_model_in_float16(corpus_dir):
    changes = {"model.encoder_layers": 0, "train.precision": "auto", "model.dropout": 0.0}
    experiment, gradients = tiny_experiment(corpus_dir, changes), []
    with assumed(T4):
        assert compute_dtype(tformer.TrainConfig(init_from="gpt2")) == jnp.float32
        for precision in ("auto", "float32"):
            task = tformer.text_task(
                tformer.load_experiment(experiment, {"train.precision": precision})
            )
            loss = jax.jit(jax.grad(lambda x, task=task: task.loss(x, task.batch(1), None)[0]))
            gradients.append(loss(params := jax.jit(task.init)(jax.random.key(0))))
            assert (":f16[" in str(loss.trace(params).jaxpr)) == (precision == "auto")
    error = optax.tree.norm(optax.tree.sub(*gradients)) / optax.tree.norm(gradients[1])
    assert error < 0.02


def test_a_model_reads_in_bfloat16_and_by_cudnn_unless_it_keeps_its_dtype(gpu, letters):
    traits = {"encoder_layers": 0, "decoder_layers": 1, "num_kv_heads": 1, "positions": "rotary"}
    model, text = random_model(letters, **traits), "the quick brown fox " * 4
    exact = tformer.Model(model.params, model.config, letters, keeps_dtype=True)
    [expected], written = exact.score([text]), exact.generate([text], max_new_tokens=2, beam_size=1)
    assert not gpu
    assert model.score([text])[0].log_prob == pytest.approx(expected.log_prob, rel=0.01)
    assert len(gpu) == 1
    assert model.generate([text], max_new_tokens=2, beam_size=1) == written
    assert len(gpu) > 1 and not gpu[-1]["is_causal"]


def test_cudnn_reads_a_prompt_into_a_cache_that_holds_earlier_tokens(gpu, letters):
    model = random_model(letters, encoder_layers=0, decoder_layers=1, window=100)
    params, tokens = optax.tree.cast(model.params, jnp.bfloat16), np.arange(150)[None] % 23

    @jax.jit
    def in_two_parts(params):
        cache = tformer.init_cache(params, model.config, 1, 160)
        _, cache = tformer.decode_step(params, model.config, cache, tokens[:, :70])
        return tformer.decode_step(params, model.config, cache, tokens[:, 70:])[0]

    expected = jax.jit(tformer.apply_model, static_argnums=1)(model.params, model.config, tokens)
    assert_trees_close(in_two_parts(params), expected[:, 70:], 0.08)
    assert len(gpu) == 2


def test_across_documents_a_row_is_one_text_and_cudnn_gets_no_mask(gpu, corpus_dir):
    changes = {"model.encoder_layers": 0, "model.dropout": 0.0, "model.window": 5}
    changes |= {"data.source": "", "data.target": "", "data.train": "train.en", "data.valid": ""}
    changes |= {"data.test": "", "data.documents": "lines", "train.label_smoothing": 0.0}
    changes |= {"data.across_documents": True, "train.precision": "bfloat16"}
    task = tformer.text_task(experiment := tiny_experiment(corpus_dir, changes))
    params, batch = jax.jit(task.init)(jax.random.key(0)), task.batch(1)
    found = jax.jit(task.loss)(params, batch, None)[0]
    logits = jax.jit(tformer.apply_model, static_argnums=1)(
        params, experiment.model, batch["tokens"]
    )
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).sum()
    assert found == pytest.approx(float(expected), rel=2e-3)
    assert "mask" not in gpu[0] and gpu[0]["local_window_size"] == (4, 0)
    with pytest.raises(tformer.ConfigError, match="running text"):
        tformer.text_task(tiny_experiment(corpus_dir, {"data.across_documents": True}))


def test_own_layers_and_a_router_are_read_in_float32(gpu, letters):
    own = {"own_layers": [tformer.Layer("own", lambda *_: {}, lambda _, config, x, call: x)]}
    assert random_model(letters, **own, mixer="own").fast_dtype is None
    model = random_model(letters, encoder_layers=0, feed_forward="experts")
    read = by_path(for_decoding(model.params, model.config, model.fast_dtype))
    dtypes = {name.split("/")[-2]: x.dtype for name, x in read.items()}
    assert (dtypes["router"], dtypes["expand"]) == (jnp.float32, jnp.bfloat16)
