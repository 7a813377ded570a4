import re
import shlex

import pytest

import tformer
from docs import flags
from tests.helpers import ROOT
from tformer.cli.flags import CommandLine
from tformer.cli.main import COMMANDS
from tformer.config.experiment import override

PAGES = {
    page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
API = PAGES[ROOT / "docs" / "api.md"]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.S))
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_of_the_manual_run(name, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(EXAMPLES[name].replace('"runs/numbers"', repr(str(trained))), names)
    assert names.keys() & {"score", "vectors", "found", "experiment"}


def test_the_commands_of_the_manual_have_real_flags_and_valid_values():
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", "".join(PAGES.values()), re.S)
    lines = re.findall(r"(?:\btformer|launch\.py) (.*)", "".join(blocks).replace("\\\n", ""))
    assert len(lines) > 30
    for line in lines:
        argv = shlex.split(line.replace("runs/numbers/config.json", "numbers"), comments=True)
        arguments = CommandLine(argv, COMMANDS).arguments()
        override(arguments.experiment or tformer.Experiment(), arguments.overrides)


def test_the_links_of_the_manual_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
        return [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]

    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_every_public_name_is_on_the_api_page():
    assert len(tformer.__all__) > 20
    assert [name for name in tformer.__all__ if f"`{name}`" not in API] == []


def test_the_page_of_flags_is_current():
    assert flags.PAGE.read_text("utf-8") == flags.page(), "run python docs/flags.py"
