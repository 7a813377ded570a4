"""Each example asserts what it shows, or is compared with PyTorch here."""

import runpy
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, run

PATCHING = ROOT / "examples" / "gpt2_indirect_object.py"
EXAMPLES = [
    pytest.param(
        path, marks=pytest.mark.hub if "gpt2" in path.stem else pytest.mark.slow, id=path.stem
    )
    for path in sorted(
        {*ROOT.glob("examples/*.py")} - {PATCHING, ROOT / "examples/lm_eval_adapter.py"}
    )
]


@pytest.mark.parametrize("path", EXAMPLES)
def test_an_example_runs(path):
    result = run([sys.executable, str(path)])
    assert result.returncode == 0 and result.stdout, result.stderr


@pytest.mark.hub
def test_the_map_of_patched_heads_is_that_of_hooks_in_pytorch():
    import torch
    import transformers

    assert len(PATCHING.read_text().splitlines()) < 40
    ours = runpy.run_path(str(PATCHING))
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    clean, corrupted, names = (torch.tensor(ours[x]) for x in ("clean", "corrupted", "names"))

    @torch.no_grad()
    def difference(ids):
        right, wrong = model(ids, logits_to_keep=1).logits[: len(names), -1].gather(1, names).T
        return (right - wrong).mean().item()

    def patched(projection, head):
        columns = slice(64 * head, 64 * head + 64)

        def hook(module, inputs):
            """The first rows are the corrupted prompts, and take this head from the clean ones."""
            inputs[0][: len(clean), :, columns] = inputs[0][len(clean) :, :, columns]

        with projection.register_forward_pre_hook(hook):
            return difference(torch.cat([corrupted, clean]))

    best, worst = difference(clean), difference(corrupted)
    found = [[patched(x.attn.c_proj, head) for head in range(12)] for x in model.transformer.h]
    assert ours["best"] == pytest.approx(best, abs=1e-3) and best > 2
    np.testing.assert_allclose(
        ours["restored"], (np.array(found) - worst) / (best - worst), atol=1e-3
    )
