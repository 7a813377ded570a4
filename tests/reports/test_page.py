"""The report's page, in Chromium."""

import json
from xml.etree import ElementTree

import pytest

import tformer
from tests.reports import written
from tests.reports.written import HOSTILE, RATE, write_rates, write_run

pytestmark = pytest.mark.browser
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def report_on(open_page):
    def open_report(folder, baseline=None, **options):
        tformer.report(folder, baseline=baseline)
        return open_page(folder / "report" / "index.html", **options)

    return open_report


def figure(page, name):
    return page.locator(f'figure[aria-label="{name}"]').first


def drawn(page, name):
    """The chart's traces, and the range of its y axis."""
    return figure(page, name).locator(".chart").evaluate("x => [x.data, x.layout.yaxis.range]")


def legend(page, name):
    return figure(page, name).locator(".legendtext").all_text_contents()


def saved_texts(page, name):
    with page.expect_download() as download:
        figure(page, name).get_by_text("Save as SVG").click()
    texts = ElementTree.parse(download.value.path()).iter("{http://www.w3.org/2000/svg}text")
    return ["".join(each.itertext()).replace("\u2060", "") for each in texts]


def tooltip(page, name, selector):
    (chart := figure(page, name)).scroll_into_view_if_needed()
    box = chart.locator(selector).last.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return chart.locator(".hovertext").first.text_content()


def column(page, header):
    place = page.locator("th").all_text_contents().index(header) + 1
    return page.locator(f"tbody tr:visible td:nth-child({place})").all_text_contents()


def test_axes_fit_the_healthy_runs_and_mark_the_one_that_left(report_on, tmp_path):
    page = report_on(write_rates(tmp_path, {0.003: 2.1, 0.01: 1.892, 0.03: 1.95, 100: 5000.0}))
    for name in ("train.loss", "valid.loss", RATE):
        traces, (low, high) = drawn(page, name)
        assert 1.8 < low < 1.892 and 2.1 < high < 3
        [marks] = [x for x in traces if "triangle-up" in x.get("marker", {}).get("symbol", ())]
        assert marks["marker"]["symbol"].count("triangle-up") == 1
        assert marks["yaxis"] == "y2" if name != RATE else 2.1 < max(marks["y"]) < high
    assert legend(page, "train.loss")[-1] == "learning_rate=100.0 ▲"
    assert "5000" in figure(page, RATE).locator(".annotation-text").all_text_contents()
    assert column(page, "valid loss ↓")[0] == "1.892"


def test_twelve_rows_are_told_apart_and_a_saved_chart_has_the_chosen_ones(report_on, tmp_path):
    page = report_on(write_rates(tmp_path, {n: 1 + n / 20 for n in range(1, 13)}))
    styles = {(x["line"]["color"], x["line"]["dash"]) for x in drawn(page, "train.loss")[0]}
    assert len(styles) == len(legend(page, "train.loss")) == 12
    assert {*legend(page, "train.loss")} < {*saved_texts(page, "train.loss")}
    page.locator("tbody tr").nth(8).press("Enter")
    page.locator("tbody tr").nth(11).click()
    chosen = ["other rows", "learning_rate=9.0", "learning_rate=12.0"]
    assert legend(page, "train.loss") == chosen
    assert [x for x in saved_texts(page, "train.loss") if "row" in x or "rate" in x] == chosen
    figure(page, "train.loss").locator(".chart").evaluate(
        "x => Plotly.Fx.hover(x, {xval: 10, yval: 1.85})"
    )
    assert figure(page, "train.loss").locator(".hovertext").text_content() == "12/01.850 at 10"
    page.get_by_text("Clear the choice").click()
    assert len(legend(page, "train.loss")) == 12


@pytest.mark.parametrize("options", [{}, PHONE], ids=["desk", "phone"])
def test_unrelated_runs_have_the_answer_in_view_and_few_charts(report_on, tmp_path, options):
    page = report_on(written.write_unrelated(tmp_path), "multi30k", **options)
    width = page.viewport_size["width"]
    for text in ("valid loss ↓", "baseline"):
        box = page.locator("table").get_by_text(text, exact=True).bounding_box()
        assert box["x"] + box["width"] <= width
    assert (
        page.locator("figure").count() <= 9 and page.evaluate("document.body.scrollWidth") <= width
    )
    assert f"--checkpoint={tmp_path}/numbers" in page.inner_text("#headlines")


def test_failures_leave_the_table_beside_its_curves(report_on, tmp_path):
    page = report_on(write_rates(tmp_path, {n: None if n > 3 else n for n in range(1, 15)}))
    table, curves = (page.locator(x).bounding_box() for x in (".scrolls", "#curves"))
    assert (
        curves["y"] - table["y"] - table["height"] < 40
        and page.locator("#failures li").count() == 11
    )
    assert "3 of 14 finished; 11 failed." in page.inner_text("#headlines")
    assert drawn(page, "train.loss")[0][-1]["marker"]["symbol"] == ["x"] * 11


def test_the_table_sorts_and_filters_and_the_charts_follow(report_on, tmp_path):
    page = report_on(write_rates(tmp_path, {2: 1.0, 10: 3.0, 9: 2.0, 30: None}))
    page.get_by_role("button", name="valid loss").dblclick()
    assert column(page, "learning_rate") == ["10.0", "9.0", "2.0", "30.0"]
    page.get_by_role("button", name="learning_rate").click()
    assert column(page, "learning_rate") == ["2.0", "9.0", "10.0", "30.0"]
    cases = {"FAILED": ["30.0"], f"{RATE} = 1e1": ["10.0"], "none": [], "loss<2.5 rate>3": ["9.0"]}
    cases = {"valid loss <= 2, flops=6G": ["2.0", "9.0"], "tokens>2k": [], **cases}
    for text, rates in cases.items():
        page.fill("#filter", text)
        assert column(page, "learning_rate") == rates
        page.wait_for_timeout(300)
    assert legend(page, "train.loss") == ["learning_rate=9.0"]


def test_any_metric_is_drawn_against_any_axis_and_diagnostics_by_layer(report_on, tmp_path):
    def logged(step):
        return {"mine": step**2} | {f"gradient_norm/decoder/{n}": 10**n / step for n in range(3)}

    write_run(tmp_path / "run", {}, 1.0, logged=logged)
    page = report_on(tmp_path)
    figure(page, "train.loss").get_by_label("Metric").select_option("train.mine")
    for axis, per_step in {"step": 1, "tokens": 100, "flops": 3e8, "seconds": 0.2}.items():
        for name in ("train.mine", "valid.loss"):
            figure(page, name).get_by_label("against").select_option(axis)
            assert drawn(page, name)[0][0]["x"][:4] == pytest.approx(
                [per_step * x for x in (5, 10, 15, 20)]
            )
    assert drawn(page, "train.mine")[0][0]["y"][:4] == [25, 100, 225, 400]
    assert [line[1] for line in drawn(page, "gradient_norm")[0][0]["z"]] == pytest.approx(
        [-1, 0, 1]
    )
    assert "decoder/2" in saved_texts(page, "gradient_norm")


def test_two_fields_are_a_heat_map_and_three_parallel_coordinates(report_on, tmp_path):
    axes = {RATE: [1, 2, 3], "model.d_ff": [8, 16], "model.norm": ["layer", "rms"]}
    for at, x in enumerate(tformer.grid_sweep(axes)):
        write_run(
            tmp_path / str(at),
            x,
            10 + x[RATE] + x["model.d_ff"] / 10 + (x["model.norm"] == "rms") / 8,
        )
    page = report_on(tmp_path)
    assert drawn(page, f"{RATE} by model.d_ff")[0][0]["z"] == [
        [11.8, 12.8, 13.8],
        [12.6, 13.6, 14.6],
    ]
    assert drawn(page, "parallel coordinates")[0][-1]["y"][:10] == pytest.approx(
        [0, 0, 0, 0, None, 0, 0, 1, 0.125 / 2.925, None]
    )


def test_groups_have_their_own_scales_and_failed_rows_a_cross(report_on, tmp_path):
    for at, (text, loss) in enumerate(
        [("a", 3.0), ("a", 3.2), ("a", None), ("b", 0.8), ("b", 0.9), ("b", 1.0)]
    ):
        write_run(tmp_path / str(at), {RATE: at + 1}, loss, fingerprints={"valid": text})
    page = report_on(tmp_path)
    assert not any("▲" in name for name in legend(page, "valid.loss"))
    symbols = [x for trace in drawn(page, RATE)[0] for x in trace["marker"]["symbol"]]
    assert sorted(symbols) == ["circle", "circle", "x"]


def test_a_high_score_is_no_blow_up(open_page, tmp_path):
    for at, score in enumerate([0.2, 0.22, 0.25, 0.9]):
        write_run(folder := tmp_path / str(at), {RATE: at + 1}, 1.0)
        row = {"split": "valid", "step": 1, "loss": 1, "f1_score": score}
        (folder / "metrics.jsonl").write_text(json.dumps(row) + "\n")
        (folder / "results.json").write_text(json.dumps({"valid": row}))
    tformer.report(tmp_path, metric="max:f1_score")
    assert drawn(open_page(tmp_path / "report" / "index.html"), "valid.f1_score")[1][1] > 0.9


def test_scaling_has_its_frontier_its_profiles_and_its_law(report_on, tmp_path):
    page = report_on(written.write_scaling(tmp_path, written.around))
    assert drawn(page, "loss against FLOPs")[0][0]["x"] == pytest.approx([1e17, 3e17, 1e18, 3e18])
    assert legend(page, "IsoFLOP profiles")[-2:] == ["3E FLOPs", "best size"]
    assert "exponent 0.45 (0.45 to 0.45)" in saved_texts(page, "best size against FLOPs")


def test_users_text_stays_text_in_cells_labels_tooltips_and_saved_charts(report_on, tmp_path):
    texts = ["<b>x</b>&amp;%{y}", "<a href=//x>$a$", "</script><!--<img>"]
    for at, x in enumerate(
        tformer.grid_sweep({"data.source": texts, "data.target": ["<i>", "<br>"], RATE: [1, 2]})
    ):
        loss = None if at == 11 else 9 + texts.index(x["data.source"]) + at / 99
        write_run(
            tmp_path / f"<b>{at}", x, loss, logged=lambda step: {"<i>m": 1, "update_norm/<b>": 1}
        )
    page = report_on(tmp_path)
    assert {*column(page, "data.source")} == {*texts} and HOSTILE[1] in page.inner_text("#failures")
    assert {*texts} < {*saved_texts(page, "data.source")}
    assert "<b>" in saved_texts(page, "update_norm")
    figure(page, "train.loss").get_by_label("Metric").select_option("train.<i>m")
    assert "train <i>m" in saved_texts(page, "train.<i>m")
    assert "<b>" in tooltip(page, "data.source", ".point")
    figure(page, "valid.loss").locator(".chart").evaluate(
        "x => Plotly.Fx.hover(x, {xval: 20, yval: 9})"
    )
    assert figure(page, "valid.loss").locator(".hovertext").text_content().startswith("<b>")
    marked_up = "img, b, i, .chart a, .chart tspan[style*=bold], .chart tspan[style*=italic]"
    assert not page.locator(marked_up).count()


def test_a_long_table_grows_as_it_scrolls_and_chosen_rows_never_share_a_style(report_on, tmp_path):
    page = report_on(write_rates(tmp_path, {n: n for n in range(1, 131)}))
    for at in (0, 30):
        page.locator("tbody tr").nth(at).click()
    assert len({x["line"]["color"] for x in drawn(page, "train.loss")[0][1:3]}) == 2
    page.locator("tbody tr").nth(99).scroll_into_view_if_needed()
    assert page.locator("tbody tr").nth(129).locator("td").nth(1).text_content() == "130"


@pytest.mark.parametrize("loss, baseline", [(3.1, None), (31.0, "learning_rate=2")])
def test_neither_a_merely_worse_run_nor_the_baseline_is_left_off(
    report_on, tmp_path, loss, baseline
):
    page = report_on(write_rates(tmp_path, {1: 1.1, 2: loss}), baseline)
    assert max(drawn(page, RATE)[0][0]["y"]) == loss
    assert "triangle" not in json.dumps([drawn(page, name) for name in ("valid.loss", RATE)])


def test_a_legend_names_what_differs_and_the_rows_shown_have_styles_of_their_own(
    report_on, tmp_path
):
    axes = {"model.dropout": [0.1, 0.2], RATE: [1, 2, 3, 4, 5], "optimizer.warmup_steps": [10, 20]}
    for at, x in enumerate(tformer.grid_sweep(axes | {"train.label_smoothing": [0.0, 0.1, 0.2]})):
        write_run(tmp_path / f"a-long-name-that-says-nothing-{at}", x, 2 + (at % 2 + at / 99) / 9)
    page = report_on(tmp_path)
    page.locator("tbody tr").first.click()  # It is filtered out.
    page.fill("#filter", "dropout!=0.1 warmup_steps==10 smoothing = 0")
    page.wait_for_timeout(400)
    assert sorted(legend(page, "valid.loss")) == [f"learning_rate={n}.0" for n in range(1, 6)]
    assert len({x["line"]["color"] for x in drawn(page, "valid.loss")[0]} - {"#888"}) == 5
    page.fill("#filter", "dropped=1")
    assert page.inner_text("#count") == "0 of 60 rows. No column is named dropped"


def test_a_chart_is_saved_for_paper_in_dark_mode_and_small_losses_have_no_prefix(
    report_on, tmp_path
):
    write_rates(tmp_path, {1: 1e-4, 2: 2e-4})
    page = report_on(tmp_path, color_scheme="dark")
    with page.expect_download() as download:
        figure(page, RATE).get_by_text("Save as SVG").click()
    picture = download.value.path().read_text()
    assert "rgb(255, 255, 255)" in picture and "rgb(18, 18, 18)" not in picture
    assert "μ" not in picture and "µ" not in picture


def test_the_charts_follow_a_filter_to_a_run_that_failed_before_validating(report_on, tmp_path):
    for at, x in enumerate(
        tformer.grid_sweep({RATE: [1, 2, 3], "model.d_ff": [8, 16], "model.norm": ["rms", "layer"]})
    ):
        write_run(tmp_path / str(at), x, None if at in (0, 1) else 2 + at / 9)
    for log in (tmp_path / name / "metrics.jsonl" for name in "01"):
        log.write_text(log.read_text().splitlines()[0] + "\n")
    page = report_on(tmp_path)
    figure(page, "valid.loss").scroll_into_view_if_needed()
    marks = figure(page, "valid.loss").locator(".xy2 .point").all()
    first, second = (each.bounding_box() for each in marks)
    plot = figure(page, "valid.loss").locator(".nsewdrag").first.bounding_box()
    assert (
        second["y"] + second["height"] <= first["y"] + 1
        and first["y"] + first["height"] <= plot["y"] + 1
    )
    page.fill("#filter", "failed")
    page.wait_for_timeout(400)
    assert legend(page, "valid.loss") == [] and drawn(page, RATE)[0] == []


def test_groups_come_first_and_apart_and_printing_keeps_every_row(report_on, tmp_path):
    for n in range(110):
        write_run(tmp_path / str(n), {RATE: n + 1}, 2.0, fingerprints={"valid": str(n < 3)})
    write_run(tmp_path / "late", {RATE: 0.5}, 2.0, running=True)
    page = report_on(tmp_path)
    assert page.locator(
        "th[scope]"
    ).first.inner_text() == "group" and "written, at 20" in page.inner_text("#headlines")
    assert page.locator("tr.divides td:nth-child(2)").all_text_contents() == ["2"]
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    table, last = (page.locator(x).bounding_box() for x in (".scrolls", "tbody tr:nth-child(111)"))
    assert last["y"] < table["y"] + table["height"]


def test_after_back_the_rows_are_those_of_the_filter(away_and_back, tmp_path):
    runs = write_rates(tmp_path / "runs", {1: 1.0, 2: 2.0})
    page, leave_and_return = away_and_back(lambda path: tformer.report(runs, output=path.parent))
    page.fill("#filter", "rate=2")
    leave_and_return()
    assert page.input_value("#filter") == "rate=2" and column(page, "learning_rate") == ["2.0"]
    assert len(legend(page, "valid.loss")) == 1
