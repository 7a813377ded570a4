"""Two real processes on loopback, with two virtual devices each."""

import json
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from tests.helpers import LAUNCH, ROOT, cpus, repeating, rows_of
from tformer.runs.checkpoints import saved_steps
from tformer.runs.folder import RunFolder

pytestmark = pytest.mark.slow

# With the command's own heartbeat, each lost process would cost a minute.
IMPATIENT = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tformer.cli import cluster, main
cluster.HEARTBEAT_SECONDS = 6
sys.exit(main.main())
"""


@pytest.fixture
def launch_two(trained, tmp_path, launch_until):
    def launch(step, *flags, second=(), loses_one=False):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        argv = [sys.executable, "-c", IMPATIENT] if loses_one else [*LAUNCH]
        argv += repeating(trained, tmp_path)
        argv += ["--train.eval_samples=0", "--mesh.fsdp=2", *flags]
        argv += ["--distributed", f"--coordinator={address}", "--num_processes=2"]
        how = {"env": cpus(2), "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        other = launch_until([*argv, "--process_id=1", *second], tmp_path, 0, **how)
        return launch_until([*argv, "--process_id=0"], tmp_path, step, **how), other

    return launch


def test_two_processes_lose_one_resume_and_match_a_single_process(
    launch_two, cli, trained, tmp_path, tmp_path_factory
):
    flags = "--train.checkpoint_every=5", "--train.eval_every=10", "--train.steps=30"
    for step, victim in ((12, 1), (22, 0)):
        processes = launch_two(step, *flags, loses_one=True)
        processes[victim].kill()
        assert processes[1 - victim].wait(120) != 0
    first, other = (each.communicate(timeout=600) for each in launch_two(0, *flags))
    assert "Resuming from step" in first[1] and "valid" not in other[1] and not other[0]
    results = json.loads(first[0])
    assert results == json.loads((tmp_path / "results.json").read_text())
    alone = cli(*repeating(trained, single := tmp_path_factory.mktemp("single")), *flags)
    found, expected = rows_of(tmp_path), rows_of(single)
    assert [row["tokens"] for row in found] == [row["tokens"] for row in expected]
    assert [row["loss"] for row in found] == pytest.approx([x["loss"] for x in expected], abs=1e-3)
    assert results["valid"]["loss"] == pytest.approx(
        json.loads(alone.out)["valid"]["loss"], abs=1e-3
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_makes_all_save_the_same_step(launch_two, tmp_path, number):
    rarely = [f"--train.{name}=1000000" for name in ("steps", "eval_every", "checkpoint_every")]
    processes = launch_two(3, *rarely)
    processes[1].send_signal(number)
    assert [each.wait(120) for each in processes] == [128 + signal.SIGTERM] * 2
    assert saved_steps(RunFolder(tmp_path)) == [rows_of(tmp_path)[-1]["step"]]


def test_a_sigterm_before_a_resumed_runs_first_step_is_not_lost(launch_two, trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    first, other = launch_two(0, "--train.steps=400")
    assert any("Resuming from step 300" in line for line in first.stderr)
    other.send_signal(signal.SIGTERM)
    assert [first.wait(300), other.wait(300)] == [128 + signal.SIGTERM] * 2
    assert saved_steps(RunFolder(tmp_path))[-1] == rows_of(tmp_path)[-1]["step"] < 400


def test_processes_with_other_flags_are_refused_before_anything_is_written(launch_two, tmp_path):
    second = ["--train.seed=1", f"--workdir={tmp_path}/other"]
    first, other = launch_two(0, second=second, loses_one=True)
    assert "the processes differ in train.seed, --workdir" in first.communicate(timeout=300)[1]
    assert first.returncode and other.wait(120) and not list(tmp_path.iterdir())
