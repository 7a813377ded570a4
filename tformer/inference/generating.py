"""Continues prompts token by token, so that each can be shown as soon as it is chosen."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from tformer.config.model import ModelConfig
from tformer.config.sections import DecodeConfig
from tformer.decoding.beam import beam_search
from tformer.decoding.constraints import Constraint, History, constrained
from tformer.decoding.sampling import draw
from tformer.decoding.search import Hypotheses
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.errors import InputError
from tformer.inference.bundle import ModelBundle
from tformer.inference.constraints import constraints_of
from tformer.inference.shapes import padded_batch, padded_length
from tformer.kernels.mesh import replicated
from tformer.layers.linear import Params
from tformer.models.cache import Cache, Decoder, decode_step, empty_cache, prepare_decoder

NEW_TOKENS = 200  # The limit where nothing sets one.
_TOKENS_IN_ONE_GO = 4096  # A far limit must not size the KV cache of a text that may end at once.
_log = logging.getLogger(__name__)


State = tuple[Cache, History]


@struct.dataclass
class _Reader:
    """The model, ready to go on from prompts that end at `start`."""

    params: Params
    decoder: Decoder
    constraints: list[Constraint]
    start: int | Array
    config: ModelConfig = struct.field(pytree_node=False)
    decode: DecodeConfig = struct.field(pytree_node=False)

    def step(self, state: State, last: Array, position: int | Array) -> tuple[Array, State]:
        """The step function of a search. The history in `state` does not have `last` yet."""
        (cache, before), place = state, self.start + position
        logits, cache = decode_step(
            self.params, self.config, self.decoder, cache, last[..., None], place
        )
        tokens = before.tokens.at[..., place].set(last)
        history = History(tokens, before.end + 1, before.new + 1, before.left - 1)
        return constrained(self.constraints, logits[..., 0, :], history), (cache, history)


def continue_prompts(model: ModelBundle, prompts: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Each new token with the index of its prompt. The end token is left out."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    size = 1 if len(order) == 1 else padded_batch(len(order), model.decode.lines_at_once)
    for start in range(0, len(order), size):
        chosen = order[start : start + size]
        texts = {index: model.tokenizer.as_prompt(prompts[index]) for index in chosen}
        for index, text in texts.items():
            tell_what_is_read(model, index, len(_within(text, model.context)), len(text))
        limits = {index: _limit(model, index, len(text)) for index, text in texts.items()}
        left = dict(limits)
        while texts:
            for index, token in _fill_context(model, dict(texts), limits, dict(left), size):
                goes_on = left[index] and token not in model.tokenizer.roles.ends
                left[index] = left[index] - 1 if goes_on else 0
                if goes_on:
                    texts[index].append(token)
                    yield index, token
            texts = {index: text for index, text in texts.items() if left[index]}


def _limit(model: ModelBundle, index: int, prompt_length: int) -> int:
    """The most new tokens. An import's `max_length` counts the prompt too."""
    if model.decode.max_new_tokens or not (most := model.rules.max_length):
        return model.decode.max_new_tokens or NEW_TOKENS
    if prompt_length >= most:
        raise InputError(
            f"prompt {index + 1} has {prompt_length} tokens, and this model's generation config "
            f"allows max_length={most} in all: set decode.max_new_tokens"
        )
    return most - prompt_length


def tell_what_is_read(model: ModelBundle, index: int, read: int, length: int) -> None:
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
    model: ModelBundle,
    texts: dict[int, list[int]],
    most: dict[int, int],
    left: dict[int, int],
    size: int,
) -> Iterator[tuple[int, int]]:
    """Continues each text until it ends or has used up its context.

    A text may get the `most` new tokens, of which so many are `left`. What it gets depends
    on no other in the batch.
    """
    context, ends, indices = model.context, tuple(model.tokenizer.roles.ends), list(texts)
    constraints = constraints_of(model)
    read = [_within(text, context) for text in texts.values()]
    width = padded_length(max(map(len, read)))
    tokens = np.full((size, width), -1, np.int32)
    padding, limits, rows, lengths, new, to_go = np.zeros((6, size), np.int32)
    for row, (index, ids) in enumerate(zip(indices, read, strict=True)):
        tokens[row, -len(ids) :], padding[row] = ids, width - len(ids)
        limits[row] = min(left[index], context - len(ids) + 1)
        rows[row], lengths[row] = index, len(texts[index])
        new[row], to_go[row] = most[index] - left[index], left[index]
    if model.decode.beams == 1:
        limits = np.minimum(limits, _TOKENS_IN_ONE_GO)
    room = padded_length(int(limits.max()))
    filled = np.maximum(tokens, 0)
    decoder, cache = _read_prompts(model.params, model.config, filled[:, :-1], padding, room)
    so_far = np.pad(tokens, ((0, 0), (0, room)), constant_values=-1)
    before_last = so_far, np.full(size, width - 1, np.int32), new - 1, to_go + 1
    state = cache, History(*map(jnp.asarray, before_last))
    decode, last = dataclasses.replace(model.decode, seed=0), jnp.asarray(filled[:, -1])
    reader = _Reader(model.params, decoder, constraints, width - 1, model.config, decode)

    if decode.beams > 1:
        found = jax.device_get(_search(reader, state, last, limits, ends, room))
        for row, index in enumerate(indices):
            ids = found.tokens[row, : found.lengths[row]].tolist()
            ids += ends[:1] if found.ended[row] else ()
            yield from ((index, token) for token in ids)
        return
    for position in range(limits.max()):
        last, state = _draw_next(reader, state, last, position, model.decode.seed, rows, lengths)
        chosen, going = np.asarray(last), position < limits
        yield from ((indices[row], int(chosen[row])) for row in going.nonzero()[0])
        limits[np.isin(chosen, ends)] = 0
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
@functools.partial(jax.jit, donate_argnames="state")
def _draw_next(
    reader: _Reader,
    state: State,
    last: Array,
    position: int,
    seed: int,
    rows: Array,
    lengths: Array,
) -> tuple[Int[Array, " batch"], State]:
    """A draw depends on the seed, the prompt's index and the token's place in its text."""

    def of_row(row: Array, length: Array, log_probs: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), length + position)
        decode = reader.decode
        return draw(key, log_probs, decode.temperature, decode.top_k, decode.top_p)

    log_probs, state = reader.step(state, last, position)
    return replicated(jax.vmap(of_row)(rows, lengths, log_probs).astype(jnp.int32)), state


@on_mesh_of_first_argument
@functools.partial(jax.jit, static_argnames=("ends", "room"))
def _search(
    reader: _Reader, state: State, last: Array, limits: Array, ends: tuple[int, ...], room: int
) -> Hypotheses:
    for_beams = dataclasses.replace(reader.decoder, padding=reader.decoder.padding[:, None])
    found = beam_search(
        dataclasses.replace(reader, decoder=for_beams).step,
        state,
        last,
        end_id=ends,
        max_new_tokens=room,
        limits=limits,
        beam_size=reader.decode.beam_size,
        length_penalty=reader.decode.length_penalty,
    )
    return replicated(found)
