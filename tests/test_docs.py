import re

import pytest

import tformer
from docs import flags
from tests.helpers import ROOT

API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_of_the_manual_run(name, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(EXAMPLES[name].replace('"runs/numbers"', repr(str(trained))), names)
    assert names.keys() & {"score", "vectors", "found", "experiment"}


def test_every_public_name_is_on_the_api_page():
    assert len(tformer.__all__) > 20
    assert [name for name in tformer.__all__ if f"`{name}`" not in API] == []


def test_the_page_of_flags_is_current():
    assert flags.PAGE.read_text("utf-8") == flags.page(), "run python docs/flags.py"
