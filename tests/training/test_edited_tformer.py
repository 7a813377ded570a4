"""A researcher edits a clone of tformer itself, after it has trained a run and a sweep."""

import json
import re
import shutil
import sys

import pytest

from tests.helpers import BRIEF, ROOT, contents, record_of, run

pytestmark = pytest.mark.slow

TRAIN = ["--experiment=language_model", *BRIEF, "--data.train=book.txt", "--data.max_length=16"]
TRAIN += ["--train.batch_tokens=64", "--model.zero_init_outputs", "--workdir=run"]
TRAIN += ["--train.average_decay=0.9", "--optimizer.weight_decay=0.01", "--model.window=14"]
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


@pytest.mark.parametrize(
    "name, old, new, symptom, is_usable",
    [
        ("training/optimizers.py", "beta2, config.eps", "beta2 - 0.01, config.eps", "steps", True),
        ("training/optimizers.py", "else decay, decays", "else 0.0, decays", "steps", True),
        ("training/step.py", " / (1 - train.average_decay**step)", "", "steps", True),
        ("config/schedules.py", "steps + 1 - start", "steps + 2 - start", "other rates", True),
        ("tasks/objective.py", "return -float(", "return -1.01 * float(", "validation", True),
        ("layers/masks.py", "< self.window", "<= self.window", "other outputs", False),
    ],
)
def test_a_slight_edit_stops_training_and_if_it_is_to_the_model_its_use(
    clone, name, old, new, symptom, is_usable
):
    edit(clone, name, old, new)
    again, scored = commands(clone, TRAIN, EVALUATE)
    assert re.search(f"other code .*{symptom}.*to tformer/{name}", again["err"])
    assert (again["status"], scored["status"] == 0) == (1, is_usable)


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
    again, widened = commands(clone, TRAIN, [2])
    assert json.loads(again["out"]) == results and widened["out"] == "[3]"

    edit(clone, "__init__.py", '__version__ = "', '__version__ = "1')
    edit(clone, "training/job.py", "train.seed)", "train.seed + 1)")  # A release may do that.
    scored, resumed = commands(clone, EVALUATE, [*TRAIN, "--train.steps=3"])
    assert scored["status"] == resumed["status"] == 0 and "from step 2" in resumed["err"]
    assert "goes on with other code: the first training steps" in resumed["err"]
