"""A run knows the user's code that made it, and can be repeated with that."""

import json
import shutil
import subprocess
import sys

import pytest

import tformer
from tests.helpers import contents, record_of, rows_of
from tformer.runs.folder import RunFolder

EXPERIMENT = """
import jax.numpy as jnp, numpy as np, tformer
from rule import target

def task(experiment):
    def batch(step):
        x = np.arange(4, dtype=np.float32) + step % 3
        return {"x": x, "y": target(x, 2)}

    def loss(params, batch, keys):
        return ((params["slope"] * batch["x"] - batch["y"]) ** 2).sum(), 4, {}

    def evaluate(params, split, final):
        return {"loss": loss(params, batch(0), None)[0]}

    return tformer.Task(lambda key: {"slope": jnp.zeros(())}, batch, loss, evaluate)

experiment = tformer.Experiment(
    task=task,
    optimizer=tformer.OptimizerConfig(learning_rate=0.1, schedule="linear", warmup_steps=0),
    train=tformer.TrainConfig(steps=4, log_every=1),
)
"""
RULE = "def target(a, b):\n    return a + b\n"
LAYER = """
import tformer

def apply(params, config, x, call):
    return x + x

twice = tformer.Layer("twice", lambda *_: {{}}, apply)
overrides = {{"model.own_layers": [twice], "model.feed_forward": "twice"}}
experiment = tformer.load_experiment("{}/config.json", overrides)
"""
MINE = "--experiment=project/mine.py"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "project").mkdir()
    (folder / "mine.py").write_text(EXPERIMENT)
    (folder / "rule.py").write_text(RULE)
    return folder


def multiply(project):
    (project / "rule.py").write_text(RULE.replace("a + b", "a * b"))


def test_other_code_is_refused_with_its_difference_by_all_that_would_use_the_weights(cli, project):
    cli(MINE)
    tformer.sweep(project / "mine.py", "sweep", [{}])
    before = contents(".")
    multiply(project)
    for flags in ([], ["--train.steps=8"], ["evaluate", "--checkpoint=runs/mine"]):
        result = cli(MINE, *flags)
        assert result.status == 1 and "`return a + b` is now `return a * b`" in result.err
    with pytest.raises(tformer.RunError, match="trained with other code.*accept_code_change"):
        tformer.sweep(project / "mine.py", "sweep", [{}])
    (project / "rule.py").write_text(RULE)
    assert contents(".") == before


def test_comments_and_a_config_value_may_change(cli, project):
    cli(MINE)
    (project / "mine.py").write_text("# Longer.\n" + EXPERIMENT.replace("steps=4", "steps=6"))
    assert json.loads(cli(MINE).out)["valid"]["trained_steps"] == 6


def test_one_flag_accepts_the_change_and_the_record_keeps_both(cli, project, tmp_path):
    added = json.loads(cli(MINE).out)
    multiply(project)
    multiplied = json.loads(cli(MINE, "--accept_code_change").out)
    slope = float(tformer.load("runs/mine").params["slope"])
    assert multiplied["valid"]["loss"] == pytest.approx(14 * (slope - 2) ** 2, 1e-4)
    assert json.loads(cli(MINE).out) == multiplied != added
    first, second = record_of("runs/mine")["stages"]
    assert first["results"] == added and "a + b" in str(first) and "a * b" in str(second)
    kept = [(tmp_path / "runs/mine" / code / "rule.py").read_text() for code in ("code", "code_2")]
    assert kept == [RULE, (project / "rule.py").read_text()]


def test_a_report_takes_no_runs_of_other_code_for_seeds(project):
    tformer.sweep(project / "mine.py", "sweep", [{}])
    multiply(project)
    rows = tformer.sweep(project / "mine.py", "sweep", [{"train.seed": 1}]).rows
    assert len({row["code"] for row in rows}) == 2 and [row["rank"] for row in rows] == [1, 1]


def test_a_run_that_saved_nothing_starts_over_once_its_code_is_mended(cli, project):
    (project / "mine.py").write_text(EXPERIMENT.replace('{"loss": loss', '{"lost": loss'))
    assert tformer.sweep(project / "mine.py", "sweep", [{}]).rows[0]["failed"] == 1
    (project / "mine.py").write_text(EXPERIMENT)
    assert tformer.sweep(project / "mine.py", "sweep", [{}]).rows[0]["finished"] == 1


def test_a_run_repeats_from_its_folder_alone_and_only_a_named_file_runs(cli, project, tmp_path):
    (project / "base").mkdir()
    (project / "base" / "mine.py").write_text(EXPERIMENT + "open('ran', 'w').close()\n")
    (project / "mine.py").write_text(
        "import tformer\nexperiment = tformer.load_experiment('project/base/mine.py')\n"
    )
    results = cli(MINE, "--optimizer.learning_rate=0.3").out
    shutil.rmtree(project)
    (tmp_path / "ran").unlink()
    moved = shutil.move("runs/mine", "moved")
    before = contents(moved)
    assert tformer.load(moved).params["slope"] > 0
    assert "copy, code/mine.py" in cli("--experiment=moved/config.json").err
    assert not (tmp_path / "ran").exists()
    assert cli("--experiment=moved/code/mine.py").out == results
    assert rows_of("runs/moved_again") == rows_of(moved) and contents(moved) == before


def test_a_repeat_imports_the_kept_modules_wherever_its_file_looks_for_them(cli, project):
    (project / "mine.py").write_text(
        f"import sys\nsys.path.insert(0, {str(project)!r}){EXPERIMENT}"
    )
    results = cli(MINE).out
    multiply(project)
    assert cli("--experiment=runs/mine/code/mine.py").out == results
    sys.path[:] = [each for each in sys.path if each != str(project)]


@pytest.mark.slow
def test_a_script_that_trains_a_task_from_a_module_is_kept_and_repeats(cli, project):
    (project / "script.py").write_text(
        "import mine, tformer\nexperiment = mine.experiment\n"
        "if __name__ == '__main__':\n    tformer.train(experiment, 'run')\n"
    )
    subprocess.run([sys.executable, project / "script.py"], check=True)
    shutil.rmtree(project)
    assert cli("--experiment=run/code/script.py").status == 0
    assert rows_of("runs/run_again") == rows_of("run")


def test_a_repeat_follows_a_change_of_code_with_each_file_in_turn(cli, project):
    cli(MINE)
    multiply(project)
    results = cli(MINE, "--train.steps=8", "--accept_code_change").out
    first, second = (f"--experiment=runs/mine/{code}/mine.py" for code in ("code", "code_2"))
    assert "from step 0 on" in cli(second).err
    assert "mine/code_2/mine.py" in cli(first).err and len(rows_of("runs/mine_again")) == 4
    assert cli(second).out == results and rows_of("runs/mine_again") == rows_of("runs/mine")


def test_the_folder_keeps_the_command_the_log_and_the_users_commit(cli, project, tmp_path):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.check_output(command, cwd=project, text=True).strip()

    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    log = cli(MINE, "--workdir=a run").err
    multiply(project)
    tformer.train(project / "mine.py", "edited")
    [clean], [edited] = (record_of(name)["stages"] for name in ("a run", "edited"))
    assert clean["command"] == f"tformer train {MINE} '--workdir=a run'"
    assert clean["repository"] == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    assert edited["repository"]["dirty"]
    kept = (tmp_path / "a run" / "log.txt").read_text()
    assert clean["command"] in kept and all(line in kept for line in log.splitlines())
    assert "train 4/4" in (tmp_path / "edited" / "log.txt").read_text()


@pytest.mark.slow
def test_an_edited_layer_is_refused_wherever_the_model_is_opened(cli, trained, project):
    (project / "mine.py").write_text(LAYER.format(trained))
    assert cli(MINE, "--train.steps=1", "--decode.max_new_tokens=2").status == 0
    (project / "mine.py").write_text(LAYER.format(trained).replace("x + x", "x * x"))
    translate = "translate", "--checkpoint=runs/mine"
    assert "in its layer twice, `return x + x` is now" in cli(*translate, MINE).err
    for flags in ([MINE, "--accept_code_change"], ["--experiment=runs/mine/code/mine.py"]):
        assert cli(*translate, *flags, stdin=b"sixty").out.count("\n") == 1
    with pytest.raises(tformer.RunError, match="other code"):
        tformer.load("runs/mine", experiment=project / "mine.py")
    assert record_of("runs/mine/code") == record_of(trained)  # The file builds on that one.


@pytest.mark.slow
def test_a_later_version_may_change_the_code_of_its_own_experiments(cli, tmp_path):
    flags = "--experiment=grokking", "--options.modulus=5", "--train.steps=1"
    cli(*flags)
    config = tmp_path / "runs/grokking/config.json"
    config.write_text(config.read_text().replace("(a - b) % p", "(b - a) % p"))
    assert "other code" in cli(*flags, "--train.steps=2").err
    config.write_text(config.read_text().replace(tformer.__version__, "0.0.1"))
    assert cli(*flags, "--train.steps=2").status == 0


def test_a_file_that_a_task_reads_counts_as_its_code(cli, project, tmp_path):
    (project / "rule.py").write_text(RULE.replace("a + b", "a * float(open('slope.txt').read())"))
    (tmp_path / "slope.txt").write_text("3")
    results = cli(MINE).out
    tformer.sweep(project / "mine.py", "sweep", [{}])
    assert cli(MINE).out == results
    (tmp_path / "slope.txt").write_text("3.01")
    for flags in ([], ["--train.steps=8"]):
        assert "first batch is another, after a change to a file" in cli(MINE, *flags).err
    for earlier in ([{}], []):
        with pytest.raises(tformer.RunError, match="other code"):
            tformer.sweep(project / "mine.py", "sweep", [*earlier, {"train.seed": 1}])
    for accepts in (True, False):
        seeds = [{"train.seed": 1}, {"train.seed": 2}]
        report = tformer.sweep(project / "mine.py", "sweep", seeds, accept_code_change=accepts)
        assert sorted(row["finished"] for row in report.rows) == [1, 2]
    accepted = cli(MINE, "--accept_code_change").out
    assert results != accepted == cli(MINE).out != ""


@pytest.mark.parametrize(
    "new", ["np.random.default_rng().normal()", "step / experiment.train.steps", "next(STREAM)"]
)
def test_batches_that_are_random_or_follow_the_runs_length_stop_no_resume(cli, project, new):
    stream = "import itertools, os\nSTREAM = itertools.count(len(os.listdir()))\ndef task"
    text = EXPERIMENT.replace("step % 3", new).replace("def task", stream)
    (project / "mine.py").write_text(text)
    assert [cli(MINE, f"--train.steps={steps}").status for steps in (4, 6, 6)] == [0, 0, 0]


def test_a_restart_moves_the_old_run_aside_unless_the_new_one_is_refused(cli, project, tmp_path):
    added = cli(MINE).out
    before = contents("runs/mine")
    multiply(project)
    for flag in ("--mesh.fsdp=99", "--train.init_from=runs/mine", "--tokenizer.file=runs/mine/a"):
        assert cli(MINE, "--restart", flag).status == 2
    with RunFolder("runs/mine").locked():
        assert "another launch is using" in cli(MINE, "--restart").err
    assert cli(MINE, "--restart", "--print_config").status == 0 and contents("runs/mine") == before
    assert added != cli(MINE, "--restart").out == cli(MINE, "--restart").out != ""
    assert contents("runs/mine_old_1") == before and len(rows_of("runs/mine_old_2")) == 4
    assert "holds files but no run" in cli(MINE, "--restart", "--workdir=project").err


def test_a_restart_on_missing_data_moves_nothing(cli, trained, copy_of_trained):
    flags = f"--experiment={trained}/config.json", f"--workdir={copy_of_trained}", "--restart"
    assert cli(*flags, "--data.dir=nowhere").status == 1
    assert contents(copy_of_trained) == contents(trained)


def test_a_changed_file_that_only_validation_reads_is_refused(cli, project, tmp_path):
    reading = EXPERIMENT.replace("batch(0)", "batch(int(open('valid.txt').read()))")
    (project / "mine.py").write_text(reading)
    for number, status in (("0", 0), ("0", 0), ("1", 1)):
        (tmp_path / "valid.txt").write_text(number)
        assert (result := cli(MINE)).status == status
    assert "the validation loss of step 4 was" in result.err


def test_a_config_value_may_change_under_a_name_that_a_tasks_module_uses(cli, project):
    (project / "lib.py").write_text(EXPERIMENT.replace("step % 3", "experiment.train.seed"))
    for steps in (4, 6):
        (project / "mine.py").write_text(
            f"import lib, tformer\ntrain = tformer.TrainConfig(steps={steps})\n"
            "experiment = tformer.Experiment(task=lib.task, train=train)\n"
        )
        assert cli(MINE).status == 0


def test_a_restart_moves_a_whole_sweep_aside(project):
    tformer.sweep(project / "mine.py", "sweep", [{}, {"train.seed": 1}])
    before = contents("sweep")
    multiply(project)
    [row] = tformer.sweep(project / "mine.py", "sweep", [{}], restart=True).rows
    assert row["finished"] == 1 and contents("sweep_old_1") == before


def test_the_record_says_where_each_value_came_from(cli):
    cli(MINE, "--train.seed=3", "--train.tokens=50000")
    assert record_of("runs/mine")["sources"] == {
        **dict.fromkeys(["train.seed", "train.tokens"], "override"),
        **dict.fromkeys(["optimizer.learning_rate", "optimizer.schedule"], "file"),
        **dict.fromkeys(["optimizer.warmup_steps", "train.log_every"], "file"),
        **dict.fromkeys(["data.dir", "data.date"], "launch"),
        "train.steps": "budget",
    }
