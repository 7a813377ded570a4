"""Full disks, closed terminals, missing locks, moved checkpoints and slips of the finger."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

import tformer
from tests.helpers import LAUNCH, ROOT, command, line_from, rows_of, run
from tformer.runs import loading
from tformer.runs.folder import RunFolder, saved_steps

ENDLESS = [f"--train.{name}={10**20}" for name in ("steps", "eval_every", "checkpoint_every")]
# A launch on a file system without flock, such as Lustre.
WITHOUT_FLOCK = f"""
import errno, fcntl, sys
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
sys.path.insert(0, {str(ROOT)!r})
"""
LAUNCH_WITHOUT_FLOCK = WITHOUT_FLOCK + "from tformer.cli.main import main; sys.exit(main())"


@pytest.mark.slow
@pytest.mark.parametrize("full", ["metrics.jsonl", "tensorboard"])
def test_a_full_disk_ends_training_with_one_line_that_names_the_file(trained, tmp_path, full):
    script = f"""
import builtins, io, sys
def opened(file, mode="r", *rest, real=io.open, **keywords):
    is_full = {full!r} in str(file).split("/run/")[-1] and "r" not in mode
    return real("/dev/full" if is_full else file, mode, *rest, **keywords)
builtins.open = io.open = opened
from tformer.cli.main import main
sys.exit(main())
"""
    flags = command(trained, tmp_path / "run", *ENDLESS)[2:]
    result = subprocess.run(
        [sys.executable, "-c", script, *flags], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    last = result.stderr.splitlines()[-1]
    assert last.startswith(f"error: cannot write {tmp_path}/run/{full}") and "No space" in last


def test_an_output_that_is_full_is_named(cli, trained):
    result = cli("translate", f"--checkpoint={trained}", "--output=/dev/full", stdin=b"sixty\n")
    assert result.err == "error: cannot write /dev/full: No space left on device\n"


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_a_full_stdout_is_named(flag):
    result = run(["sh", "-c", 'exec "$@" > /dev/full', "sh", *LAUNCH, flag])
    assert result.stderr == "error: cannot write stdout: No space left on device\n"
    assert result.returncode == 1


def test_a_closed_stdout_is_no_error():
    result = run(["sh", "-c", 'exec "$@" >&-', "sh", *LAUNCH, "--version"])
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_a_damaged_compiled_program_is_replaced_without_a_word(trained, tmp_path):
    argv = [*LAUNCH, "translate", f"--checkpoint={trained}"]
    where = {"input": "sixty\n", "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}
    first = run(argv, **where)
    largest = max(tmp_path.glob("tformer/compiled/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    second = run(argv, **where)
    assert (second.stdout, second.stderr) == (first.stdout, first.stderr)
    assert largest.stat().st_size > 100


@pytest.mark.slow
def test_closing_the_terminal_saves(trained, tmp_path, launch_until):
    ours, theirs = pty.openpty()
    argv = ["setsid", "--ctty", *command(trained, tmp_path, *ENDLESS)]
    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = launch_until(argv, tmp_path, 3, env=os.environ | {"TERM": "xterm"}, **terminal)
    os.close(ours)
    os.close(theirs)
    assert process.wait(60) == -signal.SIGHUP
    assert saved_steps(RunFolder(tmp_path)) == [rows_of(tmp_path)[-1]["step"]]
    assert not RunFolder(tmp_path).stopped()


@pytest.mark.slow
def test_under_nohup_a_hangup_changes_nothing(trained, tmp_path, launch_until):
    argv = ["nohup", *command(trained, tmp_path, "--data.test=")]
    process = launch_until(argv, tmp_path, 3)
    process.send_signal(signal.SIGHUP)
    assert process.wait(300) == 0 and len(rows_of(tmp_path)) == 300


@pytest.mark.slow
@pytest.mark.parametrize("name, line", [("translate", "sixty"), ("score", "sixty\tzestig")])
def test_a_program_that_writes_a_line_and_waits_is_answered(cli, trained, launch_until, name, line):
    argv = [*LAUNCH, name, f"--checkpoint={trained}"]
    whole = cli(*argv[2:], stdin=f"\n{line}\n".encode()).out.splitlines(keepends=True)
    process = launch_until(argv, None, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    for sent, expected in zip(["", line], whole, strict=True):
        process.stdin.write(f"{sent}\n".encode())
        assert line_from(process.stdout)[:14] == expected[:14]
    process.stdin.close()
    assert process.wait(60) == 0


@pytest.mark.slow
def test_without_flock_a_stopped_run_leaves_no_marker(trained, tmp_path, launch_until):
    argv = [sys.executable, "-c", LAUNCH_WITHOUT_FLOCK, *command(trained, tmp_path, *ENDLESS)[2:]]
    process = launch_until(argv, tmp_path, 3)
    assert f"If no other launch is running, delete {tmp_path}/.lock" in run(argv).stderr
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM
    assert saved_steps(RunFolder(tmp_path)) and not (tmp_path / ".lock").exists()


def test_without_flock_the_lock_file_of_a_copied_run_is_named(tmp_path):
    (tmp_path / ".lock").touch()
    script = (
        "from tformer.runs.folder import RunFolder; RunFolder(sys.argv[1]).locked().__enter__()"
    )
    result = run([sys.executable, "-c", WITHOUT_FLOCK + script, tmp_path])
    assert f"delete {tmp_path}/.lock" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_without_flock_a_wait_is_told_and_ends_with_the_holder(tmp_path, launch_until, number):
    script = f"""{WITHOUT_FLOCK}
import logging, time, warnings
from tformer.data.cache import cached_files
logging.basicConfig(level="INFO", stream=sys.stdout)
cached_files("slow", "key", lambda folder: print("building", flush=True) or time.sleep(200))
"""
    where = {"stdout": subprocess.PIPE, "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}
    holder = launch_until([sys.executable, "-c", script], None, 0, **where)
    assert line_from(holder.stdout) == "building\n"
    [marker] = tmp_path.glob("tformer/slow/*.lock")
    waiter = launch_until([sys.executable, "-c", script], None, 0, **where)
    assert f"delete {marker}" in line_from(waiter.stdout)
    holder.send_signal(number)
    assert line_from(waiter.stdout) == "building\n"
    waiter.send_signal(number)
    assert waiter.wait(60) == -number and not marker.exists()


def test_a_step_that_the_trainer_has_just_deleted_is_chosen_anew(copy_of_trained, monkeypatch):
    steps, restore = copy_of_trained / "checkpoints", loading.restore

    def trainer_goes_first(run, step, *rest):
        if step == 300:
            shutil.copytree(steps / "300", steps / "350")
            shutil.rmtree(steps / "300" / "params")
        return restore(run, step, *rest)

    expected = tformer.load(copy_of_trained, step=300).translate(["sixty"])
    monkeypatch.setattr(loading, "restore", trainer_goes_first)
    assert tformer.load(copy_of_trained, step="latest").translate(["sixty"]) == expected


@pytest.mark.parametrize("place", ["../moved", "300.damaged"])
def test_a_run_goes_on_from_the_step_before_one_that_was_moved_away(
    cli, trained, copy_of_trained, place
):
    steps = copy_of_trained / "checkpoints"
    (steps / "300").rename(steps / place)
    flags = "translate", f"--checkpoint={copy_of_trained}"
    assert (
        cli(*flags, stdin=b"sixty\n").out == cli(*flags, "--step=best", stdin=b"sixty\n").out != ""
    )
    assert "Resuming from step 250" in cli(*command(trained, copy_of_trained)[2:]).err
    assert RunFolder(copy_of_trained).results() == RunFolder(trained).results()
    assert rows_of(copy_of_trained) == rows_of(trained) and (steps / place).exists()


@pytest.mark.parametrize(
    "flag",
    ["model.d_model=100000000000", f"data.max_rows={10**20}", f"model.window={10**20}"]
    + [f"model.encoder_layers={10**9}", f"train.batch_tokens={10**10}"],
)
def test_a_number_with_too_many_digits_is_refused_with_its_limit(cli, flag):
    result = cli(f"--{flag}", "--print_config")
    assert result.status == 2 and f"{flag.partition('=')[0]} must be at most" in result.err


def test_a_tilde_is_the_home_folder_in_every_path(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "in").write_text("sixty\n")
    (tmp_path / "mine.py").write_text("import tformer\nexperiment = tformer.Experiment()")
    assert cli("explain", "--output=~/page.html").status == 0
    assert cli("translate", f"--checkpoint={trained}", "--input=~/in", "--output=~/out").status == 0
    assert cli("--experiment=~/mine.py", "--print_config").status == 0
    assert (tmp_path / "page.html").exists() and (tmp_path / "out").read_text().count("\n") == 1


@pytest.mark.parametrize("name", ["numbers", "numbres", "run/numbers", "runs/number", "Numbers/"])
def test_a_mistyped_run_is_not_looked_up_on_the_hub(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tformer.interop.fetching._download", lambda name, *_: sys.exit(name))
    (tmp_path / "runs" / "numbers").mkdir(parents=True)
    (tmp_path / "runs" / "numbers" / "config.json").write_text("{}")
    assert "did you mean runs/numbers?" in cli("translate", f"--checkpoint={name}").err
    for hub_id in ("gpt2", "numbers@main", "someone/numbers"):
        with pytest.raises(SystemExit, match=hub_id):
            tformer.load(hub_id)
