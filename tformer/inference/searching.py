"""The compiled side of translation: encoding sources, and working a pool of searches."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from tformer.config.model import ModelConfig
from tformer.config.sections import DecodeConfig
from tformer.decoding.beam import Beam
from tformer.decoding.constraints import Constraint, History, constrained
from tformer.decoding.greedy import Greedy
from tformer.decoding.pool import Jobs, work_through
from tformer.decoding.sampling import Sampling
from tformer.decoding.search import Hypotheses, Rows, Search, start, unfinished
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.kernels.mesh import padded, replicated
from tformer.layers.linear import Params
from tformer.layers.multi_head import KeyValues
from tformer.models.cache import Cache, Decoder, beam_step, empty_beam_cache, prepare_decoder
from tformer.models.stack import unstack_blocks
from tformer.models.tokens import Tokens


def search_of(decode: DecodeConfig, ends: tuple[int, ...]) -> Search:
    """The one that the settings ask for."""
    if decode.temperature:
        return Sampling(ends, decode.temperature, decode.top_k, decode.top_p)
    if decode.beam_size > 1:
        return Beam(ends, decode.beam_size, decode.length_penalty)
    return Greedy(ends)


@on_mesh_of_first_argument
@jax.jit
def blocks_of(params: Params) -> list[Params]:
    """The decoder's, cut apart once and not in every call."""
    return unstack_blocks(params["decoder"])


@struct.dataclass
class Searcher:
    """A model and a search, for sources of up to `width` tokens and outputs of up to `room`."""

    params: Params
    blocks: list[Params]
    constraints: list[Constraint]
    start_id: int
    seed: int
    config: ModelConfig = struct.field(pytree_node=False)
    search: Search = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    room: int = struct.field(pytree_node=False)

    @on_mesh_of_first_argument
    @jax.jit
    def encode(
        self,
        source: Tokens,
        numbers: Int[Array, " batch"],
        limits: Int[Array, " batch"],
        places: Int[Array, "batch 2"],
    ) -> Jobs:
        """Rows that are ready to start. A line's draws depend on the seed and its place."""
        keys = None
        if isinstance(self.search, Sampling):
            seeded = jax.random.PRNGKey(self.seed)
            keys = jax.vmap(lambda at: functools.reduce(jax.random.fold_in, at, seeded))(places)
        first = jnp.full(len(limits), self.start_id)
        memories = [
            KeyValues(padded(each.key, self.width, -1), padded(each.value, self.width, -2))
            for each in prepare_decoder(self.params, self.config, source).memories
            if each
        ]
        assert source.segment_ids is not None
        rows = start(first, limits, self.search.beams, self.room, keys)
        return Jobs(rows, numbers, (memories, padded(source.segment_ids, self.width, -1)))

    @on_mesh_of_first_argument
    @jax.jit
    def empty_pool(self, like: Jobs) -> tuple[Jobs, Cache]:
        """With its cache. Each row has the number -1, and is free because its limit is 0."""
        zeros = jax.tree.map(jnp.zeros_like, like)
        cache = empty_beam_cache(self.params, self.config, *like.rows.lineage.shape)
        return Jobs(zeros.rows, zeros.numbers - 1, zeros.inputs), cache

    @on_mesh_of_first_argument
    @functools.partial(jax.jit, donate_argnames="state")
    def work(
        self, state: tuple[Jobs, Cache], waiting: Jobs, count: int
    ) -> tuple[tuple[Jobs, Cache], tuple[Array, Hypotheses, Array]]:
        """`work_through`. Gives each leaving row's number and best, and if it lacked room."""
        pool, cache, left = work_through(self.search, self._step, *state, waiting, count)
        outcomes = left.numbers, left.rows.best, unfinished(self.search, left.rows)
        return (pool, cache), replicated(outcomes)

    def _step(self, pool: Jobs, cache: Cache) -> tuple[Array, Cache]:
        rows, (memories, segment_ids) = pool.rows, pool.inputs
        decoder = Decoder(self.blocks, memories, segment_ids, jnp.int32(0))
        # A row that has stopped must not step past a table of positions: it would cache NaN.
        position = jnp.maximum(jnp.minimum(rows.position, rows.limits - 1), 0)
        logits, cache = beam_step(
            self.params, self.config, decoder, cache, rows.last, position, rows.lineage
        )
        return constrained(self.constraints, logits, self._history(rows)), cache

    def _history(self, rows: Rows) -> History:
        new, limits = (
            jnp.broadcast_to(x[:, None], rows.last.shape) for x in (rows.position, rows.limits)
        )
        written = jnp.where(jnp.arange(self.room)[None, None] < new[..., None], rows.tokens, -1)
        tokens = jnp.concatenate([jnp.full((*new.shape, 1), self.start_id), written], -1)
        return History(tokens, end=new + 1, new=new, left=limits - new)
