"""Intervals against SciPy, p-values against sacreBLEU's command, exponents against a known law."""

import json
import re
import sys

import numpy as np
import pytest
from scipy import stats

import tformer
from tests.helpers import run
from tests.reports.written import around, write_rates, write_scaling

BASELINE = [2.0, 2.5, 3.3, 2.9]


@pytest.mark.parametrize("losses", [[1.9, 2.3, 3.25, 2.6], [1.9, 2.3, None, 2.6], [1.0, 1.1]])
def test_a_difference_is_paired_where_seeds_match_and_else_welchs(tmp_path, losses):
    write_rates(tmp_path, {0.1: BASELINE, 0.2: losses})
    report = tformer.report(tmp_path, baseline="learning_rate=0.1")
    row, ours = report.rows[0], [x for x in losses if x]
    paired = len(ours) == 4
    expected = (
        stats.ttest_rel(ours, BASELINE)
        if paired
        else stats.ttest_ind(ours, BASELINE, equal_var=False)
    )
    found = [row[f"difference.{x}"] for x in ("low", "high", "p")]
    assert found == pytest.approx([*expected.confidence_interval(), expected.pvalue], rel=1e-9)
    assert row["difference.paired"] == paired == ("] paired" in report.text)


def test_one_run_or_a_difference_without_spread_has_no_interval(tmp_path):
    write_rates(tmp_path, {0.1: [2.0, 3.0], 0.2: 1.0, 0.3: [2.1, 3.1]})
    alone, _, same = tformer.report(tmp_path, baseline="learning_rate=0.1").rows
    assert (alone["difference"], alone["difference.low"], alone["difference.p"]) == (
        -1.5,
        None,
        None,
    )
    assert (same["difference.low"], same["difference.high"], same["difference.p"]) == (
        None,
        None,
        None,
    )


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_the_bootstrap_gives_the_p_value_of_sacrebleus_command(tmp_path, metric):
    random = np.random.RandomState(0)
    words = np.array([f"w{n}," for n in range(30)])
    references = random.choice(words, (60, 9))
    write_rates(tmp_path, {0.1: [1.0], 0.2: [2.0], 0.3: [3.0]})
    for rate, wrong in ((0.1, 0.3), (0.2, 0.27)):
        folder, outputs = (
            tmp_path / str(rate) / "0",
            np.where(random.rand(60, 9) < wrong, "x", references),
        )
        (folder / "scored").mkdir()
        for name, lines in (("references", references), ("translations", outputs)):
            (folder / "scored" / f"valid.{name}.txt").write_text(
                "".join(" ".join(x) + "\n" for x in lines)
            )
        scores = {"loss": 1, "bleu": rate, "chrf": rate, "bleu_signature": "nrefs:1|tok:none|v"}
        (folder / "results.json").write_text(json.dumps({"valid": scores}))
    results = {"valid": scores | {"bleu": 0, "chrf": 0}}  # An older run has kept no translations.
    (tmp_path / "0.3" / "0" / "results.json").write_text(json.dumps(results))
    rows = tformer.report(tmp_path, metric=metric, baseline="0.1/0").rows
    systems = [tmp_path / rate / "0/scored/valid.translations.txt" for rate in ("0.1", "0.2")]
    argv = [sys.executable, "-m", "sacrebleu", tmp_path / "0.1/0/scored/valid.references.txt"]
    theirs = run(
        [*argv, "-i", *systems, "-m", metric, "-tok", "none", "--paired-bs", "-f", "text"]
    ).stdout
    [expected] = re.findall(r"p = ([\d.]+)", theirs)
    found = [row[f"bootstrap.{metric}.p"] for row in rows]
    assert found == [pytest.approx(float(expected), abs=5e-5), None, None] and 0.01 < found[0] < 0.5
    before, after = map(float, re.findall(r"([\d.]+) \([\d.]+ ±", theirs))
    assert rows[0][f"bootstrap.{metric}.difference"] == pytest.approx(after - before, abs=0.11)


def test_the_fit_recovers_the_exponents_of_a_known_law(tmp_path):
    report = tformer.report(write_scaling(tmp_path, around))
    assert report.scaling.parameters.exponent == pytest.approx(0.28 / 0.62, abs=1e-4)
    assert report.scaling.tokens.exponent == pytest.approx(0.34 / 0.62, abs=1e-4)
    best = (0.34 * 406.4 / (0.28 * 410.7)) ** (1 / 0.62) * (1e18 / 6) ** (0.28 / 0.62)
    assert report.scaling.budgets[2].parameters == pytest.approx(best, rel=0.02)
    assert "grows as FLOPs^0.45 (95% interval 0.45 to 0.45)" in report.text
    assert [point.flops for point in report.scaling.frontier] == pytest.approx(
        [1e17, 3e17, 1e18, 3e18]
    )


def test_with_noise_and_one_grid_of_sizes_the_interval_is_scipys(tmp_path):
    noise, sizes = np.random.RandomState(0).randn, 5e6 * 2.0 ** np.arange(7)
    budgets = 1e17 * 2.0 ** np.arange(6)
    scaling = tformer.report(
        write_scaling(tmp_path, lambda *_: sizes, budgets, lambda: 0.002 * noise())
    ).scaling
    for name, truth in (("parameters", 0.28 / 0.62), ("tokens", 0.34 / 0.62)):
        line = stats.linregress(*np.log([(x.flops, getattr(x, name)) for x in scaling.budgets]).T)
        law, reach = getattr(scaling, name), stats.t.ppf(0.975, 4) * line.stderr
        assert law[:3] == pytest.approx([line.slope, line.slope - reach, line.slope + reach])
        assert law.exponent == pytest.approx(truth, abs=0.02)


def test_a_best_size_at_the_edge_is_named_and_left_out_of_the_fit(tmp_path):
    def sizes(flops, best):
        return [x * {1e17: 5, 3e18: 0.2}.get(flops, 1) for x in around(flops, best)]

    report = tformer.report(write_scaling(tmp_path, sizes))
    assert [budget.edge for budget in report.scaling.budgets] == ["smallest", None, None, "largest"]
    assert "edge of the sweep: try sizes beyond the largest" in report.text
    assert report.scaling.parameters[:3] == (pytest.approx(0.28 / 0.62, abs=1e-4), None, None)


def test_runs_of_one_size_have_no_scaling(tmp_path):
    assert tformer.report(write_rates(tmp_path, {0.1: 1.0, 0.2: 2.0})).scaling is None


def test_a_run_that_went_wrong_does_not_bend_the_fit(tmp_path):
    extra = iter([0] * 19 + [4])
    law = tformer.report(
        write_scaling(tmp_path, around, noise=lambda: next(extra))
    ).scaling.parameters
    assert law.exponent == pytest.approx(0.28 / 0.62, abs=0.01)


def test_sizes_that_hardly_differ_are_no_profile(tmp_path):
    report = tformer.report(write_scaling(tmp_path, lambda flops, best: [1e7, 1.1e7, 1.2e7]))
    assert len(report.scaling.frontier) == 4 and not report.scaling.budgets
    assert not tformer.report(write_scaling(tmp_path / "b", lambda *_: [34100, 34300])).scaling


def test_no_loss_is_fitted_across_tokenizers(tmp_path):
    for at, folder in enumerate(sorted(write_scaling(tmp_path, around).iterdir())):
        (folder / "tokenizer.json").write_text(str(at % 2))
        (folder / "results.json").write_text(json.dumps({"valid": {"loss": at, "chrf": at}}))
    assert tformer.report(tmp_path).scaling is None
