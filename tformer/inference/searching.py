"""A model joined to a search: the compiled side of translating, generating and streaming."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from tformer.api.contract import decoding_fault
from tformer.config.model import ModelConfig
from tformer.config.sections import DecodeConfig
from tformer.data.readers.files import warn_once
from tformer.decoding.beam import Beam
from tformer.decoding.constraints import Constraint, History, constrained
from tformer.decoding.drivers import Batch, Queue, run_compiled, run_on_host, step_on_host
from tformer.decoding.greedy import Greedy
from tformer.decoding.sampling import Sampling
from tformer.decoding.search import Hypotheses, Rows, Search, going, start, unfinished
from tformer.devices.compilation_cache import compilation_cache
from tformer.devices.kept import CachedJit
from tformer.devices.mesh import on_mesh_of_first_argument
from tformer.inference.ensemble import Member, combined
from tformer.kernels.mesh import padded, replicated
from tformer.layers.cache import Cache, KeyValues, Memory
from tformer.layers.call import Call
from tformer.layers.taps import Tap, no_tap
from tformer.models.decoder import (
    decode_step,
    encode_memory,
    for_beams,
    reread_step,
    with_all_state,
)
from tformer.models.tokens import Tokens

if TYPE_CHECKING:
    from tformer.inference.model import Model


@struct.dataclass
class Prompts:
    """The prompt of each row of a batch. A translation's is the start token, with `memories`.

    A long text is generated in several searches: earlier ones have `written` so many new tokens,
    and it is `allowed` so many more.
    """

    tokens: Int[Array, "batch width"]  # Padded on the left with -1.
    written: Int[Array, " batch"]
    allowed: Int[Array, " batch"]
    memories: list[Memory] | None = None  # One for each member of the ensemble.

    def memory(self, member: int) -> Memory | None:
        """The encoded source for one member of the ensemble, or None if there is no source."""
        return self.memories[member] if self.memories else None


class Hypothesis(NamedTuple):
    """One entry of an n-best list, on the host. `ended` is False if the limit cut it."""

    ids: list[int]
    ended: bool
    score: float


@dataclasses.dataclass(frozen=True)
class Output:
    """One generated text. `score` is its log-probability, divided by any length penalty.

    A task's own sampler gives no score, so it is None.
    """

    text: str
    score: Any


def n_best(best: Hypotheses, row: int) -> list[Hypothesis]:
    """A row's hypotheses, best first, without the entries that the search could not fill."""
    tokens, lengths, scores, ended = (x[row].tolist() for x in jax.tree.leaves(best))
    found = [
        Hypothesis(x[:n], *rest) for x, n, *rest in zip(tokens, lengths, ended, scores, strict=True)
    ]
    return found[:1] + [each for each in found[1:] if each.score > -np.inf]


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The text up to the first place at which a stop string begins."""
    return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


def has_stop(text: str, stops: Sequence[str]) -> bool:
    """Whether any stop string is in the text."""
    return any(stop in text for stop in stops)


def decodes_with_cache(config: ModelConfig) -> bool:
    """Whether decoding with the cache gives the model's own logits. If not, the log says why."""
    if not (fault := config.own_slots and decoding_fault(config)):
        return True
    warn_once(
        f"With your own layers, {fault}. So the model is decoded without a cache, by a full pass "
        "for each token, which is right but slow. To make it fast, have each layer that mixes "
        "tokens keep what it needs by call.read_state and write_state, or by call.with_past"
    )
    return False


def _cached_jit(**options: object) -> Callable[[Callable], CachedJit]:
    """`jit`, with the trace cached on disk unless the searcher has a tap or a user's own layers."""

    def describe(searcher: "Searcher", *_: object) -> str | None:
        has_own = searcher.tap is not no_tap or any(x.config.own_slots for x in searcher.members)
        return None if has_own else ""

    return functools.partial(CachedJit, describe=describe, **options)


@struct.dataclass
class Searcher:
    """Chooses up to `capacity` tokens for each row of a batch, whose inputs are `Prompts`."""

    members: list[Member]
    constraints: list[Constraint]
    seed: int
    search: Search = struct.field(pytree_node=False)
    tap: Tap = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)
    uses_cache: bool = struct.field(pytree_node=False)

    @staticmethod
    def of(model: "Model", constraints: list[Constraint], capacity: int) -> "Searcher":
        """The searcher for a model, with the kind of search that its settings ask for."""
        members = model.running_members
        search = _search_of(model.decode, tuple(model.tokenizer.roles.ends))
        uses_cache = all(decodes_with_cache(member.config) for member in members)
        seed, tap = model.decode.seed, model.tap
        return Searcher(members, constraints, seed, search, tap, capacity, uses_cache)

    @property
    def _read(self) -> Callable:
        """The function by which a member reads its next tokens."""
        return decode_step if self.uses_cache else reread_step

    @compilation_cache()
    @on_mesh_of_first_argument
    @_cached_jit(static_argnames="width")
    def start(
        self,
        prompts: Prompts,
        numbers: Int[Array, " batch"],
        limits: Int[Array, " batch"],
        key_indices: Int[Array, "batch 3"],
        source: Tokens | None = None,
        *,
        width: int = 0,
    ) -> Batch:
        """A batch whose rows have chosen nothing yet.

        A row's random key depends on the seed and on its `key_indices`. A `source` is encoded, and
        padded to `width`, so that a row of any batch can replace a row of any other.
        """
        if source:
            memories = [self._encode(member, source, width) for member in self.members]
            prompts = dataclasses.replace(prompts, memories=memories)
        keys = None
        if isinstance(self.search, Sampling):
            seeded = jax.random.PRNGKey(self.seed)
            fold_in = jax.vmap(lambda at: functools.reduce(jax.random.fold_in, at, seeded))
            keys = fold_in(key_indices)
        first = jnp.maximum(prompts.tokens[:, -1], 0)
        return Batch(start(self.search, first, limits, self.capacity, keys), numbers, prompts)

    @compilation_cache()
    @on_mesh_of_first_argument
    @_cached_jit()
    def prefill(self, prompts: Prompts) -> list[Cache]:
        """For each member, a KV cache that has read each prompt but for its last token."""
        rows, width = (tokens := prompts.tokens[:, :-1]).shape
        caches = []
        for at, member in enumerate(self.members):
            position, memory = jnp.zeros(rows, jnp.int32), prompts.memory(at)
            cache = Cache(position, width + self.capacity, memory=memory)
            if width:
                read = jnp.maximum(tokens, 0), tokens >= 0
                _, cache = self._read(member.params, member.config, cache, *read, self.tap)
            else:
                cache = with_all_state(member.params, member.config, cache, self._read)
            caches.append(dataclasses.replace(cache, memory=None))
        return [for_beams(cache, self.search.beams, self.tap) for cache in caches]

    @compilation_cache()
    @on_mesh_of_first_argument
    @_cached_jit(donate_argnums=(1, 2))
    def run(
        self, batch: Batch, caches: list[Cache], waiting: Batch | None = None, count: int = 0
    ) -> tuple[Batch, list[Cache], tuple[Array, Hypotheses, Array]]:
        """Runs the compiled loop until all rows stop, or `count` `waiting` rows have replaced some.

        It returns the batch, the caches, and for each row that stopped its number, its n-best list,
        and whether it outgrew the capacity.
        """
        queue = Queue(waiting, count, batch.without_inputs()) if waiting else None
        batch, caches, queue = run_compiled(self.search, self._log_probs, batch, caches, queue)
        done = batch.without_inputs()
        if queue:
            done = jax.tree.map(functools.partial(jnp.where, count > 0), queue.finished, done)
        outcomes = done.numbers, done.rows.best, unfinished(self.search, done.rows)
        return batch, caches, replicated(outcomes)

    def run_on_host(
        self, batch: Batch, should_stop: Callable[[int, list[int]], bool]
    ) -> Iterator[Rows]:
        """Yields the rows after each step. `should_stop(row, tokens)` may end a hypothesis."""
        return run_on_host(self._step, batch, self.prefill(batch.inputs), should_stop)

    @compilation_cache()
    @on_mesh_of_first_argument
    @functools.partial(jax.jit, donate_argnames=("batch", "caches"))
    def _step(
        self, batch: Batch, caches: list[Cache], stopped: np.ndarray
    ) -> tuple[Batch, list[Cache], tuple[Rows, Array]]:
        batch, caches = step_on_host(
            self.search, self._log_probs, batch, caches, jnp.asarray(stopped)
        )
        return batch, caches, replicated((batch.rows, going(self.search, batch.rows)))

    def _encode(self, member: Member, source: Tokens, width: int) -> Memory:
        call = Call(tap=self.tap)
        memory = encode_memory(member.params, member.config, source, call, project=self.uses_cache)
        keys_values = {
            path: KeyValues(padded(each.key, width, -1), padded(each.value, width, -2))
            for path, each in memory.keys_values.items()
        }
        assert source.segment_ids is not None
        output = None if memory.output is None else padded(memory.output, width, -2)
        return Memory(keys_values, padded(source.segment_ids, width, -1), output)

    def _log_probs(
        self, batch: Batch, caches: list[Cache]
    ) -> tuple[Float[Array, "batch beams vocab"], list[Cache]]:
        """One decoding step: each beam's constrained scores for its next token, and the caches."""
        rows, prompts, beams = batch.rows, batch.inputs, self.search.beams
        if beams > 1:
            firsts = beams * jnp.arange(len(rows.parents))[:, None]
            caches = [cache.reordered((firsts + rows.parents).ravel()) for cache in caches]
        # A row that has stopped must not step past a table of positions: it would cache NaN.
        read = (prompts.tokens >= 0).sum(-1, jnp.int32) + jnp.minimum(
            rows.position, rows.limits - 1
        )
        position, last = jnp.maximum(read - 1, 0).repeat(beams), rows.last.reshape(-1, 1)
        logits, stepped = [], []
        for at, (member, cache) in enumerate(zip(self.members, caches, strict=True)):
            cache = dataclasses.replace(cache, position=position, memory=prompts.memory(at))
            own, cache = self._read(member.params, member.config, cache, last, tap=self.tap)
            logits.append(own.reshape(*rows.last.shape, -1))
            stepped.append(dataclasses.replace(cache, memory=None))
        return constrained(self.constraints, combined(logits), _history(batch)), stepped


def _search_of(decode: DecodeConfig, ends: tuple[int, ...]) -> Search:
    if decode.temperature:
        return Sampling(ends, decode.temperature, decode.top_k, decode.top_p)
    if decode.beam_size > 1:
        return Beam(ends, decode.beam_size, decode.length_penalty, decode.num_outputs or 1)
    return Greedy(ends)


def _history(batch: Batch) -> History:
    """Each beam's prompt, and then the tokens that it has chosen."""
    rows, beams = batch.rows, batch.rows.last.shape[1]
    prompts, count = jax.tree.map(
        lambda x: x[:, None].repeat(beams, 1),
        (dataclasses.replace(batch.inputs, memories=None), rows.position),
    )
    is_chosen = jnp.arange(rows.tokens.shape[-1])[None, None] < count[..., None]
    return History(
        tokens=jnp.concatenate([prompts.tokens, jnp.where(is_chosen, rows.tokens, -1)], -1),
        end=prompts.tokens.shape[-1] + count,
        new=prompts.written + count,
        left=prompts.allowed - count,
    )
