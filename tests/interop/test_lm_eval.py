"""The adapter in `examples/` against `lm-eval`'s own back end for `transformers`."""

import json
import sys

import jax
import numpy as np
import pytest

from tests.helpers import ROOT, run
from tests.interop.theirs import edit_json, write_folder
from tformer.data.number_words import english

ROWS = [
    {
        "question": f"The cat sat, {english(n)}. Then" * (n % 3),
        "choices": [english(n + step) for step in (1, 30, 200)],
        "answer": n % 3,
        "text": " ".join(english(each) for each in range(n, 2 * n * n)),
        "prompt": f"{english(n)}, {english(n + 1)},\n{english(n + 2)},",
    }
    for n in range(1, 7)
]
TASKS = {
    "choice": dict(
        output_type="multiple_choice",
        doc_to_text="question",
        doc_to_choice="choices",
        doc_to_target="answer",
    ),
    "rolling": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text"),
    "writing": dict(
        output_type="generate_until",
        doc_to_text="prompt",
        doc_to_target="{{choices[0]}}",
        generation_kwargs={"until": ["\n", "ty", "r"], "max_gen_toks": 8, "do_sample": False},
    ),
}


@pytest.fixture
def tasks(tmp_path):
    (folder := tmp_path / "tasks").mkdir()
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    files = {"data_files": {"test": f"{folder}/rows.jsonl"}, "cache_dir": f"{tmp_path}/cache"}
    for name, task in TASKS.items():
        data = dict(task=name, dataset_path="json", dataset_kwargs=files, test_split="test")
        (folder / f"{name}.yaml").write_text(json.dumps(task | data))
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.torch) for name in ("gpt2", "llama", "t5")),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub),
    ],
)
def test_the_scores_and_each_answer_are_those_of_its_own_back_end(
    name, tasks, tmp_path, monkeypatch
):
    import lm_eval.tasks

    from examples.lm_eval_adapter import TformerLM

    monkeypatch.setattr("lm_eval.evaluator.add_env_info", id)  # It runs pip, conda and ten more.
    keys = {"max_position_embeddings": 128} if name == "llama" else {}
    folder = name if "/" in name else str(write_folder(tmp_path / "model", name, 3, 0, **keys))
    if name == "llama":  # Random bytes are no text, and the two mend them differently.
        size = json.loads((tmp_path / "model/config.json").read_text())["vocab_size"]
        banned = [*range(size - 256, size)]
        edit_json(tmp_path / "model/generation_config.json", suppress_tokens=banned)
    manager = lm_eval.tasks.TaskManager(include_path=str(tasks), include_defaults=False)
    shared = dict(tasks=[*TASKS], task_manager=manager, bootstrap_iters=0)
    found = lm_eval.simple_evaluate(ours := TformerLM(folder), **shared)
    arguments = {"pretrained": folder, "dtype": "float32", "max_length": ours.model.context}
    expected = lm_eval.simple_evaluate("hf", arguments, device="cpu", **shared)
    for task in TASKS:
        scores = {name: x for name, x in expected["results"][task].items() if type(x) is not str}
        assert {x: found["results"][task][x] for x in scores} == pytest.approx(scores, rel=1e-3)
        mine, theirs = (
            jax.tree.leaves([sample["resps"] for sample in each["samples"][task]])
            for each in (found, expected)
        )
        if (
            task == "writing" and name == "t5"
        ):  # There, theirs adds the source's length to the limit.
            assert all(map(str.startswith, theirs, mine)) and any(mine)
        elif task == "writing":
            assert mine == theirs and any(mine)
        else:
            np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.torch
def test_its_command_scores_a_run(trained, tasks, tmp_path):
    adapter = [sys.executable, str(ROOT / "examples/lm_eval_adapter.py"), "--model", "tformer"]
    chosen = ["--tasks", f"{tasks}/choice.yaml", "--output_path", f"{tmp_path}/scores"]
    result = run([*adapter, "--model_args", f"checkpoint={trained},step=latest", *chosen])
    assert result.returncode == 0, result.stderr
    [scores] = (tmp_path / "scores").rglob("results*.json")
    assert json.loads(scores.read_text())["n-samples"]["choice"]["effective"] == len(ROWS)
