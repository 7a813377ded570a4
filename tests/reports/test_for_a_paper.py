"""Each method at its own best, in a table that fits a column."""

import json
import re

import numpy as np
import pytest

import tformer
from tests.helpers import run
from tests.reports.written import RATE, write_run, write_unrelated
from tformer.reports.page import _thinned

LOSSES = {
    "adamw": {0.001: 2.0, 0.003: 1.9, 0.01: None},
    "muon": {0.001: 2.1, 0.003: 1.8, 0.01: 1.7},
}


@pytest.fixture
def methods(tmp_path):
    for name, losses in LOSSES.items():
        for (rate, loss), seed in ((each, seed) for each in losses.items() for seed in range(3)):
            values = {"optimizer.name": name, RATE: rate, "train.seed": seed}
            write_run(tmp_path / f"{name}{rate}-{seed}", values, loss and loss + seed * rate, None)
    return tmp_path


def markdown(folder):
    lines = (folder / "report" / "table.md").read_text("utf-8").splitlines()
    return [
        [x.strip() for x in line.split("|")[1:-1]] for line in lines if re.match(r"\| +[^- ]", line)
    ]


def test_each_method_is_shown_at_its_best_rate_with_a_word_on_an_edge(methods, cli):
    flags = "--best_over=learning_rate", "--baseline=optimizer.name=adamw"
    text = cli("report", f"--workdir={methods}", *flags).out
    assert markdown(methods) == [
        ["optimizer", "LR", "valid loss ↓", "difference"],
        ["muon", "0.01", "1.710 ± 0.006", "−0.193"],
        ["adamw", "0.003", "1.903 ± 0.002", "baseline"],
    ]
    assert re.findall(".* at the edge.*", text) == [
        "learning_rate=0.01 is at the edge of what was tried for optimizer.name=muon: go beyond it."
    ]
    assert "--score_test" in text


def test_columns_are_chosen_by_header_or_by_field(methods):
    report = tformer.report(methods, columns=[RATE, "Valid.Loss", "flops"])
    assert markdown(methods)[:2] == [
        ["LR", "valid loss ↓", "FLOPs"],
        ["0.01", "1.710 ± 0.006", "6G"],
    ]
    assert "parameters" in report.rows[0] and "parameters" not in report.text.splitlines()[0]
    with pytest.raises(tformer.ConfigError, match="'compile time', and the table has rank, "):
        tformer.report(methods, columns="lr,compile time")
    with pytest.raises(tformer.ConfigError, match=f"fields that vary: {RATE}, optimizer.name"):
        tformer.report(methods, best_over="dropout")


def test_a_sweep_refuses_a_field_that_it_does_not_vary_before_it_trains(tmp_path):
    with pytest.raises(tformer.ConfigError, match="best_over=dropout must name one of"):
        tformer.sweep("grokking", tmp_path, [{RATE: 0.1}, {RATE: 0.2}], best_over="dropout")
    assert not [*tmp_path.rglob("metrics.jsonl")]


def test_runs_that_differ_in_much_go_by_their_names(tmp_path):
    tformer.report(write_unrelated(tmp_path))
    assert [line[:2] for line in markdown(tmp_path)[:2]] == [
        ["best run", "valid loss ↓"],
        ["numbers", "2.000"],
    ]


@pytest.mark.latex
def test_the_latex_fits_one_of_two_columns(methods):
    tformer.report(methods, best_over=RATE, baseline="optimizer.name=adamw")
    document = r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}\setbox0"
    document += r"\hbox{\input{table}}\typeout{WIDTHS \the\wd0 \the\columnwidth}\end{document}"
    (methods / "report" / "paper.tex").write_text(document)
    log = run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=methods / "report").stdout
    table, column = map(float, re.search(r"WIDTHS ([\d.]+)pt ?([\d.]+)pt", log).groups())
    assert table < column


def test_an_error_is_not_rounded_to_nothing(tmp_path):
    for seed in (0, 1):
        write_run(folder := tmp_path / str(seed), {"train.seed": seed}, 1.0)
        results = {"valid": {"loss": 1.0, "dropped_long": 32 + seed}}
        (folder / "results.json").write_text(json.dumps(results))
    assert "32.5 ± 0.5" in tformer.report(tmp_path).text


def test_a_spike_of_one_step_is_drawn_and_noise_is_averaged():
    losses = 2 + 3 / np.arange(1, 5001) ** 0.5 + 0.05 * np.random.default_rng(0).normal(size=5000)
    losses[3000] = 4
    drawn = np.array(_thinned(losses, 100, is_axis=False))
    assert drawn[20:].max() == 4 and np.sort(drawn[20:-1])[-2] < 2.13


def test_short_names_never_stand_in_for_the_fields_of_a_grid(tmp_path):
    axes = {"model.dropout": [0.1, 0.2], RATE: [1, 2], "train.label_smoothing": [0.0, 0.1]}
    for at, values in enumerate(tformer.grid_sweep(axes | {"optimizer.warmup_steps": [1, 2]})):
        write_run(tmp_path / str(at), values, 1 + at, None)
    tformer.report(tmp_path)
    assert markdown(tmp_path)[0][:4] == ["dropout", "LR", "warmup_steps", "label_smoothing"]
