import csv
import json
import sys

import numpy as np
import pytest

import tformer
from tests.helpers import run
from tformer.config.record import to_record

RATE = "optimizer.learning_rate"
HOSTILE = ['=1+1"', "</script><img src=x onerror=alert(1)>", r"50% \input{x} $a_b$ & #|", "a\nb"]


def write_run(folder, overrides, valid=None, test=0.0):
    """Twenty steps and 2,000 tokens in four seconds. Without `valid`, it failed."""
    folder.mkdir(parents=True)
    record = to_record(tformer.load_experiment(tformer.Experiment(), overrides))
    record["costs"] = {"parameters": 1234567, "flops_per_token": 3e6}
    (folder / "config.json").write_text(json.dumps(record))
    rows = [
        {"split": split, "step": n, "loss": 5 / n, "tokens": 100 * n, "tokens_per_second": 500}
        for n in (10, 20)
        for split in ("train", "valid")
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if valid is None:
        (folder / "stopped.json").write_text(json.dumps({"state": "failed", "cause": HOSTILE[1]}))
    else:
        results = {"valid": {"loss": valid, "bleu": 10 * valid}, "test": {"loss": test}}
        (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture
def runs(tmp_path):
    for rate, losses in {0.1: [2.0, 2.5, 3.3], 0.2: [1.0, 1.4, None]}.items():
        for seed, loss in enumerate(losses):
            overrides = {RATE: rate, "train.seed": seed}
            write_run(tmp_path / f"{rate}" / f"{seed}", overrides, loss, test=rate)
    return tmp_path


@pytest.fixture
def hostile(tmp_path):
    for number, text in enumerate(HOSTILE):
        write_run(tmp_path / f"<b>{number}", {"data.source": text}, number or None)
    tformer.report(tmp_path)
    return tmp_path / "report"


def stderr(values):
    return np.std(values, ddof=1) / np.sqrt(len(values))


def test_seeds_form_one_row_with_its_mean_error_counts_and_costs(runs):
    best, other = tformer.report(runs, baseline="learning_rate=1e-1").rows
    errors = stderr([1.0, 1.4]), stderr([2.0, 2.5, 3.3])
    expected = {RATE: 0.2, "valid.loss": 1.2, "valid.loss.stderr": errors[0], "finished": 2}
    expected |= {"failed": 1, "difference": -1.4, "difference.stderr": np.hypot(*errors)}
    expected |= {"parameters": 1234567, "tokens": 2000, "flops": 6e9, "seconds": 4}
    assert {name: best[name] for name in expected} == pytest.approx(expected)
    assert (other["rank"], other["difference"], other["finished"]) == (2, None, 3)
    with (runs / "report" / "table.csv").open() as file:
        assert [float(row["valid.loss"]) for row in csv.DictReader(file)] == pytest.approx(
            [1.2, 2.6]
        )


def test_the_command_ranks_by_another_metric_and_prints_what_markdown_holds(cli, runs):
    first = cli("report", f"--workdir={runs}", "--metric=bleu").out.splitlines()[1].split()
    assert first[:5] == ["1", "0.1", "26.00", "±", "3.79"]
    line = (runs / "report" / "table.md").read_text("utf-8").splitlines()[2]
    assert line.replace("|", " ").split() == first


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"metric": "test.loss"}, "never by test.loss"),
        ({"metric": "chrf"}, "--metric takes loss, bleu"),
        ({"metric": "f1"}, "min:f1 or max:f1"),
        ({"baseline": "learning_rate=7"}, "fits 0 rows"),
    ],
)
def test_what_cannot_be_ranked_is_refused(runs, keywords, message):
    with pytest.raises(tformer.ConfigError, match=message):
        tformer.report(runs, **keywords)


def test_baselines_are_found_by_name_and_a_repeated_seed_is_pointed_out(tmp_path):
    for name, rate, loss in [("train.seed=0", 0.1, 2), ("other", 0.2, 1), ("again", 0.2, 1)]:
        write_run(tmp_path / "sweep" / "trials" / name, {RATE: rate}, loss)
    report = tformer.report(tmp_path / "sweep")
    assert report.rows[0]["difference"] == -1 and "Row 1 has runs of one seed" in report.text
    assert tformer.report(tmp_path, baseline="sweep/trials/other").rows[1]["difference"] == 1


def test_a_damaged_run_is_named_and_left_out(runs):
    (runs / "0.1" / "2" / "results.json").write_text("{")
    report = tformer.report(runs)
    assert report.rows[1]["finished"] == 2 and "2/results.json is damaged" in report.text


def test_a_config_that_leaves_fields_at_their_defaults_is_an_unfinished_run(runs):
    (runs / "brief").mkdir()
    (runs / "brief" / "config.json").write_text('{"format_version": 1}')
    assert [row["unfinished"] for row in tformer.report(runs).rows] == [0, 0, 1]


def test_a_real_run_is_reported_alone(trained, tmp_path):
    [row] = tformer.report(trained, output=tmp_path).rows
    assert row["valid.loss"] == tformer.load(trained).results["valid"]["loss"]
    assert row["flops"] > 6 * row["tokens"] * row["parameters"] / 2


def test_a_report_does_not_wait_for_jax(runs):
    script = "import sys, tformer; tformer.report(sys.argv[1]); print('jax' in sys.modules)"
    assert run([sys.executable, "-c", script, runs]).stdout == "False\n"


def test_values_stay_text_in_the_csv_the_latex_and_the_markdown(hostile):
    with (hostile / "table.csv").open(newline="") as file:
        values = [row["data.source"] for row in csv.DictReader(file)]
    assert values == [*HOSTILE[1:3], r"a\nb", "'" + HOSTILE[0]]
    latex, markdown = ((hostile / name).read_text("utf-8") for name in ("table.tex", "table.md"))
    assert r"50\% \textbackslash{}input\{x\} \$a\_b\$ \& \#\textbar{}" in latex
    assert r"50% \\input{x} \$a_b\$ \& \#\|" in markdown and r"\</script\>\<img" in markdown


@pytest.mark.browser
def test_the_page_shows_values_as_text(hostile, open_page):
    page = open_page(hostile / "index.html")
    cells = page.locator("tbody td:nth-child(3)").all_text_contents()
    assert cells == [*HOSTILE[1:3], r"a\nb", HOSTILE[0]]
    assert HOSTILE[1] in page.locator("ul").inner_text() and not page.locator("img, b").count()


@pytest.mark.browser
def test_the_page_picks_out_a_rows_curves_and_saves_a_chart(runs, open_page):
    tformer.report(runs)
    page = open_page(runs / "report" / "index.html")
    names = page.locator("figure").evaluate_all("all => all.map(each => each.ariaLabel)")
    assert names == ["train.loss", "valid.loss", RATE]
    page.locator("tbody tr").nth(1).press("Enter")
    lines = [page.locator(f'[id="train.loss-row{rank}"]') for rank in (0, 1)]
    assert [x.evaluate("x => getComputedStyle(x).opacity") for x in lines] == ["0.12", "1"]
    with page.expect_download() as download:
        page.get_by_text("Save as SVG").last.click()
    assert RATE in download.value.path().read_text("utf-8")
