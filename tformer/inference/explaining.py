"""From a sentence to the ids that each stack reads, and on to the attention page."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from tformer.data.normalizing import is_blank
from tformer.errors import InputError
from tformer.explain.measuring import measure
from tformer.explain.rendering import Page, model_page
from tformer.inference.continuous_batching import Line
from tformer.inference.texts import check_length
from tformer.inference.top_tokens import with_masks
from tformer.inference.translating import output_limit, search_lines

if TYPE_CHECKING:
    from tformer.inference.model import Model

# The page grows with the tokens times the layers, and a heat map with the tokens squared.
_TOKENS, _TOKENS_IN_FEW_LAYERS, _FEW_LAYERS = 128, 256, 4


def explain(
    model: "Model",
    text: str,
    target: str | None,
    compare: str | None,
    layers: Collection[int] | None,
) -> Page:
    """Builds the page of `Model.explain`."""
    config, tokenizer = model.config, model.tokenizer
    depth = max(config.encoder_layers, config.decoder_layers)
    shown = set(range(depth) if layers is None else [layers] if isinstance(layers, int) else layers)
    if not shown or not shown <= set(range(depth)):
        raise InputError(f"--layers must be among 0 to {depth - 1}, not {layers}")
    most = _TOKENS_IN_FEW_LAYERS if len(shown) <= _FEW_LAYERS else _TOKENS
    translates = model.objective.needs_source  # Then only a table of positions limits the length.
    readable = model.within_positions(most) if translates else min(most, model.context)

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
        return fitting(flag, _input_ids(model, text))

    ids = input_ids("--text", text)
    other = None if compare is None else input_ids("--compare", compare)
    stacks = {"encoder" if config.encoder_layers else "decoder": ids}
    given, cut = target is not None, False
    if target is not None:
        if not translates:
            raise InputError(
                "only an encoder-decoder takes a --target: put all of the text in --text"
            )
        check_length(target, "--target")
        written = tokenizer.of_targets.encode(model.as_read(target))
        stacks["decoder"] = fitting("--target", [*tokenizer.roles.start, *written])
    elif translates:
        line = Line(0, ids, min(readable - 1, output_limit(model, len(ids))))
        [[(written, ended, _), *_]] = search_lines(model, [line])
        stacks["decoder"] = [tokenizer.start_id, *written]
        target, cut = tokenizer.decode(written), not ended
    elif config.is_encoder_decoder:  # A classifier reads its text with both stacks.
        stacks["decoder"] = [tokenizer.start_id, *ids[:-1]]
    numbers = measure(model.params, config, tokenizer, stacks, other, shown)
    if config.labels or not model.has_head:
        numbers["predictions"] = None
    numbers |= {
        "config": {**vars(config), "own_layers": None, "options": None},
        "gaps": [index for index, token in enumerate(ids) if token == tokenizer.mask_id],
        "ending": "…" if cut else tokenizer.labels([tokenizer.end_id])[0],
    }
    texts = {"text": text, "target": target, "compare": compare, "prefix": model.prefix}
    return model_page(numbers, **texts, config=config, given=given, cut=cut)


def _input_ids(model: "Model", text: str) -> list[int]:
    """The ids that the model's first stack reads of a text, with its special tokens."""
    config, tokenizer = model.config, model.tokenizer
    if config.labels:
        return tokenizer.as_source(tokenizer.encode(text))
    if config.is_encoder_decoder:
        return tokenizer.as_source(tokenizer.encode(model.prefix + model.as_read(text)))
    if config.encoder_layers:
        return with_masks(tokenizer, text).tokens
    return tokenizer.as_prompt(tokenizer.encode(text))
