"""Converts `generation_config.json` to a `DecodeConfig` and `Rules`, and back."""

import dataclasses
import functools
import logging
from typing import Any

from tformer.config.model import ModelConfig
from tformer.config.sections import MOST_NEW_TOKENS, DecodeConfig
from tformer.data.tokenizer import Roles
from tformer.errors import ConfigError, InputError
from tformer.interop.family import Values

# The settings that change the text and that tformer lacks, each with the value at which it is off.
UNSUPPORTED: Values = {
    **dict.fromkeys(["constraints", "dola_layers", "exponential_decay_length_penalty", "max_time"]),
    **dict.fromkeys(["force_words_ids", "sequence_bias", "watermarking_config"]),
    **{"encoder_no_repeat_ngram_size": 0, "penalty_alpha": 0, "token_healing": False},
    **{"encoder_repetition_penalty": 1, "guidance_scale": 1, "num_beam_groups": 1},
}
UNSUPPORTED_IN_SAMPLING: Values = {
    **{"min_p": 0, "top_h": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0},
}
_OF_THEIR_BEAM_SEARCH = ("length_penalty", "early_stopping")
_log_once = functools.cache(logging.getLogger(__name__).info)


@dataclasses.dataclass(frozen=True)
class Rules:
    """An imported model's generation settings that `DecodeConfig` lacks. A run has none.

    `unfollowed` holds the settings that tformer cannot follow, with the values that the model set.
    """

    bad_words: tuple[tuple[int, ...], ...] = ()  # Sequences. `Roles` bans single tokens.
    banned_first: tuple[int, ...] = ()
    forced_end: int | None = None  # The last token of an output that meets its limit.
    min_length: int = 0  # These two count a language model's prompt too.
    max_length: int | None = None
    renormalize: bool = False
    unfollowed: Values = dataclasses.field(default_factory=dict, hash=False)

    def check(self, decode: DecodeConfig) -> None:
        """Refuses to generate if an unfollowed setting would change the text of this search."""
        idle = {*_OF_THEIR_BEAM_SEARCH, *(() if decode.temperature else UNSUPPORTED_IN_SAMPLING)}
        if not (decode.temperature and decode.beam_size > 1):  # Only beam sampling is unsupported.
            idle.add("num_beams")
        if refused := [f"{key}={x!r}" for key, x in self.unfollowed.items() if key not in idle]:
            raise InputError(
                f"this model's generation config sets {', '.join(refused)}, which tformer cannot "
                "follow: to generate without, remove that from a copy of its folder"
            )
        theirs = [
            f"{x}={self.unfollowed[x]}" for x in _OF_THEIR_BEAM_SEARCH if x in self.unfollowed
        ]
        if theirs and decode.beams > 1:
            _log_once(
                f"This model's {' and '.join(theirs)} are for the beam search of transformers, "
                f"which may differ. tformer uses decode.length_penalty={decode.length_penalty}"
            )


def read_generation(given: Values, config: ModelConfig) -> tuple[DecodeConfig, Rules]:
    """The `DecodeConfig` and the `Rules` that a generation config asks for.

    It raises nothing: a setting that cannot be followed blocks only generation.
    """
    keys = {key: value for key, value in given.items() if value is not None}
    off = UNSUPPORTED | UNSUPPORTED_IN_SAMPLING | dict.fromkeys(_OF_THEIR_BEAM_SEARCH)
    unfollowed = {
        key: keys[key] for key in off if keys.get(key, off[key]) not in (off[key], [], {})
    }
    if keys.get("do_sample") and keys.get("num_beams", 1) != 1:
        unfollowed["num_beams"] = keys["num_beams"]
    if "forced_bos_token_id" in keys and not config.is_encoder_decoder:
        unfollowed["forced_bos_token_id"] = keys["forced_bos_token_id"]
    if keys.get("do_sample"):
        keys = {"temperature": 1.0, "top_k": 50} | keys
    decode, rules = DecodeConfig(beam_size=4 if config.is_encoder_decoder else 1), Rules()
    for key in FOLLOWED:
        try:
            if key in keys:
                fields = _fields(key, keys, config)
                flags = {name: fields.pop(name) for name in vars(decode) if name in fields}
                decode = dataclasses.replace(decode, **flags)
                rules = dataclasses.replace(rules, **fields)
        except (ConfigError, TypeError, ValueError):
            unfollowed[key] = keys[key]
    return decode, dataclasses.replace(rules, unfollowed=unfollowed)


# The settings that tformer follows, in order: `max_new_tokens` overrules `max_length`, and so on.
FOLLOWED = (
    *("num_beams", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("min_length", "max_length", "min_new_tokens", "max_new_tokens", "renormalize_logits"),
    *("bad_words_ids", "begin_suppress_tokens", "forced_eos_token_id", "stop_strings"),
)


def _fields(key: str, keys: Values, config: ModelConfig) -> Values:
    """The fields of `DecodeConfig` or of `Rules` that a setting stands for."""
    value: Any = keys[key]

    def ids(tokens: Any) -> tuple[int, ...]:
        if not all(type(x) is int and 0 <= x < (config.vocab_size or 0) for x in tokens):
            raise ValueError(tokens)
        return tuple(tokens)

    match key:
        case "num_beams":
            return {"beam_size": value}
        case "temperature" | "top_k" | "top_p":
            return (
                {key: None if key == "top_k" and not value else value}
                if keys.get("do_sample")
                else {}
            )
        case "min_length" | "max_length" if config.is_encoder_decoder:
            # These lengths count the decoder's start token.
            return {key.replace("length", "new_tokens"): min(max(0, value - 1), MOST_NEW_TOKENS)}
        case "max_new_tokens":
            return {key: min(value, MOST_NEW_TOKENS)}
        case "min_length" | "max_length":
            return {key: int(value)}
        case "stop_strings":
            return {"stop": value}
        case "renormalize_logits":
            return {"renormalize": bool(value)}
        case "bad_words_ids":
            return {"bad_words": tuple(word for word in map(ids, value) if len(word) > 1)}
        case "begin_suppress_tokens":
            return {"banned_first": ids([x for x in value if x < (config.vocab_size or 0)])}
        case "forced_eos_token_id":
            return {"forced_end": min(ids(value if isinstance(value, list) else [value]))}
    return {key: value}


def write_generation(decode: DecodeConfig, rules: Rules, roles: Roles, translates: bool) -> Values:
    """A generation config under which `transformers` searches as tformer does.

    Only the length penalty acts differently there.
    """
    keys: Values = {"num_beams": decode.beams, "do_sample": decode.temperature > 0}
    if decode.temperature:
        keys |= {"temperature": decode.temperature, "top_k": decode.top_k or 0}
        keys["top_p"] = decode.top_p
    elif decode.beams > 1:
        keys |= {"length_penalty": decode.length_penalty, "early_stopping": "never"}
    optional = {
        "min_length": decode.min_new_tokens is None and rules.min_length,
        "max_length": decode.max_new_tokens is None and rules.max_length,
        "min_new_tokens": decode.min_new_tokens,
        "max_new_tokens": decode.max_new_tokens,
        "no_repeat_ngram_size": decode.no_repeat_ngram_size,
        "repetition_penalty": decode.repetition_penalty != 1 and decode.repetition_penalty,
        "renormalize_logits": rules.renormalize,
        "stop_strings": decode.stop,
        "bad_words_ids": [*rules.bad_words, *([x] for x in roles.banned if x in roles.start[1:])],
        "suppress_tokens": [x for x in roles.banned if x not in roles.start[1:]],
        "begin_suppress_tokens": rules.banned_first or roles.ends * roles.never_blank * translates,
    }
    keys |= {key: value for key, value in optional.items() if value}
    if roles.start[1:]:
        keys["forced_bos_token_id"] = roles.start[1]
    if rules.forced_end is not None:
        keys["forced_eos_token_id"] = rules.forced_end
    return keys | rules.unfollowed
