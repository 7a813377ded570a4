"""Lines in, lines out: sorts them into batches of a few shapes, and searches."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.config.sections import DecodeConfig
from tformer.data.batches import Encoded, lay_out
from tformer.data.tokenizer import Tokenizer
from tformer.decoding.beam import beam_search
from tformer.decoding.greedy import greedy_search
from tformer.decoding.hypotheses import Hypotheses
from tformer.decoding.sampling import sample_search
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.kernels.mesh import replicated
from tformer.layers.linear import Params
from tformer.models.cache import decode_step, empty_cache, prepare_decoder
from tformer.models.tokens import Tokens, within_positions
from tformer.runs.shapes import padded_batch, padded_length

if TYPE_CHECKING:
    from tformer.runs.model import Model

Cut = tuple[int, str]  # A line's index, and what happened to it.

EXTRA_TOKENS = 50  # The paper lets an output be this much longer than its input.
_log = logging.getLogger(__name__)


@struct.dataclass
class _Vocabulary:
    """What the search must know of the tokens."""

    start: tuple[int, ...] = struct.field(pytree_node=False)
    end_id: int = struct.field(pytree_node=False)
    never_blank: bool = struct.field(pytree_node=False)
    is_text: Bool[Array, " vocab"]
    is_visible: Bool[Array, " vocab"]


def translate_lines(model: "Model", lines: Sequence[str]) -> tuple[list[str], list[Cut]]:
    """One line for each line, and what had to be cut, in the lines' order."""
    outputs, cuts = search_lines(model, lines)
    return [" ".join(model.tokenizer.decode(ids).splitlines()) for ids in outputs], cuts


def search_lines(model: "Model", lines: Sequence[str]) -> tuple[list[list[int]], list[Cut]]:
    """`translate_lines`, as ids."""
    config, tokenizer, decode, cuts = model.config, model.tokenizer, model.decode, []
    most = within_positions(config, decode.max_source_tokens) - len(tokenizer.as_source([]))
    sources = {}
    for index, ids in enumerate(tokenizer.encode_batch([model.prefix + line for line in lines])):
        if lines[index].strip():
            sources[index] = tokenizer.as_source(ids[:most])
            if len(ids) > most:
                cuts.append((index, f"only the first {most} of {len(ids)} tokens are read"))

    def limit(source_length: int) -> int:
        return within_positions(config, decode.max_new_tokens or source_length + EXTRA_TOKENS)

    unseeded = dataclasses.replace(decode, seed=0)  # Another seed needs no new compilation.
    search = functools.partial(_search, model.params, config, unseeded, _vocabulary(tokenizer))
    outputs: list[list[int]] = [[] for _ in lines]
    by_length = sorted(sources, key=lambda index: len(sources[index]))
    for length, group in itertools.groupby(by_length, lambda at: padded_length(len(sources[at]))):
        indices = list(group)
        size = padded_batch(len(indices), decode.batch_size)
        for start in range(0, len(indices), size):
            chosen = indices[start : start + size]
            batch = lay_out(([Encoded([], [], sources[at])] for at in chosen), size, (length, 0))
            limits, numbers = np.zeros((2, size), np.int32)
            numbers[: len(chosen)] = chosen
            limits[: len(chosen)] = [limit(len(sources[index])) for index in chosen]
            source = Tokens(*jax.device_put((batch["source"], batch["source_segment_ids"])))
            found = jax.device_get(search(source, limits, numbers, decode.seed, limit(length)))
            for row, index in enumerate(chosen):
                outputs[index] = found.tokens[row, : found.lengths[row]].tolist()
                if not found.ended[row]:
                    cuts.append((index, f"the translation was cut at {limits[row]} tokens"))
    return outputs, sorted(cuts)


def warn_of_cuts(cuts: list[Cut], first_line: int = 1) -> None:
    """Logs a warning that names the line, for each."""
    for index, message in cuts:
        _log.warning("line %d: %s", first_line + index, message)


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer) -> _Vocabulary:
    texts = [tokenizer.decode([token]) for token in range(tokenizer.vocab_size)]
    roles = tokenizer.roles
    visible = [any(letter.isprintable() and letter != " " for letter in text) for text in texts]
    masks = jax.device_put((~np.isin(np.arange(len(texts)), roles.banned), np.array(visible)))
    return _Vocabulary(tuple(roles.start), tokenizer.end_id, roles.never_blank, *masks)


@on_mesh_of_first_argument
@functools.partial(jax.jit, static_argnames=("config", "decode", "max_new_tokens"))
def _search(
    params: Params,
    config: ModelConfig,
    decode: DecodeConfig,
    vocabulary: _Vocabulary,
    source: Tokens,
    limits: Int[Array, " batch"],
    line_numbers: Int[Array, " batch"],
    seed: int,
    max_new_tokens: int,
) -> Hypotheses:
    # The new axis of size one lets all beams of a line share its encoded source.
    decoder = prepare_decoder(params, config, jax.tree.map(lambda ids: ids[:, None], source))

    def step(state: tuple, tokens: Array, position: Array) -> tuple[Array, tuple]:
        cache, shown = state
        logits, cache = decode_step(params, config, decoder, cache, tokens[..., None], position)
        shown |= vocabulary.is_visible[tokens]
        overdue = (position > 0) | (limits[:, None] == 1)
        log_probs = _constrained(logits[..., 0, :], vocabulary, shown, overdue)
        for place, token in enumerate(vocabulary.start[1:]):  # The rest of the opening is forced.
            forced = jnp.full_like(log_probs, -jnp.inf).at[..., token].set(0)
            log_probs = jnp.where(position == place, forced, log_probs)
        return log_probs, (cache, shown)

    batch = len(limits)
    shown = jnp.full(batch, not vocabulary.never_blank)
    state = empty_cache(params, config, (batch,), max_new_tokens), shown
    search: Callable[..., Hypotheses] = greedy_search
    if decode.temperature:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), line_numbers)
        how = {"temperature": decode.temperature, "top_k": decode.top_k, "top_p": decode.top_p}
        search = functools.partial(sample_search, key=keys, **how)  # type: ignore[arg-type]
    elif decode.beam_size > 1:
        search = functools.partial(
            beam_search, beam_size=decode.beam_size, length_penalty=decode.length_penalty
        )
    found = search(
        step,
        state,
        jnp.full(batch, vocabulary.start[0]),
        end_id=vocabulary.end_id,
        max_new_tokens=max_new_tokens,
        limits=limits,
    )
    return replicated(found)


def _constrained(
    logits: Float[Array, "batch beams vocab"],
    vocabulary: _Vocabulary,
    shown: Bool[Array, "batch beams"],
    overdue: Bool[Array, "batch 1"],
) -> Float[Array, "batch beams vocab"]:
    """Log-probabilities under which no output is blank.

    The first token may be invisible, as a lone space before a rare character is, but not the end.
    The next must then be visible.
    """
    opening = vocabulary.is_text.at[vocabulary.end_id].set(False)
    opening = jnp.where(overdue[..., None], vocabulary.is_visible, opening)
    allowed = jnp.where(shown[..., None], vocabulary.is_text, opening)
    return jnp.where(allowed, jax.nn.log_softmax(logits), -jnp.inf)
