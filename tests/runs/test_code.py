"""Which edits change a user's own code, and which do not."""

import argparse
import contextlib
import functools
import linecache

import jax
import numpy as np
import optax
import pytest

import tformer
from tformer.runs.code import code_digest
from tformer.runs.provenance import with_code

FILES = {
    "mine.py": '''
"""An experiment."""
import dataclasses, functools, importlib, os, time
import jax, numpy as np, tformer
import shapes, lib.deep
from shapes import WIDTHS

STEPS = 6
SCALE = 2 * int(os.environ.get("TEST_SCALE", 1))
DATA = os.path.join(os.path.dirname(__file__), "data")
TABLE = {"first": np.arange(3)}
TABLE["second"] = np.ones(2)
SEEN: list = []
STARTED = time.time()
HERE = os.path.dirname(__file__)
jax.config.update("jax_enable_x64", False)
rng = np.random.default_rng(20)
EARLIER = rng.normal(size=3)
NOISE = rng.normal(size=10)
shapes.SETTINGS["depth"] = 1
RULES = {}

def registered(function):
    RULES[function.__name__] = function
    return function

@registered
def halve(x):
    return x / 2

@jax.custom_jvp
def clipped(x):
    return x

@clipped.defjvp
def clipped_slope(primals, tangents):
    return primals[0], 0.5 * tangents[0]

@dataclasses.dataclass(frozen=True)
class Options:
    size: int = 5
    MARGIN = 0.25

    @property
    def doubled(self):
        return 2 * self.size

class Rule:
    OFFSET = 7

    def __call__(self, a, b):
        return a + b + self.OFFSET

@functools.partial(jax.jit, static_argnums=1)
def combine(a: int, b, power=1):
    """Adds."""
    return Rule()(a, b) ** power  # The point of it all.

def task(experiment):
    from lazy import late
    SEEN.append((experiment, STARTED, HERE, NOISE, RULES["halve"], clipped, shapes.SETTINGS))
    importlib.import_module("named").ANSWER
    return combine(SCALE, TABLE), shapes.square(WIDTHS), lib.deep.FACTOR, late(), DATA

def track(row):
    print("tracked", row)

experiment = tformer.Experiment(
    task=task,
    options=Options(),
    make_optimizer=lambda experiment, rate: ("sgd", rate), train=tformer.TrainConfig(steps=STEPS),
    on_metrics=track,
)
sweeps = {"seeds": [{"train.seed": 1}]}
''',
    "named.py": "ANSWER = 42\n",
    "shapes.py": "SETTINGS = {}\nWIDTHS = [3, 4]\nPOWER = 2\nUNUSED = 1\n"
    "def square(x):\n    return x**POWER\n",
    "lazy.py": "def late():\n    return 'soon'\n",
    "lib/__init__.py": "",
    "lib/deep.py": "from .deeper import BASE\nFACTOR = BASE * 10\n",
    "lib/deeper.py": "BASE = 11\n",
}


def definitions(experiment):
    return code_digest({"definitions": with_code(experiment).origin.definitions})


def described(folder, old="", new=""):
    assert not old or "".join(FILES.values()).count(old) == 1
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new))
    return definitions(tformer.load_experiment(folder / "mine.py"))


@pytest.mark.parametrize(
    "old, new",
    [
        ("a + b", "a * b"),
        ("OFFSET = 7", "OFFSET = 8"),
        ("power=1", "power=2"),
        ("SCALE = 2", "SCALE = 3"),
        ("np.arange(3)", "np.arange(4)"),
        ("np.ones(2)", "np.zeros(2)"),
        ("static_argnums=1", "static_argnums=0"),
        ("2 * self.size", "3 * self.size"),
        ('"sgd"', '"lion"'),
        ('"data")', '"other")'),
        ("x**POWER", "x * POWER"),
        ("POWER = 2", "POWER = 3"),
        ("[3, 4]", "[3, 5]"),
        ("'soon'", "'never'"),
        ("BASE = 11", "BASE = 12"),
        ("size=3", "size=4"),
        ('x64", False', 'x64", 1 == 0'),
        ('["depth"] = 1', '["depth"] = 2'),
        ("x / 2", "x / 3"),
        ("0.5 * tangents", "0.1 * tangents"),
        ("MARGIN = 0.25", "MARGIN = 0.5"),
        ("ANSWER = 42", "ANSWER = 43"),
    ],
)
def test_an_edit_that_the_code_can_reach_counts(tmp_path, old, new):
    assert described(tmp_path) != described(tmp_path, old, new)


@pytest.mark.parametrize(
    "old, new",
    [
        ("The point of it all.", "Another comment.\n\n"),
        ('"""Adds."""', '"""Sums\nup."""'),
        ("a: int", "a: float"),
        ("SEEN: list", "SEEN: list[tuple]"),
        ("Rule()(a, b) ** power", "(Rule()(\n a, b\n) ** power)"),
        ("STEPS = 6", "STEPS = 12"),
        ("steps=STEPS", "steps=STEPS, seed=3"),
        ("size: int = 5", "size: int = 6"),
        ('"train.seed": 1', '"train.seed": 2'),
        ('"tracked"', '"logged"'),
        ("UNUSED = 1", "UNUSED = 2"),
        ("square(x):\n    return x**", "square(side):\n    return side**"),
    ],
)
def test_comments_config_values_sweeps_and_the_folder_do_not_count(tmp_path, old, new):
    assert described(tmp_path / "a") == described(tmp_path / "b", old, new)


def test_a_function_may_be_renamed(tmp_path):
    before, file = described(tmp_path), tmp_path / "mine.py"
    file.write_text(file.read_text().replace("combine", "join"))
    assert definitions(tformer.load_experiment(file)) == before


def test_a_constant_from_the_environment_counts(tmp_path, monkeypatch):
    before = described(tmp_path)
    monkeypatch.setenv("TEST_SCALE", "2")
    assert described(tmp_path) != before


def test_the_code_is_that_which_was_loaded_and_not_what_the_file_says_later(tmp_path):
    before, experiment = described(tmp_path), tformer.load_experiment(tmp_path / "mine.py")
    for name in ("mine.py", "shapes.py"):
        (tmp_path / name).write_text("\n" + FILES[name].replace("a + b", "b").replace("**", "*"))
    assert definitions(experiment) == before and experiment.origin.files == FILES


def in_notebook(monkeypatch, cells, has_source=True, **names):
    namespace = {"__name__": "__main__", **names}
    for number, cell in enumerate(cells):
        lines = cell.splitlines(True) if has_source else []
        monkeypatch.setitem(linecache.cache, f"<cell {number}>", (0, None, lines, ""))
        exec(compile(cell, f"<cell {number}>", "exec"), namespace)
    return namespace


def test_a_notebook_counts_by_its_cells_and_its_numbers(monkeypatch):
    def run(*cells, scale=1):
        task = in_notebook(monkeypatch, cells, scale=scale)["task"]
        return definitions(tformer.Experiment(task=task))

    helper, task = "def plus(x):\n    return x + scale\n", "def task(_):\n    return plus(1)\n"
    same = run(helper, task)
    assert run(f"# Note\n{helper}", task) == same
    assert run(helper.replace("+", "-"), task) != same != run(helper, task, scale=2)


TYPED = """
def task(experiment):
    def loss(params, batch, keys):
        return ((params * batch["x"] - weights * args.scale + 1) ** 2).sum(), 3, {}
    batch, evaluate = lambda step: {"x": np.ones(3)}, lambda *_: {"loss": 1.0}
    return tformer.Task(lambda key: jax.numpy.ones(3), batch, loss, evaluate)

def make_optimizer(experiment, rate):
    return optax.chain(inner, optax.scale(-rate))
"""


@pytest.mark.parametrize(
    "change, is_refused",
    [
        ({"args": argparse.Namespace(scale=1, steps=20)}, False),
        ({"args": argparse.Namespace(scale=2, steps=10)}, True),
        ({"weights": np.arange(3.0) + 0.1}, True),
        ({"inner": optax.trace(0.1)}, True),
        ({"cell": TYPED.replace("+ 1", "- 1")}, True),
    ],
)
def test_code_without_any_source_is_known_by_what_it_computes(
    tmp_path, monkeypatch, change, is_refused
):
    def train(cell=TYPED, **names):
        names = {"weights": np.arange(3.0), "inner": optax.trace(0.9)} | names
        names = {"args": argparse.Namespace(scale=1, steps=10)} | names
        found = in_notebook(monkeypatch, [cell], False, **globals() | {"__file__": None} | names)
        code = {name: found[name] for name in ("task", "make_optimizer")}
        settings = {"train.steps": 2, "optimizer.learning_rate": 0.1, "train.precision": "float32"}
        tformer.train(tformer.load_experiment(tformer.Experiment(**code), settings), tmp_path)

    train()
    refusal = pytest.raises(tformer.RunError, match="first training steps give other numbers")
    with refusal if is_refused else contextlib.nullcontext():
        train(**change)


def test_what_a_function_closes_over_counts_but_not_its_state_and_no_secret_is_kept():
    def made(scale, log, token="a-long-secret-token-of-some-service"):
        def task(experiment, offset):
            log.append(token)
            return scale + offset

        return jax.jit(functools.partial(task, offset=1))

    def of(*arguments):
        return definitions(tformer.Experiment(task=made(*arguments)))

    before = of(1, log := [])
    log.append("from the first run")
    assert of(1, log) == before != of(2, [])
    recorded = with_code(tformer.Experiment(task=made(1, []))).origin.definitions
    assert "secret" not in str(recorded) and of(1, []) != of(1, [], "another-long-secret-token")
