"""Continues prompts token by token, so that each can be shown as soon as it is chosen."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from tformer.config.model import ModelConfig
from tformer.config.sections import DecodeConfig
from tformer.decoding.beam import beam_search
from tformer.decoding.sampling import draw
from tformer.decoding.search import Hypotheses
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.inference.shapes import padded_batch, padded_length
from tformer.kernels.mesh import replicated
from tformer.layers.linear import Params
from tformer.models.cache import Cache, Decoder, decode_step, empty_cache, prepare_decoder

if TYPE_CHECKING:
    from tformer.inference.model import Model

_NEW_TOKENS = 200
_log = logging.getLogger(__name__)


@struct.dataclass
class _Reader:
    """The model, ready to go on from prompts that end at `start`."""

    params: Params
    decoder: Decoder
    allowed: Bool[Array, " vocab"]
    start: int | Array
    config: ModelConfig = struct.field(pytree_node=False)
    decode: DecodeConfig = struct.field(pytree_node=False)

    def step(self, cache: Cache, last: Array, position: int | Array) -> tuple[Array, Cache]:
        """The step function of a search."""
        logits, cache = decode_step(
            self.params, self.config, self.decoder, cache, last[..., None], self.start + position
        )
        log_probs = jax.nn.log_softmax(logits[..., 0, :])
        return jnp.where(self.allowed, log_probs, -jnp.inf), cache


def continue_prompts(model: "Model", prompts: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Each new token with the index of its prompt. The end token is left out."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    size = 1 if len(order) == 1 else padded_batch(len(order), model.decode.lines_at_once)
    for start in range(0, len(order), size):
        chosen = order[start : start + size]
        texts = {index: model.tokenizer.as_prompt(prompts[index]) for index in chosen}
        for index, text in texts.items():
            tell_what_is_read(model, index, len(_within(text, model.context)), len(text))
        left = dict.fromkeys(chosen, model.decode.max_new_tokens or _NEW_TOKENS)
        while texts:
            for index, token in _fill_context(model, dict(texts), dict(left), size):
                goes_on = left[index] and token not in model.tokenizer.roles.ends
                left[index] = left[index] - 1 if goes_on else 0
                if goes_on:
                    texts[index].append(token)
                    yield index, token
            texts = {index: text for index, text in texts.items() if left[index]}


def tell_what_is_read(model: "Model", index: int, read: int, length: int) -> None:
    """Logs how much of a prompt the model reads, if that is not all of it."""
    if read < length:
        _log.warning(
            "prompt %d outgrows the context of %d: the model reads the last %d of its %d tokens",
            *(index + 1, model.context, read, length),
        )


def _within(text: list[int], context: int) -> list[int]:
    """A model has never seen positions past its context, and needs some of it to write in."""
    return text if len(text) <= context else text[-(3 * context // 4) :]


def _fill_context(
    model: "Model", texts: dict[int, list[int]], left: dict[int, int], size: int
) -> Iterator[tuple[int, int]]:
    """Continues each text until it ends or has used up its context.

    What a text gets depends on no other in the batch.
    """
    context, end_id, indices = model.context, model.tokenizer.end_id, list(texts)
    read = [_within(text, context) for text in texts.values()]
    width = padded_length(max(map(len, read)))
    tokens = np.zeros((size, width), np.int32)
    padding, limits, rows, lengths = np.zeros((4, size), np.int32)
    for row, (index, ids) in enumerate(zip(indices, read, strict=True)):
        tokens[row, -len(ids) :], padding[row] = ids, width - len(ids)
        limits[row] = min(left[index], context - len(ids) + 1)
        rows[row], lengths[row] = index, len(texts[index])
    room = padded_length(int(limits.max()))
    decoder, cache = _read_prompts(model.params, model.config, tokens[:, :-1], padding, room)
    allowed = np.ones(model.tokenizer.vocab_size, bool)
    allowed[model.tokenizer.roles.banned] = False
    decode, last = dataclasses.replace(model.decode, seed=0), jnp.asarray(tokens[:, -1])
    reader = _Reader(model.params, decoder, jnp.asarray(allowed), width - 1, model.config, decode)

    if decode.beam_size > 1 and not decode.temperature:
        found = jax.device_get(_search(reader, cache, last, limits, end_id, room))
        for row, index in enumerate(indices):
            ids = found.tokens[row, : found.lengths[row]].tolist()
            ids += [end_id] if found.ended[row] else []
            yield from ((index, token) for token in ids)
        return
    for position in range(limits.max()):
        last, cache = _draw_next(reader, cache, last, position, model.decode.seed, rows, lengths)
        chosen, going = np.asarray(last), position < limits
        yield from ((indices[row], int(chosen[row])) for row in going.nonzero()[0])
        limits[np.isin(chosen, model.tokenizer.roles.ends)] = 0
        if position + 1 >= limits.max():
            return


@on_mesh_of_first_argument
@functools.partial(jax.jit, static_argnames=("config", "room"))
def _read_prompts(
    params: Params, config: ModelConfig, tokens: Array, padding: Array, room: int
) -> tuple[Decoder, Cache]:
    decoder = prepare_decoder(params, config, None, padding)
    cache = empty_cache(params, config, (len(tokens),), tokens.shape[-1] + room)
    return decoder, decode_step(params, config, decoder, cache, tokens, 0)[1]


@on_mesh_of_first_argument
@functools.partial(jax.jit, donate_argnames="cache")
def _draw_next(
    reader: _Reader,
    cache: Cache,
    last: Array,
    position: int,
    seed: int,
    rows: Array,
    lengths: Array,
) -> tuple[Int[Array, " batch"], Cache]:
    """A draw depends on the seed, the prompt's index and the token's place in its text."""

    def of_row(row: Array, length: Array, log_probs: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), length + position)
        decode = reader.decode
        return draw(key, log_probs, decode.temperature, decode.top_k, decode.top_p)

    log_probs, cache = reader.step(cache, last, position)
    return replicated(jax.vmap(of_row)(rows, lengths, log_probs).astype(jnp.int32)), cache


@on_mesh_of_first_argument
@functools.partial(jax.jit, static_argnames=("end_id", "room"))
def _search(
    reader: _Reader, cache: Cache, last: Array, limits: Array, end_id: int, room: int
) -> Hypotheses:
    for_beams = dataclasses.replace(reader.decoder, padding=reader.decoder.padding[:, None])
    found = beam_search(
        dataclasses.replace(reader, decoder=for_beams).step,
        cache,
        last,
        end_id=end_id,
        max_new_tokens=room,
        limits=limits,
        beam_size=reader.decode.beam_size,
        length_penalty=reader.decode.length_penalty,
    )
    return replicated(found)
