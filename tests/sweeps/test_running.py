import dataclasses
import json
import logging
import os
import signal
import subprocess
import time

import jax
import numpy as np
import pytest

import tformer
from tests.helpers import LAUNCH, ROOT, contents, rows_of, run, tiny_experiment
from tests.sweeps import line
from tformer.cli.shares import shares_of_machine
from tformer.runs.folder import RunFolder, saved_steps
from tformer.sweeps.together import VmappedStep
from tformer.sweeps.trials import SweepFolder
from tformer.tasks.text_task import fingerprints_of

LINE = ROOT / "tests" / "sweeps" / "line.py"
RATE = "optimizer.learning_rate"


def losses(folder):
    return [row["loss"] for row in rows_of(folder)]


def trials(workdir):
    return {path.name: path for path in sorted((workdir / "trials").iterdir())}


def sweep_command(workdir, *flags):
    return [*LAUNCH, "sweep", f"--experiment={LINE}", f"--workdir={workdir}", *flags]


def test_a_grid_runs_once_and_a_wider_one_adds_only_what_is_new(tmp_path):
    tformer.sweep(LINE, tmp_path, [{RATE: 0.1}, {RATE: 0.3}])
    first = contents(tmp_path / "trials")
    report = tformer.sweep(LINE, tmp_path, "square")
    second = contents(tmp_path / "trials")
    assert first.items() < second.items()
    assert list(trials(tmp_path)) == [
        f"{RATE}={rate}{seed}" for rate in (0.1, 0.3) for seed in ("", ",train.seed=1")
    ]
    assert [(row[RATE], row["finished"]) for row in report.rows] == [(0.3, 2), (0.1, 2)]
    assert (
        tformer.sweep(tformer.load_experiment(LINE, {"train.log_every": 2}), tmp_path, "square")
        == report
    )
    assert contents(tmp_path / "trials") == second


def test_the_test_split_is_scored_only_when_asked_and_without_training_again(tmp_path):
    assert "test.loss" not in tformer.sweep(LINE, tmp_path, [{}]).rows[0]
    before = (tmp_path / "trials/base/metrics.jsonl").read_bytes()
    assert tformer.sweep(LINE, tmp_path, [{}], score_test=True).rows[0]["test.loss"] > 0
    assert (tmp_path / "trials/base/metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    "last, message",
    [
        ({"model.num_heads": 3}, "trial model.num_heads=3: .*does not divide"),
        ({"learning_rate": 1}, f"did you mean {RATE}"),
        ({"data.train": "missing"}, "trial data.train=missing"),
        ({"mesh.fsdp": 64}, "needs 64 devices"),
    ],
)
def test_a_bad_last_trial_is_refused_before_the_first_starts(corpus_dir, tmp_path, last, message):
    with pytest.raises(tformer.TformerError, match=message):
        tformer.sweep(tiny_experiment(corpus_dir), tmp_path / "sweep", [{}, last])
    assert not (tmp_path / "sweep").exists()


def test_a_trial_that_diverges_crashes_or_runs_out_of_memory_fails_alone(tmp_path, caplog):
    wild = {RATE: 1.5e19}  # float32 holds the slope's square after one step, but not the next loss.
    sweep = [wild, *tformer.grid_sweep({"options.fault": ["raise", "memory", "exit"]}), {}]
    report = tformer.sweep(LINE, tmp_path, sweep, together=4)
    assert [(row["finished"], row["failed"]) for row in report.rows] == [(1, 0), *[(0, 1)] * 4]
    for cause in ("diverged at step 2", "KeyError: 'no such row'", "out of memory"):
        assert cause in report.text
    with caplog.at_level(logging.INFO, "tformer"):
        for retry, count in ((False, 0), (True, 1)):
            caplog.clear()
            tformer.sweep(LINE, tmp_path, sweep[1::3], retry=retry)
            assert caplog.text.count("Trial ") == count


@pytest.fixture
def vmapped_steps(monkeypatch):
    """For each step under vmap, its width and how many trials took it."""
    steps, real = [], VmappedStep.__call__

    def counted(self, arguments):
        outputs = real(self, arguments)
        steps.append((self.width, len(arguments)))
        return outputs

    monkeypatch.setattr(VmappedStep, "__call__", counted)
    return steps


def seeds(count):
    return [{"train.seed": seed} for seed in range(count)]


def line_with(change):
    """The line's experiment, with those parts of a trial's task that `change(seed, task)` gives."""

    def task(experiment):
        plain = line.task(experiment)
        return dataclasses.replace(plain, **change(experiment.train.seed, plain))

    return dataclasses.replace(line.experiment, task=task)


def assert_losses_of_own_launches(workdir, numbers):
    for seed in numbers:
        own = workdir / "launches" / str(seed)
        tformer.train(tformer.load_experiment(LINE, {"train.seed": seed}), own)
        swept = losses(workdir / "sweep" / "trials" / f"train.seed={seed}")
        assert len(swept) == 6 and swept == pytest.approx(losses(own), rel=1e-5)


@pytest.mark.parametrize(
    "keywords, expected", [({}, []), ({"together": 4}, [(3, 3)] * 6 + [(3, 2)] * 6)]
)
def test_trials_step_under_vmap_only_when_asked_and_in_even_rounds(
    tmp_path, vmapped_steps, keywords, expected
):
    tformer.sweep(LINE, tmp_path / "sweep", seeds(5), **keywords)
    assert vmapped_steps == expected
    assert_losses_of_own_launches(tmp_path, [0, 4])


def test_a_trial_steps_at_the_same_width_when_another_worker_holds_the_rest(
    tmp_path, vmapped_steps
):
    with RunFolder(tmp_path / "trials" / "train.seed=1").locked():
        tformer.sweep(LINE, tmp_path, seeds(2), together=2)
    tformer.sweep(LINE, tmp_path, seeds(2), together=2)
    assert vmapped_steps == [(2, 1)] * 12


def test_of_trials_under_vmap_each_fails_alone(tmp_path, vmapped_steps):
    def faults(seed, task):
        def batch(step):
            if (seed, step) == (0, 3):
                raise KeyError("no such row")
            return {"x": np.full(8, np.inf)} if (seed, step) == (1, 4) else task.batch(step)

        return {"batch": batch}

    report = tformer.sweep(line_with(faults), tmp_path / "sweep", seeds(3), together=3)
    assert [count for _, count in vmapped_steps] == [3, 3, 2, 2, 1, 1]
    assert "KeyError: 'no such row'" in report.text and "diverged at step 4" in report.text
    assert [(row["finished"], row["failed"]) for row in report.rows] == [(1, 2)]
    assert_losses_of_own_launches(tmp_path, [2])


def test_ctrl_c_saves_every_trial_under_vmap_and_each_resumes_from_its_own_step(
    tmp_path, vmapped_steps
):
    def interrupt(row):
        if (row["trial"], row["step"]) == ("train.seed=1", 2):
            signal.raise_signal(signal.SIGINT)

    experiment, workdir = (
        dataclasses.replace(line.experiment, on_metrics=interrupt),
        tmp_path / "sweep",
    )
    with pytest.raises(KeyboardInterrupt):
        tformer.sweep(experiment, workdir, seeds(3), together=3)
    # The first had finished step 2 before the signal came.
    assert [saved_steps(RunFolder(each)) for each in trials(workdir).values()] == [[3], [2], [2]]
    vmapped_steps.clear()
    tformer.sweep(experiment, workdir, seeds(3), together=3)
    assert vmapped_steps == [(3, 3)] * 3 + [(3, 2)]
    assert_losses_of_own_launches(tmp_path, range(3))


def doubled_loss(params, batch, keys):
    total, count, metrics = line.loss(params, batch, keys)
    return 2 * total, count, metrics


def test_a_trial_with_another_loss_than_its_round_takes_its_own_step(tmp_path):
    experiment = line_with(lambda seed, task: {"loss": doubled_loss if seed else task.loss})
    tformer.sweep(experiment, tmp_path / "sweep", seeds(2), together=2)
    tformer.train(tformer.load_experiment(experiment, {"train.seed": 1}), tmp_path / "own")
    assert losses(tmp_path / "sweep/trials/train.seed=1") == losses(tmp_path / "own")


def loss_that_refuses_vmap(params, batch, keys):
    x = jax.pure_callback(np.asarray, jax.ShapeDtypeStruct((8,), np.float32), batch["x"])
    return line.loss(params, {"x": x}, keys)


@pytest.mark.parametrize(
    "change, warning",
    [
        (lambda *_: {"loss": loss_that_refuses_vmap}, "Going on one by one"),
        (lambda *_: {"init": lambda key: line.init(key)}, "a new function each time"),
    ],
)
def test_trials_that_cannot_step_together_train_one_by_one_with_a_warning(
    tmp_path, vmapped_steps, caplog, change, warning
):
    tformer.sweep(line_with(change), tmp_path / "sweep", seeds(2), together=2)
    assert not vmapped_steps and caplog.text.count(warning) == 1
    assert_losses_of_own_launches(tmp_path, range(2))


@pytest.mark.parametrize("together", [0, 2.5, None])
def test_together_must_be_a_count(tmp_path, together):
    with pytest.raises(tformer.ConfigError, match="together must be a whole number"):
        tformer.sweep(LINE, tmp_path, [{}], together=together)


def test_a_decayed_trial_does_not_go_on_and_nor_does_a_finished_one_in_other_arithmetic(tmp_path):
    def sweep(overrides):
        experiment = tformer.load_experiment(LINE, {"optimizer.schedule": "linear"} | overrides)
        tformer.sweep(experiment, tmp_path, [{}])

    sweep({})
    with pytest.raises(tformer.RunError, match="train.precision was 'auto' and is 'bfloat16'"):
        sweep({"train.precision": "bfloat16"})
    with pytest.raises(tformer.RunError, match="has decayed its rate over train.steps=6"):
        sweep({"train.steps": 12})


def test_a_trial_that_another_worker_holds_is_left_to_it(tmp_path):
    with RunFolder(tmp_path / "trials" / "train.seed=1").locked():
        assert tformer.sweep(LINE, tmp_path, [{"train.seed": 1}, {}]).rows[0]["runs"] == "base"


@pytest.mark.slow
def test_each_trial_logs_the_losses_of_its_own_launch(corpus_dir, tmp_path, caplog):
    base = tiny_experiment(corpus_dir, {"train.steps": 20, "optimizer.name": "adamw"})
    sweep = [{RATE: 0.003}, {"train.seed": 1}, {"optimizer.weight_decay": 3.0}]
    for together in (1, 3):
        with caplog.at_level(logging.INFO, "tformer"):
            tformer.sweep(base, tmp_path / str(together), sweep, together=together)
        assert ("[2] train 20/20" in caplog.text) == (together > 1)
    assert "one by one" not in caplog.text
    for overrides in sweep:
        [(name, value)] = overrides.items()
        tformer.train(tformer.load_experiment(base, overrides), tmp_path / name)
        for together in "13":
            swept = losses(tmp_path / together / "trials" / f"{name}={value}")
            assert len(swept) == 20 and swept == pytest.approx(losses(tmp_path / name), abs=1e-3)


@pytest.mark.slow
def test_an_adaptive_search_resumes_prunes_and_closes_in(tmp_path, vmapped_steps):
    experiment = tformer.load_experiment(LINE, {"train.steps": 12, "train.eval_every": 6})
    space = {RATE: tformer.Range(1e-3, 0.3, log=True)}
    tformer.sweep(experiment, tmp_path, tformer.adaptive_sweep(space, 5))
    first, at_random = contents(tmp_path / "trials"), tformer.report(tmp_path).rows
    rows = tformer.sweep(experiment, tmp_path, tformer.adaptive_sweep(space, 16), together=4).rows
    assert not vmapped_steps
    assert first.items() < contents(tmp_path / "trials").items() and len(rows) == 16
    chosen = [row[RATE] for row in rows if row["runs"] not in {x["runs"] for x in at_random}]
    # The best rate is the highest. Luck would put three of the 11 so near it in one search of 200.
    assert sum(rate > 0.25 for rate in chosen) >= 3
    pruned = [row["runs"] for row in rows if row["pruned"]]
    assert pruned and all(len(losses(trials(tmp_path)[name])) == 6 for name in pruned)


@pytest.mark.slow
def test_a_sweep_killed_half_way_is_finished_by_two_workers_with_each_trial_done_once(
    tmp_path, launch_until
):
    flags = "--vary=train.seed=0,1,2,3,4,5", "--options.pause=0.3", "--train.checkpoint_every=2"
    argv = sweep_command(tmp_path, *flags)
    killed = launch_until(argv, tmp_path / "trials/train.seed=2", 4, start_new_session=True)
    os.killpg(killed.pid, signal.SIGKILL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [launch_until(argv, None, 0, **pipes) for _ in range(2)]
    logs = [worker.communicate(timeout=300)[1] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    assert all("Trial " in log for log in logs) and "".join(logs).count("Resuming from") == 1
    assert ["".join(logs).count(f"Trial {n}:") for n in range(6)] == [0, 0, 1, 1, 1, 1]
    for folder in trials(tmp_path).values():
        assert [row["step"] for row in rows_of(folder)] == [1, 2, 3, 4, 5, 6]
    assert tformer.report(tmp_path).rows[0]["finished"] == 6


@pytest.mark.slow
def test_a_trial_that_kills_its_process_fails_alone(tmp_path):
    result = run(sweep_command(tmp_path, '--vary=options.fault=kill,""'))
    assert result.returncode == 0, result.stderr
    assert "Failed: options.fault=kill: it ended its process twice: SIGKILL" in result.stdout
    assert [row["finished"] for row in tformer.report(tmp_path).rows] == [1, 0]


@pytest.mark.slow
def test_sigterm_saves_the_trial_in_hand_and_starts_no_other(tmp_path, launch_until):
    flags = "--vary=train.seed=0,1", "--options.pause=0.1", "--train.steps=9999"
    first = tmp_path / "trials/train.seed=0"
    process = launch_until(sweep_command(tmp_path, *flags), first, 2)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    time.sleep(0.5)
    assert (first / "checkpoints" / str(len(losses(first)))).exists()
    assert len(trials(tmp_path)) == 1


@pytest.mark.slow
def test_one_trial_runs_by_its_number(tmp_path):
    argv = sweep_command(tmp_path, "--sweep=square")
    assert json.loads(run([*argv, "--trial=2"]).stdout)["valid"]["step"] == 6
    lines = [text.split("\t") for text in run([*argv, "--print_trials"]).stdout.splitlines()]
    assert [each for each in lines if each[1] != "to do"] == [["2", "finished", *trials(tmp_path)]]
    assert "use 0 to 3" in run([*argv, "--trial=4"]).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "say what to sweep: --sweep=square"),
        (["--sweep=cube"], "this experiment has square"),
        (["--vary=train.seed=0,x"], "train.seed must be a whole number, not 'x'"),
        (["--vary=train.seed=0,1", "--train.seed=2"], "train.seed is varied, and set"),
        ([f"--vary={RATE}=0.1..1"], "a range takes a random search"),
        (["--vary=train.seed=0,1", "--search=random"], "--count=N"),
    ],
)
def test_bad_flags_get_one_line(tmp_path, flags, message):
    result = run(sweep_command(tmp_path, *flags))
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_trials_that_read_the_same_data_open_it_once(corpus_dir, tmp_path, monkeypatch):
    opened = []

    def counted(experiment, real=fingerprints_of):
        opened.append(experiment.data.max_rows)
        return real(experiment)

    monkeypatch.setattr("tformer.sweeps.trials.fingerprints_of", counted)
    varied = {"train.seed": [0, 1], "model.d_ff": [8, 16], "data.max_rows": [50, 90]}
    folder = SweepFolder(tiny_experiment(corpus_dir), tmp_path)
    checked = folder.trials(tformer.grid_sweep(varied))
    for trial in checked:
        trial.check()
    assert len(checked) == 8 and sorted(opened) == [50, 90]


@pytest.mark.parametrize(
    "metric, message", [("blue", "is none of loss"), ("accuracy", "takes loss")]
)
@pytest.mark.slow
def test_print_trials_refuses_a_metric_that_the_sweep_would(tmp_path, metric, message):
    result = run(
        [*LAUNCH, "sweep", "--sweep=learning_rate", f"--metric={metric}", "--print_trials"],
        cwd=tmp_path,
    )
    assert result.returncode == 2 and message in result.stderr and not result.stdout


def test_score_test_is_refused_where_there_is_no_test_split(corpus_dir, tmp_path):
    own = line_with(lambda *_: {"splits": ("valid",)})
    for experiment in (own, tiny_experiment(corpus_dir, {"data.test": ""})):
        with pytest.raises(tformer.ConfigError, match="no test text to score"):
            tformer.sweep(experiment, tmp_path, [{}], score_test=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_workers_share_the_trials_and_outlive_a_crash_with_one_report(tmp_path):
    flags = "--workers=2", "--vary=options.fault=,kill", "--vary=train.seed=0,1", "--restart"
    result = run(sweep_command(tmp_path / "sweep", *flags, "--options.pause=0.5"))
    assert result.returncode == 0 and result.stdout.count("rank") == 1, result.stderr
    assert "2 of 4 finished; 2 failed." in result.stdout and len([*tmp_path.iterdir()]) == 1
    assert all(f"worker {n}: Trial " in result.stderr for n in (0, 1))


@pytest.mark.parametrize(
    "workers, gpus, cores",
    [(2, ["4,5", "6,7"], [[0, 1, 2], [3, 4, 5]]), (5, [*"45674"], [[0], [1], [2], [3], [4]])],
)
def test_workers_get_equal_parts_of_the_gpus_and_cores(workers, gpus, cores, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(7)}, raising=False)
    shares = shares_of_machine(workers)
    assert [dict(each.environment)["CUDA_VISIBLE_DEVICES"] for each in shares] == gpus
    assert [each.cores for each in shares] == cores
    assert ("XLA_PYTHON_CLIENT_PREALLOCATE" in dict(shares[0].environment)) == (workers > 4)
