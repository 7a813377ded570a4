import csv
import dataclasses
import re
import sys

import numpy as np
import pandas
import pytest

import tformer
from tests.helpers import LAUNCH, ROOT, rows_of, run
from tests.reports.written import HOSTILE, RATE, write_rates, write_run, write_unrelated


@pytest.fixture
def runs(tmp_path):
    return write_rates(tmp_path, {0.1: [2.0, 2.5, 3.3], 0.2: [1.0, 1.4, None]})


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


def test_the_command_ranks_by_another_metric_and_markdown_has_its_figures(cli, runs):
    first = cli("report", f"--workdir={runs}", "--metric=bleu").out.splitlines()[1].split()
    assert first[:5] == ["1", "0.1", "26.00", "±", "3.79"]
    line = (runs / "report" / "table.md").read_text("utf-8").splitlines()[2]
    assert line.replace("|", " ").split() == first[1:5]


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


def test_a_semicolon_is_quoted_for_spreadsheets_that_split_there(tmp_path):
    for name, text in enumerate(["a;=3+3;b", "plain"]):
        write_run(tmp_path / str(name), {"data.source": text}, 1 + name)
    tformer.report(tmp_path)
    lines = (tmp_path / "report" / "table.csv").read_text().splitlines()
    assert lines[1].startswith('1,"a;=3+3;b",') and lines[2].startswith("2,plain,")


@pytest.mark.latex
def test_the_latex_table_compiles_and_shows_its_values(tmp_path):
    texts = [*HOSTILE, "[β] ~^`<a>--b", "é*"]
    for at, text in enumerate(texts):
        for seed in (0, 1, 2):
            loss = None if at == seed == 2 else 1 + at + seed * (1 + at) / 9
            write_run(tmp_path / f"[{at}_{seed}%", {"data.source": text, "train.seed": seed}, loss)
    tformer.report(tmp_path, baseline="[1_0%")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\setbox0\hbox{"
    document += r"\input{table}}\showboxdepth=99\showboxbreadth=9999\tracingoutput=1\shipout\box0"
    (tmp_path / "report" / "paper.tex").write_text(document + r"\end{document}")
    argv = "pdflatex -interaction=nonstopmode -halt-on-error -no-shell-escape paper.tex".split()
    result = run(argv, cwd=tmp_path / "report", errors="replace")
    log = (tmp_path / "report" / "paper.log").read_text(errors="replace")
    assert result.returncode == 0 and "Missing character" not in log, result.stdout
    typeset = "".join(re.findall(r"^\.+\\O\w+/\S+ (\S)$", log, re.M))
    assert "50%" in typeset and "baseline" in typeset and "(2of3)" in typeset


def test_a_run_that_blew_up_takes_no_digits_from_the_others(tmp_path):
    text = tformer.report(write_rates(tmp_path, {0.01: 1.892, 10: 250.12345, 100: 31234.5})).text
    assert [line.split()[2] for line in text.splitlines()[1:4]] == ["1.892", "250.12", "31234"]


def test_every_format_names_the_best_runs_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(200):
        write_run(
            tmp_path / "my runs" / f"try{n}",
            {RATE: 1 + n // 2, "train.seed": n % 2},
            2 + abs(n - 77),
        )
    assert cli("report", "--workdir=my runs").out.endswith("Best: --checkpoint='my runs/try77'\n")
    for name in ("table.md", "table.tex", "table.csv", "index.html"):
        text = (tmp_path / "my runs" / "report" / name).read_text("utf-8")
        assert "my runs/try77" in text and ("try198" in text or name in ("table.md", "table.tex"))
    best = tformer.report("my runs").rows[0]
    assert best["folders"] == [f"{tmp_path}/my runs/try{n}" for n in (76, 77)]
    assert best["best_run"] == best["folders"][1]


def test_unrelated_runs_have_their_names_and_the_metric_before_their_settings(tmp_path):
    header = re.split(
        " {2,}",
        tformer.report(write_unrelated(tmp_path), baseline="multi30k").text.split("\n")[0].strip(),
    )
    assert header[:4] == ["rank", "best run", "valid loss ↓", "difference"]
    assert {"optimizer.name", "data.train", "d_model"} < {*header} and not {"name", "train"} & {
        *header
    }


def test_a_sweep_in_progress_says_how_far_it_is_and_ranks_by_the_latest_losses(tmp_path):
    reports = []

    def watch(row):
        if row["split"] == "valid" and row["step"] == 2 and not row.get("final"):
            reports.append(tformer.report(tmp_path, output=tmp_path / f".{len(reports)}"))

    experiment = tformer.load_experiment(ROOT / "tests/sweeps/line.py", {"train.eval_every": 2})
    trials = tformer.grid_sweep({RATE: [0.1, 0.2, 0.3, 0.4]})
    done = tformer.sweep(dataclasses.replace(experiment, on_metrics=watch), tmp_path, trials)
    assert "0 of 4 finished; 1 unfinished, 3 not begun." in reports[0].text
    assert "2 of 4 finished; 1 unfinished, 1 not begun.\nBest so far" in reports[2].text
    row = rows_of(tmp_path / "trials" / f"{RATE}=0.3")[1]
    assert reports[2].rows[-1]["latest.train.loss"] == row["loss"] and " finished;" not in done.text


def test_with_none_finished_the_rows_are_ranked_as_they_stand(tmp_path):
    for rate, loss in {0.1: 3.0, 0.2: 1.5, 0.3: 2.0}.items():
        write_run(tmp_path / str(rate), {RATE: rate}, loss, running=True)
    lines = [line.split()[:3] for line in tformer.report(tmp_path).text.splitlines()[1:4]]
    assert lines == [["(1)", "0.2", "1.5"], ["(2)", "0.3", "2"], ["(3)", "0.1", "3"]]


def test_runs_that_tie_share_a_rank(tmp_path):
    rows = tformer.report(write_rates(tmp_path, {1: 2.0, 2: 2.0, 3: 2.0, 4: 2.5, 5: 1.0})).rows
    assert [row["rank"] for row in rows] == [1, 2, 2, 2, 5]


@pytest.mark.parametrize("of_tformer", [False, True])
def test_runs_from_different_commits_have_their_own_rows_and_the_baseline_stays(
    tmp_path, of_tformer
):
    for seed, (commit, loss) in enumerate([("a" * 40, 2.0), ("b" * 40, 1.0)]):
        stage = {"start": 0, "values": {}, "repository": None if of_tformer else {"commit": commit}}
        facts = {"stages": [stage], "git_commit": commit if of_tformer else None}
        write_run(tmp_path / "trials" / f"train.seed={seed}", {"train.seed": seed}, loss, **facts)
    found = [(row["commit"], row["difference"]) for row in tformer.report(tmp_path).rows]
    assert found == [("bbbbbbb", -1), ("aaaaaaa", None)]


@pytest.mark.parametrize("contents", [b"", b"\0" * 99, b'{"form', b"[]", None])
def test_a_run_that_has_lost_its_config_is_noted(runs, contents):
    config = runs / "0.1" / "2" / "config.json"
    config.unlink() if contents is None else config.write_bytes(contents)
    text = tformer.report(runs).text
    assert (
        "4 of 6 finished; 1 failed, 1 unreadable" in text and f"Left out: {config.parent}" in text
    )


def test_a_mean_that_lacks_runs_is_marked_and_a_failed_baseline_explained(tmp_path):
    write_rates(tmp_path, {0.1: [1.0, None, None], 0.3: [None]})
    for seed in range(3):
        write_run(
            tmp_path / f"s{seed}", {RATE: 0.2, "train.seed": seed}, 2.0, None if seed else 7.0
        )
    text = tformer.report(tmp_path, baseline="learning_rate=0.3").text
    _, first, second, third, *_ = text.splitlines()
    assert "7.000 (1 of 3)" in first and "1.000 (1 of 3)" in second and "failed" in third
    assert HOSTILE[1] in second and text.endswith("/s0")  # The one lucky seed is not the best.
    assert "The baseline, 0.3/0, has no result (failed), so there are no differences" in text


@pytest.mark.parametrize(
    "field, values", [("data.dir", ["/a", "/b"]), ("train.eval_every", [5, 7])]
)
def test_where_the_data_lay_makes_no_row_unless_that_is_what_varies(tmp_path, field, values):
    for at, value in enumerate(values):
        write_run(tmp_path / "seeds" / str(at), {field: value, "train.seed": at}, 1 + at)
        write_run(tmp_path / "study" / str(at), {field: value}, 1 + at)
    assert [row["finished"] for row in tformer.report(tmp_path / "seeds").rows] == [2]
    assert [row[field] for row in tformer.report(tmp_path / "study").rows] == values


def test_the_baseline_may_be_any_path_to_a_run(runs, monkeypatch):
    monkeypatch.chdir(runs / "0.2")
    for path in (f"{runs}/0.1/2/", "../0.1/1", runs / "0.1" / "0"):
        assert tformer.report(runs, baseline=path).rows[0]["difference"] == pytest.approx(-1.4)


@pytest.mark.slow
def test_a_sweep_takes_a_baseline_and_refuses_a_mistyped_one_before_it_trains(tmp_path):
    argv = [*LAUNCH, "sweep", f"--experiment={ROOT}/tests/sweeps/line.py", f"--vary={RATE}=0.1,0.3"]
    refused = run([*argv, "--baseline=learning_rate=0.2"], cwd=tmp_path)
    assert "fits 0 rows" in refused.stderr and not [*tmp_path.iterdir()]
    grid = tformer.grid_sweep({RATE: [0.1], "options.note": ["a", "b"]})
    with pytest.raises(tformer.ConfigError, match="fits 2 rows"):
        tformer.sweep(ROOT / "tests/sweeps/line.py", tmp_path, grid, baseline="learning_rate=0.1")
    assert (
        "baseline"
        in run([*argv, "--baseline=learning_rate=0.1"], cwd=tmp_path).stdout.splitlines()[2]
    )


def test_all_curves_are_one_long_table(runs):
    table = pandas.DataFrame(tformer.report(runs).curves)
    assert len(table) == 6 * 4 * 3 and {*table.metric} == {"loss", "tokens_per_second"}
    [found] = table.query("run == '0.1/1' and split == 'valid' and step == 10").to_dict("records")
    costs = {"step": 10, "tokens": 1000, "flops": 3e9, "seconds": 2}
    names = {"row": 1, "run": "0.1/1", "seed": 1, "split": "valid", "metric": "loss"}
    assert found == names | costs | {"value": 2.75}


def test_the_field_that_decides_the_ranking_is_named_first(tmp_path):
    for at, values in enumerate(
        tformer.grid_sweep({"model.dropout": [0.0, 0.1, 0.2], RATE: [1, 2, 3, 4]})
    ):
        write_run(tmp_path / str(at), values, values[RATE] + values["model.dropout"])
    # Within each rate the ranks vary by 1, and over all twelve by 13.
    # Among the better six, what the rates leave varies by 0.8 of 3.5, and dropout explains it all.
    assert (
        f"alone: {RATE} {1 - 1 / 13:.0%}, model.dropout {0.8 / 3.5 / 2:.0%}."
        in tformer.report(tmp_path).text
    )


def test_a_field_that_makes_runs_fail_has_mattered(tmp_path):
    for at, x in enumerate(
        tformer.grid_sweep({"model.dropout": [0.0, 0.1, 0.2], RATE: [1, 2, 30, 40]})
    ):
        write_run(tmp_path / str(at), x, 2 + x["model.dropout"] / 99 if x[RATE] < 9 else None)
    text = tformer.report(tmp_path).text
    assert f"explains alone: {RATE} " in text and "Best, of 2 rows that tie" in text


def test_a_baseline_may_hold_a_comma_and_odd_results_are_shown_or_explained(tmp_path):
    for at, (text, loss) in enumerate([("a,b", 1.5e-10), ("a", 3.5e-9), ("c", float("nan"))]):
        write_run(tmp_path / str(at), {"data.train": text}, loss)
    for baseline in ("data.train=a,b", 'train="a,b",seed=0'):
        report = tformer.report(tmp_path, baseline=baseline)
        assert report.rows[1]["difference"] == pytest.approx(3.35e-9) and "1.50e−10" in report.text
    assert "1 finished without a finite valid.loss, as 2" in report.text


def test_the_best_line_asks_for_the_file_of_a_users_own_code(tmp_path):
    stage = {"start": 0, "values": {}, "code": {"definitions": {"layer mine": ["x = 1"]}}}
    write_run(tmp_path / "run", {}, 1.0, own_code=["layer mine"], stages=[stage])
    assert "Best, with its --experiment: --checkpoint=" in tformer.report(tmp_path).text


@pytest.mark.parametrize("packages, is_shown", [("aa", False), ("ab", True)])
def test_other_files_of_tformer_show_even_beside_another_layer(tmp_path, packages, is_shown):
    for norm, package in zip(("layer", "rms"), packages, strict=True):
        stage = {"start": 0, "values": {}, "code": {"package": package}}
        write_run(tmp_path / norm, {"model.norm": norm}, 1.0, stages=[stage])
    report = tformer.report(tmp_path)
    assert ("code" in report.rows[0]) == is_shown and "--experiment" not in report.text


@pytest.mark.parametrize("seeds, is_told", [(1, False), (2, True), (3, False)])
def test_two_seeds_are_said_to_give_a_wide_interval(tmp_path, seeds, is_told):
    write_rates(tmp_path, {0.1: [1.0, 1.1, 1.3][:seeds], 0.2: [2.0, 2.3, 2.1][:seeds]})
    assert (
        "With two seeds" in tformer.report(tmp_path, baseline="learning_rate=0.1").text
    ) == is_told


def test_a_report_replaces_its_files_whatever_they_say(runs, monkeypatch):
    monkeypatch.setattr("tformer.reports.notes.remarks", lambda *_: ["In other words."])
    monkeypatch.setattr("tformer.reports.reporting.to_html", lambda *_: "<p>Another page</p>\n")
    for _ in range(2):
        tformer.report(runs)


def test_a_report_replaces_the_files_of_a_release_that_stamped_none(runs):
    earlier = {
        "table.csv": "rank,valid.loss,runs,causes\n1,2.0,a,\n",
        "table.md": "| rank |\n\n- Metrics are the mean ± standard error\n",
        "table.tex": "% Needs the package booktabs.\n% Metrics are the mean ± standard error\n",
        "index.html": '<select aria-label="Colour of the curves">',
    }
    (runs / "report").mkdir()
    for name, text in earlier.items():
        (runs / "report" / name).write_text(text, "utf-8")
    tformer.report(runs)
    assert all("0.2/0" in (runs / "report" / name).read_text("utf-8") for name in earlier)


@pytest.mark.parametrize(
    "value, name, first", [(1, 1, "data.train"), (90, 1, "best"), (90, 90, "valid")]
)
def test_the_metric_follows_only_what_is_narrow(tmp_path, value, name, first):
    for letter, loss in zip("ab", (1.0, 2.0), strict=True):
        write_run(tmp_path / (letter * name), {"data.train": letter * value}, loss)
    header = next(x for x in tformer.report(tmp_path).text.splitlines() if "rank" in x)
    assert header.split()[:2] == ["rank", first]
