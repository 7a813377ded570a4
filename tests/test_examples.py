"""Each example asserts what it shows, or is compared with PyTorch here."""

import contextlib
import runpy

import jax
import numpy as np
import pytest

from tests.helpers import ROOT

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
def test_an_example_runs(path, capsys):
    with jax.numpy_rank_promotion("allow"):  # As in a user's own process.
        runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.hub
def test_the_map_of_patched_heads_is_that_of_hooks_in_pytorch():
    import torch
    import transformers

    assert len(PATCHING.read_text().splitlines()) < 40
    ours = runpy.run_path(str(PATCHING))
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    clean, corrupted, names = (torch.tensor(ours[x]) for x in ("clean", "corrupted", "names"))

    @torch.no_grad()
    def differences(ids):
        logits = model(ids, logits_to_keep=1, use_cache=False).logits[:, -1]
        copies = len(logits) // len(ids)
        right, wrong = logits.gather(1, names.repeat(copies, 1)).T
        return (right - wrong).reshape(copies, -1).mean(1).numpy()

    projections, contexts = [block.attn.c_proj for block in model.transformer.h], {}
    with contextlib.ExitStack() as hooks:
        for each in projections:
            keep = lambda module, inputs: contexts.update({module: inputs[0]})  # noqa: E731
            hooks.enter_context(each.register_forward_pre_hook(keep))
        [best] = differences(clean)

    def patch(module, inputs):
        """Each copy of the corrupted prompts takes one head from the clean ones."""
        for head, rows in enumerate(inputs[0].chunk(12)):
            columns = slice(64 * head, 64 * head + 64)
            rows[..., columns] = contexts[module][..., columns]

    def copy_for_each_head(block, inputs):
        return inputs[0].repeat(12, 1, 1), *inputs[1:]

    [worst], found = differences(corrupted), []
    for block, projection in zip(model.transformer.h, projections, strict=True):
        with (
            block.register_forward_pre_hook(copy_for_each_head),
            projection.register_forward_pre_hook(patch),
        ):
            found.append(differences(corrupted))
    assert ours["best"] == pytest.approx(best, abs=1e-3) and best > 2
    np.testing.assert_allclose(
        ours["restored"], (np.array(found) - worst) / (best - worst), atol=1e-3
    )
