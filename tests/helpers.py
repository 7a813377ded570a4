import json
import os
import select
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import tformer
from tformer.config.experiment import override
from tformer.data.batches import Encoded
from tformer.data.corpus import open_corpus
from tformer.data.mixture import open_split

ROOT = Path(__file__).parents[1]
LAUNCH = [sys.executable, str(ROOT / "launch.py")]
MODERN = dict(
    positions="rotary",
    norm="rms",
    norm_placement="pre",
    feed_forward="gated",
    activation="silu",
    num_kv_heads=1,
    qk_norm=True,
    bias=False,
    tie_embeddings=False,
)


def small_config(**changes):
    sizes = dict(vocab_size=23, d_model=16, d_ff=24, num_heads=2)
    return tformer.ModelConfig(**sizes | dict(encoder_layers=2, decoder_layers=2) | changes)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def random_params(init, *arguments, **keywords):
    """The tree of `init`, with no bias at zero and no scale at one, where faults could hide."""
    shapes = jax.eval_shape(lambda key: init(key, *arguments, **keywords), jax.random.key(0))
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(0.3 * normal(seed, *leaf.shape) for seed, leaf in enumerate(leaves))


def random_model(tokenizer, **traits):
    """A small one whose norms' scales lie around one, so that its output depends on its input."""
    config = small_config(vocab_size=tokenizer.vocab_size, **traits)
    params = jax.tree.map_with_path(
        lambda path, x: x + (path[-1].key == "scale"), random_params(tformer.init_model, config)
    )
    return tformer.Model(params, config, tokenizer)


def assert_trees_close(actual, expected, tolerance):
    def compare(path, a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        where = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=where)

    jax.tree.map_with_path(compare, actual, expected)


def write_pairs(prefix, pairs):
    for language, lines in zip(("en", "nl"), zip(*pairs, strict=True), strict=True):
        Path(f"{prefix}.{language}").write_bytes("".join(f"{line}\n" for line in lines).encode())


def read_corpus(folder, name, data=None, sides=2, **fields):
    """The examples of a file, which is first written if there is `data`."""
    if data is not None:
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    config = tformer.DataConfig(dir=str(folder), train=name, **fields)
    return list(open_corpus(config, "train", sides).examples())


def open_corpus_of(experiment, split):
    return open_split(experiment, split)[""].corpus


def tiny_experiment(corpus_dir, overrides=None):
    """Trains in seconds, with dropout and averaging on."""
    experiment = tformer.Experiment(
        model=tformer.ModelConfig(
            d_model=32, d_ff=64, num_heads=2, encoder_layers=1, decoder_layers=1
        ),
        data=tformer.DataConfig(
            dir=str(corpus_dir),
            train="train",
            valid="valid",
            test="test",
            source="en",
            target="nl",
            max_length=24,
        ),
        tokenizer=tformer.TokenizerConfig(vocab_size=330),
        optimizer=tformer.OptimizerConfig(learning_rate=0.01, warmup_steps=30),
        train=tformer.TrainConfig(
            steps=300,
            batch_tokens=240,
            average_decay=0.9,
            precision="float32",
            log_every=1,
            eval_every=100,
            checkpoint_every=50,
        ),
    )
    return override(experiment, overrides or {})


# Flags for a run of a recipe that is over at once, and that compiles to the same few programs.
BRIEF = (
    "--model.d_model=8 --model.d_ff=8 --model.num_heads=1 --optimizer.name=adamw --train.steps=2 "
    "--optimizer.warmup_steps=0 --tokenizer.vocab_size=270 --train.log_every=1 "
    "--train.eval_samples=0 --train.precision=float32 --model.decoder_layers=1"
).split()
BRIEF_TRANSLATION = ["--experiment=translation", *BRIEF, "--model.encoder_layers=1"]
BRIEF_NUMBERS = [*BRIEF, "--model.encoder_layers=1", "--data.max_rows=200", "--data.max_length=64"]
BRIEF_NUMBERS += ["--decode.max_new_tokens=2"]
LITTLE_SCORING = "--train.eval_samples=0", "--data.test=", "--decode.max_new_tokens=2"


def write_table(path, pairs):
    Path(path).write_text("".join(f"{source}\t{target}\n" for source, target in pairs), "utf-8")


def record_of(workdir):
    return json.loads((Path(workdir) / "config.json").read_text("utf-8"))


def repeating(trained, workdir):
    return [f"--experiment={trained}/config.json", f"--workdir={workdir}"]


def command(trained, workdir, *flags):
    return [*LAUNCH, *repeating(trained, workdir), *flags]


def run(argv, **keywords):
    return subprocess.run(argv, capture_output=True, encoding="utf-8", timeout=900, **keywords)


def line_from(stream):
    assert select.select([stream], [], [], 120)[0], "no answer"
    return stream.readline().decode()


def cpus(count):
    """The environment of a process with that many virtual devices."""
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def pair(source, target):
    """An example of ids that are already closed by an end token. The start token is 1."""
    return Encoded([1, *target[:-1]], target, source)


def rows_of(workdir, split="train"):
    """The logged rows, without the one figure that depends on the clock."""
    lines = (Path(workdir) / "metrics.jsonl").read_text().split("\n")[:-1]
    rows = [row for row in map(json.loads, lines) if row["split"] == split]
    return [{name: row[name] for name in row if name != "tokens_per_second"} for row in rows]


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder): path.read_bytes() for path in files}
