import doctest
import inspect
import json
import os
import re
import shlex
import shutil

import jax
import pytest

import tformer
from docs import flags, reference
from tests.helpers import BRIEF_NUMBERS, LAUNCH, ROOT, run
from tformer.cli.flags import CommandLine
from tformer.cli.main import COMMANDS
from tformer.config.experiment import override, spec_named, specs

PAGES = {
    page: page.read_text("utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(text, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", text, re.S)


EXAMPLES = {
    f"{page.stem}-{number}": code
    for page, text in PAGES.items()
    for number, code in enumerate(blocks(text, "python"))
    if page != TUTORIAL
}
DOCSTRINGS = {name: inspect.getdoc(value) for name, value in reference.documented().items()}


@pytest.fixture
def beside_a_run(trained, tmp_path, monkeypatch):
    """Works in a folder that has `runs/numbers`, as a reader of the manual does."""
    shutil.copytree(trained, tmp_path / "runs" / "numbers")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_of_the_manual_run(name, beside_a_run):
    exec(EXAMPLES[name], names := {"__name__": "__main__"})
    assert names.keys() & {"score", "vectors", "found", "logits", "experiment"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=getattr(pytest.mark, "hub" if downloads else "slow"))
        for name, text in DOCSTRINGS.items()
        for downloads in [re.search(r'load\("(?!runs/)', text)]
        if ">>>" in text
    ],
)
def test_the_examples_of_the_docstrings_run(name, beside_a_run):
    imports = {"jax": jax, "jnp": jax.numpy, "tformer": tformer}
    examples = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], imports, name, None, 0)
    report = []
    assert not doctest.DocTestRunner().run(examples, out=report.append).failed, "".join(report)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """The folder in which `python launch.py` has run, and its result.

    It is compiled as it is for a user, with none of the tests' JAX and XLA flags.
    """
    folder = tmp_path_factory.mktemp("numbers")
    own = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "XLA_FLAGS"))}
    result = run(LAUNCH, cwd=folder, env=own)
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.mark.slow
def test_the_default_experiment_learns_numbers_on_the_tuned_path(numbers):
    folder, result = numbers
    assert json.loads(result.stdout)["test"]["exact_match"] >= 0.95
    assert "on the tuned path" in result.stderr
    translate = [*LAUNCH, "translate", "--checkpoint=runs/numbers"]
    result = run(translate, cwd=folder, input="seventy-three\nzero\ntwelve\none thousand\n")
    assert result.stdout == "drieënzeventig\nnul\ntwaalf\nduizend\n"


@pytest.mark.slow
@pytest.mark.optimized
def test_the_tutorial_runs_in_a_jupyter_kernel_and_shows_its_pages(numbers, tmp_path):
    """Its first model is the default experiment's, which it finds trained and opens."""
    import jupytext
    import nbclient

    shutil.copytree(numbers[0] / "runs" / "numbers", tmp_path / "runs" / "tutorial")
    notebook = jupytext.read(TUTORIAL)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [x.source for x in cells] == [x.strip() for x in blocks(PAGES[TUTORIAL], "python")]
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3")
    shown = [x.get("data", {}).get("text/html", "") for cell in cells for x in cell.outputs]
    assert re.findall(r'<iframe title="(\w+)"', "".join(shown)) == ["Attention", "Report"]
    best, other = (row["valid.loss"] for row in tformer.report(tmp_path / "sweeps").rows)
    assert other > 2 * best


def commands(text):
    joined = "".join(blocks(text, "sh|console")).replace("\\\n", "")
    return re.findall(r"(?:\btformer|launch\.py) (.*)", joined)


def save_the_manuals_layers(folder):
    """Writes each example that has a layer to the file of that layer's name."""
    for code in EXAMPLES.values():
        for name in re.findall(r'Layer\("(\w+)"', code):
            (folder / f"{name}.py").write_text(code, "utf-8")


def test_the_commands_of_the_manual_have_real_flags_and_valid_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_the_manuals_layers(tmp_path)
    lines = commands("".join(PAGES.values()))
    assert len(lines) > 50
    for line in lines:
        argv = shlex.split(line.replace("runs/numbers/config.json", "numbers"), comments=True)
        arguments = CommandLine(argv, COMMANDS).arguments()
        override(arguments.experiment or tformer.Experiment(), arguments.overrides)


def test_the_flags_in_the_manuals_prose_exist_and_take_their_values():
    known = specs(tformer.Experiment())
    prose = re.sub(r"```.*?```", "", "".join(PAGES.values()), flags=re.S)
    found = re.findall(r"--(?!options)([a-z]+\.[a-z_0-9]+)(?:=([\w.,-]*)(?=[` ]))?", prose)
    assert len(found) > 200
    for name, value in found:
        is_placeholder = value in ("", "N", "W")
        if name != "section.field" and (spec := spec_named(name, known)) and not is_placeholder:
            spec.clean(spec.parse(value))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/run_folder.md", "docs/attention.md"])
def test_the_short_commands_run(page, cli, beside_a_run):
    """Those are the ones that need no other model than `runs/numbers`."""
    short = [line for line in commands(PAGES[ROOT / page]) if "--checkpoint=runs/numbers" in line]
    assert short
    for line in short:
        result = cli(*shlex.split(line, comments=True), stdin=b"seventy-three\n")
        assert result.status == 0, result.err


@pytest.mark.slow
def test_the_readmes_architecture_is_swept_against_the_baseline(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_the_manuals_layers(tmp_path)
    [line] = [x for x in commands(PAGES[ROOT / "README.md"]) if x.startswith("sweep")]
    result = cli(*shlex.split(line), *BRIEF_NUMBERS, "--decode.beam_size=1")
    assert result.status == 0, result.err
    rows = {row["model.stack"]: row for row in tformer.report("sweeps/twice").rows}
    assert rows["twice"]["parameters"] == rows["sequential"]["parameters"]
    assert rows["twice"]["flops"] > 1.3 * rows["sequential"]["flops"]


def test_the_links_of_the_manual_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
        return [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]

    broken = [
        f"{page.name}: {path}#{anchor}"
        for page, text in PAGES.items()
        for path, anchor in re.findall(
            r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", text)
        )
        for target in [(page.parent / path).resolve() if path else page]
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_reference_has_every_public_name_and_an_example_of_each_function():
    assert {name for name in DOCSTRINGS if "." not in name} == {*tformer.__all__}
    functions = [name for name in tformer.__all__ if inspect.isfunction(getattr(tformer, name))]
    assert [name for name in functions if ">>>" not in DOCSTRINGS[name]] == []


@pytest.mark.parametrize("script", [flags, reference])
def test_the_generated_pages_are_current(script):
    assert script.PAGE.read_text("utf-8") == script.page(), f"run python {script.__file__}"
