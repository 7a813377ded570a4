import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

import tformer
from tests.helpers import random_model
from tformer.tasks.objectives import objective_for
from tformer.tasks.translation import translation_scores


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
    data = tformer.DataConfig(target="2", bleu_tokenizer=tokenizer)
    scores = translation_scores(outputs, references, data)
    for name, expected in zip(("bleu", "chrf"), json.loads(printed), strict=True):
        assert scores[name] == pytest.approx(expected["score"], abs=1e-5) and scores[name] > 0
        assert scores[f"{name}_signature"] == expected["signature"]
    assert scores["exact_match"] == 0.5


@pytest.mark.parametrize(
    "line, tokenizer",
    [
        ("一只狗在公园里跑。", "zh"),
        ("我用 Python 和 TensorFlow 写代码。", "zh"),
        ("犬が公園を走っている。", "char"),
        ("สุนัขกำลังวิ่งในสวน", "char"),
        ("개가 공원에서 달린다.", "char"),
        ("Собака бежит по парку.", "13a"),
        ("The character 犬 means dog in both languages.", "13a"),
    ],
)
def test_a_perfect_translator_gets_100_in_any_script_and_column(line, tokenizer):
    scores = translation_scores([line], [line], tformer.DataConfig(target="Chinese"))
    assert scores["bleu"] == pytest.approx(100) and f"tok:{tokenizer}|" in scores["bleu_signature"]


def test_the_loss_is_per_token_and_the_results_count_what_is_cut_or_left_out(trained):
    model, pairs = tformer.load(trained), [("sixty", "zestig"), ("forty-one. " * 9, "q" * 30)]
    scores = model.score([text for _, text in pairs], sources=[source for source, _ in pairs])
    values = [value for score in scores for value in score.token_log_probs]
    model = dataclasses.replace(model, decode=tformer.DecodeConfig(max_new_tokens=1))
    found = objective_for(model.config).evaluate(
        model, [*pairs, ("a", "q" * 3000)], tformer.Experiment(), final=True
    )
    assert found["loss"] == pytest.approx(-np.mean(values))
    assert found["bits_per_byte"] == pytest.approx(-np.sum(values) / np.log(2) / 36)
    assert [found[x] for x in ("dropped_from_loss", "split_sources", "cut_outputs")] == [1, 1, 3]


def test_masked_tokens_are_validated_alike_at_any_rate_of_training(letters):
    model, text = random_model(letters, decoder_layers=0), [("the quick brown fox jumps over",)]
    rates = (tformer.Experiment(train=tformer.TrainConfig(mask_rate=x)) for x in (0.1, 0.5))
    low, high = (
        objective_for(model.config).evaluate(model, text, experiment, final=True)
        for experiment in rates
    )
    assert low == high


def test_bleu_is_null_only_if_no_reference_has_four_words():
    def bleu(output, reference):
        return translation_scores([output], [reference], tformer.DataConfig())["bleu"]

    assert bleu("een twee drie", "een twee drie") is None
    assert bleu("een twee drie", "een twee drie vier") == 0
