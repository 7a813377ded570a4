import json
import shutil

import numpy as np
import pytest

import tformer
from tests.helpers import assert_trees_close, contents, rows_of
from tformer import RunError


def test_a_moved_folder_opens_without_its_optimizer_state_and_is_left_unchanged(
    trained, copy_of_trained
):
    for folder in copy_of_trained.glob("checkpoints/*/training"):
        shutil.rmtree(folder)
    before = contents(copy_of_trained)
    lines = ["two hundred forty-one", "sixty"]
    assert tformer.load(copy_of_trained).translate(lines) == tformer.load(trained).translate(lines)
    assert contents(copy_of_trained) == before


def test_the_step_is_that_of_the_results_unless_another_is_asked_for(trained):
    def table(step):
        return np.asarray(tformer.load(trained, step=step).params["embedding"]["tokens"])

    best = min(rows_of(trained, "valid"), key=lambda row: row["loss"])["step"]
    assert json.loads((trained / "results.json").read_text())["test"]["step"] == best
    assert (table(None) == table(best)).all() and (table("best") == table(best)).all()
    assert (table("latest") == table("300")).all() and (table(250) != table(300)).any()
    with pytest.raises(RunError, match="no step 7.*250, 300"):
        table(7)


def test_a_mistyped_folder_is_not_created(tmp_path):
    with pytest.raises(RunError, match="not a run folder"):
        tformer.load(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_flipped_bit_in_a_checkpoint_never_loads_as_another_weight(trained, copy_of_trained):
    random, right = np.random.RandomState(0), tformer.load(trained, step=300).params
    files = (copy_of_trained / "checkpoints" / "300" / "params").rglob("d/*")
    data = (file := max(files, key=lambda path: path.stat().st_size)).read_bytes()
    for place in random.randint(len(data) // 4, len(data) // 2, 5):
        file.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        with pytest.raises(RunError, match="300 is damaged"):
            tformer.load(copy_of_trained, step=300)
    file.write_bytes(data)
    assert_trees_close(tformer.load(copy_of_trained, step=300).params, right, 0)


def test_a_config_that_does_not_fit_the_weights_is_refused(copy_of_trained):
    path = copy_of_trained / "config.json"
    path.write_text(path.read_text().replace('"d_ff": 64', '"d_ff": 48'))
    with pytest.raises(RunError, match="does not fit config.json"):
        tformer.load(copy_of_trained)
