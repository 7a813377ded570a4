"""A researcher edits a clone of tformer itself, after it has trained a run and a sweep."""

import json
import shutil
import sys

import pytest

from tests.helpers import BRIEF, ROOT, contents, record_of, run

pytestmark = pytest.mark.slow

TRAIN = ["--experiment=language_model", *BRIEF, "--data.train=book.txt", "--data.max_length=16"]
TRAIN += ["--train.batch_tokens=64", "--model.zero_init_outputs", "--workdir=run"]
EVALUATE = ["evaluate", "--checkpoint=run"]
GROKKING = ["--experiment=grokking", "--options.modulus=5", "--train.steps=1", "--workdir=own"]
# Runs command lines in one process. A list of seeds stands for a sweep over them.
DRIVER = f"""
import contextlib, io, json, sys, tformer
from tformer.cli import flags, main, train

def sweep(seeds):
    line = flags.CommandLine({TRAIN!r}, main.COMMANDS).arguments()
    trials = [{{"train.seed": seed}} for seed in seeds]
    try:
        rows = tformer.sweep(train.chosen_experiment(line), "sweep", trials).rows
        print([row["finished"] for row in rows], end="")
    except tformer.RunError as error:
        print(error, file=sys.stderr)

answers = []
for words in json.loads(sys.argv[1]):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = sweep(words) if isinstance(words[0], int) else main.main(words)
    answers.append({{"status": status, "out": out.getvalue(), "err": err.getvalue()}})
print(json.dumps(answers))
"""


def commands(folder, *lines):
    """What each line gives under the copy of tformer in that folder."""
    done = run([sys.executable, "-c", DRIVER, json.dumps(lines)], cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def edit(folder, name, old, new):
    text = (path := folder / "tformer" / name).read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in ("tformer", "experiments"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "book.txt").write_text(" ".join(f"word{n * n % 997}" for n in range(900)))
    assert [x["err"].count("error") for x in commands(folder, TRAIN, [0, 1], GROKKING)] == [0] * 3
    return folder


@pytest.fixture
def clone(original, tmp_path):
    return shutil.copytree(original, tmp_path / "clone")


def test_an_edited_layer_is_refused_by_name_and_never_shares_a_row(clone):
    edit(clone, "layers/attention.py", "(weights), value", "(weights), 0 * value")
    before = contents(clone / "run")
    own = ["evaluate", "--checkpoint=own", GROKKING[0]]
    for answer in commands(clone, TRAIN, [*TRAIN, "--train.steps=4"], EVALUATE, [0, 1, 2], own):
        assert "other code" in answer["err"] and "to tformer/layers/attention.py)" in answer["err"]
        assert answer["status"] != 0 and not answer["out"]
    accepted, restarted, widened = commands(
        clone, [*EVALUATE, "--accept_code_change"], [*TRAIN, "--restart"], [2]
    )
    assert accepted["status"] == restarted["status"] == 0 and "train 2/2" in restarted["err"]
    assert contents(clone / "run_old_1") == before
    assert sorted(json.loads(widened["out"])) == [1, 2]


def test_an_edited_optimizer_stops_training_but_not_the_use_of_the_weights(clone):
    edit(clone, "training/optimizers.py", "config.epsilon)", "1e-3)")
    again, scored = commands(clone, TRAIN, EVALUATE)
    assert again["status"] == 1 and "to tformer/training/optimizers.py)" in again["err"]
    assert scored["status"] == 0


def test_an_edited_schedule_is_refused(clone):
    edit(clone, "config/schedules.py", "(steps + 1 - start)", "(steps + 2 - start)")
    [again] = commands(clone, TRAIN)
    assert "other rates, after a change to tformer/config/schedules.py" in again["err"]


def test_an_edited_vocabulary_is_not_taken_from_the_cache(clone):
    edit(clone, "data/vocabulary.py", "vocab_size=size,", "vocab_size=size - 5,")
    commands(clone, [*TRAIN, "--workdir=new"])
    sizes = [record_of(clone / name)["model"]["vocab_size"] for name in ("run", "new")]
    assert sizes == [270, 265]


def test_a_comment_and_then_an_upgrade_that_computes_the_same_stop_nothing(clone):
    edit(clone, "layers/attention.py", '"""\n', ' Reworded."""  # A note.\n')
    before, results = contents(clone / "run"), json.loads((clone / "run/results.json").read_text())
    [again] = commands(clone, TRAIN)
    assert "is finished" in again["err"] and contents(clone / "run") == before

    edit(clone, "layers/attention.py", "(weights), value", "(weights), value + 0")
    again, widened = commands(clone, TRAIN, [0, 1, 2])
    assert json.loads(again["out"]) == results and widened["out"] == "[3]"

    edit(clone, "__init__.py", '__version__ = "', '__version__ = "1')
    edit(clone, "training/job.py", "train.seed)", "train.seed + 1)")  # A release may do that.
    scored, resumed = commands(clone, EVALUATE, [*TRAIN, "--train.steps=3"])
    assert scored["status"] == resumed["status"] == 0 and "from step 2" in resumed["err"]
