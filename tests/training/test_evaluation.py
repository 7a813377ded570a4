import json
import subprocess
import sys

import numpy as np
import pytest

import tformer
from tformer.training.evaluation import evaluate_text, translation_scores


@pytest.mark.parametrize(
    "language, tokenizer, outputs, references",
    [
        (
            "de",
            "auto",
            ["Ein Hund läuft im Park.", "Zwei ☃"],
            ["Ein Hund läuft im Wald 🦄.", "Zwei ☃"],
        ),
        ("zh", "auto", ["一只狗在公园里跑。", "两只猫"], ["一只狗在森林里跑。", "两只猫"]),
        ("de", "none", ["er isst z.b. ein eis im park .", "ja"], ["er isst z.b. ein eis .", "ja"]),
    ],
)
def test_scores_and_signatures_are_those_of_the_sacrebleu_command(
    tmp_path, language, tokenizer, outputs, references
):
    for name, lines in (("out", outputs), ("ref", references)):
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    flags = f"ref -i out -m bleu chrf -w 6 -l en-{language}".split()
    flags += [] if tokenizer == "auto" else ["--tokenize", tokenizer]
    printed = subprocess.check_output([sys.executable, "-m", "sacrebleu", *flags], cwd=tmp_path)
    data = tformer.DataConfig(target=language, bleu_tokenizer=tokenizer)
    scores = translation_scores(outputs, references, data)
    for name, expected in zip(("bleu", "chrf"), json.loads(printed), strict=True):
        assert scores[name] == pytest.approx(expected["score"], abs=1e-5) and scores[name] > 0
        assert scores[f"{name}_signature"] == expected["signature"]
    assert scores["exact_match"] == 0.5


def test_the_loss_is_per_token_and_warns_of_what_it_leaves_out(trained, caplog):
    model, pairs = tformer.load(trained), [("sixty", "zestig"), ("forty-one", "q" * 30)]
    scores = model.score([text for _, text in pairs], sources=[source for source, _ in pairs])
    expected = -np.mean([value for score in scores for value in score.token_log_probs])
    quick = tformer.Experiment(train=tformer.TrainConfig(eval_samples=0))
    found = evaluate_text(model, [*pairs, ("a", "q" * 3000)], quick, final=False)
    assert found == {"loss": pytest.approx(expected)}
    assert "leaves out 1 pairs" in caplog.text
