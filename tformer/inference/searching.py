"""A model joined to a search: the compiled side of translating, generating and streaming."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.config.sections import DecodeConfig
from tformer.decoding.beam import Beam
from tformer.decoding.constraints import Constraint, History, constrained
from tformer.decoding.drivers import Batch, Queue, run_compiled, step
from tformer.decoding.greedy import Greedy
from tformer.decoding.sampling import Sampling
from tformer.decoding.search import Hypotheses, Search, going, start, unfinished
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.inference.bundle import ModelBundle
from tformer.kernels.mesh import padded, replicated
from tformer.layers.cache import Cache, KeyValues, Memory
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.layers.taps import Tap
from tformer.models.decoder import (
    decode_step,
    encode_memory,
    for_beams,
    for_decoding,
    with_all_state,
)
from tformer.models.tokens import Tokens


@struct.dataclass
class Prompts:
    """What each row goes on from. A translation's prompt is the start token, with a `memory`.

    A long text is written in pieces: it has `written` new tokens, and is `allowed` so many more.
    """

    tokens: Int[Array, "batch width"]  # Each ends in the last column, with -1 before it.
    written: Int[Array, " batch"]
    allowed: Int[Array, " batch"]
    memory: Memory | None = None


@struct.dataclass
class Searcher:
    """Chooses up to `capacity` tokens for each row of a batch, whose inputs are `Prompts`."""

    params: Params
    constraints: list[Constraint]
    seed: int
    config: ModelConfig = struct.field(pytree_node=False)
    search: Search = struct.field(pytree_node=False)
    tap: Tap = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)

    @staticmethod
    def of(model: ModelBundle, constraints: list[Constraint], capacity: int) -> "Searcher":
        """With the search that the model's settings ask for."""
        params = for_decoding(model.params, model.config)
        search = _search_of(model.decode, tuple(model.tokenizer.roles.ends))
        return Searcher(
            params, constraints, model.decode.seed, model.config, search, model.tap, capacity
        )

    @on_mesh_of_first_argument
    @functools.partial(jax.jit, static_argnames="width")
    def start(
        self,
        prompts: Prompts,
        numbers: Int[Array, " batch"],
        limits: Int[Array, " batch"],
        places: Int[Array, "batch 2"],
        source: Tokens | None = None,
        width: int = 0,
    ) -> Batch:
        """Rows that have chosen nothing yet. A row's draws depend on the seed and its place.

        A `source` is encoded, and padded to `width`, so that rows of any batch can swap places.
        """
        if source:
            prompts = dataclasses.replace(prompts, memory=self._encode(source, width))
        keys = None
        if isinstance(self.search, Sampling):
            seeded = jax.random.PRNGKey(self.seed)
            keys = jax.vmap(lambda at: functools.reduce(jax.random.fold_in, at, seeded))(places)
        first = jnp.maximum(prompts.tokens[:, -1], 0)
        return Batch(start(first, limits, self.search.beams, self.capacity, keys), numbers, prompts)

    @on_mesh_of_first_argument
    @jax.jit
    def prefill(self, prompts: Prompts) -> Cache:
        """A cache that has read each prompt but for its last token, which the first step reads."""
        rows, width = (tokens := prompts.tokens[:, :-1]).shape
        cache = Cache(jnp.zeros(rows, jnp.int32), width + self.capacity, memory=prompts.memory)
        if width:
            read = jnp.maximum(tokens, 0), tokens >= 0
            _, cache = decode_step(self.params, self.config, cache, *read, self.tap)
        else:
            cache = with_all_state(self.params, self.config, cache)
        return for_beams(dataclasses.replace(cache, memory=None), self.search.beams, self.tap)

    @on_mesh_of_first_argument
    @functools.partial(jax.jit, donate_argnames=("batch", "cache"))
    def run(
        self, batch: Batch, cache: Cache, waiting: Batch | None = None, count: int = 0
    ) -> tuple[Batch, Cache, tuple[Array, Hypotheses, Array]]:
        """The compiled loop, until all rows stop, or `count` that are `waiting` have replaced some.

        Of the rows that stopped it also gives the number, the best hypothesis, and whether that
        outgrew the capacity.
        """
        queue = Queue(waiting, count, batch.without_inputs()) if waiting else None
        batch, cache, queue = run_compiled(self.search, self._log_probs, batch, cache, queue)
        done = batch.without_inputs()
        if queue:
            done = jax.tree.map(functools.partial(jnp.where, count > 0), queue.finished, done)
        outcomes = done.numbers, done.rows.best, unfinished(self.search, done.rows)
        return batch, cache, replicated(outcomes)

    @on_mesh_of_first_argument
    @functools.partial(jax.jit, donate_argnames=("batch", "cache"))
    def step(self, batch: Batch, cache: Cache) -> tuple[Batch, Cache, tuple[Hypotheses, Array]]:
        """One token, for the loop on the host."""
        batch, cache = step(self.search, self._log_probs, batch, cache)
        return batch, cache, replicated((batch.rows.best, going(self.search, batch.rows).any()))

    def _encode(self, source: Tokens, width: int) -> Memory:
        memory = encode_memory(self.params, self.config, source, Call(tap=self.tap))
        keys_values = {
            path: KeyValues(padded(each.key, width, -1), padded(each.value, width, -2))
            for path, each in memory.keys_values.items()
        }
        assert source.segment_ids is not None
        return Memory(keys_values, padded(source.segment_ids, width, -1))

    def _log_probs(
        self, batch: Batch, cache: Cache
    ) -> tuple[Float[Array, "batch beams vocab"], Cache]:
        rows, prompts, beams = batch.rows, batch.inputs, self.search.beams
        if beams > 1:
            firsts = beams * jnp.arange(len(rows.parents))[:, None]
            cache = cache.reordered((firsts + rows.parents).ravel())
        # A row that has stopped must not step past a table of positions: it would cache NaN.
        read = (prompts.tokens >= 0).sum(-1, jnp.int32) + jnp.minimum(
            rows.position, rows.limits - 1
        )
        position = jnp.maximum(read - 1, 0).repeat(beams)
        cache = dataclasses.replace(cache, position=position, memory=prompts.memory)
        logits, cache = decode_step(
            self.params, self.config, cache, rows.last.reshape(-1, 1), tap=self.tap
        )
        scores = constrained(
            self.constraints, logits.reshape(*rows.last.shape, -1), _history(batch)
        )
        return scores, dataclasses.replace(cache, memory=None)


def _search_of(decode: DecodeConfig, ends: tuple[int, ...]) -> Search:
    if decode.temperature:
        return Sampling(ends, decode.temperature, decode.top_k, decode.top_p)
    if decode.beam_size > 1:
        return Beam(ends, decode.beam_size, decode.length_penalty)
    return Greedy(ends)


def _history(batch: Batch) -> History:
    """Each beam's prompt, and then the tokens that it has chosen."""
    rows, beams = batch.rows, batch.rows.last.shape[1]
    prompts, count = jax.tree.map(
        lambda x: x[:, None].repeat(beams, 1),
        (dataclasses.replace(batch.inputs, memory=None), rows.position),
    )
    is_chosen = jnp.arange(rows.tokens.shape[-1])[None, None] < count[..., None]
    return History(
        tokens=jnp.concatenate([prompts.tokens, jnp.where(is_chosen, rows.tokens, -1)], -1),
        end=prompts.tokens.shape[-1] + count,
        new=prompts.written + count,
        left=prompts.allowed - count,
    )
