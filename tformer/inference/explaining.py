"""From a sentence to the ids that each stack reads, and on to the attention page."""

from collections.abc import Collection

from tformer.data.normalizing import is_blank
from tformer.errors import InputError
from tformer.explain.measuring import measure
from tformer.explain.rendering import Page, model_page
from tformer.inference.bundle import ModelBundle
from tformer.inference.texts import check_length
from tformer.tasks.objective import Objective

# The page grows with the tokens times the layers, and a heat map with the tokens squared.
_TOKENS, _TOKENS_IN_FEW_LAYERS, _FEW_LAYERS = 128, 256, 4


def explain(
    model: ModelBundle,
    objective: Objective,
    text: str,
    target: str | None,
    compare: str | None,
    layers: Collection[int] | None,
    *,
    predicts: bool,
) -> Page:
    """Builds the page of `Model.explain`. Unless the model `predicts`, the page ranks no tokens."""
    config, tokenizer = model.config, model.tokenizer
    depth = max(config.encoder_layers, config.decoder_layers)
    shown = set(range(depth) if layers is None else [layers] if isinstance(layers, int) else layers)
    if not shown or not shown <= set(range(depth)):
        raise InputError(f"--layers must be among 0 to {depth - 1}, not {layers}")
    most = _TOKENS_IN_FEW_LAYERS if len(shown) <= _FEW_LAYERS else _TOKENS
    readable = objective.page_limit(model, most)

    def fitting(flag: str, ids: list[int]) -> list[int]:
        if len(ids) > readable:
            own = f", and this model reads {readable}" if readable < most else ""
            raise InputError(
                f"{flag} has {len(ids)} tokens. A page shows {_TOKENS}, or {_TOKENS_IN_FEW_LAYERS} "
                f"if --layers narrows it to {_FEW_LAYERS} layers at most{own}"
            )
        return ids

    def input_ids(flag: str, text: str) -> list[int]:
        if not isinstance(text, str) or is_blank(text):
            raise InputError(f"{flag} must be a string with a word in it")
        check_length(text, flag)
        return fitting(flag, objective.input_ids(model, text))

    ids = input_ids("--text", text)
    other = None if compare is None else input_ids("--compare", compare)
    stacks, output, cut = objective.page_ids(model, ids, target, readable)
    if given := target is not None:
        fitting("--target", stacks["decoder"])
    numbers = measure(model.params, config, tokenizer, stacks, other, shown)
    numbers |= {} if predicts else {"predictions": None}
    numbers |= {
        "config": {**vars(config), "own_layers": None},
        "gaps": [index for index, token in enumerate(ids) if token == tokenizer.mask_id],
        "ending": "…" if cut else tokenizer.labels([tokenizer.end_id])[0],
    }
    texts = {
        "text": text,
        "target": target if given else output,
        "compare": compare,
        "prefix": model.prefix,
    }
    return model_page(numbers, **texts, config=config, given=given, cut=cut)
