"""From a sentence to the ids that each stack reads, and on to the attention page."""

from collections.abc import Collection

from tformer.data.normalizing import is_blank
from tformer.errors import InputError
from tformer.explain.measuring import measure
from tformer.explain.rendering import Page, model_page
from tformer.inference.bundle import ModelBundle
from tformer.inference.guessing import with_masks
from tformer.inference.pooling import Line
from tformer.inference.texts import check_length
from tformer.inference.translating import output_limit, search_lines
from tformer.models.tokens import within_positions

# The page grows with the tokens times the layers, and a heat map with the tokens squared.
_TOKENS, _TOKENS_IN_FEW_LAYERS, _FEW_LAYERS = 128, 256, 4


def explain(
    model: ModelBundle,
    text: str,
    target: str | None,
    compare: str | None,
    layers: Collection[int] | None,
    *,
    predicts: bool,
) -> Page:
    """The arguments are those of `Model.explain`. Unless it `predicts`, no tokens are ranked."""
    config, tokenizer = model.config, model.tokenizer
    depth = max(config.encoder_layers, config.decoder_layers)
    shown = set(range(depth) if layers is None else [layers] if isinstance(layers, int) else layers)
    if not shown or not shown <= set(range(depth)):
        raise InputError(f"--layers must be among 0 to {depth - 1}, not {layers}")
    if target is not None and not config.is_encoder_decoder:
        raise InputError("only a translator takes a --target: put all of the text in --text")
    most = _TOKENS_IN_FEW_LAYERS if len(shown) <= _FEW_LAYERS else _TOKENS
    readable = within_positions(
        config, most if config.is_encoder_decoder else min(most, model.context)
    )

    def fitting(flag: str, ids: list[int]) -> list[int]:
        if len(ids) > readable:
            own = f", and this model reads {readable}" if readable < most else ""
            raise InputError(
                f"{flag} has {len(ids)} tokens. A page shows {_TOKENS}, or {_TOKENS_IN_FEW_LAYERS} "
                f"if --layers narrows it to {_FEW_LAYERS} layers at most{own}"
            )
        return ids

    ids = fitting("--text", _first_ids(model, "--text", text))
    other = (
        None if compare is None else fitting("--compare", _first_ids(model, "--compare", compare))
    )
    reading, cut, given = {"encoder" if config.encoder_layers else "decoder": ids}, False, target
    if target is not None:
        check_length(target, "--target")
        written = [*tokenizer.roles.start, *tokenizer.of_targets.encode(model.as_read(target))]
        reading["decoder"] = fitting("--target", written)
    elif config.is_encoder_decoder:
        limit = min(readable - 1, output_limit(model, len(ids)))
        [(written, ended)] = search_lines(model, [Line(0, ids, limit)])
        cut = not ended
        reading["decoder"], target = [tokenizer.start_id, *written], tokenizer.decode(written)
    numbers = measure(model.params, config, tokenizer, reading, other, shown)
    numbers |= {} if predicts else {"predictions": None}
    numbers |= {
        "config": {**vars(config), "own_layers": None},
        "scale": config.query_scale * config.key_width**-0.5,
        "gaps": [place for place, token in enumerate(ids) if token == tokenizer.mask_id],
        "ending": "…" if cut else tokenizer.labels([tokenizer.end_id])[0],
    }
    texts = {"text": text, "target": target, "compare": compare, "prefix": model.prefix}
    return model_page(numbers, **texts, config=config, given=given is not None, cut=cut)


def _first_ids(model: ModelBundle, flag: str, text: str) -> list[int]:
    tokenizer = model.tokenizer
    if not isinstance(text, str) or is_blank(text):
        raise InputError(f"{flag} must be a string with a word in it")
    check_length(text, flag)
    if model.config.is_encoder_decoder:
        return tokenizer.as_source(tokenizer.encode(model.prefix + model.as_read(text)))
    if model.config.decoder_layers:
        return tokenizer.as_prompt(tokenizer.encode(text))
    return with_masks(tokenizer, text).tokens
