import re

import pytest

import tformer
from tests.helpers import ROOT

API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", API, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_examples_of_the_api_page_run(example, trained):
    names = {}
    exec(example.replace('"runs/numbers"', repr(str(trained))), names)
    assert names.keys() & {"score", "logits", "found"}


def test_every_public_name_is_on_the_api_page():
    assert len(tformer.__all__) > 20
    assert [name for name in tformer.__all__ if f"`{name}`" not in API] == []
