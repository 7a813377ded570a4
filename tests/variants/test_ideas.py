"""The experiments that each take an idea from a paper."""

import ast
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import ROOT, assert_trees_close, random_params, rows_of
from tests.variants import by_numpy
from tformer.models.costs import flops_per_token
from tformer.training.launch import launch

LAYERS = "hyper_connections value_residual kv_sharing looped loss_free_experts gated_attention yarn"
IDEAS = [*LAYERS.split(), "multi_token", "masked_diffusion", "distillation", "schedule_free"]
TEXT = "now is the winter of our discontent made glorious summer by this sun of york\n"
VALID = "the sun of our summer\n"
SMALL = {"model.d_model": 16, "model.d_ff": 24, "model.num_heads": 2}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Gives an idea's experiment at a small size, on a short text."""
    folder = tmp_path_factory.mktemp("text")
    (folder / "input.txt").write_text(TEXT * 20)
    (folder / "valid.txt").write_text(VALID)
    data = {"dir": str(folder), "valid": "valid.txt", "checksums": (), "max_length": 32}
    train = {"steps": 4, "batch_tokens": 256, "precision": "float32", "log_every": 1}
    train |= {"eval_samples": 0, "checkpoint_every": 2, "init_from": ""}

    def experiment(name, changes=None):
        found = tformer.load_experiment(name)
        found = dataclasses.replace(
            found,
            data=dataclasses.replace(found.data, **data),
            train=dataclasses.replace(found.train, **train),
        )
        block = {} if name == "hyper_connections" else {"model.block": "sequential"}
        changes = SMALL | block | {"optimizer.warmup_steps": 1} | (changes or {})
        return tformer.load_experiment(found, changes)

    return experiment


def in_numpy(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def with_params(experiment):
    config = dataclasses.replace(experiment.model, vocab_size=23)
    return config, random_params(tformer.init_model, config)


@pytest.mark.parametrize("name", IDEAS)
def test_it_is_thirty_lines_of_code_with_public_names(name):
    source = (ROOT / "experiments" / f"{name}.py").read_text()
    tree, lines = ast.parse(source), source.splitlines()
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # A docstring.
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    assert sum(map(bool, lines)) <= 30
    assert "from tformer." not in source and "import tformer." not in source


@pytest.mark.parametrize("name", LAYERS.split())
def test_the_logits_are_those_of_the_papers_formulas(name, small):
    (config, params), ids = with_params(small(name)), np.arange(9) * 5 % 23
    found = jax.jit(tformer.apply_model, static_argnums=1)(params, config, ids)
    assert_trees_close(found, by_numpy.logits(in_numpy(params), ids, name), 1e-4)


def test_shared_keys_and_values_halve_the_cache(small):
    def size(name):
        config, params = with_params(small(name, {"model.decoder_layers": 4}))
        cache = jax.eval_shape(lambda: tformer.init_cache(params, config, 1, 10))
        return sum(x.size for x in jax.tree.leaves((cache.keys_values, cache.states)))

    assert (size("kv_sharing"), size("shakespeare")) == (2 * 10 * 32, 4 * 10 * 32)


def by_formula(name, params, ids, targets, tokenizer, teacher=None):
    """The summed loss of one text, which for masked diffusion has its noise from row 0's key."""
    own = by_numpy.logits(params, ids, name) if name != "masked_diffusion" else None
    if name == "multi_token":
        table, hidden = params["embedding"]["tokens"], by_numpy.hidden_states(params, ids)
        joined = np.hstack([hidden, by_numpy.rms(table[targets])]) @ params["join"]["kernel"]
        second = by_numpy.losses(
            by_numpy.stack(params["ahead"], joined)[:-1] @ table.T, targets[1:]
        )
        return by_numpy.losses(own, targets).sum() + 0.3 * second.sum()
    if name == "distillation":
        p, q = (by_numpy.log_softmax(x / 2) for x in (by_numpy.logits(teacher, ids), own))
        return 0.5 * by_numpy.losses(own, targets).sum() + 0.5 * 4 * (np.exp(p) * (p - q)).sum()
    noise = np.asarray(jax.random.uniform(jax.random.key(0), [1 + len(ids)]))
    is_masked = noise[1:] < (t := 0.001 + 0.999 * noise[0])
    assert 0 < is_masked.sum() < len(ids)
    own = by_numpy.logits(params, np.where(is_masked, tokenizer.mask_id, ids), name)
    return by_numpy.losses(own, ids)[is_masked].sum() / t


@pytest.fixture(scope="module")
def teacher(small, tmp_path_factory):
    launch(small("shakespeare"), folder := tmp_path_factory.mktemp("teacher"))
    return str(folder)


@pytest.mark.parametrize("name", ["multi_token", "masked_diffusion", "distillation"])
def test_the_loss_is_that_of_the_papers_formula(name, small, teacher):
    experiment = small(name, {"options.teacher": teacher} if name == "distillation" else {})
    task = experiment.task(experiment)
    params, (ids, targets) = random_params(task.init), np.arange(24).reshape(2, 12) * 7 % 50
    batch = {"tokens": ids, "unmasked": ids, "targets": targets, "weights": np.ones(12, "float32")}
    batch = jax.tree.map(lambda x: x[None], batch | {"segment_ids": np.ones(12, int)})
    frozen = {} if task.frozen is None else {"frozen": task.frozen}
    total, weight, _ = jax.jit(task.loss)(params, batch, jax.random.key(0)[None], **frozen)
    expected = by_formula(
        name, in_numpy(params), ids, targets, task.tokenizer, in_numpy(task.frozen)
    )
    assert (total, weight) == pytest.approx((expected, 12), rel=1e-4)


def test_the_sampler_of_masked_diffusion_reveals_each_token_given_the_earlier_ones(small):
    task = (experiment := small("masked_diffusion")).task(experiment)
    params, key, gap = random_params(task.init), jax.random.key(0), task.tokenizer.mask_id
    found = task.generate(params, np.array([9, 8]), key, tformer.DecodeConfig(max_new_tokens=4))
    ids = np.array([9, 8, *[gap] * 4])
    for at in 2 + np.asarray(jax.random.permutation(key, 4)):
        logits = by_numpy.logits(in_numpy(params), ids, "masked_diffusion")[at]
        ids[at] = np.where(np.arange(len(logits)) == gap, -np.inf, logits).argmax()
    assert found.tolist() == ids[2:].tolist()


def test_the_ideas_train_on_equal_flops():
    ideas = tformer.load_experiment("ideas")

    def flops(trial):
        experiment = tformer.load_experiment(ideas, trial)
        config = dataclasses.replace(experiment.model, vocab_size=324)  # Shakespeare's characters.
        each, one_block = (
            flops_per_token(config, 128),
            dataclasses.replace(config, decoder_layers=1),
        )
        further = {
            "multi_token": flops_per_token(one_block, 128) + 6 * 256 * 128,
            "distillation": each / 3,
        }
        return experiment.train.steps * (each + further.get(experiment.options.idea, 0))

    trials = ideas.sweeps["equal_flops"][::12]
    assert [*map(flops, trials)] == pytest.approx([flops({})] * 11, rel=0.002)


JOINED = """
import dataclasses
import tformer

base, parts = tformer.load_experiment({base!r}), [*map(tformer.load_experiment, {names!r})]
plain, model, fields = tformer.load_experiment("shakespeare"), {{}}, {{}}
for part in parts:
    changed = {{k: x for k, x in vars(part.model).items() if x != vars(plain.model)[k]}}
    layers = (*model.get("own_layers", ()), *part.model.own_layers)
    model |= changed | {{"own_layers": layers, "options": None}}
    fields |= {{k: x for k in ("task", "make_optimizer") if (x := getattr(part, k))}}
if bases := tuple(type(part.options) for part in parts if part.options):
    options = dataclasses.make_dataclass("Options", [], bases=bases, frozen=True)()
    fields["options"] = dataclasses.replace(options, **{options!r})
experiment = dataclasses.replace(base, model=dataclasses.replace(base.model, **model), **fields)
"""


# The ideas are tried several at a time, which saves launches, and shows that they go together.
@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "hyper_connections gated_attention loss_free_experts multi_token schedule_free",
        "looped value_residual distillation",
        "kv_sharing yarn",
        "masked_diffusion",
    ],
)
def test_every_command_runs_the_model_that_trains(names, small, teacher, tmp_path, eight, cli):
    options = {"teacher": teacher} if "distillation" in names else {}
    file, run, base = tmp_path / "joined.py", tmp_path / "run", f"{teacher}/config.json"
    file.write_text(JOINED.format(base=base, names=names.split(), options=options))
    model = tformer.train(experiment := tformer.load_experiment(file), run)
    losses = [row["loss"] for row in rows_of(run)]

    # The validation loss is that of a direct call. Masked diffusion has noise of its own.
    ids = [model.tokenizer.start_id, *model.tokenizer.encode(VALID), model.tokenizer.end_id]
    forward, valid = jax.jit(tformer.apply_model, static_argnums=1), model.results["valid"]
    if model.config.decoder_layers:
        logits = in_numpy(forward(model.params, model.config, np.array(ids[:-1])))
        direct = by_numpy.losses(logits, ids[1:]).mean()
        assert valid.get("cross_entropy", valid["loss"]) == pytest.approx(direct, rel=1e-5)
    if model.config.decoder_layers and experiment.task:
        task = experiment.task(experiment)
        batch = {"tokens": np.array([ids[:-1]]), "targets": np.array([ids[1:]])}
        batch |= {"segment_ids": 1 + 0 * batch["tokens"], "weights": 1.0 + 0 * batch["tokens"]}
        frozen = {} if task.frozen is None else {"frozen": task.frozen}
        total, weight, _ = jax.jit(task.loss)(model.params, batch, None, **frozen)
        assert valid["loss"] == pytest.approx(float(total / weight), rel=1e-5) != direct

    # Greedy text is that of full passes, and a sampler's is the task's own.
    flags = f"--checkpoint={run}", f"--experiment={file}", "--decode.temperature=0"
    text = cli("generate", *flags, "--prompt=the", "--decode.max_new_tokens=6").out
    if model.config.decoder_layers:
        written = ids[:4]
        while len(written) < 10 and written[-1] != model.tokenizer.end_id:
            logits = np.array(forward(model.params, model.config, np.resize(written, len(ids) - 1)))
            logits[:, model.tokenizer.roles.banned] = -np.inf
            written.append(int(logits[len(written) - 1].argmax()))
        new = written[4:]
    else:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 0)
        decode = tformer.DecodeConfig(max_new_tokens=6)
        new = experiment.task(experiment).generate(model.params, np.array(ids[1:4]), key, decode)
    assert text == model.tokenizer.decode([*map(int, new)]) + "\n" != "\n"

    # It resumes bit for bit.
    resumed = shutil.copytree(run, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "4")
    (resumed / "results.json").unlink()
    assert_trees_close(tformer.train(experiment, resumed).params, model.params, 0)
    assert rows_of(resumed) == rows_of(run)

    # So it does under `remat`, in micro-batches, on eight devices.
    flags = "--train.remat", "--mesh.fsdp=2", "--train.micro_batches=2"
    result = eight.cli(f"--experiment={file}", f"--workdir={tmp_path}/eight", *flags)
    assert [row["loss"] for row in rows_of(tmp_path / "eight")] == pytest.approx(losses, rel=1e-4)
    assert json.loads(result.out)["valid"]["loss"] == pytest.approx(valid["loss"], rel=1e-4)
