"""A stack of the user's own, the values that blocks share, and the options that layers read."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, normal, random_params, small_config
from tformer.models.costs import flops_per_token

IDS = np.array([[3, 1, 4, 1, 5]])
APPLY = jax.jit(tformer.apply_model, static_argnums=1, static_argnames="remat")


def with_layer(slot, apply, init=lambda *_: {}, **changes):
    layer = tformer.Layer("own", init, apply)
    return small_config(**{"encoder_layers": 0, "own_layers": [layer], slot: "own"} | changes)


def in_order(params, config, x, blocks, call):
    for index in config.options.order:
        x = blocks[index](x)
    return blocks[1:](blocks(x))


def test_blocks_apply_in_any_order_under_remat_too():
    config = with_layer("stack", in_order, options={"order": [1, -1, 0]}, decoder_layers=3)
    params, x = random_params(tformer.init_stack, config, 3), normal(0, 5, 16)
    expected = x
    for index in (1, 2, 0, 0, 1, 2, 1, 2):
        own = jax.tree.map(lambda each, index=index: each[index], params["blocks"])
        expected = jax.jit(tformer.block, static_argnums=1)(own, config, expected)
    for remat in (False, True):
        found = jax.jit(lambda remat=remat: tformer.stack(params, config, x, remat=remat))()
        assert_trees_close(found, expected, 1e-4)


def test_each_application_has_its_own_path_and_key_and_counts_in_the_flops():
    keys, names = [], []

    def noting(params, config, x, call):
        keys.append(tuple(jax.random.key_data(call.dropout_key).tolist()))
        return x

    config = with_layer("stack", in_order, options={"order": [1]})
    noisy = dataclasses.replace(
        config,
        own_layers=[*config.own_layers, tformer.Layer("noting", lambda *_: {}, noting)],
        feed_forward="noting",
    )
    params = random_params(tformer.init_model, noisy)
    tap = lambda name, x: names.append(name) or x  # noqa: E731
    tformer.apply_model(params, noisy, IDS, dropout_key=jax.random.key(0), tap=tap)
    blocks = [x.split("/")[1] for x in names if x.endswith("feed_forward/output")]
    assert blocks == ["1", "0", "1.2", "1.3"] and len(set(keys)) == 4
    deeper = small_config(encoder_layers=0, decoder_layers=4)
    assert flops_per_token(config, 8) == flops_per_token(deeper, 8)


def test_a_stack_with_a_matmul_of_its_own_has_no_flops_unless_it_declares_them():
    config = with_layer("stack", lambda _, config, x, blocks, call: blocks(x @ jnp.eye(16)))
    declaring = dataclasses.replace(config.own_layers[0], cost=lambda *_: (512, 0))
    plain = flops_per_token(small_config(encoder_layers=0), 8)
    assert flops_per_token(config, 8) is None
    assert flops_per_token(dataclasses.replace(config, own_layers=[declaring]), 8) == plain + 1536


@pytest.mark.slow
def test_the_applications_of_a_decoder_block_share_the_encoders_keys_and_keep_the_contract():
    sizes = {"encoder_layers": 1, "decoder_layers": 1}
    config = with_layer("stack", lambda _, config, x, blocks, call: blocks(blocks(x)), **sizes)
    params = random_params(tformer.init_model, config)
    cache = jax.eval_shape(lambda: tformer.init_cache(params, config, 1, 4, IDS))
    assert (len(cache.keys_values), len(cache.memory.keys_values)) == (2, 1)
    tformer.check_contract(config)


@pytest.mark.parametrize(
    "apply, message",
    [
        (lambda x, blocks: jax.lax.fori_loop(0, 2, lambda _, x: blocks(x), x), "Python loop"),
        (lambda x, blocks: jax.lax.while_loop(jnp.any, blocks[0], x), "Python loop"),
        (lambda x, blocks: blocks([x, x])[0], "needs a block of your own"),
        (lambda x, blocks: [blocks(x)], r"must return shape \(1, 5, 16\)"),
        (lambda x, blocks: blocks(x) @ x, r"test_stack_slot.py, line \d+, `.*`: TypeError: dot"),
    ],
)
def test_a_stack_that_cannot_work_is_refused_in_one_line(apply, message):
    config = with_layer("stack", lambda _, config, x, blocks, call: apply(x, blocks))
    with pytest.raises(tformer.InputError, match=message) as refusal:
        APPLY(random_params(tformer.init_model, config), config, IDS)
    assert "\n" not in str(refusal.value)


def the_first(x, call):
    call.write_shared("x", first := call.read_shared("x", x))
    return first


def the_mean(x, call):
    call.write_shared("all", seen := [*call.read_shared("all", []), x])
    return sum(seen) / len(seen)


@pytest.mark.parametrize("shared", [the_first, the_mean])
def test_shared_values_pass_through_scan_and_remat(shared):
    def block(params, config, x, sublayers, call):
        return jnp.sin(x) + shared(x, call)

    config = with_layer("block", block, decoder_layers=4)
    params, x = random_params(tformer.init_stack, config, 4), normal(0, 5, 16)

    def by_a_loop(x):
        seen = []
        for _ in range(4):
            seen.append(x)
            x = jnp.sin(x) + (seen[0] if shared is the_first else sum(seen) / len(seen))
        return x.sum()

    def total(x):
        return tformer.stack(params, config, x, remat=True).sum()

    assert_trees_close(*(jax.jit(jax.value_and_grad(f))(x) for f in (total, by_a_loop)), 1e-5)
    assert ("scan" in str(jax.make_jaxpr(total)(x))) == (shared is the_first)


@dataclasses.dataclass
class Options:
    sizes: tuple[int, ...] = (1, 2)
    by_place: dict = dataclasses.field(init=False)

    def __post_init__(self):
        self.by_place, self.first = dict(enumerate(self.sizes)), self.sizes[0]

    @property
    def total(self):
        return sum(self.sizes)


def test_a_config_holds_a_frozen_copy_of_the_options_with_their_methods():
    config = tformer.ModelConfig(options=(given := Options()))
    given.sizes = (5,)
    assert config.options.total == 3 and hash(config) == hash(
        tformer.ModelConfig(options=Options())
    )
    experiment = tformer.load_experiment(tformer.Experiment(model=config), {"options.sizes": [4]})
    assert experiment.model.options.total == 4
    with pytest.raises(tformer.ConfigError, match="hashable"):
        tformer.ModelConfig(options={"table": np.ones(2)})


def test_frozen_options_derive_their_values_anew_and_can_be_pickled():
    config = tformer.ModelConfig(options=Options())
    other = dataclasses.replace(config.options, sizes=[7])
    assert (other.by_place, other.first, config.options.first) == ({0: 7}, 7, 1)
    for each in (config, tformer.ModelConfig(options={"loops": 2})):
        assert pickle.loads(pickle.dumps(each)) == each
    with pytest.raises(dataclasses.FrozenInstanceError):
        other.first = 2


def test_an_experiment_does_not_undo_options_that_were_given_to_its_model():
    experiment = tformer.Experiment(options=Options())
    assert dataclasses.replace(experiment, options=Options((3,))).model.options.first == 3
    model = dataclasses.replace(experiment.model, options=Options((3,)))
    with pytest.raises(tformer.ConfigError, match="different options"):
        dataclasses.replace(experiment, model=model)


def test_the_output_layer_and_its_loss_have_the_scale_the_bias_and_the_cap():
    config = small_config(encoder_layers=0, mup_base_width=4, logit_bias=True, logit_cap=2.0)
    params, hidden = random_params(tformer.init_model, config), normal(1, 1, 5, 16)
    table, weights = params["embedding"], np.array([[1, 0, 2, 1, 0.5]])
    logits = 2 * np.tanh((hidden / 4 @ table["tokens"].T + table["bias"]) / 2)
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, IDS[..., None], -1)[..., 0]
    assert_trees_close(tformer.logits(params, config, hidden), logits, 1e-5)
    for path in ("plain", "tuned"):
        found = tformer.cross_entropy(params, config, hidden, IDS, weights, implementation=path)
        assert_trees_close(found, (weights * losses).sum(), 1e-5)


def test_a_mask_with_or_without_its_axis_for_heads_is_explained():
    config = with_layer("mixer", lambda _, config, x, call: tformer.attention(x, x, x, call.mask))
    with pytest.raises(tformer.InputError, match=r"call.mask\[..., 0, :, :\]"):
        tformer.apply_model(random_params(tformer.init_model, config), config, IDS, segment_ids=IDS)
    heads = jnp.ones((3, 2, 5, 8))
    with pytest.raises(tformer.InputError, match=r"mask\[..., None, :, :\]"):
        tformer.attention(heads, heads, heads, jnp.ones((3, 5, 5), bool))
